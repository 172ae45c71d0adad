// Package tracetest reads traces back.
package tracetest

import (
	"bytes"
	"errors"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/gopacket/gopacket/pcapgo"
	"github.com/klauspost/compress/zstd"
)

// Read returns a trace's pcapng, and its packets' comments, one a line.
func Read(t testing.TB, path string) (content []byte, comments string) {
	t.Helper()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatalf("%s: %v", path, err)
		}
	}
	compressed, err := os.ReadFile(path)
	check(err)
	content, err = zstd.DecodeTo(nil, compressed)
	check(err)
	packets, err := pcapgo.NewNgReader(bytes.NewReader(content), pcapgo.DefaultNgReaderOptions)
	check(err)
	var lines []string
	for {
		_, _, options, err := packets.ReadPacketDataWithOptions()
		if errors.Is(err, io.EOF) {
			return content, strings.Join(lines, "\n")
		}
		check(err)
		lines = append(lines, options.Comments...)
	}
}
