package relay

import (
	"os"

	"golang.org/x/sys/unix"
)

// Stdio is an End made of a process's standard input and output.
type Stdio struct{ In, Out *os.File }

func (s Stdio) Read(b []byte) (int, error)  { return s.In.Read(b) }
func (s Stdio) Write(b []byte) (int, error) { return s.Out.Write(b) }

// CloseWrite lets the reader of the output see its end while input goes on.
func (s Stdio) CloseWrite() error {
	// Under inetd and socat both are one socket, which closing the output leaves open.
	if raw, err := s.Out.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_WR) })
	}
	return s.Out.Close()
}

// Flush does nothing: Write has no buffer.
func (Stdio) Flush() error { return nil }

// Close does nothing: the process is about to exit.
func (Stdio) Close() error { return nil }

// Abort resets the output if that is a TCP socket, as under inetd. The exit status reports the failure too.
func (s Stdio) Abort() {
	if raw, err := s.Out.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // fails on any other kind of file
			_ = unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
		})
	}
}
