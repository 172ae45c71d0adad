package aio

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"rdmastor/internal/sys/buffer"
	"rdmastor/internal/testkit/machine"
)

const page = 4096

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func pages(t *testing.T, count int) []byte {
	t.Helper()
	memory, err := buffer.Map(count * page)
	must(t, err)
	t.Cleanup(func() { buffer.Unmap(memory) })
	return memory
}

// scratch returns a file whose blocks exist, so that no transfer need block.
func scratch(t *testing.T, count int) *File {
	t.Helper()
	fd, err := unix.Open(filepath.Join(t.TempDir(), "disk"), unix.O_RDWR|unix.O_CREAT|unix.O_DIRECT|unix.O_CLOEXEC, 0o600)
	if err != nil {
		machine.Lacks(t, "no direct I/O here: %v", err)
	}
	t.Cleanup(func() { _ = unix.Close(fd) })
	_, err = unix.Pwrite(fd, pages(t, count), 0)
	must(t, err)
	return New(fd, rand.Uint64())
}

// An outcome is a request's owner.
type outcome struct {
	Request
	completed, done atomic.Bool
}

func (o *outcome) Completed(done bool, _ error) {
	o.done.Store(done)
	o.completed.Store(true)
}

func add(t *testing.T, b *Batch, f *File, op Op, p []byte, offset int64) *outcome {
	t.Helper()
	o := &outcome{}
	if !b.Add(&o.Request, f, op, p, offset, o) {
		t.Fatal("the batch did not take the request")
	}
	return o
}

// await reports whether the transfer was done, without ever polling.
func (o *outcome) await(t *testing.T, b *Batch) bool {
	t.Helper()
	b.MaySleep(false)
	defer b.Poll()
	for began := time.Now(); !o.completed.Load(); time.Sleep(100 * time.Microsecond) {
		if time.Since(began) > time.Minute {
			t.Fatal("a request never completed")
		}
	}
	return o.done.Load()
}

// needAIO fails if transfers that could go in batches do not.
func needAIO(t *testing.T, f *File) {
	t.Helper()
	if f.ring == nil {
		machine.Lacks(t, "no AIO here")
	}
	for _, op := range []Op{Read, Write} {
		// A write that has to update the file's time may be refused, and so may any after a slow call.
		for tries, p := 0, pages(t, 1); ; tries++ {
			resumed := make(chan struct{})
			b := NewBatch(func() { close(resumed) })
			o := add(t, b, f, op, p, 0)
			if !b.Submit() {
				<-resumed
			}
			if o.await(t, b) {
				break
			} else if f.unbatchable.Load() {
				machine.Lacks(t, "no RWF_NOWAIT here")
			} else if tries == 1000 {
				t.Fatalf("operation %d is never done in a batch", op)
			}
			time.Sleep(2 * time.Millisecond)
			_, err := unix.Pwrite(f.fd, p, 0)
			must(t, err)
		}
	}
}

func TestLongWritesAndThoseIntoHolesNeedNoPlainCall(t *testing.T) {
	f, p := scratch(t, 1), pages(t, 2*maxBatched/page)
	needAIO(t, f)
	must(t, unix.Ftruncate(f.fd, 8<<20))
	for offset, length := range map[int64]int{1 << 20: page, 2 << 20: len(p)} {
		if done, err := f.await(Write, p[:length], offset); !done || err != nil {
			t.Errorf("%d bytes: done is %v, with error %v", length, done, err)
		}
	}
}

func TestOnlyRegularFilesAreAskedNotToWait(t *testing.T) {
	if scratch(t, 1).flags != noWait {
		t.Error("a file lacks RWF_NOWAIT")
	}
	// Describing a node does not open its device.
	node := filepath.Join(t.TempDir(), "device")
	if err := unix.Mknod(node, unix.S_IFBLK, 0); err != nil {
		machine.Lacks(t, "device nodes need root: %v", err)
	}
	fd, err := unix.Open(node, unix.O_PATH|unix.O_CLOEXEC, 0)
	must(t, err)
	defer func() { _ = unix.Close(fd) }()
	if New(fd, 0).flags != 0 {
		t.Error("a block device has RWF_NOWAIT")
	}
}

func TestLayoutIsTheKernels(t *testing.T) {
	var r Request
	if unsafe.Sizeof(r.block) != 64 || unsafe.Offsetof(r.block) != 0 || unsafe.Sizeof(event{}) != 32 || unsafe.Sizeof(header{}) != 32 {
		t.Error("want a struct iocb of 64 bytes at a request's start, and a struct io_event of 32")
	}
}

func TestEveryCallerGetsItsOwnResult(t *testing.T) {
	const callers = 200
	for name, spoil := range map[string]func(*testing.T, *File){
		"with AIO": needAIO,
		"without":  func(_ *testing.T, f *File) { f.ring = nil },
	} {
		t.Run(name, func(t *testing.T) {
			f, out, in := scratch(t, callers), pages(t, callers), pages(t, callers)
			spoil(t, f)
			var group sync.WaitGroup
			for at := 0; at < len(out); at += page {
				group.Go(func() {
					for round := range 5 {
						want, got := out[at:][:page], in[at:][:page]
						copy(want, bytes.Repeat([]byte{byte(at / page), byte(round)}, page/2))
						written, writeErr := f.Pwrite(want, int64(at))
						read, readErr := f.Pread(got, int64(at))
						if err := errors.Join(writeErr, readErr); err != nil || written != page || read != page || !bytes.Equal(got, want) {
							t.Errorf("at %d: wrote %d bytes and read %d, which differ, or %v", at, written, read, err)
						}
					}
				})
			}
			group.Wait()
		})
	}
}

func TestAFileWithoutNoWaitIsLeftOutOfBatches(t *testing.T) {
	needAIO(t, scratch(t, 1))
	fd, err := unix.MemfdCreate("disk", unix.MFD_CLOEXEC)
	must(t, err)
	defer func() { _ = unix.Close(fd) }()
	f, b, p := New(fd, rand.Uint64()), NewBatch(func() {}), pages(t, 1)
	o := add(t, b, f, Write, p, 0)
	if b.Submit(); o.await(t, b) || b.Add(&o.Request, f, Write, p, 0, o) {
		t.Error("the write was done, or the next one was taken")
	}
	if n, err := f.Pwrite(p, 0); n != page || err != nil {
		t.Errorf("the blocking call returned %d, %v", n, err)
	}
}

func TestResultsAreThoseOfThePlainCalls(t *testing.T) {
	f, p := scratch(t, 1), pages(t, 2)
	needAIO(t, f)
	if n, err := f.Pread(p, 0); n != page || err != nil {
		t.Errorf("a read over the end returned %d, %v", n, err)
	}
	if n, err := f.Pwrite(p, 8*page); n != len(p) || err != nil {
		t.Errorf("a write past the end returned %d, %v", n, err)
	}
	if _, err := New(-1, 0).Pread(p, 0); !errors.Is(err, unix.EBADF) {
		t.Errorf("a read of no file returned %v", err)
	}
	needAIO(t, f)
}

// A read of an empty pipe blocks within io_submit.
func TestABlockedSubmissionHoldsUpNeitherTheLoopNorOtherFiles(t *testing.T) {
	other, got := scratch(t, 1), make([]byte, 2)
	needAIO(t, other)
	var pipe [2]int
	must(t, unix.Pipe2(pipe[:], unix.O_CLOEXEC))
	defer func() { _, _ = unix.Close(pipe[0]), unix.Close(pipe[1]) }()
	resumed, stillMine := make(chan struct{}, 2), make(chan bool)
	hung, b := New(pipe[0], rand.Uint64()), NewBatch(func() { resumed <- struct{}{} })
	other.volume = new(volume) // which no slow call has been made to
	blocked, behind := add(t, b, hung, Read, got[:1], 0), add(t, b, other, Read, pages(t, 1), 0)
	go func() { stillMine <- b.Submit() }()
	select {
	case <-resumed:
	case <-time.After(time.Minute):
		t.Fatal("the loop was not taken over")
	}

	next := add(t, b, hung, Read, got[1:], 0)
	for !b.Submit() { // as on a very busy machine
		<-resumed
	}
	if !behind.await(t, b) || next.await(t, b) || blocked.completed.Load() {
		t.Error("want the other file's read done, and the next for the hung one handed back")
	}
	_, err := unix.Write(pipe[1], []byte("x"))
	must(t, err)
	if <-stillMine || !blocked.await(t, b) || got[0] != 'x' || hung.volume.blocked.Load() != 0 {
		t.Errorf("the blocked read got %q, or its goroutine went on with the loop", got)
	}
}
