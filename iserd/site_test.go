package main

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/net/rdma"
	"rdmastor/internal/testkit/daemontest"
	wire "rdmastor/pdu/scsi"
)

// A site is a configuration file that a test edits, and the daemon that serves it.
type site struct {
	served
	dir, program string
	objects      []object
	// before are further targets, in front of the one that has the objects.
	before []string
	hosts  []string // that have ACLs
}

// An object is a storage object of 1 MiB, and its LUN.
type object struct {
	lun          int
	plugin, name string
	more         string // members, each after a comma
}

// randomWWN keeps tests apart, since one process at a time may serve a WWID.
func randomWWN() string {
	var b [12]byte
	_, _ = rand.Read(b[:])
	return fmt.Sprintf(`,"wwn":%q`, hex.EncodeToString(b[:]))
}

func fileObject(lun int, name, path string) object {
	return object{lun, "fileio", name, fmt.Sprintf(`,"dev":%q`, path) + randomWWN()}
}

func newSite(t *testing.T, objects ...object) *site {
	t.Parallel()
	return &site{served: served{t: t}, dir: t.TempDir(), program: "iserd", objects: objects, hosts: []string{"a", "b"}}
}

func (s *site) file() string { return s.dir + "/config.json" }

func (s *site) text() string {
	var objects, luns, mapped, acls []string
	for _, o := range s.objects {
		objects = append(objects, fmt.Sprintf(`{"plugin":%q,"name":%q,"size":%d%s}`, o.plugin, o.name, mib, o.more))
		luns = append(luns, fmt.Sprintf(`{"index":%d,"storage_object":"/backstores/%s/%s"}`, o.lun, o.plugin, o.name))
		mapped = append(mapped, fmt.Sprintf(`{"index":%d,"tpg_lun":%[1]d}`, o.lun))
	}
	for _, host := range s.hosts {
		acls = append(acls, fmt.Sprintf(`{"node_wwn":"iqn.2026-01.test:%s","mapped_luns":[%s]}`, host, strings.Join(mapped, ",")))
	}
	var targets string
	for _, name := range s.before {
		targets += fmt.Sprintf(`{"fabric":"iscsi","wwn":"iqn.2026-01.test:%s","tpgs":[{}]},`, name)
	}
	return fmt.Sprintf(`{"storage_objects":[%s],"targets":[%s{"fabric":"iscsi","wwn":%q,"tpgs":[
		{"attributes":{"authentication":0},"luns":[%s],"node_acls":[%s]}]}]}`,
		strings.Join(objects, ","), targets, targetName, strings.Join(luns, ","), strings.Join(acls, ","))
}

// save writes the file, with each pair of texts replaced.
func (s *site) save(replacements ...string) *site {
	must(s.t, os.WriteFile(s.file(), []byte(strings.NewReplacer(replacements...).Replace(s.text())), 0o600))
	return s
}

func (s *site) start(flags ...string) *site {
	s.t.Helper()
	s.Process = daemontest.Start(s.t, s.dir, exec.Command(s.program, append(flags, "--config", s.file())...))
	return s
}

// run gives the daemon a command, which must end with a status and say all the texts.
func (s served) run(command string, status int, texts ...string) string {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, "iserd", append(strings.Fields(command), "--state-dir", s.StateDir)...)
	out, _ := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != status || slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(string(out), text) }) {
		s.t.Fatalf("%s: %v, want status %d and %q:\n%s\nthe log ends\n%s", command, cmd.ProcessState, status, texts, out, s.Log())
	}
	return string(out)
}

// A host is a session whose I_T nexus is the same at every login.
type host struct {
	*initiator.Session
	t *testing.T
}

func (s served) tryHost(name string) (host, error) {
	session, err := initiator.Dial(
		initiator.URL{Portal: initiator.Portal{Host: s.Addr.Addr().String(), Port: s.Addr.Port()}, Target: targetName},
		initiator.Options{InitiatorName: "iqn.2026-01.test:" + name, ISID: [6]byte{0x80, 5: 1}, Depth: 32, RDMA: rdma.IWARP, Timeout: patience})
	if err == nil {
		s.t.Cleanup(session.Close)
	}
	return host{session, s.t}, err
}

func (s served) host(name string) host {
	s.t.Helper()
	h, err := s.tryHost(name)
	must(s.t, err)
	return h
}

func (h host) write(lun int, seed byte) error {
	return h.Do(transfer(wire.Write16, lun, 0, daemontest.Noise(seed, 4096)))
}

// holds reports whether a LUN has what write gave it.
func (h host) holds(lun int, seed byte) bool {
	h.t.Helper()
	data := make([]byte, 4096)
	must(h.t, h.Do(transfer(wire.Read16, lun, 0, data)))
	return slices.Equal(data, daemontest.Noise(seed, 4096))
}

func (h host) ask(lun int, cdb [16]byte) string {
	h.t.Helper()
	data := make([]byte, 512)
	must(h.t, h.Do(&initiator.Command{LUN: uint16(lun), CDB: cdb, Data: data, AllowShort: true}))
	return strings.TrimRight(hex.EncodeToString(data), "0")
}

// identity has the WWID and the relative port ID.
func (h host) identity(lun int) string { return h.ask(lun, [16]byte{byte(wire.Inquiry), 1, 0x83, 2}) }

// reservations has the generation too.
func (h host) reservations(lun int) string {
	const fullStatus = 3
	return h.ask(lun, [16]byte{byte(wire.PersistentReserveIn), fullStatus, 7: 2})
}

// fence lets only this host write, without APTPL.
func (h host) fence(lun int, key uint64) {
	h.t.Helper()
	const registerAndIgnore, reserve, writeExclusive = 6, 1, 1
	for _, action := range []byte{registerAndIgnore, reserve} {
		list := append(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, key), key), make([]byte, 8)...)
		cdb := [16]byte{byte(wire.PersistentReserveOut), action, writeExclusive, 8: 24}
		must(h.t, h.Do(&initiator.Command{LUN: uint16(lun), CDB: cdb, Data: list, Write: true}))
	}
}

func isConflict(err error) bool {
	failed, ok := errors.AsType[*initiator.StatusError](err)
	return ok && failed.Status == wire.ReservationConflict
}

func (h host) isToldOfLoss(lun int) bool { return h.attention(lun) == wire.PowerOnOrReset }

// attention takes a pending one.
func (h host) attention(lun int) wire.SenseCode {
	data := make([]byte, 18)
	must(h.t, h.Do(&initiator.Command{LUN: uint16(lun), CDB: [16]byte{byte(wire.RequestSense), 4: 18}, Data: data, AllowShort: true}))
	sense, _ := wire.ParseSense(data)
	return sense.Code
}

func expect(t *testing.T, holds bool, otherwise string) {
	t.Helper()
	if !holds {
		t.Fatal(otherwise)
	}
}
