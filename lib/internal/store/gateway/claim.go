package gateway

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	// AllHosts is the key of a connection whose host cannot be identified. It conflicts with every key.
	AllHosts = "*"

	// maxOwners bounds an image's entry. A host whose claim is evicted acquires another at its next write.
	maxOwners = 1024
	// A superseded claim stays open for the first write of each of its waiters, at most this long after its grant.
	// Otherwise two gateways could take a key from each other forever.
	firstWriteTimeout = 250 * time.Millisecond
	// A member that has delayed a transfer or a change for slowDrainTime is [Slow]. After drainTimeout it resigns, so that it
	// is blocklisted: it may reach the record and not the data. Ceph replaces a dead OSD within that time.
	slowDrainTime, drainTimeout = 2500 * time.Millisecond, 30 * time.Second
)

// DeriveHostKey returns the key of an iSCSI initiator name. Hosts with equal keys share an owner, which is safe.
func DeriveHostKey(initiatorName string) string {
	digest := sha256.Sum256([]byte(strings.ToLower(initiatorName)))
	return hex.EncodeToString(digest[:8])
}

// An owner is the latest claim on a key, as the record has it.
type owner struct {
	Member uint64 `json:"member"`
	Seq    uint64 `json:"seq"`
}

// A claimID is a claim as an answer lists it.
type claimID struct {
	Key string `json:"key"`
	Seq uint64 `json:"seq"`
}

func (c claimID) blocks(newer claimID) bool {
	return c.Seq < newer.Seq && (c.Key == newer.Key || c.Key == AllHosts || newer.Key == AllHosts)
}

// A claim is a member's right to write for one key, from before it is in the record until its last write has finished.
type claim struct {
	claimID
	isCommitted bool
	// waiters are the connections that asked for it before its grant, and have not written since.
	waiters    map[*Connection]bool
	granted    Stamp // 0 until then
	grantTime  time.Duration
	closeTime  time.Duration
	writeCount int
}

// Acquire returns once the member has owned key's writes, for connection. Another member may have taken them again by then.
// commitLock is held to change the record, so that this process's changes do not make each other retry.
func (i *Image) Acquire(connection *Connection, key string, commitLock sync.Locker) error {
	m := i.member
	commitLock.Lock()
	c, err := i.commitClaim(connection, key)
	commitLock.Unlock()
	for pause := time.Duration(0); err == nil && i.tryGrant(c); pause = increasePause(pause) {
		m.cluster.Sleep(pause)
		err = m.shareRound()
	}
	if err != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		if c != nil && c.granted == 0 && i.openClaims[key] == c { // It would block every newer claim.
			delete(i.openClaims, key)
		}
	}
	return err
}

// commitClaim returns the open claim on key, which it first enters in the record if there is none.
func (i *Image) commitClaim(connection *Connection, key string) (*claim, error) {
	m := i.member
	for {
		m.mu.Lock()
		if c, lost := cmp.Or(i.exclusiveClaim, i.openClaims[key]), m.lost; c != nil || lost != nil {
			if c != nil && c.granted == 0 {
				c.waiters[connection] = true
			}
			m.mu.Unlock()
			return c, lost
		}
		d := m.draftImageLocked(i.id)
		// Answers must list the claim from the instant at which it may be in the record.
		c := &claim{claimID: claimID{key, d.base + 1}, waiters: map[*Connection]bool{connection: true}}
		i.openClaims[key] = c
		m.mu.Unlock()

		d.value.setOwner(key, owner{m.id, c.Seq})
		won, err := m.commit(d)
		m.mu.Lock()
		if c.isCommitted = won; !won {
			delete(i.openClaims, key)
		}
		if m.mu.Unlock(); won || err != nil {
			return c, err
		}
	}
}

// setOwner also drops the claims that conflict with key, and those of former users.
func (e *imageEntry) setOwner(key string, latest owner) {
	owners := map[string]owner{key: latest}
	for otherKey, other := range e.Owners {
		if slices.Contains(e.Users, other.Member) && !(claimID{otherKey, other.Seq}).blocks(claimID{key, latest.Seq}) {
			owners[otherKey] = other
		}
	}
	if len(owners) > maxOwners {
		delete(owners, slices.MinFunc(slices.Collect(maps.Keys(owners)), func(a, b string) int {
			return cmp.Compare(owners[a].Seq, owners[b].Seq)
		}))
	}
	e.Owners = owners
}

// tryGrant grants c if the latest answers allow that. It reports whether c is still pending.
func (i *Image) tryGrant(c *claim) (isPending bool) {
	m := i.member
	m.mu.Lock()
	defer m.mu.Unlock()
	if c.granted != 0 || i.openClaims[c.Key] != c || m.images[i.id] != i {
		return false
	}
	blocksClaim := func(older claimID) bool { return older.blocks(c.claimID) }
	isBlockedBy := func(p *peer) bool {
		return p.answer.Applied < c.Seq || slices.ContainsFunc(p.answer.Claims[i.id], blocksClaim)
	}
	if !c.isCommitted || slices.ContainsFunc(i.others, isBlockedBy) || slices.ContainsFunc(i.releaseClaimsLocked(), blocksClaim) {
		return true
	}
	c.granted, c.grantTime = NewStamp(), m.cluster.Now()
	return false
}

// releaseClaimsLocked closes the superseded claims, and releases those whose writes have finished.
// It returns all that the member still holds and the record does not list.
func (i *Image) releaseClaimsLocked() (held []claimID) {
	m := i.member
	now, owners := m.cluster.Now(), m.entries[i.id].Owners
	for key, c := range i.openClaims {
		switch {
		case owners[key] == owner{m.id, c.Seq}:
		case c.granted == 0 || len(c.waiters) > 0 && now-c.grantTime < firstWriteTimeout:
			held = append(held, c.claimID)
		default:
			delete(i.openClaims, key)
			c.closeTime, i.closedClaims = now, append(i.closedClaims, c)
		}
	}
	i.closedClaims = slices.DeleteFunc(i.closedClaims, func(c *claim) bool { return c.writeCount == 0 })
	for _, c := range i.closedClaims {
		held = append(held, c.claimID)
	}
	return held
}

// getDrainTimeLocked returns how long unfinished writes have delayed a transfer or a change of state.
func (i *Image) getDrainTimeLocked() (longest time.Duration) {
	now := i.member.cluster.Now()
	if i.isUnsettledLocked() {
		longest = now - i.changeTime
	}
	for _, c := range i.closedClaims {
		if c.writeCount > 0 {
			longest = max(longest, now-c.closeTime)
		}
	}
	return longest
}

var errDrainTimeout = fmt.Errorf("a write has delayed a failover, reservation or reset for %v", drainTimeout)
