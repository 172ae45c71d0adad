package top

import (
	"slices"
	"strings"
	"testing"
	"time"

	"rdmastor/internal/server/statetree"
)

func loadOf(name string, reads uint64) statetree.Load {
	l := statetree.Load{Name: name, Stat: statetree.Counts{ReadBytes: reads * 4096}}
	l.Latency.Observe(2*time.Millisecond, reads)
	l.StoreLatency.Observe(300*time.Microsecond, reads)
	return l
}

func TestRates(t *testing.T) {
	hung := loadOf("hung", 5)
	hung.Commands, hung.Oldest, hung.Stat.IOErrors = 32, 7*time.Second, 2
	before := statetree.Loads{Clock: time.Second, Stores: []statetree.Load{loadOf("busy", 1000), loadOf("hung", 5), loadOf("remade", 900)}}
	after := statetree.Loads{
		Clock: 3 * time.Second, Hosts: []statetree.Load{loadOf("iqn.2026-01.com.example:host1", 50000)},
		Stores: []statetree.Load{loadOf("remade", 20), loadOf("busy", 3000), hung},
	}
	frame := Between("iserd", before, after, time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC))
	const lines = `time 2026-01-02T03:04:05Z
host iqn.2026-01.com.example:host1 25000.0 102400000 0 0.002000 0.000300 0.002500 0 0 0.000000 0
store hung 0.0 0 0 0.000000 0.000000 0.000000 32 0 7.000000 2
store busy 1000.0 4096000 0 0.002000 0.000300 0.002500 0 0 0.000000 0
store remade 10.0 40960 0 0.002000 0.000300 0.002500 0 0 0.000000 0
`
	if got := frame.Lines(); got != strings.ReplaceAll(lines, " ", "\t") {
		t.Errorf("the lines are\n%s", got)
	}
	const table = `iserd at 03:04:05

 IOPS  READ WRITE  MEAN  DISK   P99  CMDS  HELD   AGE  ERR HOST
25.0k 97.7M     0 2.0ms 300us 2.5ms     0     0     -    0 ...com.example:host1

 IOPS  READ WRITE  MEAN  DISK   P99  CMDS  HELD   AGE  ERR STORE
    0     0     0     -     -     -    32     0  7.0s    2 hung
 1000 4000K     0 2.0ms 300us 2.5ms     0     0     -    0 busy
   10 40.0K     0 2.0ms 300us 2.5ms     0     0     -    0 remade`
	if got := strings.Join(frame.Table(80, 24), "\n"); got != table {
		t.Errorf("the table is\n%s", got)
	}
}

func TestTheTableFitsTheScreen(t *testing.T) {
	var rows []Row
	for v := 1e-7; v < 1e8; v *= 1.07 {
		rows = append(rows, Row{
			Name: strings.Repeat("n", 200), IOPS: v, ReadBytes: v * 1e4, WriteBytes: v, Latency: v / 100, P99: v / 100,
			InFlight: uint64(v), Throttled: uint64(v), Oldest: v / 100, IOErrors: uint64(v),
		})
	}
	for _, screen := range [][2]int{{80, 24}, {80, 2000}, {40, 9}, {200, 50}} {
		for _, hosts := range []int{0, 1, len(rows)} {
			lines := Frame{Hosts: rows[:hosts], Stores: rows}.Table(screen[0], screen[1])
			if at := slices.IndexFunc(lines, func(line string) bool { return len(line) >= screen[0] }); at >= 0 {
				t.Errorf("%v: %q is too long", screen, lines[at])
			}
			if len(lines) >= screen[1] || screen[1] < len(rows) && !strings.HasSuffix(lines[len(lines)-1], " more") {
				t.Errorf("%v: %d lines, ending in %s", screen, len(lines), lines[len(lines)-1])
			}
		}
	}
	if got := tail(strings.Repeat("盘", 20), 8); got != "..盘盘盘" {
		t.Errorf("a wide name became %q", got)
	}
}
