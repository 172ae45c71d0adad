package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
)

// freezableDisks returns a healthy file, and then count on a filesystem of their own.
func freezableDisks(t *testing.T, count int, size int64) (*storetest.Filesystem, []string) {
	filesystem := storetest.NewFilesystemOf(t, fmt.Sprint(2*int64(count)*size/mib+8, "M"))
	paths := []string{newFile(t, t.TempDir(), "healthy", make([]byte, scsi.MaxTransfer))}
	dir := ownDir(t, filesystem)
	for i := range count {
		paths = append(paths, newFile(t, dir, fmt.Sprint(i), nil))
		must(t, os.Truncate(paths[1+i], size))
	}
	return filesystem, paths
}

func awaitAll(session *initiator.Session, count int) error {
	for count > 0 {
		finished, err := session.Wait()
		for _, c := range finished {
			if count--; c.Err != nil {
				return c.Err
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Root is exempt from the limit on processes, so the threads are counted instead.
func TestAFrozenFilesystemCostsOnlyItsOwnLUNs(t *testing.T) {
	const luns, writes, processLimit = 170, 64, 512
	eachCaching(t, func(t *testing.T, caching string) {
		filesystem, paths := freezableDisks(t, luns, writes*1024)
		s := served{daemontest.Start(t, t.TempDir(),
			exec.Command("prlimit", append([]string{fmt.Sprint("--nproc=", processLimit), "iserd", caching, "--name", targetName}, paths...)...)), t}
		var hosts sync.WaitGroup
		defer hosts.Wait()
		thaw, data := filesystem.Freeze(t), daemontest.Noise(1, writes*1024)
		defer thaw()
		for lun := 1; lun <= luns; lun++ {
			session := s.dial(false, writes)
			for at := 0; at < len(data); at += 1024 {
				session.Submit(transfer(wire.Write16, lun, at, data[at:][:1024]))
			}
			hosts.Go(func() {
				if err := awaitAll(session, writes); err != nil {
					t.Error(err)
				}
			})
		}

		last := fmt.Sprint("disk", luns)
		s.awaitStore("disk1", "stalled")
		s.awaitStore(last, "stalled")
		healthy := s.dial(false, 1)
		must(t, healthy.Do(transfer(wire.Write16, 0, 0, data)))
		must(t, healthy.Do(flush()))
		if threads := s.Threads(); threads > processLimit/2 || s.State("stores/disk0/state") != "ready" {
			t.Errorf("there are %d threads, and the healthy store is %s", threads, s.State("stores/disk0/state"))
		}
		s.awaitLog("a store is stalled")
		s.Eventually("the stall to show everywhere", func() bool {
			return strings.Contains(s.State("last_errors"), "\tstore\t1\tit has left a command unanswered") &&
				strings.Contains(s.State("metrics.prom"), `iserd_store_stalled{store="disk1"} 1`)
		})

		thaw()
		hosts.Wait()
		s.awaitStore(last, "ready")
		s.awaitLog("it is working again")
		for _, path := range paths[1:] {
			if got, err := os.ReadFile(path); !bytes.Equal(got, data) {
				t.Fatalf("%s lacks writes: %v", path, err)
			}
		}
	})
}

// With small writes the hung LUNs ask for more than twice the window, and with
// large ones for more than the session's buffers.
func TestHungLUNsDoNotStopTheirSessionsHealthyOne(t *testing.T) {
	const luns = 6
	t.Parallel()
	var cases sync.WaitGroup
	defer cases.Wait()
	for _, c := range []struct {
		writes, size int
		iser         bool
	}{{64, 512, false}, {64, 512, true}, {2, scsi.MaxTransfer, false}} {
		cases.Go(func() { // not t.Parallel, since they only wait
			t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
				filesystem, paths := freezableDisks(t, luns, int64(max(c.size, mib)))
				session, data := serveDisks(t, paths...).dial(c.iser, initiator.MaxDepth), make([]byte, c.size)
				thaw := filesystem.Freeze(t)
				for lun := 1; lun <= luns; lun++ {
					for range c.writes {
						session.Submit(transfer(wire.Write16, lun, 0, data))
					}
				}
				must(t, session.Do(transfer(wire.Write16, 0, 0, data)))
				must(t, session.Do(transfer(wire.Read16, 0, 0, make([]byte, c.size))))
				thaw()
				must(t, awaitAll(session, luns*c.writes))
			})
		})
	}
}

func TestIdleSessionsLeaveTheBuffersToOthers(t *testing.T) {
	s, data := serveDisks(t, newFile(t, t.TempDir(), "disk", make([]byte, mib)), "--buffer-limit=128M"), make([]byte, mib)
	for range 150 {
		must(t, s.dial(false, 1).Do(transfer(wire.Write16, 0, 0, data)))
	}
	if log := s.Log(); strings.Contains(log, "BUSY") {
		t.Errorf("the log ends\n%s", log)
	}
}

func TestWhatStalledReadersHeldGoesWithThem(t *testing.T) {
	const readers = 16
	t.Parallel()
	s := served{daemontest.Start(t, t.TempDir(), exec.Command(daemontest.Build(t), "null:1G", "--name", targetName, "--buffer-limit=2G")), t}
	atStart := s.Memory("RssAnon")
	var peers []*rudePeer
	for range readers {
		r := logIn(t, s.Process, 1)
		r.start(wire.Read16, 0, scsi.MaxTransfer)
		peers = append(peers, r)
	}
	s.Eventually("the unsent data to pile up", func() bool { return s.Memory("RssAnon") > atStart+readers*scsi.MaxTransfer/2 })
	for _, r := range peers {
		must(t, r.tcp.Close())
	}
	s.Eventually("the memory to go", func() bool { return s.Memory("RssAnon") < atStart+scsi.MaxTransfer })
}
