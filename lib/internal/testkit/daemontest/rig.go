// Package daemontest runs a target inside a test, on disks that the test can
// hold and inspect, or as a process of its own.
package daemontest

import (
	"encoding/binary"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"
	"time"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/daemon"
	"rdmastor/internal/server/gate"
	"rdmastor/internal/server/lunhistory"
	"rdmastor/internal/server/saveconfig"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/session"
	"rdmastor/internal/store"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

// A rig's two disks.
const (
	SlowLUN, RAMLUN = 0, 1
	DiskSize        = 32 << 20
)

// A Rig is a server on loopback with a store that can be held, and a RAM disk.
type Rig struct {
	testing.TB
	Config *config.Config
	Addr   netip.AddrPort
	Host   *session.Host
	Server daemon.Server
	Slow   *storetest.Store
	RAM    store.Store
	units  session.Units
}

// Must fails the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// New adds the disks and the address to options, applies changes to the
// configuration that results, and serves it until the test ends. A disk in
// options takes the RAM disk's place.
func New(t testing.TB, options config.Options, start daemon.StartFunc, changes ...func(*config.Config)) *Rig {
	t.Helper()
	options.Disks, options.Listen = append(append([]string{"null:32M"}, options.Disks...), "ram:32M")[:2], []string{"127.0.0.1:0"}
	cfg, problems := saveconfig.Load(options)
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	for _, change := range changes {
		change(cfg)
	}
	r := &Rig{TB: t, Config: cfg, Slow: storetest.New(DiskSize)}
	second, info, err := store.Open(cfg.Stores[RAMLUN].Spec())
	Must(t, err)
	r.RAM = second
	r.units = session.Units{
		cfg.Stores[SlowLUN]: {Unit: scsi.NewUnit(r.Slow, scsi.UnitConfig{WriteBack: true}), Disk: lunhistory.Disk{WWID: "slow"}},
		cfg.Stores[RAMLUN]:  {Unit: scsi.NewUnit(r.RAM, scsi.UnitConfig{WriteBack: info.WriteBack}), Disk: lunhistory.Disk{WWID: "ram"}},
	}
	r.Host = session.NewHost(slog.New(slog.DiscardHandler), gate.Limits{Anonymous: gate.DefaultAnonymous, LoggedIn: gate.DefaultLoggedIn, Buffers: 2 << 30})
	r.Host.Offer(r.units)
	r.Server, err = start(cfg, r.Host)
	Must(t, err)
	t.Cleanup(func() {
		r.Server.Close()
		for _, unit := range r.units {
			Must(t, unit.Close())
		}
	})
	r.Addr = r.Server.Addrs()[0]
	return r
}

// Stored reads a LUN behind the target's back.
func (r *Rig) Stored(lun uint16, offset, length int) []byte {
	if lun == SlowLUN {
		return r.Slow.Bytes(offset, length)
	}
	data := make([]byte, length)
	Must(r, r.RAM.Read(data, int64(offset)))
	return data
}

// Commands counts those that the disks have answered.
func (r *Rig) Commands() (count uint64) {
	for _, unit := range r.units {
		count += unit.Counts().Commands
	}
	return count
}

// Eventually waits until something holds.
func (r *Rig) Eventually(what string, holds func() bool) {
	r.Helper()
	for deadline := time.Now().Add(storetest.Patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatalf("waited in vain for %s; the reports are %+v", what, r.Host.Reports())
		}
	}
}

// AwaitReport waits for a refusal or a drop whose cause has these words.
func (r *Rig) AwaitReport(words string) {
	r.Helper()
	r.Eventually("a report of "+words, func() bool {
		for _, report := range r.Host.Reports() {
			if strings.Contains(report.Cause, words) {
				return true
			}
		}
		return false
	})
}

// Noise returns n bytes that depend only on seed.
func Noise(seed byte, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// BlockCDB is a 16-byte READ or WRITE of a range of bytes.
func BlockCDB(opcode wire.Opcode, offset, length int) (cdb [16]byte) {
	cdb[0] = byte(opcode)
	binary.BigEndian.PutUint64(cdb[2:], uint64(offset/512))
	binary.BigEndian.PutUint32(cdb[10:], uint32(length/512))
	return cdb
}

// Impatient gives a host the shortest time-outs that it can tell apart.
func Impatient(host *session.Host) {
	host.Timeouts = config.Timeouts{Ping: time.Second, Answer: 2 * time.Second, DataOut: time.Hour}
}

// AwaitNothingHeld waits until no session is listed and no buffer is in use.
func (r *Rig) AwaitNothingHeld() {
	r.Helper()
	r.Eventually("every session and buffer to go", func() bool { return len(r.Host.Sessions()) == 0 && r.Host.Gate.Buffers() == 0 })
}
