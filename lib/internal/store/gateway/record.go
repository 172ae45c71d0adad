package gateway

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
)

// recordVersion covers the entries, what callers keep in them, and the rounds' messages.
// Gateways of different releases share them, so keys may be added, but none may change.
//
// Version 1 has no owners. Its entries are read as they are, but its members do not answer for claims.
const recordVersion, oldestRecordVersion = 2, 1

// An Entry is the list of members, or one image's state, as last changed at Seq.
type Entry struct {
	Seq   uint64
	Value []byte
}

// Info is what a member tells the others of itself.
type Info struct {
	// Number is 0 for a member that shares no image.
	Number int    `json:"number"`
	Host   string `json:"host"`
	Daemon string `json:"daemon"`
	// Process is unique to a running program, which is one member for each Ceph user that it has in the pool.
	Process string   `json:"process,omitempty"`
	Portals []Portal `json:"portals,omitempty"`
	// Access maps a name that callers define to a digest of its ACLs and secrets.
	Access map[string]string `json:"access,omitempty"`
}

// A Portal is an address at which a member serves a target.
type Portal struct {
	Target string         `json:"target"`
	Tag    uint16         `json:"tag"`
	Addr   netip.AddrPort `json:"address"`
}

func (i Info) String() string {
	if i.Number == 0 {
		return fmt.Sprintf("%.64q on %.64q", i.Daemon, i.Host)
	}
	return fmt.Sprintf("gateway %d (%.64q on %.64q)", i.Number, i.Daemon, i.Host)
}

type memberEntry struct {
	// ID is the sequence number at which it joined.
	ID      uint64 `json:"id"`
	Address string `json:"address"`
	Info
}

// An imageEntry is replaced, never changed.
type imageEntry struct {
	seq uint64
	// Users are members' IDs. Those that are members no more do not count.
	Users     []uint64          `json:"users,omitempty"`
	Exclusive bool              `json:"exclusive,omitempty"`
	Settings  map[string]string `json:"settings,omitempty"`
	// Owners has the latest claim on each key. Those of former users do not count.
	Owners map[string]owner `json:"owners,omitempty"`
	// Changed is the sequence number at which State and Event were set.
	Changed uint64          `json:"changed,omitempty"`
	State   json.RawMessage `json:"state,omitempty"`
	Event   json.RawMessage `json:"event,omitempty"`
}

type entryValue struct {
	Version int           `json:"version"`
	Members []memberEntry `json:"members,omitempty"`
	// Image is the image's ID, and empty in the list of members.
	Image string `json:"image,omitempty"`
	imageEntry
}

// A draft is a change to the record as it was at base.
type draft struct {
	base uint64
	// deleted begins with the entry that value replaces.
	deleted []uint64
	value   entryValue
}

// draftMembersLocked keeps the version, so that expelling one member of an older release does not stop the others.
func (m *Member) draftMembersLocked() *draft {
	value := entryValue{Version: m.membersVersion, Members: slices.Clone(m.members)}
	return &draft{base: m.seq, deleted: []uint64{m.membersSeq}, value: value}
}

func (m *Member) draftImageLocked(id string) *draft {
	e := m.entries[id]
	e.Users = m.usersLocked(id)
	return &draft{base: m.seq, deleted: []uint64{e.seq}, value: entryValue{Version: recordVersion, Image: id, imageEntry: e}}
}

func (m *Member) usersLocked(id string) []uint64 {
	return slices.DeleteFunc(slices.Clone(m.entries[id].Users), func(user uint64) bool { return m.peers[user] == nil })
}

// commit reports whether d went in. Either way the member then knows the record as far as that.
func (m *Member) commit(d *draft) (bool, error) {
	value, err := json.Marshal(d.value)
	if err != nil {
		return false, err
	}
	entry := Entry{Seq: d.base + 1, Value: value}
	switch won, err := m.cluster.Append(entry, d.deleted); {
	case err != nil:
		return false, fmt.Errorf("changing the gateways' record: %w", err)
	case won:
		return true, m.absorb([]Entry{entry})
	}
	if err := m.refresh(); err != nil || m.known() > d.base {
		return false, err
	}
	return false, m.lose(fmt.Errorf("the gateways' record is older than the %d changes that this gateway has seen", d.base))
}

func (m *Member) known() uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.seq
}

func (m *Member) refresh() error {
	entries, err := m.cluster.Read(m.known())
	if err != nil {
		return fmt.Errorf("reading the gateways' record: %w", err)
	}
	return m.absorb(entries)
}

// absorb applies entries, which another goroutine may have applied meanwhile.
func (m *Member) absorb(entries []Entry) error {
	values, hasMembers := make([]entryValue, len(entries)), false
	for i, e := range entries {
		err := json.Unmarshal(e.Value, &values[i])
		if version := values[i].Version; (version < oldestRecordVersion || version > recordVersion) && (err == nil || version != 0) {
			err = fmt.Errorf("its version is %d, and this release reads %d to %d", version, oldestRecordVersion, recordVersion)
		}
		if err != nil {
			return m.lose(fmt.Errorf("entry %d of the gateways' record: %w", e.Seq, err))
		}
		values[i].seq, hasMembers = e.Seq, hasMembers || values[i].Image == ""
	}
	if hasMembers {
		if err := m.cluster.AwaitMap(); err != nil {
			return fmt.Errorf("fetching the OSD map: %w", err)
		}
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	touched := map[string]*Image{}
	for _, v := range values {
		switch {
		case v.seq <= m.seq:
			continue
		case v.Image == "":
			m.membersVersion = v.Version
			m.setMembersLocked(v.Members, v.seq)
			maps.Copy(touched, m.images)
		default:
			if m.entries[v.Image] = v.imageEntry; m.images[v.Image] != nil {
				touched[v.Image] = m.images[v.Image]
			}
		}
		m.seq = v.seq
	}
	if m.lost == nil {
		for _, image := range touched {
			image.followLocked()
		}
	}
	return m.lost
}

func (m *Member) setMembersLocked(members []memberEntry, seq uint64) {
	old := m.peers
	m.members, m.membersSeq, m.peers = members, seq, map[uint64]*peer{}
	for _, e := range members {
		p := old[e.ID]
		if p == nil {
			p = &peer{}
		}
		if p.memberEntry, m.peers[e.ID] = e, p; m.id == 0 && e.Address == m.address {
			m.id = e.ID
		}
	}
	if m.id != 0 && m.peers[m.id] == nil && m.lost == nil {
		m.lost = errExpelled
	}
}

// Prune deletes the entries of images that have no user and no longer exist. Each member prunes its own copy.
func (m *Member) Prune(imageExists func(id string) (bool, error)) error {
	m.mu.Lock()
	unused := slices.DeleteFunc(slices.Collect(maps.Keys(m.entries)), func(id string) bool { return len(m.usersLocked(id)) > 0 })
	m.mu.Unlock()
	var missing []string
	for _, id := range unused {
		if exists, err := imageExists(id); err != nil {
			return fmt.Errorf("checking whether the image %.64q exists: %w", id, err)
		} else if !exists {
			missing = append(missing, id)
		}
	}
	for won := len(missing) == 0; !won; {
		m.mu.Lock()
		d := m.draftMembersLocked()
		for _, id := range missing {
			d.deleted = append(d.deleted, m.entries[id].seq)
		}
		m.mu.Unlock()
		var err error
		if won, err = m.commit(d); err != nil {
			return err
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, id := range missing {
		delete(m.entries, id)
	}
	return nil
}
