//go:build ceph

package ceph

// #cgo CFLAGS: -Werror=incompatible-pointer-types
// #cgo LDFLAGS: -ldl
// #include "ceph.h"
import "C"

import (
	"fmt"
	"io"
	"os"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// load starts the goroutine that takes Ceph's events, for the rest of the process's life.
var load = sync.OnceValue(func() error {
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return os.NewSyscallError("pipe2", err)
	}
	runtime.LockOSThread() // The loader's complaint belongs to the thread.
	defer runtime.UnlockOSThread()
	if complaint := C.load(C.int(pipe[1])); complaint != nil {
		_, _ = unix.Close(pipe[0]), unix.Close(pipe[1])
		return fmt.Errorf("install Ceph's library librbd1, release 16 or later, and restart the daemon: %s", C.GoString(complaint))
	}
	if err := unix.SetNonblock(pipe[0], true); err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	go dispatch(os.NewFile(uintptr(pipe[0]), "Ceph's events"))
	return nil
})

// listeners are what events name. A number is never used again.
var listeners = struct {
	sync.Mutex
	last   uint64
	images map[uint64]*Image
	others map[uint64]func(C.struct_event)
}{images: map[uint64]*Image{}, others: map[uint64]func(C.struct_event){}}

// listen has f called, on a goroutine of its own, for each event with the number that it returns.
func listen(f func(C.struct_event)) uint64 {
	listeners.Lock()
	defer listeners.Unlock()
	listeners.last++
	listeners.others[listeners.last] = f
	return listeners.last
}

func unlisten(number uint64) {
	listeners.Lock()
	defer listeners.Unlock()
	delete(listeners.others, number)
	delete(listeners.images, number)
}

func dispatch(pipe io.Reader) {
	var events [128]C.struct_event
	buffer := unsafe.Slice((*byte)(unsafe.Pointer(&events)), unsafe.Sizeof(events))
	for {
		n, err := pipe.Read(buffer)
		if err != nil {
			panic("ceph: the pipe of events, which nothing closes, has failed: " + err.Error())
		}
		for _, e := range events[:n/C.sizeof_struct_event] {
			if e.transfer != nil {
				complete(e.transfer, int64(e.result))
				continue
			}
			listeners.Lock()
			if f := listeners.others[uint64(e.listener)]; f != nil {
				go f(e)
			}
			listeners.Unlock()
		}
	}
}

// check takes a result that is a negative errno if the call has failed.
func check[Result C.int | int64](result Result) error {
	switch errno := syscall.Errno(-result); {
	case result >= 0:
		return nil
	case errno == syscall.ESHUTDOWN:
		return fmt.Errorf("the cluster has blocklisted this client (%w)", errno)
	case errno == syscall.ENOSPC:
		return fmt.Errorf("the Ceph pool has a full OSD (%w); see ceph osd df", errno)
	case errno == syscall.EDQUOT:
		return fmt.Errorf("the Ceph pool has reached its quota (%w); see ceph osd pool get-quota", errno)
	default:
		return errno
	}
}

// cStrings frees together the strings that a function has made for C.
type cStrings []*C.char

func (s *cStrings) of(text string) *C.char {
	*s = append(*s, C.CString(text))
	return (*s)[len(*s)-1]
}

// orNull is for an argument whose default is NULL.
func (s *cStrings) orNull(text string) *C.char {
	if text == "" {
		return nil
	}
	return s.of(text)
}

func (s *cStrings) free() {
	for _, text := range *s {
		C.free(unsafe.Pointer(text))
	}
}

func chars(p []byte) *C.char { return (*C.char)(unsafe.Pointer(unsafe.SliceData(p))) }

// A handle keeps something of Ceph's from being freed while a call has it.
type handle struct {
	mu     sync.Mutex
	closed bool
	calls  sync.WaitGroup
}

func (h *handle) enter() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.closed {
		h.calls.Add(1)
	}
	return !h.closed
}

// call runs f unless the handle is closed.
func (h *handle) call(f func(*cStrings) C.int) error {
	if !h.enter() {
		return ErrClosed
	}
	defer h.calls.Done()
	var texts cStrings
	defer texts.free()
	return check(f(&texts))
}

// close waits for the calls under way, and reports whether it was the first close.
func (h *handle) close() bool {
	h.mu.Lock()
	first := !h.closed
	h.closed = true
	h.mu.Unlock()
	h.calls.Wait()
	return first
}
