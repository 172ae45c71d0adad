package iscsitarget_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"testing"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/net/rdma"
	"rdmastor/internal/server/config"
	"rdmastor/internal/testkit/daemontest"
)

// A load keeps commands in flight through our own initiator, in the target's
// process, so its allocations are those of both ends.
type load struct {
	rig      *rig
	disk     *initiator.Disk
	commands []initiator.Command
	write    bool
	next     int64
}

// newLoad keeps 32 commands of 4 KiB in flight, in a session of its own.
func (r *rig) newLoad(scheme string, write bool) *load {
	const size, depth = 4096, 32
	t, l := r.TB, &load{rig: r, write: write, commands: make([]initiator.Command, depth), next: rand.Int64N(diskSize/size) * size}
	url, err := initiator.ParseURL(fmt.Sprintf("%s://%v/%s/%d", scheme, r.Addr, targetName, ramLUN))
	must(t, err)
	session, err := initiator.Dial(url, initiator.Options{InitiatorName: fmt.Sprintf("%s-%p", hostName, l), Depth: depth, RDMA: rdma.IWARP})
	must(t, err)
	t.Cleanup(session.Close)
	l.disk, err = session.OpenDisk(ramLUN)
	must(t, err)
	for i := range l.commands {
		l.commands[i].Data = make([]byte, size)
		l.submit(&l.commands[i])
	}
	l.run(20 * depth)
	return l
}

func (l *load) submit(c *initiator.Command) {
	l.next = (l.next + 7*int64(len(c.Data))) % diskSize
	if l.write {
		l.disk.PrepareWrite(c, c.Data, l.next)
	} else {
		l.disk.PrepareRead(c, c.Data, l.next)
	}
	l.disk.Submit(c)
}

func (l *load) run(commands int) {
	for commands > 0 {
		finished, err := l.disk.Wait()
		if err != nil {
			l.rig.Fatal(err)
		}
		for _, c := range finished {
			if c.Err != nil {
				l.rig.Fatal(c.Err)
			}
			l.submit(c)
		}
		commands -= len(finished)
	}
}

// diskIn returns a file in a new directory under parent.
func diskIn(t testing.TB, parent string) string {
	dir, err := os.MkdirTemp(parent, "rdmastor-test-")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	must(t, os.WriteFile(dir+"/disk", make([]byte, diskSize), 0o600))
	return dir + "/disk"
}

type runner[T testing.TB] interface {
	testing.TB
	Run(name string, f func(T)) bool
}

// eachDisk covers both transports, both directions, and each way in which a store is called.
func eachDisk[T runner[T]](t T, run func(t T, r *rig, scheme string, write bool)) {
	for _, disk := range [][2]string{{"ram", "ram:32M"}, {"tmpfs", diskIn(t, "/dev/shm")}, {"cached", diskIn(t, "")}, {"direct", diskIn(t, "")}} {
		for _, scheme := range []string{"iscsi", "iser"} {
			for _, direction := range []string{"read", "write"} {
				t.Run(scheme+"/"+disk[0]+"/"+direction, func(t T) {
					options := config.Options{Fabric: config.ISCSI, Name: targetName, Disks: disk[1:], PageCache: disk[0] == "cached"}
					run(t, &rig{daemontest.New(t, options, start)}, scheme, direction == "write")
				})
			}
		}
	}
}

func BenchmarkIO4KiBDepth32(b *testing.B) {
	eachDisk(b, func(b *testing.B, r *rig, scheme string, write bool) {
		l := r.newLoad(scheme, write)
		b.SetBytes(4096)
		b.ReportAllocs()
		b.ResetTimer()
		l.run(b.N)
	})
}

func TestIODoesNotAllocate(t *testing.T) {
	if daemontest.BuildSetting("-race") == "true" {
		t.Skip("the race detector empties pools at random")
	}
	eachDisk(t, func(t *testing.T, r *rig, scheme string, write bool) {
		const commands = 5000
		l := r.newLoad(scheme, write)
		// Buffers and the runtime's own caches may still grow a little.
		if allocations := testing.AllocsPerRun(1, func() { l.run(commands) }); allocations > commands/20 {
			t.Errorf("%v allocations in %d commands", allocations, commands)
		}
	})
}
