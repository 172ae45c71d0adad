package measure

import (
	"context"
	"io"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/sdp"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

func TestServerRefusesTestsPastItsLimits(t *testing.T) {
	r := newRig(t, testPatience)
	for want, spoil := range map[string]func(*Test){
		`"flood" is not a test`:     func(t *Test) { t.Kind = "flood" },
		"not 67108865 bytes":        func(t *Test) { t.Size = MaxMessage + 1 },
		"not -1 bytes":              func(t *Test) { t.ResponseSize = -1 },
		"a stream has no responses": func(t *Test) { t.Kind = Stream },
		"at most 1h0m0s, not 2h":    func(t *Test) { t.Duration = 2 * time.Hour },
		"connections, not 129":      func(t *Test) { t.Parallel = MaxParallel + 1 },
		"the limit is 1 GiB":        func(t *Test) { t.Size, t.Parallel = MaxMessage, 16 },
	} {
		test := verified(RR, 1, 1)
		spoil(&test)
		for _, transport := range transports {
			r.wantError(r.dial(transport).ask(test), want)
		}
	}
}

func TestServerExplainsBadControlMessages(t *testing.T) {
	r := newRig(t, testPatience)
	for sent, want := range map[string]string{
		"GET / HTTP/1.0\r\n\r\n":   "not sdpperf",
		"sdpp\x00\x02\x00\x02{}":   "speaks version 2",
		"sdpp\x00\x01\xff\xff":     "may have 4096 bytes, not 65535",
		"sdpp\x00\x01\x00\x09{}":   "cut short",
		"sdpp\x00\x01\x00\x03[1]":  "malformed",
		"sdpp\x00\x01\x00\x04null": "is not a test",
	} {
		for _, transport := range transports {
			f := r.dial(transport)
			_, err := io.WriteString(f.conn, sent)
			r.must(err)
			r.must(f.conn.CloseWrite())
			_, err = f.readAnswer()
			r.wantError(err, want)
			r.awaitLog(want)
		}
	}
}

func TestBusyServerRefusesAndRecovers(t *testing.T) {
	r := newRig(t, testPatience)
	for _, c := range []struct {
		connections int
		buffers     int64
		want        string
	}{{maxConnections, 0, "its limit of 512 connections"}, {0, MaxBuffers, "hold 1 GiB of the server's 1 GiB"}} {
		for _, transport := range transports {
			if !eventually(func() bool { return r.server.reserve(c.connections, c.buffers) == nil }) {
				t.Fatal("the last test's share was not given back")
			}
			_, err := Run(t.Context(), r.target(transport), verified(RR, 1, 1))
			r.wantError(err, c.want)
			r.server.release(c.connections, c.buffers)
			_, err = Run(t.Context(), r.target(transport), verified(RR, 1, 1))
			r.must(err)
		}
	}
}

func TestServerDropsSilentClients(t *testing.T) {
	for _, transport := range transports {
		r := newRig(t, 50*time.Millisecond)
		_, err := r.dial(transport).conn.Write([]byte(magic))
		r.must(err)
		r.awaitLog("no progress for 50ms")
	}
}

func TestServerCutsOffAClientThatOverruns(t *testing.T) {
	r := newRig(t, 400*time.Millisecond)
	test := verified(Stream, 1, 0)
	test.Duration, test.Verify = time.Millisecond, false
	f := r.dial(link.TCP)
	r.must(f.ask(test))
	if !eventually(func() bool { _, err := f.conn.Write([]byte{startByte}); return err != nil }) {
		t.Fatal("the server went on reading")
	}
	// If this machine stalled, the server had another reason.
	if !strings.Contains(r.logged(), "no progress") {
		r.awaitLog("asked for 1ms and has not stopped")
	}
}

type usage struct {
	goroutines, descriptors, connections int
	registered, buffers                  int64
}

func (r *rig) usage() usage {
	descriptors, err := os.ReadDir("/proc/self/fd")
	r.must(err)
	r.server.mu.Lock()
	defer r.server.mu.Unlock()
	return usage{runtime.NumGoroutine(), len(descriptors), r.server.connections, sdp.RegisteredBytes(), r.server.buffers}
}

// kill starts an endless test, and closes the socket under SDP in the midst of it, as a process's death does.
func (r *rig) kill(test Test) error {
	var under verbs.Conn
	conn, err := sdp.Dial(r.Context(), func(ctx context.Context, addr verbs.Addr, config verbs.Config) (_ verbs.Conn, err error) {
		under, err = iwarp.Provider{}.Dial(ctx, addr, config)
		return under, err
	}, r.addr, sdp.Config{ZcopyThreshold: test.ZcopyThreshold})
	if err != nil {
		return err
	}
	defer conn.Abort()
	if err := writeControl(conn, test); err != nil {
		return err
	}
	if _, err := readControl[answer](conn); err != nil {
		return err
	}
	message := make([]byte, test.Size)
	message[0] = startByte
	if _, err := conn.Write(message); err != nil {
		return err
	}
	// In RR the server is now left with a response that nobody reads.
	defer time.AfterFunc(time.Millisecond, func() { _ = under.Close() }).Stop()
	for err == nil {
		_, err = conn.Write(message)
	}
	return nil
}

func TestNothingOutlivesAThousandConnections(t *testing.T) {
	const connections, clients, killEvery = 1000, 4, 5
	r := newRig(t, testPatience)
	// Once it has answered, the server has all the goroutines that it keeps.
	_, err := Run(t.Context(), r.target(link.SDP), verified(RR, 1, 1))
	r.must(err)
	before := r.usage()
	if !eventually(func() bool { before = r.usage(); return before.connections == 0 && before.registered == 0 }) {
		t.Fatalf("an idle server holds %+v", before)
	}

	var running sync.WaitGroup
	for client := range clients {
		running.Go(func() {
			for i := range connections / clients {
				test := verified([]Kind{Stream, RR}[client%2], 70_000, 1)
				test.ZcopyThreshold, test.Verify = []int{-1, 1}[client/2], false
				var err error
				if i%killEvery == 0 {
					err = r.kill(test)
				} else {
					_, err = Run(t.Context(), r.target(transports[min(i%7, 1)]), test)
				}
				if err != nil {
					t.Errorf("connection %d of client %d: %v", i, client, err)
					return
				}
			}
		})
	}
	running.Wait()

	var after usage
	if !eventually(func() bool {
		after = r.usage()
		return after.goroutines <= before.goroutines && after.descriptors <= before.descriptors &&
			after.connections == 0 && after.registered == 0 && after.buffers == 0
	}) {
		t.Errorf("the server began with %+v, and is left with %+v", before, after)
	}
	if dropped := strings.Count(r.logged(), "refused or dropped"); dropped != connections/killEvery {
		t.Errorf("%d connections were killed, and %d logged", connections/killEvery, dropped)
	}
	t.Logf("before %+v, after %+v", before, after)
}
