package gateway

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A Member is one Ceph client's part in a pool's gateways. Once it has been lost it stays
// so, and its process needs another client. It is safe for concurrent use.
type Member struct {
	cluster Cluster
	address string
	warn    func(error)

	isSharingRound atomic.Bool

	mu         sync.Mutex // never held while the cluster is waited for
	id         uint64     // 0 until it has joined
	process    string
	seq        uint64
	behind     bool // a round has shown that the record may have changed
	members    []memberEntry
	membersSeq uint64
	// membersVersion is the record version of every member.
	membersVersion int
	entries        map[string]imageEntry
	peers          map[uint64]*peer // itself too
	images         map[string]*Image
	lost           error
	lastRound      time.Duration // when one ended
}

// NewMember is for the client at address. It can answer rounds at once. warn is told of
// expulsions, and of those that fail.
func NewMember(cluster Cluster, address string, warn func(error)) *Member {
	return &Member{cluster: cluster, address: address, warn: warn, entries: map[string]imageEntry{}, images: map[string]*Image{}}
}

// Join enters the record. It first expels predecessor, the address of this process's
// last client, if that is not empty.
func (m *Member) Join(info Info, predecessor string) error {
	err := m.refresh()
	if err == nil && predecessor != "" {
		err = m.expel(predecessor)
	}
	for won := false; err == nil && !won; {
		m.mu.Lock()
		d := m.draftMembersLocked()
		m.process, m.lastRound = info.Process, m.cluster.Now()
		m.mu.Unlock()
		members := d.value.Members
		if len(members) > 0 && d.value.Version != recordVersion {
			err = m.outlast(members[0], info, fmt.Errorf("%w, and %v runs one; upgrade and restart it", ErrOlderRelease, members[0].Info))
			continue
		}
		isRival := func(e memberEntry) bool { return e.Number == info.Number && e.Process != info.Process }
		if i := slices.IndexFunc(members, isRival); i >= 0 && info.Number != 0 {
			err = m.outlast(members[i], info, fmt.Errorf("%v is running; give each process a number of its own with --gateway", members[i].Info))
			continue
		}
		d.value.Version = recordVersion
		d.value.Members = append(d.value.Members, memberEntry{ID: d.base + 1, Address: m.address, Info: info})
		won, err = m.commit(d)
	}
	return err
}

// outlast expels a rival that is dead, and otherwise refuses with the conflict. One that was
// the same program on this machine has most likely crashed, and gets a single round to answer.
func (m *Member) outlast(rival memberEntry, self Info, conflict error) error {
	for began, pause := NewStamp(), time.Duration(0); ; pause = increasePause(pause) {
		m.cluster.Sleep(pause)
		if err := m.Round(); err != nil {
			return err
		}
		m.mu.Lock()
		p := m.peers[rival.ID]
		alive := p != nil && p.asked > began
		dead := p != nil && (p.overdue || p.missed > 0 && p.Host == self.Host && p.Daemon == self.Daemon)
		m.mu.Unlock()
		switch {
		case p == nil:
			return nil
		case alive:
			return conflict
		case dead:
			m.warn(fmt.Errorf("expelling %v, which does not answer, to take its place", rival.Info))
			return m.expel(rival.Address)
		}
	}
}

func (m *Member) expel(address string) error {
	if err := m.cluster.Blocklist(address); err != nil {
		return fmt.Errorf("cannot blocklist %.64q, which needs the caps mon 'profile rbd': %w", address, err)
	}
	// It may not be in the record, whose change would otherwise bring the map.
	if err := m.cluster.AwaitMap(); err != nil {
		return fmt.Errorf("fetching the OSD map: %w", err)
	}
	return m.editMembers(func(members []memberEntry) []memberEntry {
		return slices.DeleteFunc(members, func(e memberEntry) bool { return e.Address == address })
	})
}

func (m *Member) editMembers(edit func([]memberEntry) []memberEntry) (err error) {
	for won := false; err == nil && !won; {
		m.mu.Lock()
		d := m.draftMembersLocked()
		d.value.Members = edit(d.value.Members)
		same := reflect.DeepEqual(d.value.Members, m.members)
		m.mu.Unlock()
		if same {
			break
		}
		won, err = m.commit(d)
	}
	return err
}

// Publish tells the others of this member's Portals and Access.
func (m *Member) Publish(info Info) error {
	return m.editMembers(func(members []memberEntry) []memberEntry {
		for i := range members {
			if members[i].Address == m.address {
				members[i].Portals, members[i].Access = info.Portals, info.Access
			}
		}
		return members
	})
}

func (m *Member) lose(cause error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.lost = cmp.Or(m.lost, cause)
	return m.lost
}

// Ask makes rounds until the member is lost. [Member.Tend] must run beside it.
func (m *Member) Ask() { m.repeat(m.ask, RoundInterval) }

// Tend acts on the answers until the member is lost. It needs the monitors, which must not hold up the rounds.
func (m *Member) Tend() { m.repeat(m.act, RoundInterval/2) }

func (m *Member) repeat(step func() error, interval time.Duration) {
	for m.Lost(false) == nil {
		began := m.cluster.Now()
		if err := step(); err != nil {
			_ = m.lose(err)
		}
		m.cluster.Sleep(began + interval - m.cluster.Now())
	}
}

// Lost says why the process needs another client, or is nil. A member that is cut off
// is given up only if requests are stuck in it, and hosts have another gateway to go to.
// Its unfinished writes may then be reported as failed: it holds their claims until it is blocklisted.
func (m *Member) Lost(hasRequests bool) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.lost == nil && hasRequests {
		for _, image := range m.images {
			m.lost = cmp.Or(m.lost, image.faultLocked(m.cluster.Now()))
			if len(image.others) > 0 && image.getDrainTimeLocked() > drainTimeout {
				m.lost = cmp.Or(m.lost, errDrainTimeout)
			}
		}
	}
	return m.lost
}

// Writing reports whether a write that the member admitted has not finished. Until then
// no other client may take over, or that write would be sent through it.
func (m *Member) Writing() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, image := range m.images {
		if image.oldest != nil {
			return true
		}
	}
	return false
}

// Leave takes a member out of the record, with no blocklist entry. One that is still writing stays, to be expelled.
func (m *Member) Leave() error {
	if _ = m.lose(errResigned); m.Writing() {
		return errors.New("a write of this gateway is unfinished")
	}
	for {
		m.mu.Lock()
		d, gone := m.draftMembersLocked(), m.peers[m.id] == nil
		m.mu.Unlock()
		if gone {
			return nil
		}
		d.value.Members = slices.DeleteFunc(d.value.Members, func(e memberEntry) bool { return e.Address == m.address })
		if _, err := m.commit(d); m.known() == d.base { // Otherwise the error is only that it has resigned.
			return err
		}
	}
}

// The health of a gateway, as another sees it.
const (
	Self   = "self"
	Up     = "up"
	Slow   = "slow"   // it has a write that delays a transfer of ownership or a change of state
	Silent = "silent" // it missed the last round
	// Unknown is that of all others while this one's rounds do not end.
	Unknown = "unknown"
)

// A Status is a gateway and its health.
type Status struct {
	Info
	Health string
}

// Gateways lists the members that have a number, in the order in which they joined.
func (m *Member) Gateways() (all []Status) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, e := range m.members {
		p, health := m.peers[e.ID], Up
		switch {
		case e.Number == 0 || slices.ContainsFunc(all, func(s Status) bool { return s.Number == e.Number }):
			continue // A process is a member once for each Ceph user.
		case e.Process == m.process:
			health = Self
		case m.lost != nil || m.cluster.Now()-m.lastRound > cutOffAfter:
			health = Unknown
		case p.missed > 0:
			health = Silent
		case p.answer.IsSlow:
			health = Slow
		}
		all = append(all, Status{e.Info, health})
	}
	return all
}
