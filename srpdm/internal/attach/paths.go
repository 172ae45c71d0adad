package attach

import (
	"context"
	"maps"
	"slices"
	"time"

	"rdmastor/srpdm/internal/kernel"
	"rdmastor/srpdm/internal/login"
)

// setTimeouts covers every connection from port to l's target, since sysfs does not tell them apart.
func (c *connector) setTimeouts(port kernel.Port, l login.Login) error {
	if c.Timeouts == (kernel.Timeouts{}) {
		return nil
	}
	hosts, err := c.Kernel.Hosts()
	if err != nil {
		return err
	}
	maps.DeleteFunc(c.timed, func(h kernel.Host, _ bool) bool { return !slices.Contains(hosts, h) })
	for _, h := range hosts {
		if h.Reaches(port, l) && !c.timed[h] {
			if err := c.Kernel.SetTimeouts(h, c.Timeouts); err != nil {
				return err
			}
			c.timed[h] = true
		}
	}
	return nil
}

// A path is what was last seen of a connection.
type path struct {
	target string
	state  kernel.PathState
	lostAt time.Time
}

// followPaths logs the losses and recoveries of the connections to the logins' targets, until ctx ends.
func (g Given) followPaths(ctx context.Context) {
	paths := map[kernel.Host]*path{}
	for tick := time.Tick(g.Poll); ; {
		hosts, _ := g.Kernel.Hosts() // Connecting reports a failure.
		for _, h := range hosts {
			i := slices.IndexFunc(g.Logins, func(l login.Login) bool { return h.Serves(l.ID(), l.IOCGUID) })
			if i >= 0 && paths[h] == nil && g.Kernel.PathState(h) != "" {
				paths[h] = &path{target: g.Logins[i].IDExt, state: kernel.Running}
			}
		}
		for h, p := range paths {
			state := g.Kernel.PathState(h)
			if !slices.Contains(hosts, h) || state == "" {
				state = kernel.Lost
				delete(paths, h)
			}
			g.notePath(h, p, state)
		}
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
	}
}

func (g Given) notePath(h kernel.Host, p *path, state kernel.PathState) {
	if state == p.state {
		return
	}
	if p.state == kernel.Running {
		p.lostAt = time.Now()
	}
	switch p.state = state; state {
	case kernel.Running:
		g.Console.Notef("%s: recovered the connection to %s after %v", h.Name, p.target, time.Since(p.lostAt).Round(time.Second))
	case kernel.Blocked:
		g.Console.Notef("%s: lost the connection to %s; I/O waits", h.Name, p.target)
	case kernel.FailFast:
		g.Console.Notef("%s: the connection to %s is down; I/O now fails (see --fast-io-fail-tmo)", h.Name, p.target)
	case kernel.Lost:
		g.Console.Notef("%s: the disks of %s have been removed", h.Name, p.target)
	}
}
