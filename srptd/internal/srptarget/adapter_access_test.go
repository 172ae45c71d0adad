package srptarget

import (
	"encoding/hex"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"rdmastor/internal/net/portal"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/saveconfig"
	"rdmastor/internal/server/session"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/verbs"
)

// The source address of an adapter's request is only the peer's claim.
func TestDiskWithoutAllowRefusesAdapterLogins(t *testing.T) {
	cfg, problems := saveconfig.Load(config.Options{Fabric: config.SRPT, Disks: []string{"null:1M"}, GUID: "0000000000000102"})
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	const portIDs = "000000000000000000000000000000aa" + "00000000000001020000000000000102"
	loopback := verbs.Addr{IP: netip.MustParseAddrPort("127.0.0.1:5555")}
	for name, test := range map[string]struct {
		address  verbs.Addr
		loginHex string
	}{
		"native InfiniBand": {verbs.Addr{}, "0000000000000000" + "1122334455667788" + "0000204400000000" + "0006000000000000" + portIDs},
		"loopback address":  {loopback, "1122334455667788" + "0006000000002044" + portIDs + "0000000000000000"},
	} {
		t.Run(name, func(t *testing.T) {
			login, err := hex.DecodeString(test.loginHex)
			daemontest.Must(t, err)
			request := &ibRequest{peer: verbs.Peer{PrivateData: login, Device: "mlx5_0", GID: gid(1), Local: test.address, Remote: test.address}}
			s, ended := fileServer(), make(chan error)
			defer s.Close()
			s.config.Store(cfg)
			s.host.Admit(portal.RDMACaller(request), func(conn *session.Conn) session.Protocol {
				return &overheard{channel{conn: conn, server: s}, ended}
			})
			if err := <-ended; !errors.Is(err, config.ErrNotAuthorized) || !strings.Contains(err.Error(), "uid is unknown") || request.rejected == nil {
				t.Errorf("got %v, expected a rejection because the uid is unknown", err)
			}
		})
	}
}
