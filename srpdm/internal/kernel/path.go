package kernel

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"rdmastor/internal/sys/sysfs"
)

// A Timeout is a number of seconds or Off, as sysfs spells it. The zero Timeout leaves the kernel's alone.
type Timeout string

// Off is the Timeout that never passes.
const Off Timeout = "off"

// UnmarshalText implements [encoding.TextUnmarshaler].
func (t *Timeout) UnmarshalText(text []byte) error {
	if strings.EqualFold(string(text), string(Off)) {
		*t = Off
		return nil
	}
	n, err := strconv.ParseUint(string(text), 10, 21) // More could overflow the kernel's ticks.
	if err != nil {
		return fmt.Errorf("%q is neither off nor a number of seconds up to %d", text, 1<<21-1)
	}
	*t = Timeout(strconv.FormatUint(n, 10))
	return nil
}

func (t Timeout) seconds() (n int, isNumber bool) {
	n, err := strconv.Atoi(string(t))
	return n, err == nil
}

// Timeouts say what the kernel does while a connection is down.
type Timeouts struct{ ReconnectDelay, FastIOFail, DevLoss Timeout }

// Check applies the rules of the kernel's srp_tmo_valid, which would say only "invalid argument".
func (t Timeouts) Check() error {
	const longestBlock = 600
	fast, failsFast := t.FastIOFail.seconds()
	loss, isLost := t.DevLoss.seconds()
	switch {
	case t.ReconnectDelay == "0":
		return errors.New("--reconnect-delay must be at least 1")
	case t == Timeouts{Off, Off, Off}:
		return errors.New("--reconnect-delay, --fast-io-fail-tmo and --dev-loss-tmo cannot all be off")
	case fast > longestBlock:
		return fmt.Errorf("--fast-io-fail-tmo can be at most %d", longestBlock)
	case t.FastIOFail == Off && loss > longestBlock:
		return fmt.Errorf("with --fast-io-fail-tmo off, --dev-loss-tmo can be at most %d", longestBlock)
	case failsFast && isLost && fast >= loss:
		return errors.New("--fast-io-fail-tmo must be less than --dev-loss-tmo")
	}
	return nil
}

func (s Sysfs) remotePort(h Host) string {
	return filepath.Join(string(s), "class/srp_remote_ports", "port-"+strings.TrimPrefix(h.Name, "host")+":1")
}

// SetTimeouts changes those that t gives. It holds a flock(2) on the remote port's directory,
// because a concurrent call would read the intermediate values and restore them as the old ones.
func (s Sysfs) SetTimeouts(h Host, t Timeouts) error {
	const reconnect, fast, loss = "reconnect_delay", "fast_io_fail_tmo", "dev_loss_tmo"
	dir := s.remotePort(h)
	lock, err := os.Open(dir)
	if err != nil {
		return fmt.Errorf("setting the timeouts of %s: %w", h.Name, err)
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return fmt.Errorf("locking %s: %w", dir, err)
	}
	old := Timeouts{Timeout(sysfs.Read(dir, reconnect)), Timeout(sysfs.Read(dir, fast)), Timeout(sysfs.Read(dir, loss))}
	t = Timeouts{cmp.Or(t.ReconnectDelay, old.ReconnectDelay), cmp.Or(t.FastIOFail, old.FastIOFail), cmp.Or(t.DevLoss, old.DevLoss)}
	if t == old {
		return nil
	}
	if err := t.Check(); err != nil {
		return fmt.Errorf("%s has %s %s and %s %s: %w", h.Name, fast, old.FastIOFail, loss, old.DevLoss, err)
	}
	// The kernel checks each write against the other two values. While it reconnects and never gives up, any third is valid.
	meanwhile := t.ReconnectDelay
	if meanwhile == Off {
		meanwhile = "10"
	}
	for _, step := range []struct {
		name  string
		value Timeout
	}{{reconnect, meanwhile}, {loss, Off}, {fast, t.FastIOFail}, {loss, t.DevLoss}, {reconnect, t.ReconnectDelay}} {
		if err := sysfs.Write(dir, step.name, string(step.value)); err != nil {
			return fmt.Errorf("setting %s of %s to %s: %w", step.name, h.Name, step.value, err)
		}
	}
	return nil
}

// A PathState says whether a host's connection works. It is empty if the host has gone.
type PathState string

// The states, as sysfs spells them.
const (
	Running  PathState = "running"
	Blocked  PathState = "blocked"
	FailFast PathState = "fail-fast"
	Lost     PathState = "lost"
)

// PathState reads a host's state.
func (s Sysfs) PathState(h Host) PathState { return PathState(sysfs.Read(s.remotePort(h), "state")) }

// Serves reports whether h leads to the target with these identifiers, from any local port.
func (h Host) Serves(idExt, iocGUID uint64) bool { return h.idExt == idExt && h.iocGUID == iocGUID }
