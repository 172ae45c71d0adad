package rules

import (
	"math/rand/v2"
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const sample = `# The first rule that matches counts.
log min-level 7 destination file libsdp.log

use tcp  client  *      *:22   # not ssh
use sdp  connect t?cp   192.0.2.9/24:5000-5010
use sdp  listen  db2*   0.0.0.0:50000
use tcp  server  [!a]*  2001:db8::/32:*
use tcp  server  *      [::1]:80
`

func TestChoose(t *testing.T) {
	file, err := Parse(strings.NewReader(sample))
	if err != nil || !file.Verbose {
		t.Fatalf("got %+v, %v", file, err)
	}
	for question, want := range map[string]Use{
		"client ttcp 192.0.2.1:22": TCP, "server ttcp 192.0.2.1:22": Both,
		"client ttcp 192.0.2.1:5000": SDP, "client ttcp [::ffff:192.0.2.1]:5010": SDP,
		"client ttcp 192.0.2.1:5011": Both, "client ttcp 192.0.3.1:5000": Both, "client TTCP 192.0.2.1:5000": Both,
		"server db2sysc [2001:db8::1]:50000": SDP, "server db2sysc [2001:db8::1]:1": TCP, "server awk [2001:db8::1]:1": Both,
		"server awk [::1]:80": TCP,
	} {
		words := strings.Fields(question)
		if got := file.Choose(Role(words[0]), words[1], netip.MustParseAddrPort(words[2])); got != want {
			t.Errorf("%s: got %s, want %s", question, got, want)
		}
	}
}

func TestOtherSpellingsReadAlike(t *testing.T) {
	want, _ := Parse(strings.NewReader(sample))
	wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(sample)
	for _, text := range []string{
		"\ufeff" + sample, wide, strings.TrimSpace(sample), strings.ReplaceAll(sample, " ", "\t"),
		strings.ReplaceAll(sample, "\n", "\r\n\r\n"), strings.ReplaceAll(sample, "\n", "\r"),
		strings.NewReplacer("use", "USE", "sdp ", "SDP ", "client", "Client", "min-level", "Min-Level").Replace(sample),
	} {
		if got, err := Parse(strings.NewReader(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%q gave %+v, %v", text, got, err)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	for line, want := range map[string]string{
		"match_both listen *:22":       `"match_both" is not a statement`,
		"use sdp client *:*":           "use needs 4 words after it, not 3",
		"use rdma client * *:*":        `"rdma" is not a transport`,
		"use sdp both * *:*":           `"both" is not a role`,
		"use sdp client /bin/nc *:*":   `"/bin/nc" is not a program`,
		"use sdp client [a *:*":        `"[a" is not a program`,
		"use sdp client * 192.0.2.1":   `"192.0.2.1" has no port`,
		"use sdp client * 192.0.2.*:1": `"192.0.2.*" is not an address`,
		"use sdp client * ::/129:1":    `"::/129" is not an address`,
		"use sdp client * *:65536":     `"65536" is not a port`,
		"use sdp client * *:9-8":       `"9-8" is not a port`,
		"log min-level 0":              `"0" is not a level`,
		"log destination file":         `"destination file" is not a log setting`,
		"\x1b[2J":                      `"\x1b[2J" is not a statement`,
	} {
		if _, err := Parse(strings.NewReader("# comment\r\n\r\n" + line)); err == nil || !strings.Contains(err.Error(), "line 3: "+want) {
			t.Errorf("%q gave %v, want %s", line, err, want)
		}
	}
	if _, err := Parse(rand.NewChaCha8([32]byte{})); err == nil || !strings.Contains(err.Error(), "at most 1 MiB") {
		t.Errorf("endless input gave %v", err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(sample)
	f.Fuzz(func(t *testing.T, text string) {
		file, _ := Parse(strings.NewReader(text))
		if use := file.Choose(Client, "nc", netip.MustParseAddrPort("192.0.2.1:80")); use != SDP && use != TCP && use != Both {
			t.Errorf("chose %q", use)
		}
	})
}
