package aio

import (
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From <linux/aio_abi.h>.
const (
	opRead, opWrite = 0, 1
	signalEventfd   = 1
	// aio_key and aio_rw_flags swap places with the byte order, so the flags are always the high half.
	noWait, dataSync = unix.RWF_NOWAIT << 32, unix.RWF_DSYNC << 32
)

// A controlBlock is a struct iocb.
type controlBlock struct {
	data, keyAndFlags uint64
	op, _             uint16
	fd                uint32
	address, length   uint64
	offset, _         int64
	flags, eventfd    uint32
}

// An event is a struct io_event.
type event struct {
	data, _   uint64
	result, _ int64
}

// A header is the struct aio_ring of the kernel's fs/aio.c, which the events follow.
// The kernel moves the tail, and lets a program move the head.
type header struct {
	_, size                        uint32
	head, tail                     atomic.Uint32
	magic, _, incompatible, length uint32
}

const (
	ringMagic = 0xa10a10a1
	// ringSize counts against fs.aio-max-nr. The kernel makes room for about twice
	// as many, and requests beyond that take a thread each.
	ringSize    = 1024
	maxRings    = 8
	collectSize = 32
)

// A ring is an AIO context. Whoever collects from it completes everyone's requests.
type ring struct {
	header  *header // its address is the context's name
	events  []event
	eventfd uint32
	signal  syscall.RawConn // of the eventfd

	collecting sync.Mutex
	inFlight   atomic.Int32
	sleepers   atomic.Int32 // those that have requests in it, and are not polling
	reaping    atomic.Bool
	reapFunc   func()
	wakeFunc   func(uintptr) bool

	// The batch that submitted last, and since when no other has.
	user, userSince atomic.Int64
}

// rings last as long as the process, since destroying one waits for every disk. Each
// has at most one loop polling it, so half the processors are left for other work.
var rings = sync.OnceValue(func() (all []*ring) {
	for range min(maxRings, max(1, runtime.GOMAXPROCS(0)/2)) {
		if g := newRing(); g != nil {
			all = append(all, g)
		}
	}
	return all
})

var ringTurn atomic.Uint32

// nextRing returns nil where AIO is missing, forbidden or used up.
func nextRing() *ring {
	if all := rings(); len(all) > 0 {
		return all[ringTurn.Add(1)%uint32(len(all))]
	}
	return nil
}

func newRing() *ring {
	g := &ring{}
	if _, _, errno := unix.Syscall(unix.SYS_IO_SETUP, ringSize, uintptr(unsafe.Pointer(&g.header)), 0); errno != 0 {
		return nil
	}
	if g.header.magic != ringMagic || g.header.incompatible != 0 {
		return nil
	}
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil
	}
	g.events = unsafe.Slice((*event)(unsafe.Add(unsafe.Pointer(g.header), g.header.length)), g.header.size)
	g.eventfd, g.reapFunc, g.wakeFunc = uint32(fd), g.reap, g.wake
	g.signal, _ = os.NewFile(uintptr(fd), "aio").SyscallConn() // fails only for a nil file
	return g
}

// submit may block. The caller must then collect, or be a sleeper, until all have completed.
func (g *ring) submit(requests []*Request) {
	for _, r := range requests {
		// The kernel hands this back. The request's owner keeps it alive.
		*(*uintptr)(unsafe.Pointer(&r.block.data)) = uintptr(unsafe.Pointer(r))
		r.block.flags, r.block.eventfd = signalEventfd, g.eventfd
	}
	// Counted first: the call may block after some have completed.
	g.inFlight.Add(int32(len(requests)))
	g.startReaper()
	for len(requests) > 0 {
		n, _, errno := unix.Syscall(unix.SYS_IO_SUBMIT, uintptr(unsafe.Pointer(g.header)), uintptr(len(requests)), uintptr(unsafe.Pointer(&requests[0])))
		if errno != 0 { // about the first
			n = 1
			g.refuse(requests[0], errno)
		}
		requests = requests[n:]
	}
}

func (g *ring) refuse(r *Request, errno unix.Errno) {
	if errno != unix.EOPNOTSUPP {
		errno = unix.EAGAIN // the plain call will say what is wrong, if anything
	}
	g.inFlight.Add(-1)
	one := uint64(1) // The reaper may be waiting for this request alone.
	_, _, _ = unix.RawSyscall(unix.SYS_WRITE, uintptr(g.eventfd), uintptr(unsafe.Pointer(&one)), unsafe.Sizeof(one))
	r.complete(-int64(errno))
}

func (g *ring) hasEvents() bool { return g.header.head.Load() != g.header.tail.Load() }

// collect completes the requests whose results have come.
func (g *ring) collect() {
	for g.hasEvents() {
		var taken [collectSize]event
		n := 0
		g.collecting.Lock()
		head := g.header.head.Load()
		for tail := g.header.tail.Load(); head != tail && n < len(taken); n++ {
			taken[n], head = g.events[head], (head+1)%uint32(len(g.events))
		}
		g.inFlight.Add(-int32(n))
		g.header.head.Store(head)
		g.collecting.Unlock()
		for i := range n {
			(*(**Request)(unsafe.Pointer(&taken[i].data))).complete(taken[i].result)
		}
	}
}

func (g *ring) addSleeper() {
	g.sleepers.Add(1)
	g.startReaper()
}

func (g *ring) needsReaper() bool { return g.sleepers.Load() > 0 && g.inFlight.Load() > 0 }

func (g *ring) startReaper() {
	if g.needsReaper() && !g.reaping.Load() && !g.reaping.Swap(true) {
		go g.reapFunc()
	}
}

// reap never reads the eventfd: Go's poller is edge-triggered, and the count has 64 bits.
func (g *ring) reap() {
	_ = g.signal.Read(g.wakeFunc) // the file is never closed and has no deadline
	g.reaping.Store(false)
	g.startReaper()
}

func (g *ring) wake(uintptr) (over bool) {
	g.collect()
	return !g.needsReaper()
}
