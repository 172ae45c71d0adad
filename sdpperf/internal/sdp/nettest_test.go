package sdp

import (
	"net"
	"testing"

	"golang.org/x/net/nettest"
)

func TestNetConn(t *testing.T) {
	// The suite's writes are short, so the default threshold would mean buffer copy.
	for name, cfg := range map[string]Config{"bcopy": bcopy, "zcopy": {ZcopyThreshold: 1}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, cfg)
			t.Log("provider", r.provider.Name())
			nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
				a, b, err := r.connect()
				return a, b, func() {
					_ = a.Close()
					_ = b.Close()
				}, err
			})
		})
	}
}
