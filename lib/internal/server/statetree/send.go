package statetree

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// After these errors of [Send], the command may have had its effect.
var (
	ErrDaemonStopped = errors.New("the daemon stopped before it answered")
	ErrTimeout       = errors.New("the daemon has not answered")
	// ErrRemarksLost accompanies a command's error if only the reply file, which has no remarks, could be read.
	ErrRemarksLost = errors.New("the rest of the daemon's answer was lost")
)

// Send gives the daemon in a directory a command, and returns its remarks and outcome.
func Send(stateDir, command string, patience time.Duration) ([]Remark, error) {
	root, err := os.OpenRoot(stateDir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	fifo, err := os.OpenFile(filepath.Join(stateDir, controlFile), os.O_WRONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer fifo.Close()
	deadline, token := time.Now().Add(patience), rand.Text()
	d, reply := dir{root}, path.Join(repliesDir, token)
	defer func() { _ = d.remove(reply + pipeSuffix) }()
	pipe, err := d.makePipe(reply + pipeSuffix)
	if err != nil {
		return nil, fmt.Errorf("state directory %s: %w", stateDir, err)
	}
	defer pipe.Close()
	_ = fifo.SetWriteDeadline(deadline) // a FIFO always takes one
	if _, err := fmt.Fprintf(fifo, "%s %s%s\n", command, tokenPrefix, token); err != nil {
		return nil, err
	}
	var piped bytes.Buffer
	for time.Now().Before(deadline) {
		lives, _ := d.daemonLives()
		if readSome(pipe, &piped); bytes.HasSuffix(piped.Bytes(), []byte{'\n'}) {
			var full answer
			if err := json.Unmarshal(piped.Bytes(), &full); err != nil || full.Error == "" {
				return full.Remarks, err
			}
			return full.Remarks, errors.New(full.Error)
		}
		// [Tree.Answer] writes this file if it cannot open the pipe, or if this process stops reading it for pipeTimeout.
		if content, err := root.ReadFile(reply); err == nil && isReply(string(content)) {
			return nil, parseReply(string(content))
		}
		if !lives {
			return nil, ErrDaemonStopped
		}
	}
	return nil, fmt.Errorf("%w in %v; see its log", ErrTimeout, patience)
}

// parseReply returns the outcome that the content of a reply file records.
func parseReply(content string) error {
	if content == okReply {
		return nil
	}
	return fmt.Errorf("%s (%w)", strings.TrimSpace(strings.TrimPrefix(content, errorPrefix)), ErrRemarksLost)
}

// readSome returns at the end of a line, or after a moment.
func readSome(pipe *os.File, into *bytes.Buffer) {
	_ = pipe.SetReadDeadline(time.Now().Add(nudgeGap))
	line, _ := bufio.NewReader(pipe).ReadBytes('\n')
	into.Write(line)
}

// makePipe opens a new FIFO for writing too, so that it never reads as ended.
func (d dir) makePipe(name string) (*os.File, error) {
	if err := d.makeFIFO(name); err != nil {
		return nil, err
	}
	if info, err := d.root.Stat("."); err == nil && owner(info) != os.Geteuid() { // root, asking a user's daemon
		_ = d.root.Lchown(name, owner(info), -1)
	}
	return d.root.OpenFile(name, os.O_RDWR|unix.O_NONBLOCK, 0)
}
