package divert

import (
	"bytes"
	"context"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/sdpperf/internal/link"
)

// An acceleratedConn makes a write deadline expire 1000 times sooner, so that a short pause stands for many minutes.
type acceleratedConn struct{ link.Conn }

func (c acceleratedConn) SetWriteDeadline(deadline time.Time) error {
	return c.Conn.SetWriteDeadline(time.Now().Add(time.Until(deadline) / 1000))
}

// fillSocket writes until the socket's buffers have been full for 100 ms, or up to 64 MiB.
func fillSocket(s *testSocket) (written []byte) {
	block := []byte(strings.Repeat("0123456", 10000))
	for len(written) < 64<<20 && s.poll(unix.POLLOUT, 100) != 0 {
		n, err := unix.SendmsgN(s.fd(), block, nil, nil, unix.MSG_DONTWAIT)
		check(s.t, err)
		written = append(written, block[:n]...)
	}
	return written
}

func TestPausedPeerGetsAllDataAfterClose(t *testing.T) {
	// With a user timeout, Linux discards a blocked send queue early, as it does for any closed socket after minutes.
	for name, userTimeoutMilliseconds := range map[string]int{"supervisor timeout": 0, "kernel timeout": 700} {
		t.Run(name, func(t *testing.T) {
			listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: serverIP.AsSlice()})
			check(t, err)
			defer listener.Close()
			outgoing, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
			check(t, err)
			reader, err := listener.Accept()
			check(t, err)
			defer reader.Close()
			sock := open(t, unix.AF_INET, 0)
			program, err := attach(sock.socket)
			check(t, err)
			socketOpen, notifyClose := context.WithCancel(t.Context())
			go func() {
				_ = carry(context.Background(), socketOpen, program, acceleratedConn{link.NewTCPConn(outgoing)})
			}()

			written := fillSocket(sock)
			sock.set(option{unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT}, userTimeoutMilliseconds)
			sock.close()
			notifyClose()
			time.Sleep(time.Duration(300+3*userTimeoutMilliseconds) * time.Millisecond)
			received, err := io.ReadAll(reader)
			if err != nil || !bytes.Equal(received, written) {
				t.Errorf("read %d of %d bytes, %v", len(received), len(written), err)
			}
		})
	}
}
