package login

import (
	"strings"
	"testing"

	"rdmastor/internal/cli"
)

const (
	ids    = "id_ext=0000000000000abc,ioc_guid=0000000000000def,"
	native = ids + "dgid=fe80000000000000000000000000000a,pkey=ffff,service_id=00000000013f15b3"
)

func TestRead(t *testing.T) {
	for text, want := range map[string]string{
		native:                           native,
		"t" + native:                     native,
		strings.ToUpper(native) + "\r\n": native,
		native + "\n\ufeff" + native:     native,
		ids + "dest=[2001:db8::1]:5555,src=[2001:db8::2]":          ids + "dest=[2001:db8::1]:5555,src=[2001:db8::2]",
		ids + "dest=[fe80::1%ib0.8001]:1,src=2001:db8::1:2":        ids + "dest=[fe80::1%ib0.8001]:1,src=[2001:db8::1:2]",
		ids + "dest=192.0.2.1:1,src=192.0.2.2:70":                  ids + "dest=192.0.2.1:1,src=192.0.2.2:70",
		"dest=192.0.2.1:1,ioc_guid=def,id_ext=abc,initiator_ext=5": ids + "dest=192.0.2.1:1,initiator_ext=0000000000000005",
	} {
		logins, err := Read("in", strings.NewReader(text))
		if err != nil || len(logins) != 1 || logins[0].String() != want {
			t.Errorf("%q: got %v, %v", text, logins, err)
		}
	}
}

func TestReadRefuses(t *testing.T) {
	for text, want := range map[string]string{
		ids:                                      "want either dest or dgid",
		native + ",dest=192.0.2.1:1":             "want either dest or dgid",
		"id_ext=1,dest=192.0.2.1:1":              "ioc_guid is missing",
		ids + "dest=192.0.2.1":                   "dest is",
		ids + "dest=192.0.2.1:1,src=me":          "src is",
		ids + "dest=[fe80::1%\x1bc]:1":           "dest is",
		ids + "dest=[::1]:1,src=fe80::1%\x1bc":   "src is",
		ids + "dest=192.0.2.1:1,src=]192.0.2.2[": "src is",
		strings.Repeat("a=1,", 65):               "it has more than the limit of 64 items",
		native + " " + native:                    "id_ext is given twice",
		native + ",colour=1":                     "unknown key",
	} {
		if _, err := Read("in", strings.NewReader("\n"+text)); err == nil || !strings.HasPrefix(err.Error(), "in: line 2: "+want) {
			t.Errorf("%q: got %v", text, err)
		}
	}
}

func TestInitiatorName(t *testing.T) {
	l := Login{Options: []Item{{"initiator_ext", "5"}}}
	topspin := l
	topspin.IOCGUID = 0x0005ad0000000001
	for want, l := range map[string]Login{
		"ib.0000000000000005000000000000000a": l,
		"ib.000000000000000a0000000000000005": l.With(Item{"io_class", "ff00"}),
		"ib.0000000000000000000000000000000b": topspin,
	} {
		if got := l.InitiatorName(0xa, 0xb); got != want {
			t.Errorf("%v: got %s, want %s", l, got, want)
		}
	}
}

// FuzzRead checks that what would go to add_target is plain text, and means what was read.
func FuzzRead(f *testing.F) {
	f.Add(native + ",io_class=ff00,queue_size=064\r\n# note")
	f.Add("\ufeff" + ids + "dest=[fe80::1%ib0]:5555,src=[fe80::2%ib0]:7,initiator_ext=5")
	f.Add(ids + "dest=192.0.2.1:1 src=192.0.2.2")
	f.Fuzz(func(t *testing.T, text string) {
		logins, _ := Read("in", strings.NewReader(text))
		for _, l := range logins {
			line := l.String()
			again, err := Read("in", strings.NewReader(line))
			if line != cli.Printable(line) || len(line) > 1024 || len(again) != 1 || again[0].String() != line {
				t.Errorf("%q became %v, %v", line, again, err)
			}
		}
	})
}
