package main

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/testkit/daemontest"
	wire "rdmastor/pdu/scsi"
)

const scaleDisk = 64 << 20

func verdict(met bool) string {
	if met {
		return "goal met"
	}
	return "MISSED"
}

// memoryDir is on tmpfs, as /run is.
func memoryDir(b *testing.B) string {
	dir, err := os.MkdirTemp("/dev/shm", "iserd")
	must(b, err)
	b.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// eachStore serves a RAM disk and then a file.
func eachStore(b *testing.B, run func(b *testing.B, p *daemontest.Process)) {
	program, file := daemontest.Build(b), filepath.Join(b.TempDir(), "disk")
	must(b, os.WriteFile(file, make([]byte, scaleDisk), 0o600))
	for _, store := range [][2]string{{"ram", fmt.Sprint("ram:", scaleDisk)}, {"file", file}} {
		b.Run(store[0], func(b *testing.B) {
			run(b, daemontest.Start(b, memoryDir(b), exec.Command(program, store[1], "--name", targetName)))
		})
	}
}

// A crowd is many iSER sessions, each on a goroutine.
type crowd struct {
	sessions []*initiator.Session
	running  sync.WaitGroup
	stopping atomic.Bool
}

// newCrowd logs in, and has each session work and then only answer pings.
// worked returns once all have got so far.
func newCrowd(b *testing.B, p *daemontest.Process, count int, work func(c *crowd, i int) error) (c *crowd, worked func()) {
	c = &crowd{}
	for range count {
		session, err := dialISER(p, 32)
		must(b, err)
		c.sessions = append(c.sessions, session)
	}
	var working sync.WaitGroup
	working.Add(count)
	for i, session := range c.sessions {
		c.running.Go(func() {
			defer session.Close()
			err := work(c, i)
			for working.Done(); err == nil && !c.stopping.Load(); {
				_, err = session.Wait()
			}
			if err != nil && !errors.Is(err, net.ErrClosed) {
				b.Errorf("session %d: %v", i, err)
			}
		})
	}
	b.Cleanup(func() {
		c.stopping.Store(true)
		for _, session := range c.sessions {
			session.Wake()
		}
		c.running.Wait()
	})
	return c, working.Wait
}

// pump keeps depth commands in flight for as long as more allows another.
func pump(session *initiator.Session, opcode wire.Opcode, data []byte, depth int, more func() bool) error {
	next, inFlight := 0, 0
	submit := func(c *initiator.Command) {
		if more() {
			next, inFlight = (next+7*len(data))%scaleDisk, inFlight+1
			c.CDB, c.Data, c.Write = daemontest.BlockCDB(opcode, next, len(data)), data, opcode == wire.Write16
			session.Submit(c)
		}
	}
	for range depth {
		submit(&initiator.Command{})
	}
	for inFlight > 0 {
		finished, err := session.Wait()
		for _, c := range finished {
			err, inFlight = cmp.Or(err, c.Err), inFlight-1
			submit(c)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func times(n int) func() bool {
	return func() bool { n--; return n >= 0 }
}

// idleLoad returns the part of a core that the daemon takes.
func idleLoad(p *daemontest.Process, over time.Duration) float64 {
	before := p.CPU()
	time.Sleep(over)
	return float64(p.CPU()-before) / float64(over)
}

func BenchmarkIdleSessions(b *testing.B) {
	const sessions, settling, twoPings = 1000, 10 * time.Second, 30 * time.Second
	eachStore(b, func(b *testing.B, p *daemontest.Process) {
		source := daemontest.Noise(1, 1<<20)
		_, worked := newCrowd(b, p, sessions, func(c *crowd, i int) error {
			session, sink := c.sessions[i], make([]byte, 1<<20)
			return errors.Join(
				pump(session, wire.Write16, source[:8192], 32, times(160)), // fills each of the 144 receive buffers
				pump(session, wire.Read16, sink[:4096], 32, times(32)),
				pump(session, wire.Write16, source, 1, times(1)),
				pump(session, wire.Read16, sink, 1, times(1)))
		})
		worked()
		time.Sleep(settling)
		early, load := p.Memory("VmRSS"), idleLoad(p, twoPings)
		resident := max(early, p.Memory("VmRSS"))
		if left := p.Metric("sessions"); left != sessions {
			b.Fatalf("%d sessions are left; the log ends\n%s", left, p.Log())
		}
		b.Logf("%d iSER sessions, idle for %v: %d MiB resident (under 512: %s), after a peak of %d; %.2f%% of a core (under 2%%: %s)",
			sessions, settling, resident>>20, verdict(resident < 512<<20), p.Memory("VmHWM")>>20, 100*load, verdict(load < 0.02))
	})
}

func BenchmarkBusySessions(b *testing.B) {
	const sessions, warming, measuring = 100, time.Second, 5 * time.Second
	for _, load := range []struct {
		name        string
		opcode      wire.Opcode
		size, depth int
	}{{"4KiB-reads", wire.Read16, 4096, 32}, {"64KiB-writes", wire.Write16, 64 << 10, 8}} {
		b.Run(load.name, func(b *testing.B) {
			eachStore(b, func(b *testing.B, p *daemontest.Process) {
				var counts [sessions]atomic.Int64
				newCrowd(b, p, sessions, func(c *crowd, i int) error {
					return pump(c.sessions[i], load.opcode, make([]byte, load.size), load.depth, func() bool {
						counts[i].Add(1)
						return !c.stopping.Load()
					})
				})
				time.Sleep(warming)
				for i := range counts {
					counts[i].Store(0)
				}
				time.Sleep(measuring)
				var shares []float64
				var total float64
				for i := range counts {
					shares = append(shares, float64(counts[i].Load()))
					total += shares[i]
				}
				least, most := slices.Min(shares)*sessions/total, slices.Max(shares)*sessions/total
				b.Logf("%d iSER sessions, %.0f commands a second: each has from %.2f to %.2f of an equal share (at least 0.5: %s)",
					sessions, total/measuring.Seconds(), least, most, verdict(least >= 0.5))
			})
		})
	}
}

// manyLUNs writes a configuration of sparse files.
func manyLUNs(b *testing.B, count int) (path string) {
	dir := b.TempDir()
	var stores, luns, mapped []string
	for i := range count {
		file := filepath.Join(dir, fmt.Sprint(i))
		must(b, errors.Join(os.WriteFile(file, nil, 0o600), os.Truncate(file, scaleDisk)))
		stores = append(stores, fmt.Sprintf(`{"plugin": "fileio", "name": "d%d", "dev": %q, "size": %d}`, i, file, scaleDisk))
		luns = append(luns, fmt.Sprintf(`{"index": %d, "storage_object": "/backstores/fileio/d%[1]d"}`, i))
		mapped = append(mapped, fmt.Sprintf(`{"index": %d, "tpg_lun": %[1]d}`, i))
	}
	path = filepath.Join(dir, "config.json")
	must(b, os.WriteFile(path, fmt.Appendf(nil, `{"storage_objects": [%s], "targets": [{"fabric": "iscsi", "wwn": %q, "tpgs": [
		{"attributes": {"authentication": 0}, "luns": [%s], "node_acls": [{"node_wwn": %q, "mapped_luns": [%s]}]}]}]}`,
		strings.Join(stores, ","), targetName, strings.Join(luns, ","), hostName, strings.Join(mapped, ",")), 0o600))
	return path
}

// costsOfLUNs returns the figures that BenchmarkManyLUNs names.
func costsOfLUNs(b *testing.B, program, config string, count int) []float64 {
	dir, began := memoryDir(b), time.Now()
	lap := func() float64 {
		took := time.Since(began)
		began = time.Now()
		return took.Seconds() * 1000
	}
	p := daemontest.Start(b, dir, exec.Command(program, "--config", config))
	defer p.End(syscall.SIGTERM)
	start := lap()

	session, err := dialISER(p, 1)
	must(b, err)
	defer session.Close()
	report := initiator.Command{CDB: [16]byte{byte(wire.ReportLUNs)}, Data: make([]byte, 8+8*count)}
	binary.BigEndian.PutUint32(report.CDB[6:], uint32(len(report.Data)))
	must(b, session.Do(&report))
	login := lap()
	if listed := int(binary.BigEndian.Uint32(report.Data)) / 8; listed != count {
		b.Fatalf("%d of %d LUNs are listed; the log ends\n%s", listed, count, p.Log())
	}

	_, err = statetree.Send(p.StateDir, "reload", patience)
	must(b, err)
	reload := lap()
	return []float64{start, login, reload, 100 * idleLoad(p, 3*time.Second), float64(p.Memory("VmRSS")) / (1 << 20)}
}

func BenchmarkManyLUNs(b *testing.B) {
	// "About ten times" leaves a fifth for sorting, caches and noise.
	const few, many, rounds, goal = 256, 2560, 5, 12
	names := []string{"start, ms", "login and REPORT LUNS, ms", "reload, ms", "idle, % of a core", "resident, MiB"}
	program, configs := daemontest.Build(b), map[int]string{few: manyLUNs(b, few), many: manyLUNs(b, many)}
	samples := map[int][][]float64{few: make([][]float64, len(names)), many: make([][]float64, len(names))}
	for range rounds {
		for count, config := range configs {
			for i, cost := range costsOfLUNs(b, program, config, count) {
				samples[count][i] = append(samples[count][i], cost)
			}
		}
	}
	for i, name := range names {
		median := func(count int) float64 { return slices.Sorted(slices.Values(samples[count][i]))[rounds/2] }
		ratio := median(many) / median(few)
		b.Logf("%-26s %7.2f at %d LUNs, %7.2f at %d: %4.1f times (at most %d: %s)", name, median(few), few, median(many), many, ratio, goal, verdict(ratio <= goal))
	}
}
