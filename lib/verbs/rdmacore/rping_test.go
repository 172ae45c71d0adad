//go:build rdmacore

package rdmacore

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"testing"
	"time"

	"rdmastor/verbs"
)

// In each round of rdma-core's rping, the client advertises a buffer that the
// server reads, and then one to which the server writes the same text. The
// server answers each advertisement with a Send.
const (
	rpingRounds = 10
	rpingSize   = 1000
	// An advertisement is an address:8, a key:4 and a length:4.
	advertisementSize = 16
)

func startRping(t *testing.T, role string, addr verbs.Addr) *exec.Cmd {
	t.Helper()
	if _, err := exec.LookPath("rping"); err != nil {
		t.Skip("needs rping, from rdmacm-utils")
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	command := exec.CommandContext(ctx, "rping", role, "-V", "-a", addr.IP.Addr().String(), "-p", strconv.Itoa(int(addr.IP.Port())),
		"-C", strconv.Itoa(rpingRounds), "-S", strconv.Itoa(rpingSize))
	command.Stderr = os.Stderr
	must(t, command.Start())
	t.Cleanup(func() {
		cancel()
		_ = command.Wait()
	})
	return command
}

// An rpingEnd has one buffer for each direction's Sends.
type rpingEnd struct {
	in, out []byte
	key     uint32
}

func (e *rpingEnd) config() verbs.Config {
	config := testConfig
	config.Prepare = func(conn verbs.Conn) error {
		buf := make([]byte, 2*advertisementSize)
		region, err := conn.Register(buf, 0)
		e.in, e.out, e.key = buf[:advertisementSize], buf[advertisementSize:], region.LocalKey
		return errors.Join(err, e.listen(conn))
	}
	return config
}

func (e *rpingEnd) listen(conn verbs.Conn) error {
	return conn.PostReceive([]verbs.Receive{{Data: e.in, LocalKey: e.key}})
}

func (e *rpingEnd) send() verbs.Work {
	return verbs.Work{Op: verbs.OpSend, Quiet: true, Data: e.out, LocalKey: e.key}
}

func TestServeRping(t *testing.T) {
	var e rpingEnd
	s := serve(t, deviceAddr(t), e.config())
	client := startRping(t, "-c", s.Addr())
	conn := s.next(t)
	text := make([]byte, rpingSize)
	region := register(t, conn, text, 0)
	be := binary.BigEndian
	for range rpingRounds {
		for _, op := range []verbs.Op{verbs.OpRead, verbs.OpWrite} {
			_, err := pollOne(t, conn)
			must(t, err)
			must(t, run(t, conn, verbs.Work{
				Op: op, Data: text[:be.Uint32(e.in[12:])], LocalKey: region.LocalKey,
				RemoteAddr: be.Uint64(e.in), RemoteKey: be.Uint32(e.in[8:]),
			}))
			must(t, e.listen(conn))
			must(t, conn.Post([]verbs.Work{e.send()}))
		}
	}
	must(t, client.Wait())
	if want := "rdma-ping-" + strconv.Itoa(rpingRounds-1); !bytes.HasPrefix(text, []byte(want)) {
		t.Errorf("the last text begins %q, want %q", text[:len(want)], want)
	}
}

func TestDialRping(t *testing.T) {
	probe := serve(t, deviceAddr(t), testConfig)
	must(t, probe.Close())
	startRping(t, "-s", probe.Addr())

	var e rpingEnd
	conn, err := Provider{}.Dial(t.Context(), probe.Addr(), e.config())
	for start := time.Now(); errors.Is(err, syscall.ECONNREFUSED) && time.Since(start) < patience; {
		time.Sleep(50 * time.Millisecond)
		conn, err = Provider{}.Dial(t.Context(), probe.Addr(), e.config())
	}
	must(t, err)
	defer conn.Close()

	text, echo := make([]byte, rpingSize), make([]byte, rpingSize)
	regions := []verbs.Region{register(t, conn, text, verbs.RemoteRead), register(t, conn, echo, verbs.RemoteWrite)}
	be := binary.BigEndian
	for round := range rpingRounds {
		copy(text, bytes.Repeat([]byte{'a' + byte(round)}, rpingSize-1))
		for _, region := range regions {
			be.PutUint64(e.out, region.Addr)
			be.PutUint32(e.out[8:], region.RemoteKey)
			be.PutUint32(e.out[12:], rpingSize)
			must(t, run(t, conn, e.send())) // until the server's Send
			must(t, e.listen(conn))
		}
		if !bytes.Equal(echo, text) {
			t.Fatalf("round %d: the echo differs", round)
		}
	}
}
