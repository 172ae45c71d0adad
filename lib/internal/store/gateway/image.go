package gateway

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
)

// An Image is a member's use of one.
type Image struct {
	member *Member
	id     string
	follow func(Update)

	// The member's lock guards these.
	others         []*peer
	oldest, newest *Ticket
	// followed and settled are values of the entry's Changed.
	followed, settled uint64
	// changeApplied and changeTime are when followed was set.
	changeApplied Stamp
	changeTime    time.Duration
	history       writeHistory
	// openClaims has at most one for each key. closedClaims admit no more writes.
	openClaims   map[string]*claim
	closedClaims []*claim
	// exclusiveClaim is for all hosts of a member that has no number. It is granted at the attachment.
	exclusiveClaim *claim
}

// An Update is an image's state, which callers define, in JSON.
type Update struct {
	// Self is this member's ID, and Users are those of all that have the image.
	Self  uint64
	Users []uint64
	// Gateways are the numbers of the users that run the same daemon as this member, whose number is Number.
	Number   int
	Gateways []int
	// Owners has, by key, the number of the gateway that claimed it last.
	Owners map[string]int
	// State is empty until it is first changed.
	State []byte
	// Event came with State. Each user is given it once, and a new user never.
	Event []byte
}

// Attach makes the member a user of an image. If the member has no number it must be the only one, and
// otherwise all users must have the same settings. follow is called now and at each change, and must not block.
func (m *Member) Attach(id string, settings map[string]string, follow func(Update)) (*Image, error) {
	for {
		m.mu.Lock()
		d, lost := m.draftImageLocked(id), m.lost
		e := &d.value.imageEntry
		var self, rival memberEntry
		if lost == nil {
			self = m.peers[m.id].memberEntry
		}
		if len(e.Users) > 0 {
			rival = m.peers[e.Users[0]].memberEntry
		}
		isServed := slices.ContainsFunc(e.Users, func(user uint64) bool { return m.peers[user].Process == self.Process })
		m.mu.Unlock()

		var won bool
		var err error
		switch conflict := e.conflict(self, rival, settings); {
		case lost != nil:
			err = lost
		case isServed:
			err = errors.New("this process serves it already, under another name")
		case conflict != nil: // The record may have moved on.
			if err = m.refresh(); err == nil && m.entrySeq(id) == d.deleted[0] {
				err = m.outlast(rival, self.Info, conflict)
			}
		default:
			e.Users, e.Exclusive, e.Settings = append(e.Users, m.id), self.Number == 0, settings
			won, err = m.commit(d)
		}
		if err != nil {
			return nil, err
		} else if won {
			return m.adopt(&Image{member: m, id: id, follow: follow, openClaims: map[string]*claim{}}), nil
		}
	}
}

func (m *Member) entrySeq(id string) uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.entries[id].seq
}

func (m *Member) adopt(image *Image) *Image {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.images[image.id], image.followed = image, m.entries[image.id].Changed
	if m.entries[image.id].Exclusive {
		image.exclusiveClaim = &claim{granted: NewStamp()}
	}
	image.followLocked()
	return image
}

func (e *imageEntry) conflict(self, rival memberEntry, settings map[string]string) error {
	switch {
	case len(e.Users) == 0:
		return nil
	case e.Exclusive || self.Number == 0:
		return fmt.Errorf("it is in use by %v; to serve it from several processes, start each with its own --gateway N", rival.Info)
	}
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		if theirs, ok := e.Settings[key]; ok && theirs != settings[key] {
			return fmt.Errorf("its %s is %q here, but %.256q at %v; make them the same", key, settings[key], theirs, rival.Info)
		}
	}
	return nil
}

func (i *Image) updateLocked() Update {
	m := i.member
	update := Update{Self: m.id, Users: m.usersLocked(i.id), State: m.entries[i.id].State, Owners: map[string]int{}}
	self := m.peers[m.id]
	if self == nil {
		return update
	}
	update.Number = self.Number
	for _, user := range update.Users {
		if p := m.peers[user]; p.Daemon == self.Daemon {
			update.Gateways = append(update.Gateways, p.Number)
		}
	}
	for key, latest := range m.entries[i.id].Owners {
		if slices.Contains(update.Users, latest.Member) {
			update.Owners[key] = m.peers[latest.Member].Number
		}
	}
	return update
}

func (i *Image) followLocked() {
	m, update := i.member, i.updateLocked()
	i.others = nil
	for _, user := range update.Users {
		if user != m.id {
			i.others = append(i.others, m.peers[user])
		}
	}
	if e := m.entries[i.id]; e.Changed > i.followed {
		update.Event, i.followed = e.Event, e.Changed
		i.changeApplied, i.changeTime = NewStamp(), m.cluster.Now()
	}
	i.follow(update)
}

// Detach is for an image that has no unfinished write. Its state stays.
func (i *Image) Detach() (err error) {
	m := i.member
	for won := false; err == nil && !won; {
		m.mu.Lock()
		delete(m.images, i.id)
		clear(i.openClaims)
		d := m.draftImageLocked(i.id)
		err = m.lost
		m.mu.Unlock()
		if d.value.Users = slices.DeleteFunc(d.value.Users, func(user uint64) bool { return user == m.id }); err == nil {
			won, err = m.commit(d)
		}
	}
	return err
}

// Change lets edit replace the image's state, and may call it several times. With a nil state it changes
// nothing. Either way it returns once what edit last saw, or made, holds at every gateway.
func (i *Image) Change(edit func(Update) (state, event []byte)) error {
	m := i.member
	for {
		if err := m.refresh(); err != nil {
			return err
		}
		m.mu.Lock()
		d, update, settled := m.draftImageLocked(i.id), i.updateLocked(), i.settled
		m.mu.Unlock()
		e := &d.value.imageEntry
		if e.Changed > settled {
			if err := i.settle(e.Changed); err != nil {
				return err
			}
			continue
		}
		if e.State, e.Event = edit(update); e.State == nil {
			return nil
		}
		e.Changed = d.base + 1
		if won, err := m.commit(d); err != nil {
			return err
		} else if won {
			return i.settle(e.Changed)
		}
	}
}

func (i *Image) isUnsettledLocked() bool {
	return i.oldest != nil && i.oldest.admitted < i.changeApplied
}

// settle waits until each user has applied a change, and then for the writes that it admitted before.
func (i *Image) settle(changed uint64) error {
	m := i.member
	for pause := time.Duration(0); ; pause = increasePause(pause) {
		m.cluster.Sleep(pause)
		if err := m.shareRound(); err != nil {
			return err
		}
		m.mu.Lock()
		done := true
		for _, user := range m.usersLocked(i.id) {
			// An expelled member's write can land until its OSD has the new map, which a read through each user must bring.
			a := &m.peers[user].answer
			done = done && a.Applied >= max(changed, m.membersSeq) && !slices.Contains(a.Unsettled, i.id)
		}
		if done {
			i.settled = max(i.settled, changed)
		}
		lost := m.lost
		if m.mu.Unlock(); done || lost != nil {
			return lost
		}
	}
}
