package iwarp

import (
	"net/netip"
	"testing"

	"go.uber.org/goleak"

	"rdmastor/verbs"
	"rdmastor/verbs/internal/conformance"
)

var loopback = verbs.Addr{IP: netip.MustParseAddrPort("127.0.0.1:0")}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestConformance(t *testing.T) {
	t.Run("plain", func(t *testing.T) { conformance.Run(t, Provider{}, loopback) })
	t.Run("crc", func(t *testing.T) { conformance.Run(t, Provider{CRC: true}, loopback) })
}
