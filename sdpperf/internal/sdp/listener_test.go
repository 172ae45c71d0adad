package sdp

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"syscall"
	"testing"

	"rdmastor/verbs"
)

type footprint struct {
	goroutines, descriptors int
	registered              int64
}

func measure(t *testing.T) footprint {
	t.Helper()
	open, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return footprint{runtime.NumGoroutine(), len(open), RegisteredBytes()}
}

func echo(c net.Conn) {
	defer c.Close()
	_, _ = io.CopyBuffer(c, c, make([]byte, 2*DefaultZcopyThreshold))
}

// visit uses one connection to an echo server, and ends it in one of five ways.
func visit(t *testing.T, r *rig, manner int, message []byte) error {
	var link verbs.Conn
	c := r.dialThrough(t, func(l verbs.Conn) verbs.Conn {
		link = l
		return l
	})
	switch manner {
	case 0: // in good order
		return errors.Join(put(c, message), get(c, make([]byte, len(message))), c.Close())
	case 1: // with the answer unread
		return errors.Join(put(c, message), c.Close())
	case 2: // killed with the answer on its way
		defer c.Abort()
		return errors.Join(put(c, message), get(c, make([]byte, 1)), link.Close())
	case 3: // killed in the middle of a Write
		written := inBackground(c.Write, make([]byte, 4*len(message)))
		err := get(c, make([]byte, len(message)/2))
		c.Abort()
		<-written
		return err
	}
	c.Abort() // without a word
	return nil
}

func TestNothingOutlivesAConnection(t *testing.T) {
	connections := 1000
	if testing.Short() {
		connections = 10
	}
	r := newRig(t, Config{})
	go func() {
		for c, err := r.Accept(); err == nil; c, err = r.Accept() {
			go echo(c)
		}
	}()
	before := measure(t)
	message := noise(DefaultZcopyThreshold + 8197)
	var visitors sync.WaitGroup
	for manner := range 5 {
		visitors.Go(func() {
			for i := range connections / 5 {
				if err := visit(t, r, manner, message[:len(message)>>(i%2)]); err != nil {
					t.Errorf("manner %d, connection %d: %v", manner, i, err)
					return
				}
			}
		})
	}
	visitors.Wait()
	var after footprint
	defer func() { t.Logf("before %+v, after %+v", before, after) }()
	eventually(t, "all was given back", func() bool {
		after = measure(t)
		return after.goroutines <= before.goroutines && after.descriptors <= before.descriptors && after.registered == 0
	})
}

func TestListenerJoinsSeveral(t *testing.T) {
	provider, addr := testProvider(t)
	first, err := provider.Listen(addr)
	must(t, err)
	second, err := provider.Listen(addr)
	must(t, err)
	drops := make(chan error, 2)
	l := Listen(Config{OnDrop: func(_ string, cause error) { drops <- cause }}, first, second)
	defer l.Close()
	for _, source := range []verbs.Listener{first, second} {
		a, b, err := (&rig{l, provider, source.Addr().IP}).connect()
		must(t, err)
		must(t, source.Close())
		wantError(t, <-drops, net.ErrClosed)
		transfer(t, a, b, 1)
		must(t, errors.Join(a.Close(), b.Close()))
	}
	_, err = l.Accept()
	wantError(t, err, net.ErrClosed)
}

func TestListenerCloseResetsTheUnaccepted(t *testing.T) {
	r := newRig(t, Config{})
	c := r.dialThrough(t, func(link verbs.Conn) verbs.Conn { return link })
	must(t, r.Close())
	wantError(t, get(c, []byte{0}), syscall.ECONNRESET)
}
