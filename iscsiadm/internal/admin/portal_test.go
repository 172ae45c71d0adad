package admin

import (
	"fmt"
	"testing"
)

func TestSplitPortal(t *testing.T) {
	for text, want := range map[string]string{
		"":                        " -1 -1",
		"host":                    "host -1 -1",
		"host:3261":               "host 3261 -1",
		"192.0.2.1,2":             "192.0.2.1 -1 2",
		"192.0.2.1:3260,1":        "192.0.2.1 3260 1",
		"::1":                     "::1 -1 -1",
		"[::ffff:192.0.2.1]:3260": "::ffff:192.0.2.1 3260 -1",
		"[fe80::1%eth0.7]:1,2":    "fe80::1%eth0.7 1 2",
		":3260":                   "refused",
		"[::1":                    "refused",
		"host:65536":              "refused",
	} {
		got := "refused"
		if address, port, tpgt, ok := SplitPortal(text); ok {
			got = fmt.Sprintf("%s %d %d", address, port, tpgt)
		}
		if got != want {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
}
