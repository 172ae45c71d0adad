package modes

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"time"

	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/sessions"
	"rdmastor/iscsiadm/internal/sysfs"
)

const resolveTimeout = 15 * time.Second

// A path is a way to a target: a node's or a session's. As a pattern, its zero
// fields match anything.
type path struct {
	target, address  string
	port             int
	iface, transport string
}

func pathOf(node *db.Record) path {
	return path{node.Target(), node.Address(), node.Port(), node.IfaceName(), node.Transport()}
}

func pathOfSession(s *sysfs.Session) path {
	return path{s.TargetName, s.Connection.PersistentAddress, s.Connection.PersistentPort, s.Iface, s.Host.Transport}
}

// A resolver remembers each host's first address, or the zero one if it has none.
type resolver map[string]netip.Addr

func (r resolver) lookup(host string) netip.Addr {
	address, err := netip.ParseAddr(host)
	if err == nil {
		return address
	}
	address, known := r[host]
	if !known {
		ctx, cancel := context.WithTimeout(context.Background(), resolveTimeout)
		defer cancel()
		if all, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host); err == nil && len(all) > 0 {
			address = all[0].Unmap()
		}
		r[host] = address
	}
	return address
}

func (r resolver) matches(pattern, p path) bool {
	switch {
	case pattern.target != "" && pattern.target != p.target,
		pattern.address != "" && pattern.port != p.port,
		pattern.iface != "" && pattern.iface != p.iface,
		// A node can be switched to iSER and keep the default iface.
		pattern.iface != "" && pattern.iface != db.DefaultIface && pattern.transport != cmp.Or(p.transport, pattern.transport):
		return false
	case pattern.address == "" || pattern.address == p.address:
		return true
	}
	address := r.lookup(pattern.address)
	return address.IsValid() && address == r.lookup(p.address)
}

// filter keeps the part of a listing that may be meant.
func filter(all db.Listing, matches func(path) bool) (kept db.Listing) {
	for _, node := range all.Records {
		if matches(pathOf(node)) {
			kept.Records = append(kept.Records, node)
		}
	}
	for _, damaged := range all.Damaged {
		if damaged.Record == nil {
			if matches(path{}) {
				kept.Damaged = append(kept.Damaged, damaged)
			}
			continue
		}
		p := pathOf(damaged.Record)
		if p.transport = ""; matches(p) { // Only the file's content could tell the transport.
			kept.Damaged = append(kept.Damaged, damaged)
		}
	}
	return kept
}

// matchingNodes returns the nodes in the order in which open-iscsi acts on them.
func (c *command) matchingNodes(store *db.Store, pattern path) (db.Listing, error) {
	matches := func(p path) bool { return c.hosts.matches(pattern, p) }
	if pattern.target != "" {
		// The usual single node has no order, and needs no other target read.
		nodes, err := store.NodesOf(pattern.target)
		if nodes = filter(nodes, matches); err != nil || len(nodes.Records) <= 1 {
			return nodes, err
		}
	}
	all, err := store.NodesInDirectoryOrder()
	return filter(all, matches), err
}

// usable names the damaged records of a listing, and returns the others.
func (c *command) usable(listing db.Listing) []*db.Record {
	for _, damaged := range listing.Damaged {
		c.Errorf("%v", damaged)
	}
	return listing.Records
}

// listable is usable for a command that succeeds in spite of damage. Programs
// take any text on stderr for an empty listing, so it names the damage only
// where that can hide no record from them.
func (c *command) listable(listing db.Listing) []*db.Record {
	if c.watched || c.o.Debug > 0 || c.o.JSON || len(listing.Records) == 0 {
		return c.usable(listing)
	}
	return listing.Records
}

// damageCode is the status of an action that had to pass over damaged records.
func damageCode(listing db.Listing) exit.Code {
	if len(listing.Damaged) > 0 {
		return exit.Database
	}
	return exit.OK
}

func (c *command) allSessions() ([]sysfs.Session, error) { return c.sessions.Match(sessions.Filter{}) }

func (c *command) among(all []sysfs.Session, pattern path) (matching []sysfs.Session) {
	for i := range all {
		if c.hosts.matches(pattern, pathOfSession(&all[i])) {
			matching = append(matching, all[i])
		}
	}
	return matching
}

func (c *command) matchingSessions(pattern path) ([]sysfs.Session, error) {
	all, err := c.allSessions()
	return c.among(all, pattern), err
}
