package cli

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"sync"
	"syscall"
)

// outliveReaders turns SIGPIPE into an error of the write. An ignored signal would be inherited; a caught one is not.
var outliveReaders = sync.OnceFunc(func() { signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) })

// Stdout returns standard output, for a program's results. A reader that leaves
// early, as head does, is no error, and the program finishes what it was asked to do.
// From the first call on, a closed pipe on standard error does not kill the program either.
func Stdout() io.Writer {
	outliveReaders()
	if info, err := os.Stdout.Stat(); err == nil && info.Mode()&(fs.ModeNamedPipe|fs.ModeSocket) != 0 {
		return Pipe{os.Stdout}
	}
	return os.Stdout
}

// A Pipe discards what is written after its reader has left.
type Pipe struct {
	// Strict fails instead. It is for output that is the whole of the work.
	Strict io.Writer
}

func (p Pipe) Write(b []byte) (int, error) {
	n, err := p.Strict.Write(b)
	if errors.Is(err, syscall.EPIPE) {
		return len(b), nil
	}
	return n, err
}
