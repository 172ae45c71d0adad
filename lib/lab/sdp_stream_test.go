package lab_test

import (
	"strings"
	"testing"

	"rdmastor/lab"
)

// TestSDPStream runs the stream's own tests on rdma-core, x/net's suite for a
// net.Conn among them.
func TestSDPStream(t *testing.T) {
	for _, c := range []struct {
		kind lab.Kind
		lab  func(*testing.T) *lab.Lab
	}{{lab.RXE, rxeLab}, {lab.SIW, siwLab}} {
		t.Run(string(c.kind), func(t *testing.T) {
			if c.kind == lab.SIW && !lab.Full() {
				t.Skip("make test-full runs it")
			}
			// These make thousands of registrations, which are slow under emulation.
			skip := "TestNetConn/zcopy/BasicIO|TestNetConn/zcopy/PingPong|TestNetConn/zcopy/Racy"
			if lab.Full() {
				skip = ""
			}
			l := c.lab(t)
			out := l.Guest.Run(t,
				`RDMASTOR_TEST_RDMA_ADDR=$2 exec "$1" -test.v -test.short -test.timeout 230s -test.run "$3" -test.skip "$4"`,
				l.BuildTest(t, "rdmastor/sdpperf/internal/sdp"), lab.GuestIP,
				"NetConn|Sizes|Interrupted|RandomTraffic|Outlives|Close|Abort", skip)
			t.Log(out)
			for _, want := range []string{"provider rdmacore", "--- PASS: TestNetConn "} {
				if !strings.Contains(out, want) {
					t.Errorf("the output lacks %q:\n%s", want, out)
				}
			}
		})
	}
}
