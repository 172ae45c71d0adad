package modes

import "testing"

func TestLinkLocalPortalsTakeTheDiscoverysZone(t *testing.T) {
	for _, c := range []struct{ portal, address, want string }{
		{"fe80::1%eth1", "fe80::2", "fe80::2%eth1"},
		{"fe80::1%eth1", "fe80::2%theirs", "fe80::2%eth1"},
		{"fe80::1%eth1", "2001:db8::2", "2001:db8::2"},
		{"fe80::1%eth1", "169.254.0.2", "169.254.0.2"},
		{"2001:db8::1", "fe80::2", "fe80::2"},
	} {
		if got := inZoneOf(c.portal, c.address); got != c.want {
			t.Errorf("%s from %s: got %s, want %s", c.address, c.portal, got, c.want)
		}
	}
}
