package soak

import (
	"slices"
	"time"

	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

// turn is the longest that a rig waits before it looks up.
const turn = 10 * time.Millisecond

// connect logs in over a new cable, which prepare may damage first.
func (r *rig) connect(prepare func(*cable)) (err error) {
	next, addr := newCable(r, r.daemon.Addr)
	r.cable, r.cables = next, append(slices.DeleteFunc(r.cables, (*cable).isGone), next)
	prepare(next)
	if r.transport == SRP {
		r.client, err = dialSRP(addr, r.memory)
	} else {
		r.client, err = dialISCSI(addr, r.transport == ISER)
	}
	r.answeredAt, r.longestGap = time.Now(), 0
	return err
}

// disconnect gives up the session, if there is one, and its commands.
func (r *rig) disconnect() {
	if r.client != nil {
		r.client.close()
	}
	for _, c := range r.inFlight {
		if c != nil && c.opcode == wire.Write16 {
			r.unanswered = append(r.unanswered, c.extent)
			r.counts["writes left in doubt"]++
		}
	}
	r.client, r.inFlight = nil, [depth]*command{}
}

// start reports false if c must wait for a slot, or for a command that it overlaps.
func (r *rig) start(c command) bool {
	c.slot = slices.Index(r.inFlight[:], nil)
	if c.slot < 0 || slices.ContainsFunc(r.inFlight[:], func(other *command) bool { return other != nil && other.overlaps(c.extent) }) {
		return false
	}
	c.data = r.memory[c.slot*slotSize:][:c.count*blockSize]
	switch c.opcode {
	case wire.Write16:
		c.version = r.ledger.issue(c.first, c.data)
	case wire.Read16:
		for at := 0; at < len(c.data); at += blockSize {
			c.data[at+blockSize-1]++ // what was left here must not pass for the answer
		}
	default:
		c.snapshot = r.ledger.snapshot()
	}
	r.inFlight[c.slot] = &c
	r.client.submit(&c)
	return true
}

// anyCommand is a small write as a rule.
func (r *rig) anyCommand() command {
	c := command{opcode: wire.Write16}
	c.count = 1 + r.commands.IntN([]int{8, 8, 16, 16, 16, 64, 256, maxBlocks}[r.commands.IntN(8)])
	c.first = r.commands.IntN(diskBlocks - c.count + 1)
	switch roll := r.commands.IntN(40); {
	case roll == 0:
		return command{opcode: wire.SynchronizeCache16}
	case roll < 4:
		c.fua = true
	case roll < 12:
		c.opcode = wire.Read16
	}
	return c
}

// exchange takes the answers that come within a turn. An error has ended the session.
func (r *rig) exchange() error {
	answered, err := r.client.wait(turn)
	gap := time.Since(r.answeredAt)
	if r.longestGap = max(r.longestGap, gap); len(answered) > 0 {
		r.answeredAt = time.Now()
	} else if gap > storetest.Patience {
		r.Fatalf("no command has been answered for %v", gap)
	}
	for _, c := range answered {
		r.inFlight[c.slot] = nil
		r.answers++
		r.record(c)
	}
	if err != nil {
		r.disconnect()
	}
	return err
}

func (r *rig) record(c *command) {
	switch {
	case c.err != nil && !r.storeFails:
		r.Fatalf("command %#x for blocks %v failed: %v", uint8(c.opcode), c.extent, c.err)
	case c.err != nil:
		r.counts["commands that a store error failed"]++
	case c.opcode == wire.Write16:
		r.ledger.acknowledge(c.first, c.count, c.version, c.fua)
		r.counts["writes acknowledged"]++
	case c.opcode == wire.Read16:
		r.must(r.ledger.check(c.first, c.data))
		r.counts["blocks verified"] += c.count
	default:
		r.ledger.flushed(c.snapshot)
		r.counts["flushes acknowledged"]++
	}
}

// loadUntil keeps the session busy, and leaves it so.
func (r *rig) loadUntil(done func() bool) error {
	for !done() {
		for range depth {
			r.start(r.anyCommand())
		}
		if err := r.exchange(); err != nil {
			return err
		}
	}
	return nil
}

// load goes on for some dozens of commands.
func (r *rig) load() error {
	enough := r.answers + 10 + r.random.IntN(60)
	return r.loadUntil(func() bool { return r.answers >= enough })
}

// loadUntilLost is for a session that must end.
func (r *rig) loadUntilLost() {
	if r.loadUntil(after(storetest.Patience)) == nil {
		r.Fatal("the session has outlived its connection")
	}
}

func after(d time.Duration) (passed func() bool) {
	end := time.Now().Add(d)
	return func() bool { return time.Now().After(end) }
}

// perform runs a command on each extent, and waits for all that is in flight.
func (r *rig) perform(opcode wire.Opcode, extents ...extent) error {
	for len(extents) > 0 || r.inFlight != [depth]*command{} {
		if len(extents) > 0 && r.start(command{opcode: opcode, extent: extents[0]}) {
			extents = extents[1:]
		} else if err := r.exchange(); err != nil {
			return err
		}
	}
	return nil
}

func (r *rig) drain() error { return r.perform(wire.Read16) }

// resume logs in again, if need be, and puts newer data where writes were left
// in doubt: none of those may land on it.
func (r *rig) resume() error {
	r.ensureSession()
	extents := r.unanswered
	r.unanswered = nil
	return r.perform(wire.Write16, extents...)
}

func (r *rig) ensureSession() {
	if r.client == nil {
		r.must(r.connect(func(*cable) {}))
	}
}

// verify reads the whole disk.
func (r *rig) verify() error {
	r.ensureSession()
	r.unanswered = nil
	var extents []extent
	for first := 0; first < diskBlocks; first += maxBlocks {
		extents = append(extents, extent{first, maxBlocks})
	}
	return r.perform(wire.Read16, extents...)
}
