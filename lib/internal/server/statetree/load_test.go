package statetree

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
)

func busyLoad(name string) Load {
	l := Load{Name: name, Stat: Counts{Reads: 3, IOErrors: 1}}
	l.Commands, l.Throttled, l.Oldest = 5, 4, 1500*time.Millisecond
	l.Latency.Observe(time.Millisecond, 2)
	l.Latency.Observe(time.Minute, 1)
	l.StoreLatency.Observe(0, 3)
	return l
}

func TestLoadsArePublished(t *testing.T) {
	d := newFake(t)
	d.snapshot.HostLoads, d.snapshot.StoreLoads = []Load{busyLoad("a\"\x1b")}, []Load{busyLoad("disk0"), {Name: "idle"}}
	metrics := d.start().content("metrics.prom")
	for _, want := range []string{
		`host_io_errors_total{initiator="a\"\\x1b"} 1`, `store_commands_in_flight{store="disk0"} 5`,
		`store_commands_throttled{store="disk0"} 4`, `store_oldest_command_seconds{store="disk0"} 1.5`,
		`store_latency_seconds_bucket{store="disk0",le="0.0005"} 0`, `store_latency_seconds_bucket{store="disk0",le="0.001"} 2`,
		`store_latency_seconds_bucket{store="disk0",le="5"} 2`, `store_latency_seconds_bucket{store="disk0",le="+Inf"} 3`,
		`store_latency_seconds_sum{store="disk0"} 60.002`, `store_disk_latency_seconds_count{store="disk0"} 3`,
	} {
		if !strings.Contains(metrics, "\ntestd_"+want+"\n") {
			t.Errorf("the metrics lack %s", want)
		}
	}
	before, err := ReadLoads(d.dir, "testd")
	must(t, err)
	if !slices.Equal(before.Stores, d.snapshot.StoreLoads) || before.Hosts[0].Name != `a"\x1b` {
		t.Errorf("read %+v", before)
	}
	d.tree.Refresh()
	if idle, err := ReadLoads(d.dir, "testd"); err != nil || idle.Clock != before.Clock {
		t.Errorf("an idle daemon's clock moved, or %v", err)
	}
	d.change(func(s *Snapshot) { s.HostLoads = nil })
	d.tree.Refresh()
	if after, err := ReadLoads(d.dir, "testd"); err != nil || after.Clock <= before.Clock || len(after.Hosts) != 0 {
		t.Errorf("after a change: %+v, %v", after, err)
	}
}

func TestUnreadableLoadsAreExplained(t *testing.T) {
	d := newFake(t).start()
	d.tree.stop() // or it would put the file back
	complains := func(daemon, want string) {
		t.Helper()
		if _, err := ReadLoads(d.dir, daemon); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	complains("otherd", "in use by testd")
	d.put(loadFile, `{"version":2,"hosts":7}`)
	complains("testd", "has version 2")
	d.put(loadFile, `{`)
	complains("testd", "load.json: unexpected EOF")
	must(t, os.Remove(d.path(loadFile)))
	complains("testd", "older than this program")
	d.die()
	if _, err := ReadLoads(d.dir, "testd"); !errors.Is(err, ErrStopped) {
		t.Errorf("after a kill: %v", err)
	}
}

// BenchmarkRefresh has 2,560 stores and 1,000 hosts that have all been used.
func BenchmarkRefresh(b *testing.B) {
	var s Snapshot
	for i := range 2560 {
		name := fmt.Sprint("disk", i)
		s.Stores, s.StoreLoads = append(s.Stores, Store{Name: name}), append(s.StoreLoads, busyLoad(name))
	}
	for i := range uint64(1000) {
		name := fmt.Sprint("iqn.2026-01.com.example:host", i)
		s.Sessions, s.HostLoads = append(s.Sessions, Session{ID: i, Initiator: name}), append(s.HostLoads, busyLoad(name))
	}
	tree, err := Open(Options{Dir: b.TempDir() + "/run", Daemon: "testd", Log: slog.Default(), Level: &DebugLevel{}, Snapshot: func() Snapshot {
		copied := s
		copied.Stores, copied.Sessions = slices.Clone(s.Stores), slices.Clone(s.Sessions)
		copied.StoreLoads, copied.HostLoads = slices.Clone(s.StoreLoads), slices.Clone(s.HostLoads)
		return copied
	}})
	if err != nil {
		b.Fatal(err)
	}
	defer tree.Close()
	for name, reads := range map[string]uint64{"idle": 0, "busy": 1} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				tree.mu.Lock()
				s.StoreLoads[0].Stat.Reads += reads
				tree.mu.Unlock()
				tree.Refresh()
			}
		})
	}
}
