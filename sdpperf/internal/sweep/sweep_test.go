package sweep

import (
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/measure"
)

func point(zcopyBytes int64, rates ...float64) Point {
	var runs []measure.Figures
	for _, rate := range rates {
		runs = append(runs, measure.Figures{MiBPerSecond: rate, Bytes: 10, ZcopyBytes: zcopyBytes})
	}
	return newPoint(runs)
}

// against has buffer copy at 9 to 11 MiB/s and TCP at 19 to 21, at 1 KiB, 2 KiB and so on.
func against(zcopy ...Point) *Sweep {
	s := &Sweep{Plan: Plan{Repeats: 3}}
	for i, p := range zcopy {
		s.Rows = append(s.Rows, Row{Size: 1024 << i, Modes: map[Mode]Point{TCP: point(0, 19, 20, 21), Bcopy: point(0, 9, 10, 11), Zcopy: p}})
	}
	return s
}

func TestPointHasMedianAndSpread(t *testing.T) {
	if p := point(5, 9, 1, 4, 2); p.MiBPerSecond != 3 || p.Lowest != 1 || p.Highest != 9 || p.ZcopyShare != 0.5 {
		t.Errorf("got %+v", p)
	}
}

func TestVerdicts(t *testing.T) {
	slow, barely, fast, fastest := point(10, 1, 2, 3), point(10, 10, 12, 13), point(10, 14, 15, 16), point(10, 30, 31, 32)
	for want, s := range map[string]*Sweep{
		"Zero-copy beats buffer copy from 4 KiB up on software iWARP. SDP beats TCP from 8 KiB up on software iWARP. Software iWARP itself runs over TCP": against(fast, slow, fast, fastest),
		"from 2 KiB up on software iWARP, though some runs overlap. SDP does not beat TCP":                                                                against(slow, fast, barely),
		"Zero-copy does not beat buffer copy at the largest size, 2 KiB, on software iWARP.":                                                              against(fast, slow),
		"Zero-copy beats buffer copy from 2 KiB up on software iWARP.":                                                                                    against(point(0, 14, 15, 16), fast),
	} {
		if got := strings.Join(s.Verdicts(), " "); !strings.Contains(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestEverythingNamesTheAdapterAndFitsTheScreen(t *testing.T) {
	s := against(point(10, 10, 123456, 923456))
	s.Path = link.Path{Transport: link.SDP, Provider: "rdmacore", Device: "rocep129s0f1"}
	s.Test = measure.Test{Kind: measure.Stream, Duration: 250 * time.Millisecond, Parallel: 128, Verify: true}
	s.Rows[0].Size = 64<<20 - 1
	image, err := s.Plot(SVG)
	if err != nil {
		t.Fatal(err)
	}
	for _, text := range append(s.Verdicts(), s.TableRow(), s.TSVRow(), string(image)) {
		if !strings.Contains(text, "rdmacore") || !strings.Contains(text, "rocep129s0f1") {
			t.Errorf("no provider in %.300q", text)
		}
	}
	for line := range strings.SplitSeq(s.TableRow()+s.TableEnd(), "\n") {
		if utf8.RuneCountInString(line) > 80 {
			t.Errorf("too wide: %q", line)
		}
	}
}

// These points have no CPU time, which a logarithmic axis cannot show.
func TestPlotMarksTheCrossoverOnlyIfThereIsOne(t *testing.T) {
	for rate, want := range map[float64]bool{5: false, 15: true} {
		image, err := against(point(10, rate)).Plot(SVG)
		if err != nil || strings.Contains(string(image), "passes buffer copy") != want {
			t.Errorf("at %g MiB/s: %v, and want a mark: %v", rate, err, want)
		}
	}
}
