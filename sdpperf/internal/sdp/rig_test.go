package sdp

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"rdmastor/internal/net/rdma"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

// patience bounds waits that succeed at once on an idle machine.
const patience = 30 * time.Second

var (
	bcopy = Config{ZcopyThreshold: -1}
	// zcopy never falls back for want of a reader, however loaded the machine.
	zcopy = Config{ZcopyThreshold: 1, offerLife: time.Hour}
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got the error %v, want %v", err, want)
	}
}

func mentions(t testing.TB, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Fatalf("got the error %v, want one that says %q", err, words)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatalf("it never happened that %s", what)
		}
	}
}

// locked makes a look at c's insides safe.
func locked(c *Conn, holds func() bool) func() bool {
	return func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return holds()
	}
}

func noise(size int) []byte {
	p := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size), byte(size >> 8), byte(size >> 16)}).Read(p)
	return p
}

// A rig is a listener, and the provider that reaches it.
type rig struct {
	*Listener
	provider verbs.Provider
	addr     netip.AddrPort
}

// testProvider is software iWARP on loopback, or rdma-core where
// RDMASTOR_TEST_RDMA_ADDR is the IP address of a device (lib/lab, in its guest).
func testProvider(t testing.TB) (verbs.Provider, verbs.Addr) {
	t.Helper()
	text := os.Getenv("RDMASTOR_TEST_RDMA_ADDR")
	if text == "" {
		return iwarp.Provider{}, verbs.Addr{IP: netip.MustParseAddrPort("127.0.0.1:0")}
	}
	adapter, ok := rdma.Adapter(nil)
	if !ok {
		t.Fatal(rdma.ErrNotBuiltIn)
	}
	ip, err := netip.ParseAddr(text)
	must(t, err)
	return adapter, verbs.Addr{IP: netip.AddrPortFrom(ip, 0)}
}

func newRig(t testing.TB, cfg Config) *rig {
	t.Helper()
	provider, addr := testProvider(t)
	source, err := provider.Listen(addr)
	must(t, err)
	r := &rig{Listen(cfg, source), provider, source.Addr().IP}
	t.Cleanup(func() { _ = r.Close() })
	return r
}

func (r *rig) connect() (dialler, acceptor *Conn, err error) {
	if dialler, err = Dial(context.Background(), r.provider.Dial, r.addr, r.cfg); err != nil {
		return nil, nil, err
	}
	accepted, err := r.Accept()
	if err != nil {
		dialler.Abort()
		return nil, nil, err
	}
	return dialler, accepted.(*Conn), nil
}

// pair returns the two ends of a stream, on which nothing blocks for ever.
func pair(t testing.TB, cfg Config) (dialler, acceptor *Conn) {
	t.Helper()
	dialler, acceptor, err := newRig(t, cfg).connect()
	must(t, err)
	abort := func() {
		dialler.Abort()
		acceptor.Abort()
	}
	watchdog := time.AfterFunc(patience, abort)
	t.Cleanup(func() {
		watchdog.Stop()
		abort()
	})
	return dialler, acceptor
}

// An outcome is what a Read or a Write returned.
type outcome struct {
	n   int
	err error
}

func inBackground(call func([]byte) (int, error), p []byte) <-chan outcome {
	done := make(chan outcome, 1)
	go func() {
		n, err := call(p)
		done <- outcome{n, err}
	}()
	return done
}

// dialThrough connects by a link that wrap has changed.
func (r *rig) dialThrough(t testing.TB, wrap func(verbs.Conn) verbs.Conn) *Conn {
	t.Helper()
	c, err := Dial(t.Context(), func(ctx context.Context, addr verbs.Addr, config verbs.Config) (verbs.Conn, error) {
		link, err := r.provider.Dial(ctx, addr, config)
		return wrap(link), err
	}, r.addr, r.cfg)
	must(t, err)
	t.Cleanup(c.Abort)
	return c
}

func (r *rig) next(t testing.TB) *Conn {
	t.Helper()
	accepted, err := r.Accept()
	must(t, err)
	c := accepted.(*Conn)
	t.Cleanup(c.Abort)
	return c
}
