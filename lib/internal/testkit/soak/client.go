package soak

import (
	"net/netip"
	"time"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/net/rdma"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

const (
	depth     = 8
	abandoned = 2 * otherLUNs // writes in one fault
	maxBlocks = 1024          // of one command
	slotSize  = maxBlocks * blockSize
)

// A command is a READ, a WRITE or a SYNCHRONIZE CACHE.
type command struct {
	opcode wire.Opcode
	extent
	fua bool
	// slot is the command's tag, and says where in the rig's memory data is.
	slot int
	data []byte

	version  version   // of a write
	snapshot []version // of a flush
	err      error     // the target's answer
}

// An extent is in blocks.
type extent struct{ first, count int }

func (e extent) overlaps(other extent) bool {
	return e.first < other.first+other.count && other.first < e.first+e.count
}

func (c *command) cdb() [16]byte {
	cdb := daemontest.BlockCDB(c.opcode, c.first*blockSize, c.count*blockSize)
	if c.fua {
		cdb[1] = 0x08
	}
	return cdb
}

// A client is a session. Each one replaces the one before, as an initiator's does
// when it recovers. It repeats commands that meet BUSY or a unit attention.
type client interface {
	submit(*command)
	// abandon sends a write whose answer does not count.
	abandon(lun uint16, block int)
	// wait sends, and returns what has been answered: perhaps nothing, at the latest after limit.
	wait(limit time.Duration) ([]*command, error)
	close()
}

const iscsiTarget, iscsiInitiator = "iqn.2026-01.test:soak", "iqn.2026-01.test:host"

type iscsiClient struct {
	session  *initiator.Session
	commands [depth]*command
}

func dialISCSI(addr netip.AddrPort, iser bool) (client, error) {
	session, err := initiator.Dial(
		initiator.URL{ISER: iser, Portal: initiator.Portal{Host: addr.Addr().String(), Port: addr.Port()}, Target: iscsiTarget},
		initiator.Options{InitiatorName: iscsiInitiator, ISID: [6]byte{0x80, 5: 1}, Depth: depth + abandoned, RDMA: rdma.IWARP, Timeout: storetest.Patience})
	if err != nil {
		return nil, err
	}
	return &iscsiClient{session: session}, nil
}

func (i *iscsiClient) submit(c *command) {
	i.commands[c.slot] = c
	i.session.Submit(&initiator.Command{CDB: c.cdb(), Data: c.data, Write: c.opcode == wire.Write16, ID: c.slot})
}

func (i *iscsiClient) abandon(lun uint16, block int) {
	cdb := daemontest.BlockCDB(wire.Write16, block*blockSize, blockSize)
	i.session.Submit(&initiator.Command{LUN: lun, CDB: cdb, Data: make([]byte, blockSize), Write: true, ID: depth})
}

func (i *iscsiClient) wait(limit time.Duration) (answered []*command, err error) {
	defer time.AfterFunc(limit, i.session.Wake).Stop()
	finished, err := i.session.Wait()
	for _, done := range finished {
		if done.ID < depth {
			c := i.commands[done.ID]
			c.err, answered = done.Err, append(answered, c)
		}
	}
	return answered, err
}

func (i *iscsiClient) close() { i.session.Close() }
