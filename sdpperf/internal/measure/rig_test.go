package measure

import (
	"context"
	"log/slog"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"rdmastor/internal/net/rdma"
	"rdmastor/sdpperf/internal/link"
)

const testPatience = 30 * time.Second

var transports = []link.Transport{link.TCP, link.SDP}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A rig is a server on loopback, set up as sdpperf serve does it.
type rig struct {
	*testing.T
	server *Server
	addr   netip.AddrPort

	mu  sync.Mutex
	log strings.Builder
}

// newRig passes the server's connections through wraps.
func newRig(t *testing.T, patience time.Duration, wraps ...func(link.Conn) link.Conn) *rig {
	r := &rig{T: t}
	log := slog.New(slog.NewTextHandler(r, nil))
	listener, err := link.Listen(link.ListenConfig{
		Addr: netip.MustParseAddrPort("127.0.0.1:0"), TCP: true, SDP: true, Options: link.Options{RDMA: rdma.Auto}, Log: log,
	})
	r.must(err)
	r.server, r.addr = NewServer(log), listener.Addr()
	r.server.patience = patience
	var serving sync.WaitGroup
	serving.Go(func() {
		listener.Serve(t.Context(), func(conn link.Conn) {
			for _, wrap := range wraps {
				conn = wrap(conn)
			}
			r.server.Handle(t.Context(), conn)
		})
	})
	t.Cleanup(serving.Wait)
	return r
}

func (r *rig) Write(line []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.Write(line)
}

func (r *rig) logged() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.String()
}

func (r *rig) awaitLog(text string) {
	r.Helper()
	if !eventually(func() bool { return strings.Contains(r.logged(), text) }) {
		r.Fatalf("the log lacks %q:\n%s", text, r.logged())
	}
}

func eventually(ready func() bool) bool {
	for deadline := time.Now().Add(testPatience); !ready(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) wantError(err error, text string) {
	r.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		r.Errorf("got %v, want an error with %q", err, text)
	}
}

func (r *rig) target(transport link.Transport) link.Target {
	return link.Target{Transport: transport, Host: r.addr.Addr().String(), Port: r.addr.Port(), Options: link.Options{RDMA: rdma.Auto}}
}

// dial returns a connection on which the test speaks the protocol itself.
func (r *rig) dial(transport link.Transport) *flow {
	r.Helper()
	conn, _, err := r.target(transport).Dial(r.Context())
	r.must(err)
	r.Cleanup(conn.Abort)
	r.must(conn.SetDeadline(time.Now().Add(testPatience)))
	return &flow{conn: conn}
}

// ask sends a test, unchecked, and returns the server's refusal if there is one.
func (f *flow) ask(test Test) error {
	if err := writeControl(f.conn, test); err != nil {
		return err
	}
	_, err := f.readAnswer()
	return err
}

// wrapped returns a Dialer whose connections go through wrap.
func (r *rig) wrapped(transport link.Transport, wrap func(link.Conn) link.Conn) Dialer {
	return dialFunc(func(ctx context.Context) (link.Conn, link.Path, error) {
		conn, path, err := r.target(transport).Dial(ctx)
		return wrap(conn), path, err
	})
}

type dialFunc func(context.Context) (link.Conn, link.Path, error)

func (d dialFunc) Dial(ctx context.Context) (link.Conn, link.Path, error) { return d(ctx) }

// verified returns a test of count messages, with responses of the same size in RR.
func verified(kind Kind, size, count int64) Test {
	test := Test{Kind: kind, Size: size, Count: count, Duration: MaxDuration, Parallel: 1, Verify: true}
	if kind == RR {
		test.ResponseSize = size
	}
	return test
}
