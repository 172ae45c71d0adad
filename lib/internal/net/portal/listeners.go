package portal

import (
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"
)

// Listeners are a process's TCP listeners, which its next program can inherit.
// Peers that connect meanwhile wait in their backlogs.
type Listeners struct {
	mu              sync.Mutex
	open, inherited []*net.TCPListener
}

// Inherit takes descriptors from [Listeners.Pause], for portals that open on their addresses.
func (l *Listeners) Inherit(fds []int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, fd := range fds {
		file := os.NewFile(uintptr(fd), "listener")
		if listener, _ := net.FileListener(file); listener != nil { // else its portal binds anew
			l.inherited = append(l.inherited, listener.(*net.TCPListener))
		}
		_ = file.Close()
	}
}

// CloseInherited closes those that no portal has taken.
func (l *Listeners) CloseInherited() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, listener := range l.inherited {
		_ = listener.Close()
	}
	l.inherited = nil
}

// listen takes an inherited listener, or else calls bind. Port 0 takes the first on that address.
func (l *Listeners) listen(addr netip.AddrPort, bind func() (*net.TCPListener, error)) (listener *net.TCPListener, err error) {
	if l == nil {
		return bind()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.IndexFunc(l.inherited, func(old *net.TCPListener) bool {
		bound := plain(old.Addr().(*net.TCPAddr).AddrPort())
		return bound == addr || addr.Port() == 0 && bound.Addr() == addr.Addr()
	}); i >= 0 {
		listener = l.inherited[i]
		l.inherited = slices.Delete(l.inherited, i, i+1)
	} else if listener, err = bind(); err != nil {
		return nil, err
	}
	l.open = append(slices.DeleteFunc(l.open, func(old *net.TCPListener) bool { return descriptor(old) < 0 }), listener)
	return listener, nil
}

// descriptor is -1 once the listener is closed.
func descriptor(listener *net.TCPListener) int {
	number := -1
	if raw, err := listener.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { number = int(fd) })
	}
	return number
}

// Pause stops accepting, and returns the descriptors, which stay the portals'.
func (l *Listeners) Pause() (fds []int) { return l.setDeadline(time.Unix(1, 0)) }

// Resume undoes Pause.
func (l *Listeners) Resume() { l.setDeadline(time.Time{}) }

func (l *Listeners) setDeadline(deadline time.Time) (fds []int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, listener := range l.open {
		if listener.SetDeadline(deadline) == nil {
			fds = append(fds, descriptor(listener))
		}
	}
	return fds
}
