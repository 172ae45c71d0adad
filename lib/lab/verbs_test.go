package lab_test

import (
	"strings"
	"testing"

	"rdmastor/lab"
)

// TestRdmacoreProvider runs that package's tests where they have a device: the
// conformance suite, stock rping, and the deletion of the device in use.
func TestRdmacoreProvider(t *testing.T) {
	for _, c := range []struct {
		kind lab.Kind
		lab  func(*testing.T) *lab.Lab
	}{{lab.RXE, rxeLab}, {lab.SIW, siwLab}} {
		t.Run(string(c.kind), func(t *testing.T) {
			if c.kind == lab.SIW && !lab.Full() {
				t.Skip("make test-full runs it")
			}
			l := c.lab(t)
			// A failure may leave the shared guest without its device.
			t.Cleanup(func() {
				l.Guest.Run(t, `[[ -e /sys/class/infiniband/${1}0 ]] || rdma link add "${1}0" type "$1" netdev eth0`, string(c.kind))
			})
			out := l.Guest.Run(t,
				`RDMASTOR_TEST_RDMA_ADDR=$2 RDMASTOR_TEST_SCRATCH_LINK="${3}0 type $3 netdev eth0" exec "$1" -test.v -test.timeout 200s`,
				l.BuildTest(t, "rdmastor/verbs/rdmacore"), lab.GuestIP, string(c.kind))
			if !strings.Contains(out, "--- PASS: TestConformance ") || strings.Contains(out, "--- SKIP") {
				t.Errorf("not every test ran:\n%s", out)
			}
		})
	}
}
