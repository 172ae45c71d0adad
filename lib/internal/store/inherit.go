package store

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Held are the descriptors of an open store. With them another program opens the same
// disk, and no lock on it is ever let go. Zero is none.
type Held struct {
	Claim int `json:"claim,omitempty"` // on the WWID
	Data  int `json:"data,omitempty"`  // the file, the device or the RAM disk's memory
}

// A Heritable store can be opened again from [Spec.Inherited].
type Heritable interface {
	Store
	// Held does not block. The descriptors stay the store's.
	Held() Held
}

// Close closes descriptors that were inherited.
func (h Held) Close() {
	for _, fd := range []int{h.Claim, h.Data} {
		if fd != 0 {
			_ = unix.Close(fd) // It is freed whatever is returned.
		}
	}
}

// Duplicate returns new descriptors, which keep the disk and its locks after the store is closed.
// The caller must close them, also after an error.
func (h Held) Duplicate() (copied Held, err error) {
	if h.Claim != 0 {
		copied.Claim, err = adopt(h.Claim)
	}
	if h.Data != 0 && err == nil {
		copied.Data, err = adopt(h.Data)
	}
	return copied, err
}

// RAMBytes returns the memory that a RAM disk's data takes.
func (h Held) RAMBytes() int64 {
	var stat unix.Stat_t
	_ = unix.Fstat(h.Data, &stat)
	return stat.Blocks * 512
}

// adopt copies an inherited descriptor, so that a store which fails to open loses nothing.
func adopt(fd int) (int, error) {
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 3)
	if err != nil {
		return 0, fmt.Errorf("taking over descriptor %d: %w", fd, err)
	}
	return own, nil
}

func adoptFile(fd int, name string) (*os.File, error) {
	own, err := adopt(fd)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(own), name), nil
}

// adoptBacking is openBacking for an inherited file. The path may lead elsewhere by now.
func adoptBacking(spec *Spec) (*os.File, Info, error) {
	flags, err := unix.FcntlInt(uintptr(spec.Inherited.Data), unix.F_GETFL, 0)
	if err == nil {
		_, err = unix.FcntlInt(uintptr(spec.Inherited.Data), unix.F_SETFL, flags&^unix.O_DIRECT)
	}
	if err != nil {
		return nil, Info{}, os.NewSyscallError("fcntl", err)
	}
	backing, err := adoptFile(spec.Inherited.Data, spec.Path)
	if err != nil {
		return nil, Info{}, err
	}
	return describeBacking(spec, backing, flags&unix.O_ACCMODE == unix.O_RDONLY, true)
}

func (f *file) Held() Held { return Held{Claim: f.claim.fd, Data: f.fd} }
