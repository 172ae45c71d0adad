package srptarget_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"testing"

	"rdmastor/internal/server/config"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/srpclient"
	"rdmastor/pdu/srp"
)

func TestDiskWithoutAllowRefusesOtherUsers(t *testing.T) {
	const daemonUID, otherUID = 1234, 65534
	r := newRig(t, func(c *config.Config) { c.AllowedUIDs = append(c.AllowedUIDs, daemonUID) })
	for _, uid := range []int{0, daemonUID} {
		daemontest.RunAsUser(t, uid, func() { r.login() })
	}
	var err error
	daemontest.RunAsUser(t, otherUID, func() { _, err = r.dial() })
	if _, ok := errors.AsType[*srpclient.RejectedError](err); !ok {
		t.Fatalf("uid %d: got %v, expected a rejection", otherUID, err)
	}
	r.AwaitReport("uid 65534 is neither root nor the daemon's user; add --allow 127.0.0.1")
}

func TestNameSharedByIWARPHostsIsRefused(t *testing.T) {
	dialWithoutGUID := func(r *rig, extension uint64) error {
		_, err := r.dial(func(login *srp.LoginRequest) {
			clear(login.Initiator[:])
			binary.BigEndian.PutUint64(login.Initiator[:], extension)
		})
		return err
	}
	const zeroName = "ib.00000000000000000000000000000000"
	r := newRig(t, onlyFor(zeroName), func(c *config.Config) {
		for _, tpg := range c.TPGs() {
			tpg.Networks = nil
		}
	})
	loginLineExtension := 4<<48 | uint64(r.Addr.Port())<<32 | 0x7f000001
	for _, extension := range []uint64{0, loginLineExtension} {
		if _, ok := errors.AsType[*srpclient.RejectedError](dialWithoutGUID(r, extension)); !ok {
			t.Fatalf("initiator_ext=%016x was not rejected", extension)
		}
		r.AwaitReport(fmt.Sprintf("every iWARP host has the name ib.%016x0000000000000000", extension))
	}
	// The rig's TPG is restricted to the loopback networks, which identifies the host.
	must(t, dialWithoutGUID(newRig(t, onlyFor(zeroName)), 0))
}
