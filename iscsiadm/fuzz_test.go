package main

import (
	"io"
	"strings"
	"testing"

	"rdmastor/iscsiadm/internal/admin"
)

// FuzzCommandLine only parses. The arguments are apart by NULs, which none can hold.
func FuzzCommandLine(f *testing.F) {
	for _, seed := range []string{
		"-m node -T iqn.2026-01.test:a -p 192.0.2.1 -o update -n node.startup -v manual", "--mode=session -P3 -r 1 --res",
		"-m discovery -t st -Dl --json", "-Vx", "-k 0 -- -z",
	} {
		f.Add(strings.ReplaceAll(seed, " ", "\x00"))
	}
	f.Fuzz(func(t *testing.T, line string) {
		parser := newStockParser(admin.Streams{Out: io.Discard, Err: io.Discard})
		if _, err := parser.parse(parser.split(strings.Split(line, "\x00"))); err != nil {
			return
		}
		if flags := parser.flags; len(flags.Name) != len(flags.Value) || !strings.Contains(line, flags.Targetname) {
			t.Errorf("it is read as %+v", flags)
		}
	})
}
