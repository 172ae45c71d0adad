package sdp

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"rdmastor/verbs"
)

const shortPeerTimeout = 10 * time.Millisecond

// A pausableLink stops polling, as a stopped process does, while paused is locked.
type pausableLink struct {
	verbs.Conn
	paused *sync.Mutex
}

func (l pausableLink) Poll(into []verbs.Completion, deadline time.Time) (int, error) {
	n, err := l.Conn.Poll(into, deadline)
	l.paused.Lock()
	defer l.paused.Unlock()
	return n, err
}

// A probedLink counts probes. Once unreachable is set it fails at a probe, as an adapter does without an acknowledgement.
type probedLink struct {
	verbs.Conn
	probeCount  atomic.Int64
	unreachable atomic.Bool
}

func (l *probedLink) Post(work []verbs.Work) error {
	if work[0].Op == verbs.OpWrite {
		if l.probeCount.Add(1); l.unreachable.Load() {
			return errors.Join(syscall.ETIMEDOUT, l.Close())
		}
	}
	return l.Conn.Post(work)
}

func shortenPeerTimeout(c *Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cfg.PeerTimeout = shortPeerTimeout
}

func TestFlushBeforeCloseWaitsForAPausedPeer(t *testing.T) {
	r := newRig(t, bcopy)
	var paused sync.Mutex
	reader := r.dialThrough(t, func(link verbs.Conn) verbs.Conn { return pausableLink{link, &paused} })
	writer := r.next(t)
	shortenPeerTimeout(writer)
	paused.Lock()
	resume := sync.OnceFunc(paused.Unlock)
	defer resume()
	must(t, errors.Join(put(writer, []byte("payload")), writer.CloseWrite()))
	flushed := make(chan error, 1)
	go func() { flushed <- writer.Flush() }()
	select {
	case err := <-flushed:
		t.Fatalf("Flush returned %v before the acknowledgement", err)
	case <-time.After(20 * shortPeerTimeout):
	}
	resume()
	must(t, <-flushed)
	if received, err := io.ReadAll(reader); err != nil || string(received) != "payload" {
		t.Errorf("read %q, %v; expected the payload and EOF", received, err)
	}
}

func TestProbeAbortsABlockedWriteOnlyIfThePeerIsUnreachable(t *testing.T) {
	r := newRig(t, bcopy)
	link := new(probedLink)
	writer := r.dialThrough(t, func(inner verbs.Conn) verbs.Conn {
		link.Conn = inner
		return link
	})
	reader := r.next(t)
	shortenPeerTimeout(writer)
	written := inBackground(writer.Write, noise(2*receiveCount*maxPayload))
	eventually(t, "3 probes were sent", func() bool { return link.probeCount.Load() >= 3 })
	if len(written) > 0 {
		t.Fatalf("Write to a reachable peer returned %v", <-written)
	}
	link.unreachable.Store(true)
	if result := <-written; result.err == nil {
		t.Error("Write to an unreachable peer succeeded")
	}
	_, err := io.ReadAll(reader)
	wantError(t, err, syscall.ECONNRESET)
}
