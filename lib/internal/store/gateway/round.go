package gateway

import (
	"encoding/json"
	"fmt"
	"slices"
	"time"
)

// These bound the pause between rounds that somebody waits for.
const shortestPause, longestPause = 250 * time.Microsecond, RoundInterval / 2

func increasePause(pause time.Duration) time.Duration {
	return min(max(pause*3/2, shortestPause), longestPause)
}

// An answer is a member's reply to a round. What it excludes stays excluded, so an answer of any age is evidence.
type answer struct {
	Address string `json:"address"`
	Applied uint64 `json:"applied"`
	// Claims has, by image, those that the member holds although the record at Applied does not list them.
	Claims map[string][]claimID `json:"claims,omitempty"`
	// Unsettled are the images with an unfinished write from before the latest change of their state.
	Unsettled []string `json:"unsettled,omitempty"`
	IsSlow    bool     `json:"slow,omitempty"`
}

// A peer is a member, and its latest answer.
type peer struct {
	memberEntry
	answer answer
	asked  Stamp // when that round began

	missed      int // rounds since
	silentSince time.Duration
	overdue     bool
}

// Answer replies to a round whose sender knows the record up to seq. It returns nil to stay silent.
func (m *Member) Answer(seq uint64) []byte {
	if m.known() < seq && m.refresh() != nil {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.lost != nil {
		return nil
	}
	a := answer{Address: m.address, Applied: m.seq, Claims: map[string][]claimID{}}
	for id, image := range m.images {
		if held := image.releaseClaimsLocked(); len(held) > 0 {
			a.Claims[id] = held
		}
		if image.isUnsettledLocked() {
			a.Unsettled = append(a.Unsettled, id)
		}
		a.IsSlow = a.IsSlow || image.getDrainTimeLocked() > slowDrainTime
	}
	text, _ := json.Marshal(a) // It has only strings and numbers.
	return text
}

// Round asks every member for its answer, and expels those that matter and are overdue.
func (m *Member) Round() error {
	if err := m.ask(); err != nil {
		return err
	}
	return m.act()
}

// shareRound is for a caller that polls the answers. It returns at once while another such caller makes a round,
// since each round holds a thread.
func (m *Member) shareRound() error {
	if !m.isSharingRound.CompareAndSwap(false, true) {
		return m.Lost(false)
	}
	defer m.isSharingRound.Store(false)
	return m.Round()
}

func (m *Member) ask() error {
	m.mu.Lock()
	began, startTime, seq, lost := NewStamp(), m.cluster.Now(), m.seq, m.lost
	m.mu.Unlock()
	if lost != nil {
		return lost
	}
	replies, err := m.cluster.Notify(seq)
	if err != nil {
		return fmt.Errorf("asking the other gateways: %w", err)
	}
	answers := map[string]*answer{}
	for _, reply := range replies {
		if a := new(answer); json.Unmarshal(reply, a) == nil {
			answers[a.Address] = a
		}
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	m.lastRound = m.cluster.Now()
	for _, a := range answers {
		m.behind = m.behind || a.Applied > m.seq
	}
	for _, e := range m.members {
		switch p, a := m.peers[e.ID], answers[e.Address]; {
		case began < p.asked || e.ID > seq: // Another round has overtaken this one, or p came after it.
		case a != nil:
			*p = peer{memberEntry: e, answer: *a, asked: began}
		case answers[m.address] != nil: // One that cannot hear itself accuses nobody.
			m.behind = true // It may have left, which only the record shows.
			if p.missed++; p.missed == 1 {
				p.silentSince = startTime
			}
			// It takes several rounds, since this member may itself have been frozen in one.
			p.overdue = p.missed > 2 && m.lastRound-p.silentSince >= expelAfter
		}
	}
	return nil
}

// act expels only those that share an image with this member.
func (m *Member) act() error {
	m.mu.Lock()
	behind := m.behind
	m.behind = false
	if m.mu.Unlock(); behind {
		if err := m.refresh(); err != nil {
			return err
		}
	}
	m.mu.Lock()
	overdue := slices.DeleteFunc(slices.Clone(m.members), func(e memberEntry) bool {
		p := m.peers[e.ID]
		return !p.overdue || m.lost != nil || !m.sharesWithLocked(p)
	})
	for _, e := range overdue {
		m.peers[e.ID].overdue = false // If this fails, the next round tries again.
	}
	m.mu.Unlock()
	for _, e := range overdue {
		m.warn(fmt.Errorf("expelling %v, which has not answered for %v", e.Info, expelAfter))
		if err := m.expel(e.Address); err != nil {
			m.warn(err)
		}
	}
	return nil
}

func (m *Member) sharesWithLocked(p *peer) bool {
	for _, image := range m.images {
		if slices.Contains(image.others, p) {
			return true
		}
	}
	return false
}
