//go:build rdmacore

package rdmacore

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/verbs"
	"rdmastor/verbs/internal/conformance"
)

const patience = 60 * time.Second

var testConfig = verbs.Config{SendDepth: 8, ReceiveDepth: 8, OutboundReads: 1, InboundReads: 1}

// deviceAddr is an address of this machine on an RDMA device, with port 0.
func deviceAddr(t *testing.T) verbs.Addr {
	t.Helper()
	text := os.Getenv("RDMASTOR_TEST_RDMA_ADDR")
	if text == "" {
		t.Skip("needs an RDMA device: set RDMASTOR_TEST_RDMA_ADDR to its IP address (lib/lab does, in its guest)")
	}
	ip, err := netip.ParseAddr(text)
	if err != nil {
		t.Fatalf("RDMASTOR_TEST_RDMA_ADDR: %v", err)
	}
	return verbs.Addr{IP: netip.AddrPortFrom(ip, 0)}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func mentions(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Fatalf("got %v, want an error that mentions %q", err, word)
		}
	}
}

// A server accepts every request until Next fails.
type server struct {
	verbs.Listener
	accepted chan verbs.Conn
	failed   chan error
}

func serve(t *testing.T, addr verbs.Addr, config verbs.Config) *server {
	t.Helper()
	l, err := Provider{}.Listen(addr)
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	s := &server{l, make(chan verbs.Conn, 1), make(chan error, 1)}
	go func() {
		for {
			var conn verbs.Conn
			request, err := l.Next()
			if err == nil {
				conn, err = request.Accept(context.Background(), config)
			}
			if err != nil {
				s.failed <- err
				return
			}
			s.accepted <- conn
		}
	}()
	return s
}

func (s *server) next(t *testing.T) verbs.Conn {
	t.Helper()
	select {
	case conn := <-s.accepted:
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	case err := <-s.failed:
		t.Fatal(err)
	case <-time.After(patience):
		t.Fatal("no connection came")
	}
	return nil
}

// connect dials the server's port on the test's device.
func (s *server) connect(t *testing.T, config verbs.Config) (dialler, acceptor verbs.Conn) {
	t.Helper()
	addr := verbs.Addr{IP: netip.AddrPortFrom(deviceAddr(t).IP.Addr(), s.Addr().IP.Port())}
	dialler, err := Provider{}.Dial(t.Context(), addr, config)
	must(t, err)
	t.Cleanup(func() { _ = dialler.Close() })
	return dialler, s.next(t)
}

func pair(t *testing.T) (dialler, acceptor verbs.Conn) {
	t.Helper()
	return serve(t, deviceAddr(t), testConfig).connect(t, testConfig)
}

func register(t *testing.T, conn verbs.Conn, buf []byte, access verbs.Access) verbs.Region {
	t.Helper()
	region, err := conn.Register(buf, access)
	must(t, err)
	return region
}

// pollOne returns the next completion, or the end of the connection.
func pollOne(t *testing.T, conn verbs.Conn) (verbs.Completion, error) {
	t.Helper()
	var into [1]verbs.Completion
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		if n, err := conn.Poll(into[:], deadline); n > 0 || err != nil {
			return into[0], err
		}
	}
	t.Fatal("nothing completed")
	return into[0], nil
}

// run posts w and returns its outcome.
func run(t *testing.T, conn verbs.Conn, w verbs.Work) error {
	t.Helper()
	if err := conn.Post([]verbs.Work{w}); err != nil {
		return err
	}
	_, err := pollOne(t, conn)
	return err
}

// read fetches text from owner into a local-only region, whose key it returns.
func read(t *testing.T, reader, owner verbs.Conn) (localKey uint32) {
	t.Helper()
	text, got := []byte("remote memory"), make([]byte, 13)
	source, sink := register(t, owner, text, verbs.RemoteRead), register(t, reader, got, 0)
	must(t, run(t, reader, verbs.Work{Op: verbs.OpRead, Data: got, LocalKey: sink.LocalKey, RemoteKey: source.RemoteKey, RemoteAddr: source.Addr}))
	if !bytes.Equal(got, text) {
		t.Fatalf("read %q, want %q", got, text)
	}
	return sink.LocalKey
}

func TestConformance(t *testing.T) {
	conformance.Run(t, Provider{}, deviceAddr(t))
}

func TestNoDevice(t *testing.T) {
	// A machine that has devices is asked for an address that it lacks.
	addr := ipAddr("203.0.113.77:0")
	if _, err := (Provider{}).Listen(addr); !errors.Is(err, verbs.ErrNoDevice) {
		t.Errorf("Listen: got %v, want ErrNoDevice", err)
	}
	if devices, _ := filepath.Glob("/sys/class/infiniband/*"); len(devices) == 0 {
		if _, err := (Provider{}).Dial(t.Context(), ipAddr("127.0.0.1:1"), testConfig); !errors.Is(err, verbs.ErrNoDevice) {
			t.Errorf("Dial: got %v, want ErrNoDevice", err)
		}
	}
}

func TestBadConfig(t *testing.T) {
	_, err := Provider{}.Dial(t.Context(), ipAddr("127.0.0.1:1"), verbs.Config{PrivateData: make([]byte, verbs.MaxDialData+1)})
	mentions(t, err, "57 bytes of private data")
	_, err = Provider{}.Dial(t.Context(), ipAddr("127.0.0.1:1"), verbs.Config{SendDepth: -1})
	mentions(t, err, "negative depth")
}

func TestPeerNamesTheDevice(t *testing.T) {
	dialler, acceptor := pair(t)
	for _, info := range []verbs.Info{dialler.Info(), acceptor.Info()} {
		text, err := os.ReadFile("/sys/class/infiniband/" + info.Device + "/ports/" + strconv.Itoa(info.Port) + "/gids/0")
		must(t, err)
		if want := netip.MustParseAddr(strings.TrimSpace(string(text))).As16(); info.GID != want {
			t.Errorf("got GID %x, want %x", info.GID, want)
		}
	}
}

func TestDepthsAreClamped(t *testing.T) {
	huge := verbs.Config{SendDepth: 1 << 30, ReceiveDepth: 1 << 30, OutboundReads: 1 << 30, InboundReads: 1 << 30}
	dialler, acceptor := serve(t, deviceAddr(t), huge).connect(t, huge)
	read(t, dialler, acceptor)
}

func TestTooManyReceives(t *testing.T) {
	dialler, _ := pair(t)
	mentions(t, dialler.PostReceive(make([]verbs.Receive, testConfig.ReceiveDepth+1)), "9 receives", "depth of 8")
}

func TestBufferOutsideItsRegion(t *testing.T) {
	buf := make([]byte, 102)
	for _, data := range [][]byte{buf[:100], buf[2:], buf} {
		dialler, acceptor := pair(t)
		err := dialler.Post([]verbs.Work{{Op: verbs.OpSend, Data: data, LocalKey: register(t, dialler, buf[1:101], 0).LocalKey}})
		mentions(t, err, "Send of "+strconv.Itoa(len(data))+" bytes", "not inside the region")
		must(t, acceptor.Close())
	}
	dialler, _ := pair(t)
	mentions(t, dialler.PostReceive([]verbs.Receive{{Data: buf, LocalKey: 0x123}}), "local key 0x123")
}

func TestFailedCompletionIsExplained(t *testing.T) {
	dialler, acceptor := pair(t)
	in, out := make([]byte, 99), make([]byte, 100)
	must(t, acceptor.PostReceive([]verbs.Receive{{Data: in, LocalKey: register(t, acceptor, in, 0).LocalKey}}))
	must(t, dialler.Post([]verbs.Work{{Op: verbs.OpSend, Data: out, LocalKey: register(t, dialler, out, 0).LocalKey}}))
	_, err := pollOne(t, acceptor)
	mentions(t, err, "Receive of 99 bytes", acceptor.Info().Device, "status", "vendor code", "more than the buffer holds")
}

func TestLockedMemoryLimitIsExplained(t *testing.T) {
	dialler, _ := pair(t)
	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
	must(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 << 10, Max: limit.Max}))
	t.Cleanup(func() { must(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit)) })

	failure := make(chan error)
	go func() {
		// Root ignores the limit. This thread gives up that right, and ends with the goroutine.
		runtime.LockOSThread()
		err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0])
		if err == nil {
			_, err = dialler.Register(make([]byte, 1<<20), 0)
		}
		failure <- err
	}()
	mentions(t, <-failure, "1048576 bytes", "64 KiB", "ulimit -l")
}

// TestReadSinks follows, on any device, the path that iWARP adapters take.
func TestReadSinks(t *testing.T) {
	dialler, acceptor := pair(t)
	c := dialler.(*conn)
	c.exposeSinks = true
	untouched := register(t, dialler, make([]byte, 8), 0)
	key := read(t, dialler, acceptor)
	filled := c.regions[key]
	if filled.sink == nil || uint32(filled.sink.lkey) == key || c.regions[untouched.LocalKey].sink != nil {
		t.Fatal("want a second registration of the Read's region, and of no other")
	}
	must(t, dialler.Deregister(verbs.Region{LocalKey: key}))
	if filled.sink != nil || filled.mr != nil {
		t.Error("Deregister left a registration")
	}
	key = register(t, dialler, make([]byte, 8), verbs.ReadSink).LocalKey
	if sinkKey, err := c.sinkKeyLocked(key); sinkKey != key || err != nil {
		t.Errorf("a region that is meant for Reads was registered again (error %v)", err)
	}
}

// wildcardAddr is the wildcard of the test address's family.
func wildcardAddr(t *testing.T) verbs.Addr {
	t.Helper()
	if deviceAddr(t).IP.Addr().Is4() {
		return ipAddr("0.0.0.0:0")
	}
	return ipAddr("[::]:0")
}

func TestWildcardListener(t *testing.T) {
	s := serve(t, wildcardAddr(t), testConfig)
	dialler, acceptor := s.connect(t, testConfig)
	read(t, dialler, acceptor)
	if got, want := acceptor.Info().Local, dialler.Info().Remote; got != want {
		t.Errorf("the acceptor is at %v, want %v", got, want)
	}
	for _, taken := range []verbs.Addr{s.Addr(), dialler.Info().Remote} {
		if _, err := (Provider{}).Listen(taken); !errors.Is(err, unix.EADDRINUSE) || errors.Is(err, verbs.ErrNoDevice) {
			t.Errorf("Listen on %v: got %v, want EADDRINUSE", taken, err)
		}
	}
}

func TestListenOnServiceID(t *testing.T) {
	deviceAddr(t)
	addr := verbs.Addr{IB: verbs.IBAddr{ServiceID: 0x13f0000}}
	got := serve(t, addr, testConfig).Addr()
	if id := got.IB.ServiceID; got.IP.IsValid() || id>>16 != 0x13f || id&0xffff == 0 {
		t.Errorf("listening at %v, want a free service ID after %v", got, addr)
	}
	if _, err := (Provider{}).Listen(got); !errors.Is(err, unix.EADDRINUSE) {
		t.Errorf("a second Listen: got %v, want EADDRINUSE", err)
	}
	_, err := Provider{}.Listen(verbs.Addr{IB: verbs.IBAddr{ServiceID: 0x0002c90300001234}})
	mentions(t, err, "0x13fxxxx")
}
