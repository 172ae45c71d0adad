package modes

import (
	"cmp"
	"slices"
	"strings"

	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
)

var errNoRecords = exit.Errorf(exit.NotFound, "No records found")

func (c *command) nodeMode() error {
	switch {
	case c.o.LoginAll != "":
		return c.loginByStartup(c.o.LoginAll)
	case c.o.LogoutAll != "":
		return c.logoutByStartup(c.o.LogoutAll)
	}
	pattern := path{target: c.o.Target, address: c.o.Address, port: c.port()}
	var iface *db.Record
	if len(c.o.Ifaces) > 0 {
		if len(c.o.Ifaces) > 1 {
			c.Errorf("NODE mode only accepts one interface. Using the first one driver  hwaddress  ipaddress .")
		}
		var err error
		if iface, err = c.readIface(c.o.Ifaces[0]); err != nil {
			return exit.Silent(exit.NoMemory)
		}
		pattern.iface, pattern.transport = iface.IfaceName(), iface.Transport()
	}
	if c.o.Op == admin.OpNew {
		return c.addNodes(pattern, iface)
	}
	return c.operateOnNodes(pattern)
}

// nodeOfSession is "-m session -r SID" with an operation on that session's node.
func (c *command) nodeOfSession() error {
	session, err := c.sessions.Lookup(c.o.Session)
	if err != nil {
		return err
	}
	if c.o.Op == admin.OpNew {
		return c.loginMatching(pathOfSession(&session), true)
	}
	return c.operateOnNodes(pathOfSession(&session))
}

func (c *command) operateOnNodes(pattern path) error {
	o := c.o
	switch {
	case o.Rescan || o.Stats:
		return c.operateOnSessions(pattern)
	case o.Login && o.Logout:
		return exit.Errorf(exit.Invalid, "Invalid parameters. Both login and logout passed in")
	case (o.Login || o.Logout) && o.Op != 0:
		return exit.Errorf(exit.Invalid, "Invalid parameters. Login/logout and op passed in")
	case o.Login:
		return c.loginMatching(pattern, false)
	case o.Logout:
		return c.operateOnSessions(pattern)
	case o.Op == 0 && pattern.target == "" && pattern.address == "" && pattern.iface == "":
		return c.listNodes()
	case o.Op == 0 || o.Op == admin.OpShow:
		return c.showNodes(pattern)
	case o.Op == admin.OpUpdate:
		return c.updateNodes(pattern)
	case o.Op == admin.OpDelete:
		return c.changeNodes(pattern, c.deleteNodes)
	}
	return exit.Errorf(exit.Invalid, "operation is not supported.")
}

func (c *command) operateOnSessions(pattern path) error {
	matching, err := c.matchingSessions(pattern)
	switch {
	case err != nil:
		return err
	case c.o.Rescan:
		return c.sessions.Rescan(matching)
	case c.o.Stats:
		return c.sessions.Stats(matching, c.o.JSON)
	}
	return c.sessions.Logout(matching)
}

func (c *command) listNodes() error {
	if c.o.Print < admin.Unset || c.o.Print > 1 {
		return exit.Errorf(exit.Invalid, "Invalid info level %d. Try 0 or 1.", c.o.Print)
	}
	all, err := c.store.Nodes()
	if err != nil {
		return err
	}
	return c.printNodes(c.listable(all), func(nodes []*db.Record) string {
		if c.o.Print == 1 {
			return tree{everyPortal: true, ifaces: true}.text(nodes)
		}
		return flatText(nodes, true)
	})
}

// showNodes compares addresses as text, unlike the operations that act.
func (c *command) showNodes(pattern path) error {
	list := c.store.Nodes
	if pattern.target != "" {
		list = func() (db.Listing, error) { return c.store.NodesOf(pattern.target) }
	}
	all, err := list()
	if err != nil {
		return err
	}
	matching := filter(all, func(p path) bool {
		return (pattern.address == "" || pattern.address == p.address && pattern.port == p.port) &&
			(pattern.iface == "" || pattern.iface == p.iface)
	})
	return c.printNodes(c.listable(matching), c.recordText)
}

// addNodes is "-o new". Without both a target and a portal, it gives the iface
// to every known portal that matches.
func (c *command) addNodes(pattern path, iface *db.Record) error {
	config, err := c.readConfig()
	if err != nil {
		return err
	}
	var added []*db.Record
	err = c.store.Change(func(tx *db.Tx) error {
		places, err := c.placesFor(tx, pattern)
		if err != nil {
			return err
		}
		for _, p := range places {
			node, err := config.NewNode(p.target, p.address, p.port, p.tpgt, iface)
			if err == nil {
				err = tx.AddNode(node, nil, true)
			}
			if err != nil {
				return err
			}
			added = append(added, node)
		}
		return nil
	})
	for _, node := range added {
		c.Printf("New iSCSI node %s added\n", describeBinding(node))
	}
	if err != nil {
		code := c.report(err)
		return exit.Errorf(code, "Error while adding record: %s", code)
	}
	return nil
}

// A place is a target at one portal.
type place struct {
	target, address string
	port, tpgt      int
}

func (c *command) placesFor(tx *db.Tx, pattern path) ([]place, error) {
	if pattern.target != "" && pattern.address != "" {
		return []place{{pattern.target, pattern.address, pattern.port, c.o.TPGT}}, nil
	}
	all, err := tx.NodesInDirectoryOrder()
	if err != nil {
		return nil, err
	}
	var places []place
	for _, node := range all.Records {
		p := place{node.Target(), node.Address(), node.Port(), node.TPGT()}
		if (pattern.target == "" || pattern.target == p.target) &&
			(pattern.address == "" || pattern.address == p.address && pattern.port == p.port) {
			places = append(places, p)
		}
	}
	if len(places) == 0 {
		return nil, exit.Errorf(exit.Invalid, "A new node needs both a target (-T) and a portal (-p).")
	}
	return slices.Compact(places), nil
}

func (c *command) updateNodes(pattern path) error {
	settings := c.settings()
	if len(settings) == 0 {
		return exit.Errorf(exit.Invalid, "update requires name and value")
	}
	for i := range settings {
		key := &settings[i].Key
		if *key == "node.transport_name" {
			*key = db.KeyTransport
		}
		if *key == db.KeyTransport {
			using, err := c.matchingSessions(pattern)
			if err != nil {
				return err
			}
			if len(using) > 0 {
				return exit.Errorf(exit.SessionExists, "Cannot modify node/iface transport name while a session is using it. "+
					"Log out the session then update record.")
			}
		} else if strings.HasPrefix(*key, "iface.") {
			return exit.Errorf(exit.Invalid, "Cannot modify %s. Use iface mode to update this value.", *key)
		}
	}
	return c.changeNodes(pattern, func(tx *db.Tx, nodes db.Listing) error {
		defer c.hintIgnored(nodes.Records...)
		return cmp.Or(update(tx, c.usable(nodes), settings), exit.Silent(damageCode(nodes)))
	})
}

func update(tx *db.Tx, records []*db.Record, settings []db.Setting) error {
	for _, record := range records {
		if err := record.Update(settings); err != nil {
			return err
		}
		if err := tx.Put(record); err != nil {
			return err
		}
	}
	return nil
}

// changeNodes reads and changes the matching nodes under one lock.
func (c *command) changeNodes(pattern path, change func(*db.Tx, db.Listing) error) error {
	// A first look, so that no host name is looked up while the lock is held.
	nodes, err := c.matchingNodes(c.store, pattern)
	none := func() bool { return err == nil && len(nodes.Records)+len(nodes.Damaged) == 0 }
	if err == nil && !none() {
		err = c.store.Change(func(tx *db.Tx) (err error) {
			if nodes, err = c.matchingNodes(tx.Store, pattern); err != nil {
				return err
			}
			return change(tx, nodes)
		})
	}
	if none() {
		return errNoRecords
	}
	if err != nil {
		code := c.report(err)
		return exit.Errorf(code, "Could not execute operation on all records: %s", code)
	}
	return nil
}

// deleteNodes deletes damaged records too, and stops at a node that is in use.
func (c *command) deleteNodes(tx *db.Tx, nodes db.Listing) error {
	running, err := c.allSessions()
	if err != nil {
		return err
	}
	doomed := slices.Clone(nodes.Records)
	for _, damaged := range nodes.Damaged {
		if damaged.Record != nil {
			doomed = append(doomed, damaged.Record)
		}
	}
	for _, node := range doomed {
		if len(c.among(running, pathOf(node))) > 0 {
			return exit.Errorf(exit.SessionExists, "This command will remove the record %s, but a session is using it. "+
				"Logout session then rerun command to remove record.", describe(node))
		}
		if err := tx.Delete(node); err != nil {
			return err
		}
	}
	return nil
}
