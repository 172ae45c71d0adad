package scsi_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"rdmastor/internal/server/reservation"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

const (
	register, reserve, release, clearAll, preempt, preemptAndAbort = 0, 1, 2, 3, 4, 5

	ready, readKeys, readReservation = "00", "5e 00 0000000000 ffff", "5e 01 0000000000 ffff"
)

func reserveOut(action, kind, key, actionKey byte) (cdb string, list []byte) {
	list = make([]byte, 24)
	list[7], list[15] = key, actionKey
	return fmt.Sprintf("5f %02x %02x 0000 00000018", action, kind), list
}

func expectOut[Want wire.Status | wire.SenseCode](h *host, want Want, action, kind, key, actionKey byte) {
	h.Helper()
	cdb, list := reserveOut(action, kind, key, actionKey)
	expect(h, want, cdb, list)
}

// cluster gives hosts a and b the keys 1 and 2, and leaves c unregistered.
func cluster(t *testing.T, unit *scsi.Unit) (a, b, c *host) {
	lun := scsi.LUN{Unit: unit}
	a, b, c = newHostAt(t, "iqn.a", 1, lun), newHostAt(t, "iqn.b", 1, lun), newHostAt(t, "iqn.c", 1, lun)
	expectOut(a, wire.Good, register, 0, 0, 1)
	expectOut(b, wire.Good, register, 0, 0, 2)
	return a, b, c
}

func TestWhoMayDoWhatUnderEachType(t *testing.T) {
	// What the holder, another registrant and a stranger may do.
	for kind, want := range map[byte]string{1: "rw r- r-", 3: "rw -- --", 5: "rw rw r-", 6: "rw rw --", 7: "rw rw r-", 8: "rw rw --"} {
		a, b, c := cluster(t, newUnit(t, storetest.New(4096), scsi.UnitConfig{}))
		expectOut(a, wire.Good, reserve, kind, 1, 0)
		var got []string
		for _, h := range []*host{a, b, c} {
			mark := func(letter, cdb string, out []byte) string {
				return map[wire.Status]string{wire.Good: letter, wire.ReservationConflict: "-"}[h.run(0, cdb, out).status]
			}
			got = append(got, mark("r", readBlock, nil)+mark("w", writeBlock, block))
			expect(h, wire.Good, ready, nil)
		}
		if strings.Join(got, " ") != want {
			t.Errorf("type %d allows %v, want %s", kind, got, want)
		}
	}
}

func TestOthersAreTold(t *testing.T) {
	a, b, c := cluster(t, newUnit(t, storetest.New(4096), scsi.UnitConfig{}))
	expectOut(c, wire.ReservationConflict, reserve, 5, 0, 0)
	expectOut(a, wire.ReservationConflict, reserve, 5, 2, 0)
	expectOut(a, wire.Good, reserve, 5, 1, 0)
	expectOut(a, wire.InvalidRelease, release, 1, 1, 0)
	expectOut(a, wire.Good, release, 5, 1, 0)
	expect(b, wire.ReservationsReleased, ready, nil)

	expectOut(a, wire.Good, reserve, 1, 1, 0)
	expectOut(b, wire.ReservationConflict, preempt, 3, 2, 9)
	expectOut(b, wire.Good, preempt, 3, 2, 1)
	expect(a, wire.RegistrationsPreempted, ready, nil)
	status := "00000003 00000034 0000000000000002 00000000 01 03 00000000 0001 0000001c 45 00 0018" + ascii("iqn.b,i,0x000000000001\x00\x00")
	if got := expect(c, wire.Good, "5e 03 0000000000 ffff", nil); !bytes.Equal(got, unhex(t, status)) {
		t.Errorf("the full status is %x", got)
	}

	expectOut(a, wire.Good, register, 0, 0, 1)
	expectOut(b, wire.Good, clearAll, 0, 2, 0)
	expect(a, wire.ReservationsPreempted, ready, nil)
	expect(a, wire.Good, writeBlock, block)
	expect(c, wire.Good, ready, nil)
}

func TestPreemptAndAbortWaitsForTheVictimsWrites(t *testing.T) {
	s := storetest.New(4096)
	a, b, _ := cluster(t, newUnit(t, s, scsi.UnitConfig{}))
	expectOut(a, wire.Good, reserve, 5, 1, 0)
	hold := s.HoldWrite(t)
	a.start(0, writeBlock, block)
	hold.Await(t)
	queued := a.start(0, "2a 00 00000000 00 0002", bytes.Repeat([]byte{9}, 1024))

	cdb, list := reserveOut(preemptAndAbort, 5, 2, 1)
	fence := b.start(0, cdb, list)
	for b.run(0, readBlock, nil).status != wire.Busy {
	}
	if fence.done {
		t.Fatal("answered while the victim's write was in the store")
	}
	hold.Release()
	if b.await(fence).status != wire.Good || a.await(queued).status != wire.TaskAborted || s.Bytes(512, 1)[0] != 0 {
		t.Errorf("the fence gave %v and the victim's next write %v, or that landed", fence.status, queued.status)
	}
}

func TestReservationsOutlastTheUnitOnlyIfAskedTo(t *testing.T) {
	file := filepath.Join(t.TempDir(), "new", "dir", "disk.json")
	restart := func() (a, c *host) {
		unit := newUnit(t, storetest.New(4096), scsi.UnitConfig{})
		if err := unit.KeepReservations(&reservation.File{Path: file}); err != nil {
			t.Fatal(err)
		}
		return newHostAt(t, "iqn.a", 1, scsi.LUN{Unit: unit}), newHostAt(t, "iqn.c", 1, scsi.LUN{Unit: unit})
	}
	a, _ := restart()
	cdb, list := reserveOut(register, 0, 0, 1)
	list[20] = 1 // APTPL
	expect(a, wire.Good, cdb, list)
	expectOut(a, wire.Good, reserve, 1, 1, 0)

	a, c := restart()
	expect(c, wire.ReservationConflict, writeBlock, block)
	expect(a, wire.Good, writeBlock, block)
	expectOut(a, wire.Good, register, 0, 1, 3)

	_, c = restart()
	expect(c, wire.Good, writeBlock, block)
}

// This text must stay readable in every later release.
const savedVersion1 = `{"version": 1, "type": 3, "registrations": [{"key": "18446744073709551615", "initiator": "iqn.a",
	"isid": "000000000001", "port": "iqn.a,t,0x0001", "relative_port": 1, "protocol": 5, "holder": true}]}`

func TestSavedReservations(t *testing.T) {
	load := func(text string) (*scsi.Unit, string, error) {
		file, unit := filepath.Join(t.TempDir(), "disk.json"), newUnit(t, storetest.New(4096), scsi.UnitConfig{})
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return unit, file, unit.KeepReservations(&reservation.File{Path: file})
	}
	for words, text := range map[string]string{
		"its version is 2": `{"version": 2}`,
		"unexpected end":   savedVersion1[:60],
		"no holder":        strings.Replace(savedVersion1, "true", "false", 1),
		"no type":          strings.Replace(savedVersion1, `"type": 3,`, "", 1),
		"unknown protocol": strings.Replace(savedVersion1, `"protocol": 5`, `"protocol": 9`, 1),
		"registered twice": strings.Replace(savedVersion1, "[", `[{"key":"1","initiator":"iqn.a","isid":"000000000001","port":"iqn.a,t,0x0001","protocol":5},`, 1),
		"more than one":    strings.Replace(savedVersion1, "[", `[{"key":"1","initiator":"iqn.b","port":"p","protocol":5,"holder":true},`, 1),
		"more than 1024":   strings.Replace(savedVersion1, "[", "["+strings.Repeat("{},", 1024), 1),
		"limit of 4 MiB":   savedVersion1 + strings.Repeat(" ", 4<<20),
	} {
		if _, _, err := load(text); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v, want %q", err, words)
		}
	}

	unit, file, err := load("\ufeff" + strings.ReplaceAll(savedVersion1, "\n", "\r\n"))
	if err != nil {
		t.Fatal(err)
	}
	a := newHostAt(t, "iqn.a", 1, scsi.LUN{Unit: unit})
	want := unhex(t, "00000000 00000010 ffffffffffffffff 00000000 00 03 0000")
	if got := expect(a, wire.Good, readReservation, nil); !bytes.Equal(got, want) {
		t.Errorf("the reservation is %x", got)
	}

	// A change that cannot be saved is not made.
	if err := errors.Join(os.Remove(file), os.MkdirAll(file+"/in-the-way", 0o700)); err != nil {
		t.Fatal(err)
	}
	cdb, list := reserveOut(release, 3, 0, 0)
	copy(list, want[8:16])
	expect(a, wire.InternalTargetFailure, cdb, list)
	if got := expect(a, wire.Good, readReservation, nil); !bytes.Equal(got, want) {
		t.Errorf("the reservation is then %x", got)
	}
}

func TestReserve6EndsWithItsNexusOrAReset(t *testing.T) {
	lun := scsi.LUN{Unit: newUnit(t, storetest.New(4096), scsi.UnitConfig{})}
	a, b, c := newHostAt(t, "iqn.a", 1, lun), newHostAt(t, "iqn.b", 1, lun), newHostAt(t, "iqn.c", 1, lun)
	expect(a, wire.Good, "16", nil)
	expect(b, wire.Good, "17", nil)
	expect(b, wire.ReservationConflict, ready, nil)
	expect(b, wire.ReservationConflict, readKeys, nil)
	a.nexus.Close()
	expect(b, wire.Good, "16", nil)
	reset := &outcome{}
	c.queue.ResetAll(func() { reset.done = true })
	c.await(reset)
	expect(c, wire.DeviceResetOccurred, ready, nil)
	expect(c, wire.Good, writeBlock, block)
}
