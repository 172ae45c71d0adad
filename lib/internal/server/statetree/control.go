package statetree

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	maxCommand = 512 // bytes in a line
	maxToken   = 64  // bytes
	maxReplies = 64  // files kept
	maxRunning = 64  // commands

	// commandTurn is how long a command can hold up the next. Those that are quick stay in order.
	commandTurn = 100 * time.Millisecond

	tokenPrefix = "token="
	okReply     = "ok\n"
	errorPrefix = "error: "
)

func isToken(text string) bool {
	return text != "" && len(text) <= maxToken &&
		!slices.ContainsFunc([]byte(text), func(c byte) bool { return !isWordByte(c) })
}

func isReply(content string) bool {
	return content == okReply || strings.HasPrefix(content, errorPrefix)
}

// makeControl makes the FIFO and opens it for reading only, so that the end of
// a writer's input shows and can end a line.
func (d dir) makeControl() (*os.File, error) {
	if err := d.makeFIFO(controlFile); err != nil {
		return nil, err
	}
	return d.root.OpenFile(controlFile, os.O_RDONLY|unix.O_NONBLOCK, 0)
}

func (d dir) makeFIFO(name string) error {
	parent, err := d.root.Open(path.Dir(name))
	if err != nil {
		return err
	}
	defer parent.Close()
	if err := unix.Mkfifoat(int(parent.Fd()), path.Base(name), 0o600); err != nil {
		return fmt.Errorf("make the FIFO %s: %w", name, err)
	}
	return nil
}

// readFIFO waits for data. With wantEOF it also returns, with 0, when no writer
// is left; otherwise it sleeps until the next one, where Read would spin.
func readFIFO(fifo *os.File, buffer []byte, wantEOF bool) (int, error) {
	raw, err := fifo.SyscallConn()
	if err != nil {
		return 0, err
	}
	var n int
	var readErr error
	err = raw.Read(func(fd uintptr) (done bool) {
		n, readErr = unix.Read(int(fd), buffer)
		return !errors.Is(readErr, unix.EAGAIN) && (n != 0 || wantEOF)
	})
	return n, errors.Join(err, readErr)
}

func (t *Tree) serveControl(ctx context.Context, fifo *os.File) {
	buffer := make([]byte, 4096)
	for {
		if err := t.readCommands(ctx, fifo, buffer); errors.Is(err, os.ErrDeadlineExceeded) {
			time.Sleep(nudgeGap) // Suspend is waiting for inputMu.
		} else if err != nil {
			return // Reading a FIFO fails only once it is closed.
		}
	}
}

// readCommands starts the inherited commands, and then those that one read of fifo completes.
func (t *Tree) readCommands(ctx context.Context, fifo *os.File, buffer []byte) error {
	t.inputMu.Lock()
	defer t.inputMu.Unlock()
	for _, line := range t.queuedLines {
		t.obey(ctx, line)
	}
	t.queuedLines = nil
	n, err := readFIFO(fifo, buffer, len(t.partialLine) > 0)
	if err != nil {
		return err
	}
	input := buffer[:n]
	if n == 0 {
		input = []byte{'\n'}
	}
	for _, c := range input {
		if c == '\n' {
			t.obey(ctx, string(t.partialLine))
			t.partialLine = t.partialLine[:0]
		} else if len(t.partialLine) <= maxCommand {
			t.partialLine = append(t.partialLine, c)
		}
	}
	return nil
}

// obey starts one line: COMMAND [ARGUMENT...] [token=TOKEN].
func (t *Tree) obey(ctx context.Context, line string) {
	words, token, err := parseCommand(line)
	if ctx.Err() != nil || err == nil && len(words) == 0 && token == "" {
		return
	}
	c := &command{line: line}
	t.mu.Lock()
	if t.commands = append(t.commands, c); len(t.commands) > maxRunning {
		err = fmt.Errorf("%d commands are under way already", maxRunning)
	}
	t.mu.Unlock()
	done := make(chan struct{})
	t.loops.Go(func() {
		defer close(done)
		var remarks []Remark
		if err == nil && isDeferrable(words) {
			remarks, err = t.executeDeferrable(c, words, token)
		} else if err == nil {
			remarks, err = t.execute(ctx, words, token)
		}
		t.Answer(token, remarks, err)
		t.mu.Lock()
		defer t.mu.Unlock()
		i := slices.Index(t.commands, c)
		t.commands = slices.Delete(t.commands, i, i+1)
	})
	select {
	case <-done:
	case <-time.After(commandTurn):
	}
}

func parseCommand(line string) (words []string, token string, err error) {
	if len(line) > maxCommand {
		return nil, "", fmt.Errorf("the line is longer than %d bytes", maxCommand)
	}
	words = strings.Fields(strings.TrimPrefix(line, "\ufeff"))
	if len(words) == 0 {
		return nil, "", nil
	}
	token, found := strings.CutPrefix(words[len(words)-1], tokenPrefix)
	if !found {
		return words, "", nil
	}
	if !isToken(token) {
		return nil, "", fmt.Errorf("%q is not a token: want 1 to %d letters, digits, '-' or '_'", token, maxToken)
	}
	return words[:len(words)-1], token, nil
}

func (t *Tree) execute(ctx context.Context, words []string, token string) ([]Remark, error) {
	line := strings.ToLower(strings.Join(words, " "))
	switch verb, _, _ := strings.Cut(line, " "); {
	case line == "reload", line == "reload --dry-run":
		return t.options.Reload(ctx, line != "reload")
	case verb == "configuration" && t.options.Configure != nil:
		return t.options.Configure(ctx, words[1:])
	case line == "restart":
		return t.options.Restart(ctx, token)
	case line == "trace on", line == "trace off":
		return nil, t.options.Trace(ctx, line == "trace on")
	case verb == "clear-reservations" && len(words) == 2:
		return nil, t.options.ClearReservations(ctx, words[1])
	case verb == "unblock" && len(words) == 2:
		return nil, t.options.Unblock(ctx, words[1])
	case verb == "clear-reservations", verb == "unblock":
		return nil, fmt.Errorf("%s takes one store's name", verb)
	case verb != "disconnect":
		return nil, fmt.Errorf("unknown command %q: want reload, restart, disconnect ID, clear-reservations STORE, unblock STORE, trace on or trace off", strings.Join(words, " "))
	case len(words) != 2:
		return nil, errors.New("disconnect takes one session ID")
	}
	id, err := strconv.ParseUint(words[1], 10, 64)
	if err != nil {
		return nil, fmt.Errorf("%q is not a session ID", words[1])
	}
	return nil, t.options.Disconnect(ctx, id)
}
