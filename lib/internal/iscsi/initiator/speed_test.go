package initiator

import (
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"rdmastor/internal/iscsi/tcp"
	"rdmastor/pdu/iscsi"
)

// echoTarget answers every command at once with 4 KiB, and allocates nothing.
type echoTarget struct {
	conn   *tcp.Conn
	header iscsi.Header
	block  [4096]byte
}

func (*echoTarget) Sink(*iscsi.Header) ([]byte, error) { return nil, nil }

func (e *echoTarget) Handle(h *iscsi.Header, _ []byte, _ bool) error {
	sequence := iscsi.Sequence{ExpCmdSN: h.CmdSN() + 1, MaxCmdSN: h.CmdSN() + 64}
	pdu := iscsi.DataIn{Final: true, HasStatus: true, DataLength: len(e.block), TaskTag: h.TaskTag(), Sequence: sequence}
	pdu.Encode(&e.header)
	e.conn.Send(&e.header, e.block[:])
	return nil
}

func (e *echoTarget) serve(listener *net.TCPListener) error {
	socket, err := listener.AcceptTCP()
	if err != nil {
		return err
	}
	if e.conn, err = tcp.New(socket); err != nil {
		return err
	}
	defer e.conn.Close()
	for err == nil {
		if err = e.conn.Receive(e, time.Time{}); err == nil {
			err = e.conn.Flush()
		}
	}
	return err
}

// readLoop returns a function that does so many reads at depth 32.
func readLoop(t testing.TB) func(reads int) {
	const depth = 32
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	served := make(chan error, 1)
	go func() { served <- new(echoTarget).serve(listener) }()
	portal, _ := parsePortal(listener.Addr().String())
	d := &Disk{Session: newSession(portal, Options{Depth: depth, Timeout: time.Minute}), BlockSize: 512}
	if err := d.connect(false); err != nil {
		t.Fatal(err)
	}
	d.loggedIn = true
	t.Cleanup(func() {
		d.Close()
		listener.Close()
		if err := <-served; !errors.Is(err, io.EOF) {
			t.Error(err)
		}
	})
	commands := make([]Command, depth)
	for i := range commands {
		d.PrepareRead(&commands[i], make([]byte, 4096), 0)
	}
	return func(reads int) {
		started := min(depth, reads)
		for i := range started {
			d.Submit(&commands[i])
		}
		for d.unfinished > 0 {
			finished, err := d.Wait()
			if err != nil {
				t.Fatal(err)
			}
			for _, c := range finished {
				if c.Err != nil {
					t.Fatal(c.Err)
				}
				if started++; started <= reads {
					d.Submit(c)
				}
			}
		}
	}
}

func TestReadsDoNotAllocate(t *testing.T) {
	const reads = 10000
	loop := readLoop(t)
	// Buffers still grow now and then.
	if allocations := testing.AllocsPerRun(1, func() { loop(reads) }); allocations > reads/100 {
		t.Errorf("%v allocations in %d reads", allocations, reads)
	}
}

func BenchmarkRead4K(b *testing.B) {
	loop := readLoop(b)
	loop(1000)
	b.SetBytes(4096)
	b.ReportAllocs()
	b.ResetTimer()
	loop(b.N)
}
