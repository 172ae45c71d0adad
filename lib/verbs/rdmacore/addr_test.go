//go:build rdmacore

package rdmacore

import (
	"encoding/hex"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"rdmastor/verbs"
)

func ipAddr(s string) verbs.Addr { return verbs.Addr{IP: netip.MustParseAddrPort(s)} }

func TestSockaddr(t *testing.T) {
	native := verbs.Addr{IB: verbs.IBAddr{GID: netip.MustParseAddr("fe80::2:c903:0:1").As16(), PKey: 0x8001, ServiceID: 0x13f1234}}
	for _, tc := range []struct {
		addr verbs.Addr
		// want follows the family, which is in the machine's byte order.
		want string
	}{
		{ipAddr("192.0.2.1:3260"), "0cbc" + "c0000201"},
		{ipAddr("[2001:db8::1]:1"), "0001" + "00000000" + "20010db8000000000000000000000001"},
		{ipAddr("[fe80::1%lo]:1"), "0001" + "00000000" + "fe800000000000000000000000000001"},
		{native, "8001" + "00000000" + "fe800000000000000002c90300000001" + "00000000013f1234" + "ffffffffffffffff"},
	} {
		var sa sockaddr
		if err := sa.encode(tc.addr); err != nil {
			t.Fatal(err)
		}
		if got := hex.EncodeToString(sa[2:]); !strings.HasPrefix(got, tc.want) {
			t.Errorf("%v: got %s, want %s", tc.addr, got, tc.want)
		}
		if got := sa.decode(); got != tc.addr {
			t.Errorf("%v came back as %v", tc.addr, got)
		}
	}
	if err := new(sockaddr).encode(ipAddr("[fe80::1%no-such-link]:1")); err == nil || !strings.Contains(err.Error(), "no-such-link") {
		t.Errorf("an unknown zone: got %v", err)
	}
}

func TestListenRefusesLoopback(t *testing.T) {
	for _, addr := range []verbs.Addr{
		ipAddr("127.0.0.1:0"), ipAddr("127.1.2.3:0"), ipAddr("[::1]:0"), ipAddr("[::ffff:127.0.0.1]:0"),
		{IB: verbs.IBAddr{GID: [16]byte{15: 1}, ServiceID: 0x13f0000}},
	} {
		if _, err := (Provider{}).Listen(addr); !errors.Is(err, errLoopback) {
			t.Errorf("%v: got %v, want a refusal of loopback", addr, err)
		}
	}
}
