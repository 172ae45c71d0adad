package sweep

import (
	"fmt"
	"slices"

	"rdmastor/internal/cli"
	"rdmastor/sdpperf/internal/measure"
)

// A Crossover is the smallest size from which one way is faster than another, by
// the medians, at every size that was measured.
type Crossover struct {
	Size int64 `json:"size"`
	// Clear is set if, at all those sizes, even its slowest run beat the other's fastest.
	Clear bool `json:"clear"`
}

// ZcopyWins compares zero-copy with buffer copy. It returns nil if zero-copy loses at the largest size.
func (s *Sweep) ZcopyWins() *Crossover {
	return s.crossover(Bcopy, func(r Row) Point {
		if r.Modes[Zcopy].ZcopyShare == 0 { // it was buffer copy too, so a win would be chance
			return Point{}
		}
		return r.Modes[Zcopy]
	})
}

// SDPWins is like ZcopyWins for the faster of SDP's modes against TCP.
func (s *Sweep) SDPWins() *Crossover {
	return s.crossover(TCP, func(r Row) Point {
		if r.Modes[Zcopy].MiBPerSecond > r.Modes[Bcopy].MiBPerSecond {
			return r.Modes[Zcopy]
		}
		return r.Modes[Bcopy]
	})
}

func (s *Sweep) crossover(baseline Mode, contender func(Row) Point) (found *Crossover) {
	apart := s.Repeats > 1
	for _, row := range slices.Backward(s.Rows) {
		ours, theirs := contender(row), row.Modes[baseline]
		if ours.MiBPerSecond <= theirs.MiBPerSecond {
			break
		}
		apart = apart && ours.Lowest > theirs.Highest
		found = &Crossover{Size: row.Size, Clear: apart}
	}
	return found
}

// Verdicts puts the crossovers into sentences, each of which names the provider.
func (s *Sweep) Verdicts() []string {
	verdicts := []string{s.verdict("Zero-copy", "buffer copy", s.ZcopyWins()), s.verdict("SDP", "TCP", s.SDPWins())}
	if s.Path.Device == "" {
		verdicts = append(verdicts, "Software iWARP itself runs over TCP, so this does not show an adapter's gain.")
	}
	return verdicts
}

func (s *Sweep) verdict(contender, baseline string, c *Crossover) string {
	carrier := cli.Printable(s.Path.Carrier())
	if c == nil {
		return fmt.Sprintf("%s does not beat %s at the largest size, %v, on %s.", contender, baseline, measure.ExactSize(s.Rows[len(s.Rows)-1].Size), carrier)
	}
	doubt := ""
	if s.Repeats == 1 {
		doubt = ", in a single run"
	} else if !c.Clear {
		doubt = ", though some runs overlap"
	}
	return fmt.Sprintf("%s beats %s from %v up on %s%s.", contender, baseline, measure.ExactSize(c.Size), carrier, doubt)
}
