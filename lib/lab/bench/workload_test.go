package bench

import (
	"flag"
	"slices"
	"strings"
	"testing"
	"time"
)

var (
	rounds = flag.Int("rounds", 9, "measurements of each contender on each workload")
	each   = flag.Duration("each", time.Second, "length of a measurement")
	only   = flag.String("only", "", "run only the workloads whose name contains this")
)

type workload struct{ name, rw, blockSize, depth string }

var (
	singleReads = workload{"4 KiB random read, depth 1", "randread", "4K", "1"}
	smallReads  = workload{"4 KiB random read, depth 32", "randread", "4K", "32"}
	smallWrites = workload{"4 KiB random write, depth 32", "randwrite", "4K", "32"}
	deepReads   = workload{"4 KiB random read, depth 128", "randread", "4K", "128"}
	largeReads  = workload{"1 MiB read, depth 8", "read", "1M", "8"}
	largeWrites = workload{"1 MiB write, depth 8", "write", "1M", "8"}
)

// chosen applies -only, and skips a benchmark that is left with nothing.
func chosen(b *testing.B, all ...workload) []workload {
	all = slices.DeleteFunc(all, func(w workload) bool { return !strings.Contains(w.name, *only) })
	if len(all) == 0 {
		b.Skipf("no workload's name contains %q", *only)
	}
	return all
}

// alternate measures the contenders in turn, round after round.
func alternate(names []string, measure func(contender int) sample) table {
	rows := make(table, len(names))
	for range *rounds {
		for i, name := range names {
			rows[i].contender = name
			rows[i].samples = append(rows[i].samples, measure(i))
		}
	}
	return rows
}
