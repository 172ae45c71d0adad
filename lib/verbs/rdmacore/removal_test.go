//go:build rdmacore

package rdmacore

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"rdmastor/verbs"
)

// scratchLink returns functions that delete and recreate the test's device.
func scratchLink(t *testing.T) (remove, add func()) {
	link := strings.Fields(os.Getenv("RDMASTOR_TEST_SCRATCH_LINK"))
	if len(link) == 0 {
		t.Skip(`deletes the device: set RDMASTOR_TEST_SCRATCH_LINK to its arguments for rdma link add, such as "rxe0 type rxe netdev eth0"`)
	}
	rdmaLink := func(args ...string) {
		t.Helper()
		done := make(chan error, 1)
		go func() {
			command := exec.Command("rdma", append([]string{"link"}, args...)...)
			command.Stderr = os.Stderr
			done <- command.Run()
		}()
		select {
		case err := <-done:
			must(t, err)
		case <-time.After(patience):
			// It cannot be killed: the kernel waits for this process.
			t.Fatalf("rdma link %v is stuck", args)
		}
	}
	return func() { rdmaLink("delete", link[0]) }, func() { rdmaLink(append([]string{"add"}, link...)...) }
}

func TestDeviceRemoval(t *testing.T) {
	addr := deviceAddr(t)
	remove, add := scratchLink(t)
	bound, wildcard := serve(t, addr, testConfig), serve(t, wildcardAddr(t), testConfig)
	dialler, acceptor := bound.connect(t, testConfig)
	read(t, dialler, acceptor)
	ended, other := wildcard.connect(t, testConfig)
	must(t, other.Close())
	_, firstCause := pollOne(t, ended)

	// Nobody polls or closes the connections, yet the device must come free.
	remove()
	for _, conn := range []verbs.Conn{dialler, acceptor} {
		if _, err := pollOne(t, conn); !errors.Is(err, verbs.ErrDeviceRemoved) {
			t.Errorf("Poll: got %v, want ErrDeviceRemoved", err)
		}
	}
	if _, err := pollOne(t, ended); !errors.Is(err, firstCause) {
		t.Errorf("a connection that had ended: got %v, want %v", err, firstCause)
	}
	if _, err := dialler.Register(make([]byte, 1), 0); err == nil {
		t.Error("Register succeeded without a device")
	}
	must(t, dialler.Close())
	if err := <-bound.failed; !errors.Is(err, verbs.ErrDeviceRemoved) {
		t.Errorf("Next: got %v, want ErrDeviceRemoved", err)
	}
	if _, err := (Provider{}).Listen(addr); !errors.Is(err, verbs.ErrNoDevice) {
		t.Errorf("Listen: got %v, want ErrNoDevice", err)
	}
	if _, err := (Provider{}).Dial(t.Context(), bound.Addr(), testConfig); !errors.Is(err, verbs.ErrNoDevice) {
		t.Errorf("Dial: got %v, want ErrNoDevice", err)
	}

	// The wildcard listener serves the next device, and frees it even when idle.
	for range 2 {
		add()
		dialler, acceptor = wildcard.connect(t, testConfig)
		read(t, dialler, acceptor)
		must(t, errors.Join(dialler.Close(), acceptor.Close()))
		remove()
	}
	add()
}
