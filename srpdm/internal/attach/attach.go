// Package attach turns what a subnet offers, or login strings that were given,
// into listings and connections, once or for as long as it runs.
package attach

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"time"

	"rdmastor/srpdm/internal/kernel"
	"rdmastor/srpdm/internal/login"
	"rdmastor/srpdm/internal/rules"
)

// A Kernel is the local initiator, as [kernel.Sysfs] is.
type Kernel interface {
	Devices() fs.FS
	Hosts() ([]kernel.Host, error)
	AddTarget(kernel.Port, login.Login) error
	ImmediateDataExceeds(size uint32) bool
	SetTimeouts(kernel.Host, kernel.Timeouts) error
	PathState(kernel.Host) kernel.PathState
}

// Options say what to do with the targets.
type Options struct {
	Console *Console
	Format  Format
	Kernel  Kernel
	Rules   *rules.Set

	Connect bool
	// ListConnected lists targets that are connected already, too.
	ListConnected bool
	// InitiatorExt adds the target port's GUID as initiator_ext.
	InitiatorExt bool
	// RetryCount is the tl_retry_count to connect with, or zero.
	RetryCount int
	// Timeouts are given to the connections of the allowed targets.
	Timeouts kernel.Timeouts
	// Poll is the time between cheap looks for changes. Rescan is that between
	// full scans, and Recheck that between looks for lost connections; zero is never.
	Poll, Rescan, Recheck time.Duration
}

// A State is what became of a target.
type State string

// The states, as --json spells them.
const (
	Listed    State = "listed"
	Denied    State = "denied"
	Connected State = "connected"
	Existing  State = "already-connected"
	// Shadowed is a path that Linux cannot tell from one that is connected.
	Shadowed State = "shadowed"
	Failed   State = "failed"
)

// A Target is the outcome for one login string.
type Target struct {
	Login     string `json:"login"`
	Initiator string `json:"initiator,omitempty"`
	State     State  `json:"state"`
	Reason    string `json:"reason"`

	login login.Login
}

// A localPort is where logins start.
type localPort struct {
	kernel.Port
	guid, nodeGUID uint64
}

// A connector decides about targets and connects them. It is for one goroutine.
type connector struct {
	*Options
	// witnesses holds, for each login that the kernel accepted or called a
	// duplicate, the connections among which the cause must be.
	witnesses map[string]witness
	// timed holds the hosts that have been given the timeouts. Later changes by hand stay.
	timed map[kernel.Host]bool
}

type witness struct {
	hosts []kernel.Host
	// sure is false after a first refusal, whose cause may have been a host
	// that had left sysfs but not yet the kernel's list.
	sure bool
}

// stands reports whether all of the witness's hosts are still among hosts.
func (w witness) stands(hosts []kernel.Host) bool {
	return len(w.hosts) > 0 && !slices.ContainsFunc(w.hosts, func(h kernel.Host) bool { return !slices.Contains(hosts, h) })
}

func newConnector(options *Options) *connector {
	return &connector{Options: options, witnesses: map[string]witness{}, timed: map[kernel.Host]bool{}}
}

// handle applies the rules to l and connects it if that is wanted. The options
// in last follow those of the rules.
func (c *connector) handle(ctx context.Context, port localPort, l login.Login, last ...login.Item) Target {
	verdict := c.Rules.Judge(l)
	if c.Connect && c.RetryCount != 0 {
		l = l.With(login.Item{Key: "tl_retry_count", Value: strconv.Itoa(c.RetryCount)})
	}
	l = l.With(verdict.Options...).With(last...)
	t := Target{Login: l.String(), login: l}
	if port.Device != "" {
		t.Initiator = l.InitiatorName(port.guid, port.nodeGUID)
	}
	if !verdict.Allow {
		t.State, t.Reason = Denied, fmt.Sprintf("denied by line %d of the rules", verdict.Line)
	} else {
		t = c.settle(ctx, port.Port, t)
		if verdict.Line != 0 {
			t.Reason += fmt.Sprintf("; allowed by line %d of the rules", verdict.Line)
		}
	}
	c.Console.Debugf("Target %s at %s: %s", l.IDExt, l.Destination(), t.Reason)
	return t
}

// settle connects an allowed target, unless it is connected or only to be listed.
func (c *connector) settle(ctx context.Context, port kernel.Port, t Target) Target {
	var err error
	t.State, t.Reason, err = c.connect(ctx, port, t.login)
	if c.Connect && (t.State == Connected || t.State == Existing) {
		if err = c.setTimeouts(port, t.login); err != nil {
			t.State, err = Failed, fmt.Errorf("it is connected, but %w", err)
		}
	}
	if err != nil {
		t.Reason = err.Error()
	}
	if ctx.Err() == nil {
		c.Console.Trouble(fmt.Sprintf("connecting %s to %s at %s", port, t.login.IDExt, t.login.Destination()), err)
	}
	if t.State == Connected {
		c.Console.Notef("connected %s to %s", port, t.Login)
	}
	return t
}

func (c *connector) connect(ctx context.Context, port kernel.Port, l login.Login) (State, string, error) {
	hosts, err := c.hostsReaching(port, l)
	if err != nil {
		return Failed, "", err
	}
	// A target seen in several partitions is connected in one of them.
	if i := slices.IndexFunc(hosts, func(h kernel.Host) bool { return h.Is(port, l, c.Connect) }); i >= 0 {
		return Existing, "already connected as " + hosts[i].Name, nil
	}
	if !c.Connect {
		return Listed, "listed", nil
	}
	// The kernel logs each duplicate, so it is not asked while nothing has gone.
	key := port.String() + l.String()
	before := c.witnesses[key]
	stands := before.stands(hosts)
	if !stands || !before.sure {
		delete(c.witnesses, key)
		err := c.addTarget(ctx, port, l)
		if err != nil && !errors.Is(err, kernel.ErrExists) {
			return Failed, "", err
		}
		after, _ := c.hostsReaching(port, l) // without witnesses the kernel is asked again
		c.witnesses[key] = witness{after, err == nil || stands}
		if err == nil {
			return Connected, "connected now", nil
		}
	}
	if l.Dest.IsValid() {
		return Existing, "already connected", nil
	}
	return Shadowed, "", fmt.Errorf("%w; srp_daemon -n gives each path an initiator_ext of its own", kernel.ErrExists)
}

// lost reports whether an allowed target has no connection.
func (c *connector) lost(port kernel.Port, t Target) bool {
	if t.State == Denied {
		return false
	}
	hosts, _ := c.hostsReaching(port, t.login) // trying to connect reports the error
	if t.State == Shadowed {
		w := c.witnesses[port.String()+t.Login]
		return !w.sure || !w.stands(hosts)
	}
	return !slices.ContainsFunc(hosts, func(h kernel.Host) bool { return h.Is(port, t.login, true) })
}

func (c *connector) hostsReaching(port kernel.Port, l login.Login) ([]kernel.Host, error) {
	hosts, err := c.Kernel.Hosts()
	return slices.DeleteFunc(hosts, func(h kernel.Host) bool { return !h.Reaches(port, l) }), err
}

// addTarget gives up waiting when ctx ends. The write itself cannot be cancelled.
func (c *connector) addTarget(ctx context.Context, port kernel.Port, l login.Login) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	done := make(chan error, 1)
	go func() { done <- c.Kernel.AddTarget(port, l) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
