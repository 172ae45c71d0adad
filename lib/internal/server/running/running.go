// Package running keeps the changes that the command line has made and not saved. iserd and
// srptd share them, as they share their file. They last until the machine reboots.
//
// A caller takes the lock, writes a proposal, and has one daemon reload from it. That
// daemon commits the proposal as the running file, and has the other daemon follow.
// So the caller can be killed at any point: the change is made whole, or not at all.
//
// A revocation must not depend on any one filesystem. So a daemon's state directory can
// stand in for the data directory, and every call made under the lock has a timeout.
package running

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/server/lunhistory"
	"rdmastor/internal/sys/threads"
)

// Verb is the control command. Its first argument is one of the words below.
const Verb = "configuration"

const (
	// Where is answered at once, with a [Place].
	Where = "where"
	// Show is Where, once every earlier change has ended.
	Show = "show"
	// Try is a dry run of the proposal whose name follows.
	Try = "try"
	// Apply reloads from the proposal whose name follows, and makes it the running file.
	Apply = "apply"
	// Follow reloads from what the other daemon has applied.
	Follow = "follow"
)

// Advice is the kind of a remark about a state that is usual between two commands.
const Advice = "advice"

// Uncommitted is the kind of a remark which says that a change that failed is served.
const Uncommitted = "uncommitted"

// FileTimeout is how long a holder of the lock waits for a filesystem call that does not sync.
const FileTimeout = 3 * time.Second

// Empty is the configuration that has nothing.
const Empty = "{\n  \"fabric_modules\": [],\n  \"storage_objects\": [],\n  \"targets\": []\n}\n"

const version = 1

// fallbackPrefix starts the name of a running file or a proposal in a state directory.
const fallbackPrefix = ".running-"

// A Place says where a daemon's configuration is.
type Place struct {
	Saved   string `json:"saved"`
	Running File   `json:"running"`
	// Fallback is in the daemon's state directory. It is used while Running cannot be written.
	Fallback File `json:"fallback,omitempty"`
	// Served is set by Show unless a file is known to have the text that the daemon serves.
	Served []byte `json:"served,omitempty"`
	// RetiredLUNs are set by Show.
	RetiredLUNs []lunhistory.RetiredLUN `json:"retired_luns,omitempty"`
}

// Files lists the running files, in the order in which their directories are tried for a proposal.
func (p Place) Files() []File {
	if p.Fallback == "" {
		return []File{p.Running}
	}
	return []File{p.Fallback, p.Running}
}

// A SavedFile is the result of [ReadSaved].
type SavedFile struct {
	Text   []byte
	Absent bool
}

// ReadSavedWithTimeout reads the saved file within [FileTimeout].
func (p Place) ReadSavedWithTimeout() (SavedFile, error) {
	return threads.Call(p.Saved, FileTimeout, func(context.Context) (SavedFile, error) {
		text, absent, err := ReadSaved(p.Saved)
		return SavedFile{text, absent}, err
	})
}

// ReadProposal returns nil if the proposal with the given name has been withdrawn.
func (p Place) ReadProposal(name string) (*Config, error) {
	for _, file := range p.Files() {
		if proposal, err := ReadLatestWithTimeout([]File{file.Proposal(name)}); proposal != nil || err != nil {
			return proposal, err
		}
	}
	return nil, nil
}

// A Config is a running file or a proposal: one line of JSON, and then Text.
type Config struct {
	Version int `json:"version"`
	// Base is the digest of the saved file that the changes were made to.
	Base string `json:"base"`
	// Sequence orders the changes of one boot. Among running files, the highest is current.
	Sequence int64 `json:"sequence,omitempty"`
	// Follower is the state directory of the other daemon, if that runs.
	Follower string `json:"follower,omitempty"`
	// Lenient lets items be left out, as a reload of the saved file does.
	Lenient bool   `json:"lenient,omitempty"`
	Text    []byte `json:"-"`
}

// Digest identifies the text of a saved file.
func Digest(text []byte) string { return fmt.Sprintf("%x", sha256.Sum256(text)) }

// ReadSaved returns [Empty] for a file that is missing or blank.
func ReadSaved(path string) (text []byte, absent bool, err error) {
	text, err = os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(bytes.TrimSpace(text)) == 0 {
		return []byte(Empty), true, nil
	}
	return text, false, err
}

// A File is the path of a [Config]. It is private, since that has the secrets.
type File string

// FileFor names the running file of the configuration that key stands for. The boot's ID
// is in the name, so a file that a power cut has torn is never read, and none needs a sync.
func FileFor(dataDir, key, bootID string) File {
	return File(filepath.Join(dataDir, "running", Digest([]byte(key))[:16]+"."+bootID))
}

// FallbackIn returns the fallback for f in a daemon's state directory.
func (f File) FallbackIn(stateDir string) File {
	return File(filepath.Join(stateDir, fallbackPrefix+filepath.Base(string(f))))
}

// Proposal returns the file of the proposal that has a name.
func (f File) Proposal(name string) File { return f + ".proposal-" + File(filepath.Base(name)) }

// ReadLatest returns the configuration with the highest sequence, or nil if none of files exists.
func ReadLatest(files []File) (latest *Config, err error) {
	for _, file := range files {
		if c, err := file.read(); err != nil {
			return nil, err
		} else if c != nil && (latest == nil || c.Sequence > latest.Sequence) {
			latest = c
		}
	}
	return latest, nil
}

// ReadLatestWithTimeout is [ReadLatest] within [FileTimeout]. A timeout names the last of files.
func ReadLatestWithTimeout(files []File) (*Config, error) {
	return threads.Call(filepath.Dir(string(files[len(files)-1])), FileTimeout, func(context.Context) (*Config, error) { return ReadLatest(files) })
}

// readBytes ignores a fallback of another user, who may have created a state directory in /tmp.
func (f File) readBytes() ([]byte, error) {
	if !strings.HasPrefix(filepath.Base(string(f)), fallbackPrefix) {
		return os.ReadFile(string(f))
	}
	file, err := os.OpenFile(string(f), os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, unix.ELOOP) {
		return nil, fs.ErrNotExist
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		return nil, os.NewSyscallError("fstat", err)
	} else if int(stat.Uid) != os.Geteuid() {
		return nil, fs.ErrNotExist
	}
	return io.ReadAll(file)
}

// read returns nil if there is no file. A directory that cannot be used has never taken one.
func (f File) read() (*Config, error) {
	data, err := f.readBytes()
	if err != nil {
		if _, unreachable := os.Lstat(string(f)); unreachable != nil || errors.Is(err, fs.ErrNotExist) {
			return nil, nil //nolint:nilerr // There is no file.
		}
		return nil, err
	}
	head, text, _ := bytes.Cut(data, []byte{'\n'})
	c := &Config{Text: text}
	if err = json.Unmarshal(head, c); err == nil && c.Version != version {
		err = fmt.Errorf("its version is %d, and this release reads %d", c.Version, version)
	}
	if err != nil {
		return nil, fmt.Errorf("%q: %w; remove it to drop the unsaved changes", string(f), err)
	}
	return c, nil
}

func (f File) write(c Config) error {
	c.Version = version
	head, err := json.Marshal(c)
	if err != nil {
		return err
	}
	if err = os.WriteFile(string(f), append(append(head, '\n'), c.Text...), 0o600); err != nil {
		_ = f.Remove() // A truncated file must not be read.
	}
	return err
}

// Remove passes over a file that is not there.
func (f File) Remove() error {
	if err := os.Remove(string(f)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (f File) removeWithTimeout() error {
	return threads.Run(string(f), FileTimeout, func(context.Context) error { return f.Remove() })
}

func (f File) stem() string { return strings.TrimSuffix(string(f), filepath.Ext(string(f))) }

// sweepProposals removes the proposals of killed callers.
func (f File) sweepProposals() {
	_ = threads.Run(f.stem(), FileTimeout, func(ctx context.Context) error { // What stays is never read.
		f.removeSiblings(ctx, func(path string) bool { return strings.HasPrefix(path, string(f)+".") })
		return nil
	})
}

// sweepEarlierBoots removes the running files and proposals that have another boot's ID.
func (f File) sweepEarlierBoots(ctx context.Context) {
	f.removeSiblings(ctx, func(path string) bool {
		return strings.HasPrefix(path, f.stem()+".") && !strings.HasPrefix(path, string(f))
	})
}

func (f File) removeSiblings(ctx context.Context, matches func(path string) bool) {
	dir := filepath.Dir(string(f))
	entries, _ := os.ReadDir(dir) // What stays is never read.
	for _, entry := range entries {
		if path := filepath.Join(dir, entry.Name()); matches(path) && ctx.Err() == nil {
			_ = os.Remove(path)
		}
	}
}
