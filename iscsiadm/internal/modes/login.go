package modes

import (
	"cmp"
	"slices"

	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/sysfs"
)

const notAllPortals = "Could not log into all portals"

// loginMatching logs in to nodes; with another, even to those that have their sessions.
func (c *command) loginMatching(pattern path, another bool) error {
	matching, err := c.matchingNodes(c.store, pattern)
	if err != nil {
		return err
	}
	nodes := c.usable(matching)
	if len(nodes) == 0 {
		return cmp.Or(exit.Silent(damageCode(matching)), errNoRecords)
	}
	if code := c.login(nodes, control.LoginOptions{NoWait: c.o.NoWait, Multiple: another}); code != exit.OK {
		return exit.Errorf(code, notAllPortals)
	}
	return exit.Silent(damageCode(matching))
}

// login starts every login at once, reports them in order, and returns the
// status of the first failure.
func (c *command) login(nodes []*db.Record, options control.LoginOptions) (first exit.Code) {
	running, err := c.allSessions()
	if err != nil {
		return c.report(err)
	}
	c.hintIgnored(nodes...)
	type attempt struct {
		node   *db.Record
		result chan error
	}
	var attempts []attempt
	for _, node := range nodes {
		missing, options := 1, options
		if !options.Multiple {
			wanted := node.Int("node.session.nr_sessions")
			present := countPresent(c.among(running, pathOf(node)), wanted)
			if missing, options.Multiple = wanted-present, wanted > 1; missing <= 0 {
				c.Errorf("%s: %d session%s requested, but %d already present.", node.IfaceName(), wanted, only(wanted != 1, "s"), present)
				first = cmp.Or(first, exit.SessionExists)
			}
		}
		for range min(missing, maxSessionsPerNode) {
			c.Printf("Logging in to %s%s\n", describe(node), only(options.Multiple, " (multiple)"))
			a := attempt{node, make(chan error, 1)}
			attempts = append(attempts, a)
			go func() {
				err := checkTransport(node)
				if err == nil {
					_, err = c.daemon.Login(node, options)
				}
				a.result <- err
			}()
		}
	}
	for _, a := range attempts {
		if err := <-a.result; err != nil {
			c.Errorf("Could not login to %s.", describe(a.node))
			c.ReportDaemon(exit.CodeOf(err))
			c.explain(err, a.node.Transport())
			first = cmp.Or(first, exit.CodeOf(err))
		} else if !options.NoWait {
			c.Printf("Login to %s successful.\n", describe(a.node))
		}
	}
	return first
}

// countPresent leaves out a node's only session while its first login may yet
// fail, so that the daemon is asked, and answers with the outcome.
func countPresent(sessions []sysfs.Session, wanted int) int {
	if wanted == 1 && len(sessions) == 1 && sessions[0].NeverLoggedIn() {
		return 0
	}
	return len(sessions)
}

// maxSessionsPerNode bounds what a slip in node.session.nr_sessions can start at once.
const maxSessionsPerNode = 1024

func only(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

func startsAt(node *db.Record, startup string) bool {
	return startup == "all" || node.Get(db.KeyStartup) == startup || node.Get(db.KeyConnStartup) == startup
}

func (c *command) loginByStartup(startup string) error {
	all, err := c.store.NodesInDirectoryOrder()
	if err != nil {
		return err
	}
	var plain, leading []*db.Record
	for _, node := range c.usable(all) {
		switch {
		case !startsAt(node, startup):
		case node.Bool("node.leading_login"):
			leading = append(leading, node)
		default:
			plain = append(plain, node)
		}
	}
	if len(plain)+len(leading) == 0 {
		return cmp.Or(exit.Silent(damageCode(all)), errNoRecords)
	}
	code := c.login(plain, control.LoginOptions{NoWait: c.o.NoWait})
	if code != exit.OK {
		c.Errorf(notAllPortals)
	}
	return exit.Silent(cmp.Or(code, c.report(c.loginLeading(leading)), damageCode(all)))
}

// loginLeading tries one iface after another, until each target has a session.
func (c *command) loginLeading(nodes []*db.Record) error {
	tried := map[string]bool{}
	for len(nodes) > 0 {
		running, err := c.allSessions()
		if err != nil {
			return err
		}
		nodes = slices.DeleteFunc(nodes, func(node *db.Record) bool { return len(c.among(running, path{target: node.Target()})) > 0 })
		if len(nodes) == 0 {
			break
		}
		next := slices.IndexFunc(nodes, func(node *db.Record) bool { return !tried[node.IfaceName()] })
		if next < 0 {
			return exit.Errorf(exit.LoginFatal, "Could not login all leading-login portals")
		}
		iface := nodes[next].IfaceName()
		tried[iface] = true
		round := slices.DeleteFunc(slices.Clone(nodes), func(node *db.Record) bool { return node.IfaceName() != iface })
		if c.login(round, control.LoginOptions{}) != exit.OK {
			c.Errorf("%s on %s, trying next interface", notAllPortals, iface)
		}
	}
	return nil
}

// logoutByStartup spares sessions that the system may have booted from, and
// those that have no record to tell.
func (c *command) logoutByStartup(startup string) error {
	running, err := c.allSessions()
	if err != nil {
		return err
	}
	return c.sessions.Logout(slices.DeleteFunc(running, func(s sysfs.Session) bool {
		p := pathOfSession(&s)
		node, err := c.store.Node(p.target, p.address, p.port, s.TPGT, p.iface)
		return err != nil || node.Transport() != p.transport || !startsAt(node, startup) ||
			node.Get(db.KeyStartup) == "onboot" || node.Get(db.KeyDiscoveryType) == db.OriginFirmware
	}))
}
