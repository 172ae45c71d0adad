package measure

import (
	"bytes"
	"fmt"
	"slices"
	"testing"
	"time"

	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/sdp"
)

func TestEverySizeIsExact(t *testing.T) {
	sizes := []int64{1, 2, 8197, 16384, 49152}
	// An SDP buffer, the default threshold, the server's read, all the send buffers,
	// all the receive buffers, and the longest SrcAvail.
	for _, edge := range []int64{32 << 10, sdp.DefaultZcopyThreshold, minReadSize, 512 << 10, 1 << 20, 4 << 20} {
		sizes = append(sizes, edge-1, edge, edge+1)
	}
	for name, mode := range map[string]struct {
		transport link.Transport
		threshold int
	}{
		"tcp": {link.TCP, -1}, "bcopy": {link.SDP, -1}, "zcopy": {link.SDP, 1}, "default": {link.SDP, sdp.DefaultZcopyThreshold},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, testPatience)
			for _, size := range sizes {
				count := min(max(128<<10/size, 1), 40)
				for kind, directions := range map[Kind]int64{Stream: 1, RR: 2} {
					if kind == RR && size > 2<<20 && name != "zcopy" {
						continue // slow, and only zero-copy has a threshold there
					}
					test := verified(kind, size, count)
					test.ZcopyThreshold = mode.threshold
					// On a busy machine a reader can be so late that zero-copy falls back.
					wantZcopy := mode.threshold > 0 && size >= int64(mode.threshold)
					var result Result
					for range 5 {
						var err error
						if result, err = Run(t.Context(), r.target(mode.transport), test); err != nil {
							t.Fatalf("%s of %d: %v", kind, size, err)
						}
						if !wantZcopy || result.ZeroCopied > 0 {
							break
						}
					}
					if result.Bytes != directions*size*count || result.Latency.TotalCount() != count || (result.ZeroCopied > 0) != wantZcopy {
						t.Errorf("%s of %d times %d: %+v", kind, count, size, result.Figures())
					}
				}
			}
			if log := r.logged(); log != "" {
				t.Errorf("the server logged:\n%s", log)
			}
		})
	}
}

const damagedSize = 8197

// A damaged connection spoils the third message that it writes, or that it reads.
type damaged struct {
	link.Conn
	onWrite  func(message, previous []byte) []byte
	previous []byte
	messages int
}

func (d *damaged) Write(b []byte) (int, error) {
	sent := b
	if len(b) == damagedSize && d.onWrite != nil {
		if d.messages++; d.messages == 3 {
			sent = d.onWrite(slices.Clone(b), d.previous)
		}
		d.previous = slices.Clone(b)
	}
	_, err := d.Conn.Write(sent)
	return len(b), err
}

func (d *damaged) Read(b []byte) (int, error) {
	n, err := d.Conn.Read(b)
	if len(b) == damagedSize && d.onWrite == nil {
		if d.messages++; d.messages == 3 {
			b[0] ^= 1
		}
	}
	return n, err
}

func TestDamageIsCaught(t *testing.T) {
	flip := func(message, _ []byte) []byte { message[100] ^= 0x10; return message }
	stale := func(_, previous []byte) []byte { return previous }
	lose := func(message, _ []byte) []byte { return message[1:] }
	unverified := verified(Stream, damagedSize, 5)
	unverified.Verify = false
	for _, transport := range transports {
		r := newRig(t, testPatience)
		for _, c := range []struct {
			test    Test
			onWrite func(message, previous []byte) []byte
			want    string
		}{
			{verified(Stream, damagedSize, 5), flip, "the server says: corrupt data: byte 16494 of the stream"},
			{verified(RR, damagedSize, 5), flip, "the server says: corrupt data: byte 16494 of the stream"},
			{verified(RR, damagedSize, 5), nil, "in the responses: corrupt data: byte 16394 of the stream"},
			{verified(Stream, damagedSize, 5), stale, "corrupt data: byte 1639"},
			{verified(Stream, damagedSize, 5), lose, "corrupt data: byte 1639"},
			{unverified, lose, "40985 bytes were sent, and the server received 40984"},
		} {
			_, err := Run(t.Context(), r.wrapped(transport, func(conn link.Conn) link.Conn { return &damaged{Conn: conn, onWrite: c.onWrite} }), c.test)
			r.wantError(err, c.want)
		}
	}
}

func TestPatternIgnoresBoundaries(t *testing.T) {
	whole, pieces := make([]byte, 2000), make([]byte, 2000)
	(&pattern{seed: 7}).fill(whole)
	for size := 1; size < 20; size++ {
		filler, checker := pattern{seed: 7}, pattern{seed: 7}
		for piece := range slices.Chunk(pieces, size) {
			filler.fill(piece)
			if err := checker.check(piece); err != nil {
				t.Fatal(err)
			}
		}
		if !bytes.Equal(pieces, whole) {
			t.Errorf("pieces of %d differ from the whole", size)
		}
	}
	if (&pattern{seed: 8}).check(whole) == nil {
		t.Error("another connection's bytes passed")
	}
}

// Parallel connections share each process's time and CPU, which count once.
func TestFigures(t *testing.T) {
	const s, mib = time.Second, 1 << 20
	var flows []*flow
	for _, late := range []time.Duration{0, s} {
		flows = append(flows, &flow{
			conn: noZcopy{}, latency: newHistogram(), wall: span{late, 3*s + late},
			client: tally{Bytes: mib, CPU: span{9*s + late/2, 10*s - late/4}},
			server: tally{Bytes: 3 * mib, CPU: span{2*s - late, 3 * s}},
		})
	}
	f := total(flows, link.Path{}).Figures()
	got := fmt.Sprintf("%g s, %g MiB/s, %g%% and %g%%, %.1f ns/byte", f.Seconds, f.MiBPerSecond, f.ClientCPU.Percent, f.ServerCPU.Percent, f.ServerCPU.NanosPerByte)
	if want := "4 s, 2 MiB/s, 25% and 50%, 238.4 ns/byte"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

// A lateReader lets a stream pile up in the socket after the start byte.
type lateReader struct{ link.Conn }

const lateness = 50 * time.Millisecond

func (l lateReader) Read(b []byte) (int, error) {
	n, err := l.Conn.Read(b)
	if len(b) == 1 {
		time.Sleep(lateness)
	}
	return n, err
}

func TestBacklogDoesNotLookFast(t *testing.T) {
	r := newRig(t, testPatience, func(conn link.Conn) link.Conn { return lateReader{conn} })
	result, err := Run(t.Context(), r.target(link.TCP), verified(Stream, 100, 10))
	r.must(err)
	if result.Elapsed < lateness {
		t.Errorf("a stream that was not read for %v took %v", lateness, result.Elapsed)
	}
}

type noZcopy struct{ link.Conn }

func (noZcopy) ZeroCopied() int64 { return 0 }
