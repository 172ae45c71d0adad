package initiator

import (
	"strings"
	"testing"
)

func TestParseURL(t *testing.T) {
	for text, want := range map[string]URL{
		"iscsi://host/iqn.a:b/0":                {Portal: Portal{"host", 3260}, Target: "iqn.a:b"},
		"ISER://192.0.2.1:99/iqn.a/65535/\r\n":  {true, Portal{"192.0.2.1", 99}, "iqn.a", 65535},
		"iser://[::1]/iqn.a%3Ab/1":              {true, Portal{"::1", 3260}, "iqn.a:b", 1},
		"iscsi://[fe80::1%25eth0]:1/iqn.a:/x/2": {false, Portal{"fe80::1%eth0", 1}, "iqn.a:/x", 2},
		"iscsi://[fe80::1%eth0]":                {Portal: Portal{"fe80::1%eth0", 3260}},
		"iscsi://host/":                         {Portal: Portal{"host", 3260}},
	} {
		if got, err := ParseURL(text); got != want || err != nil {
			t.Errorf("ParseURL(%q) = %+v, %v; want %+v", text, got, err, want)
		}
	}
	for text, words := range map[string]string{
		"host/iqn.a/0":                  "must start with",
		"http://host/iqn.a/0":           "must start with",
		"iscsi:///iqn.a/0":              "not HOST",
		"iscsi://::1/iqn.a/0":           "needs brackets",
		"iscsi://[host]/iqn.a/0":        "not an IPv6 address",
		"iscsi://host:65536/iqn.a/0":    "port",
		"iscsi://host:0/iqn.a/0":        "port",
		"iscsi://host/iqn.a":            "needs a LUN",
		"iscsi://host/iqn.a/-1":         "LUN",
		"iscsi://host/iqn.a/65536":      "LUN",
		"iscsi://host//0":               "empty",
		"iscsi://host/iqn.a%00Key=1/0":  "control character",
		"iscsi://me%secret@host/iqn/0":  "CHAP",
		"iscsi://h/" + longName + "x/0": "limit is 223",
	} {
		if _, err := ParseURL(text); err == nil || !strings.Contains(err.Error(), words) || strings.Contains(err.Error(), "secret") {
			t.Errorf("ParseURL(%q): got %v, want an error with %q", text, err, words)
		}
	}
}

var longName = strings.Repeat("n", maxNameLength)
