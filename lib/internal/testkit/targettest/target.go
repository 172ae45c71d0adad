// Package targettest is a small, strict target for testing initiators. It
// follows RFC 7143 and RFC 7145, shares no logic with iserd, runs one command
// at a time, and fails the test when the initiator breaks a rule.
package targettest

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"rdmastor/pdu/scsi"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

// Name is the target's name.
const Name = "iqn.2026-01.test:mock"

// Config shapes a Target. The zero value is a plain TCP one.
type Config struct {
	ISER bool
	// LinuxAddressing takes a write's address to be that of its first solicited
	// byte, and not of its first byte.
	LinuxAddressing bool
	// Disk is LUN 0's first contents.
	Disk      []byte
	BlockSize int
	// MaxBlocks goes in the Block Limits page, and is enforced.
	MaxBlocks int
	// Window is the size of the command window.
	Window uint32
	// Answers replaces the answer to keys, which is otherwise the offer.
	Answers map[string]string
	// SendTargets is the answer to discovery.
	SendTargets []byte
	// Intercept sees each request first, and reports whether it has dealt with it.
	Intercept func(c *Conn, request PDU) bool
}

// A Target listens on loopback until its test ends.
type Target struct {
	Addr   string
	config Config
	t      testing.TB

	mu      sync.Mutex
	disk    []byte
	history []scsi.Opcode
}

// Start starts a target.
func Start(t testing.TB, config Config) *Target {
	t.Helper()
	config.BlockSize, config.Window = cmp.Or(config.BlockSize, 512), cmp.Or(config.Window, 64)
	target := &Target{config: config, t: t, disk: slices.Clone(config.Disk)}
	if target.disk == nil {
		target.disk = make([]byte, 1<<20)
	}
	accept, stop := target.listen()
	var serving sync.WaitGroup
	var links []link
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for l, err := accept(); err == nil; l, err = accept() {
			links = append(links, l)
			serving.Go((&Conn{target: target, link: l, keys: map[string]string{}}).serve)
		}
	}()
	t.Cleanup(func() {
		_ = stop()
		<-stopped
		for _, l := range links {
			l.close()
		}
		serving.Wait()
	})
	return target
}

func (t *Target) listen() (accept func() (link, error), stop func() error) {
	loopback := netip.MustParseAddrPort("127.0.0.1:0")
	if t.config.ISER {
		listener, err := iwarp.Provider{}.Listen(verbs.Addr{IP: loopback})
		if err != nil {
			t.t.Fatal(err)
		}
		t.Addr = listener.Addr().String()
		return func() (link, error) { return acceptISER(listener) }, listener.Close
	}
	listener, err := net.Listen("tcp", loopback.String())
	if err != nil {
		t.t.Fatal(err)
	}
	t.Addr = listener.Addr().String()
	return func() (link, error) {
		socket, err := listener.Accept()
		return tcpLink{socket}, err
	}, listener.Close
}

// Portal returns the URL for discovery.
func (t *Target) Portal() string {
	if t.config.ISER {
		return "iser://" + t.Addr
	}
	return "iscsi://" + t.Addr
}

// URL names LUN 0.
func (t *Target) URL() string { return fmt.Sprintf("%s/%s/0", t.Portal(), Name) }

// Disk returns a copy of LUN 0.
func (t *Target) Disk() []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.disk)
}

// History lists the commands that have run, in order.
func (t *Target) History() []scsi.Opcode {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.history)
}
