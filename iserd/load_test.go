package main

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/net/rdma"
	"rdmastor/internal/server/top"
	"rdmastor/internal/testkit/daemontest"
	wire "rdmastor/pdu/scsi"
)

// At one byte a second, only the first command goes.
const crawl = `"attributes":{"max_bytes_per_sec":1}`

func (s served) awaitMetric(sample string) {
	s.t.Helper()
	s.Eventually("the metrics to have "+sample, func() bool { return strings.Contains(s.State("metrics.prom")+"\n", "\niserd_"+sample+"\n") })
}

// await returns the next commands that finish.
func (h host) await() []*initiator.Command {
	for {
		finished, err := h.Wait()
		if must(h.t, err); len(finished) > 0 {
			return finished
		}
	}
}

func TestALimitedLUNLeavesTheWindowToOthers(t *testing.T) {
	s := newSite(t, object{0, "ramdisk", "slow", "," + crawl}, object{1, "ramdisk", "fast", ""})
	a := s.save(`"authentication":0`, `"authentication":0,"default_cmdsn_depth":4`).start().host("a")
	must(t, a.write(0, 1))
	const throttled = 20
	for i := range throttled {
		a.Submit(transfer(wire.Write16, 0, 4096*i, daemontest.Noise(2, 4096)))
	}
	a.Submit(transfer(wire.Read16, 1, 0, make([]byte, 4096)))
	finished := a.await()
	expect(t, len(finished) == 1 && finished[0].LUN == 1 && finished[0].Err == nil, "the other LUN did not answer first")

	s.awaitMetric(`store_commands_throttled{store="slow"} 20`)
	var frame top.Frame
	must(t, json.Unmarshal([]byte(s.run("top --json --count 1", 0)), &frame))
	expect(t, frame.Hosts[0].Name == "iqn.2026-01.test:a" && frame.Hosts[0].Throttled == throttled && frame.Stores[0].Oldest > 0, fmt.Sprint(frame))

	s.objects[0].more = ""
	s.save(`"authentication":0`, `"authentication":0,"default_cmdsn_depth":4`)
	s.run("reload --dry-run", 0, "change store ramdisk/slow", ", max_bytes_per_sec 1\n")
	s.run("reload", 0)
	for left := throttled; left > 0; left -= len(finished) {
		finished = a.await()
		for _, c := range finished {
			must(t, c.Err)
		}
	}
	expect(t, a.holds(0, 2), "a throttled write was lost")
}

func TestAnACLsLimitComesLiveAndDelaysNoRestart(t *testing.T) {
	s := newSite(t, object{0, "ramdisk", "r", ""}, object{1, "ramdisk", "other", ""}).save().start()
	a, b := s.host("a"), s.host("b")
	s.save(`test:a"`, `test:a",`+crawl).run("reload --dry-run", 0, "change access for iqn.2026-01.test:a", "no CHAP, max_bytes_per_sec 1; was no CHAP")
	s.run("reload", 0)
	must(t, a.write(1, 1))
	a.Submit(transfer(wire.Write16, 0, 0, daemontest.Noise(3, 4096)))
	a.Submit(&initiator.Command{CDB: [16]byte{byte(wire.TestUnitReady)}})
	a.await() // The write has arrived.
	must(t, b.write(0, 1))
	must(t, b.write(0, 2))
	s.awaitMetric(`host_commands_throttled{initiator="iqn.2026-01.test:a"} 1`)

	b.Close()
	s.awaitMetric("sessions 1")
	s.awaitMetric(`host_latency_seconds_count{initiator="iqn.2026-01.test:b"} 2`)
	s.run("restart", 0)
	expect(t, s.host("b").holds(0, 2), "a throttled write landed after all")
	lines := s.run("top --count 2", 0, "\nhost\tiqn.2026-01.test:b\t", "\nstore\tother\t0.0\t")
	expect(t, strings.Count(lines, "time\t") == 2, lines)
}

func TestTopNeedsADaemon(t *testing.T) {
	served{&daemontest.Process{StateDir: t.TempDir()}, t}.run("top", 3, "iserd is not running")
}

func BenchmarkLimits(b *testing.B) {
	const warming, measuring = time.Second, 4 * time.Second
	for _, limit := range []struct {
		on, key     string
		value, size int
		opcode      wire.Opcode
	}{
		{"store", "max_iops", 200, 4096, wire.Read16},
		{"acl", "max_iops", 50_000, 4096, wire.Write16},
		{"store", "max_bytes_per_sec", 200 * mib, mib, wire.Write16},
		{"acl", "max_bytes_per_sec", 20 * mib, 64 << 10, wire.Read16},
	} {
		b.Run(limit.on+"/"+limit.key, func(b *testing.B) {
			dir, set := b.TempDir(), map[string]string{limit.on: fmt.Sprintf("%q:%d", limit.key, limit.value)}
			must(b, os.WriteFile(dir+"/config.json", fmt.Appendf(nil, `{
				"storage_objects":[{"plugin":"ramdisk","name":"r","size":%d,"attributes":{%s}}],
				"targets":[{"fabric":"iscsi","wwn":%q,"tpgs":[{"attributes":{"authentication":0},
				"luns":[{"index":0,"storage_object":"/backstores/ramdisk/r"}],
				"node_acls":[{"node_wwn":%q,"attributes":{%s},"mapped_luns":[{"index":0,"tpg_lun":0}]}]}]}]}`,
				scaleDisk+mib, set["store"], targetName, hostName, set["acl"]), 0o600))
			p := daemontest.Start(b, dir, exec.Command("iserd", "--config", dir+"/config.json"))
			session, err := initiator.Dial(
				initiator.URL{ISER: true, Portal: initiator.Portal{Host: p.Addr.Addr().String(), Port: p.Addr.Port()}, Target: targetName},
				initiator.Options{InitiatorName: hostName, Depth: 32, RDMA: rdma.IWARP, Timeout: patience})
			must(b, err)
			defer session.Close()
			began, commands := time.Now().Add(warming), 0
			must(b, pump(session, limit.opcode, make([]byte, limit.size), 32, func() bool {
				since := time.Since(began)
				if since >= 0 && since < measuring {
					commands++
				}
				return since < measuring
			}))
			rate := float64(commands) / measuring.Seconds()
			if limit.key != "max_iops" {
				rate *= float64(limit.size)
			}
			off := rate/float64(limit.value) - 1
			b.Logf("%s %d gave %.0f: %+.2f%% (within 5%%: %s)", limit.key, limit.value, rate, 100*off, verdict(math.Abs(off) <= 0.05))
		})
	}
}
