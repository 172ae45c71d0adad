package statetree

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// pipeSuffix names a FIFO that a caller may make beside its reply. That takes a whole
	// answer, and needs no room on a filesystem that may be full.
	pipeSuffix  = ".pipe"
	pipeTimeout = 10 * time.Second
)

// Change is the kind of a Remark that is neither an error nor a warning.
const Change = "change"

// A Remark is one thing that a command tells its caller, beside the outcome.
type Remark struct {
	Kind string `json:"kind"`
	Text string `json:"text"`
}

// An answer is one line of JSON in a caller's pipe.
type answer struct {
	Version int      `json:"version"`
	Remarks []Remark `json:"remarks"`
	Error   string   `json:"error,omitempty"`
}

// Answer gives the outcome of the command that had a token, if it had one.
func (t *Tree) Answer(token string, remarks []Remark, outcome error) {
	full, reply := answer{Version: 1, Remarks: remarks}, okReply
	if outcome != nil {
		full.Error, reply = outcome.Error(), errorPrefix+oneLine(outcome.Error())+"\n"
		t.options.Log.Warn("control command failed", "cause", outcome)
	}
	if token == "" {
		return
	}
	t.Refresh() // Whoever sees the reply sees its effect.
	if pipe := t.openPipe(token); pipe != nil {
		_ = pipe.SetWriteDeadline(time.Now().Add(pipeTimeout))
		err := json.NewEncoder(pipe).Encode(full)
		if errors.Join(err, pipe.Close()) == nil {
			return
		}
	}
	if err := t.reply(token, reply); err != nil {
		t.options.Log.Warn("control reply was lost", "token", token, "cause", err)
	}
}

// openPipe returns nil unless a caller is reading one.
func (t *Tree) openPipe(token string) *os.File {
	t.mu.Lock()
	defer t.mu.Unlock()
	name := path.Join(repliesDir, token+pipeSuffix)
	if t.claim == nil {
		return nil
	} else if info, err := t.claim.root.Lstat(name); err != nil || info.Mode().Type() != fs.ModeNamedPipe {
		return nil
	}
	pipe, _ := t.claim.root.OpenFile(name, os.O_WRONLY|unix.O_NONBLOCK, 0)
	_ = t.claim.remove(name) // in case its caller has been killed
	return pipe
}

func (t *Tree) reply(token, content string) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.claim == nil {
		return fs.ErrNotExist
	}
	t.replies = append(slices.DeleteFunc(t.replies, func(old string) bool { return old == token }), token)
	var pruneErr error
	if len(t.replies) > maxReplies {
		pruneErr = t.claim.remove(path.Join(repliesDir, t.replies[0]))
		t.replies = slices.Delete(t.replies, 0, 1)
	}
	return errors.Join(pruneErr, t.claim.write(path.Join(repliesDir, token), content))
}
