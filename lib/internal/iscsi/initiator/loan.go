package initiator

import (
	"fmt"

	"rdmastor/verbs"
)

// A loan is memory that stays registered for many commands, all reads or all writes.
type loan struct {
	memory []byte
	write  bool
	region verbs.Region
}

func targetAccess(write bool) verbs.Access {
	if write {
		return verbs.RemoteRead | verbs.RelaxedOrder
	}
	return verbs.RemoteWrite | verbs.RelaxedOrder
}

// Lend spares the writes, or else the reads, whose data are slices of memory a
// registration each. An iSER target can reach all of memory until reclaim, so it
// is for data that nobody relies on. There is one loan at a time.
func (s *Session) Lend(memory []byte, write bool) (reclaim func(), err error) {
	t, ok := s.transport.(*iserTransport)
	if !ok {
		return func() {}, nil
	}
	region, err := t.conn.Register(memory, targetAccess(write))
	if err != nil {
		return nil, fmt.Errorf("registering %d bytes for RDMA: %w", len(memory), err)
	}
	t.loan = loan{memory, write, region}
	return func() {
		t.loan = loan{}
		if err := t.conn.Deregister(region); err != nil {
			_ = s.fail(s.lost(err)) // which ends the target's access too
		}
	}, nil
}

// find returns where c's data, which is not empty, lies in the loan.
func (l *loan) find(c *Command) (region verbs.Region, found bool) {
	offset := cap(l.memory) - cap(c.Data)
	if c.Write != l.write || offset < 0 || offset+len(c.Data) > len(l.memory) || &l.memory[offset] != &c.Data[0] {
		return region, false
	}
	region = l.region
	region.Addr += uint64(offset)
	return region, true
}
