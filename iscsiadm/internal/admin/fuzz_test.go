package admin

import (
	"math"
	"strings"
	"testing"
)

func FuzzPortal(f *testing.F) {
	for _, seed := range []string{"", "192.0.2.1:3260,1", "[::1]:860", "fe80::1%eth0,", "host:99999999999", "[", ":1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		address, port, _, ok := SplitPortal(text)
		if ok && ((address == "") != (text == "") || !strings.Contains(text, address) || port < Unset || port > math.MaxUint16) {
			t.Errorf("the address is %q and the port %d", address, port)
		}
	})
}
