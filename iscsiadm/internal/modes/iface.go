package modes

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
)

func (c *command) ifaceMode() error {
	var name string
	if len(c.o.Ifaces) > 0 {
		name = c.o.Ifaces[0]
	}
	if len(c.o.Ifaces) > 1 {
		c.Errorf("iface mode only accepts one interface. Using the first one %s.", name)
	}
	if c.o.Submode == "ping" {
		return offloadError("Ping")
	}
	switch c.o.Op {
	case 0, admin.OpShow:
		return c.showIfaces(name)
	case admin.OpNew:
		return c.addIface(name)
	case admin.OpUpdate:
		if name == "" || len(c.o.Settings) == 0 {
			return exit.Errorf(exit.Invalid, "Update requires name, value, and iface.")
		}
		if _, err := c.readIface(name); err != nil {
			return exit.Silent(exit.Invalid)
		}
		return c.updateIface(name)
	case admin.OpDelete:
		return c.deleteIface(name)
	case admin.OpApply, admin.OpApplyAll:
		return offloadError("Applying network settings")
	}
	return exit.Silent(exit.Invalid)
}

// readIface prints its failure, for which each caller has a different status.
func (c *command) readIface(name string) (*db.Record, error) {
	iface, err := c.store.Iface(name)
	if err != nil {
		c.reportUnlessMissing(err)
		c.Errorf("Could not read iface info for %s.", name)
	}
	return iface, err
}

func (c *command) reportUnlessMissing(err error) {
	if !errors.Is(err, db.ErrNotFound) {
		c.report(err)
	}
}

func ifacePattern(iface *db.Record) path {
	return path{iface: iface.IfaceName(), transport: iface.Transport()}
}

func (c *command) showIfaces(name string) error {
	if c.o.Print < admin.Unset || c.o.Print > 1 {
		return exit.Errorf(exit.Invalid, "Invalid info level %d. Try 0 - 1.", c.o.Print)
	}
	ifaces, err := c.ifacesNamed(name)
	if err != nil {
		return err
	}
	var nodes []*db.Record
	if c.o.JSON || c.o.Print == 1 {
		all, err := c.store.Nodes()
		if err != nil {
			return err
		}
		nodes = c.listable(all)
	}
	switch {
	case c.o.JSON:
		return c.printIfacesJSON(ifaces, nodes)
	case c.o.Print == 1 && len(nodes) == 0:
	case c.o.Print == 1:
		for _, iface := range ifaces {
			c.Printf("Iface: %s\n%s", cli.Printable(iface.IfaceName()),
				tree{indent: "\t", everyPortal: true}.text(withValue(nodes, db.KeyIfaceName, iface.IfaceName())))
		}
	case name != "":
		c.Printf("%s", c.recordText(ifaces))
	default:
		for _, iface := range ifaces {
			fields := []string{db.KeyTransport, db.KeyHWAddress, db.KeyIPAddress, db.KeyNetdev, db.KeyInitiatorName}
			for i, key := range fields {
				fields[i] = cmp.Or(iface.Get(key), "<empty>")
			}
			c.Printf("%s\n", cli.Printable(iface.IfaceName()+" "+strings.Join(fields, ",")))
		}
	}
	return nil
}

// ifacesNamed returns every iface if name is empty.
func (c *command) ifacesNamed(name string) ([]*db.Record, error) {
	if name == "" {
		all, err := c.store.Ifaces()
		return c.listable(all), err
	}
	iface, err := c.store.Iface(name)
	if errors.Is(err, db.ErrNotFound) {
		fmt.Fprintf(c.Err, "iSCSI ERROR: Failed to open %s using read mode: 2 No such file or directory\n",
			cli.Printable(c.store.Root()+"/ifaces/"+name))
		return nil, exit.Silent(exit.Database)
	}
	return []*db.Record{iface}, err
}

func (c *command) addIface(name string) error {
	if name == "" {
		return exit.Errorf(exit.Sysfs, "Could not add interface. No interface passed in.") // open-iscsi returns EINVAL.
	}
	if err := c.writeNewIface(name); err != nil {
		return exit.Errorf(c.report(err), "Could not create new interface %s.", name)
	}
	if err := c.updateIface(name); err != nil {
		return err
	}
	c.Printf("New interface %s added\n", cli.Printable(name))
	return nil
}

func (c *command) writeNewIface(name string) error {
	if old, err := c.store.Iface(name); err == nil {
		if using, err := c.matchingSessions(ifacePattern(old)); err != nil || len(using) > 0 {
			return cmp.Or(err, exit.Silent(exit.SessionExists))
		}
	}
	if db.IsBuiltinIface(name) {
		return exit.Errorf(exit.Invalid, "iface %s is a special interface and is not stored in %s/ifaces.", name, c.store.Root())
	}
	iface, err := db.NewIface(name)
	if err != nil {
		return err
	}
	return c.store.Change(func(tx *db.Tx) error { return tx.Put(iface) })
}

// updateIface changes an iface and the nodes that are bound to it.
func (c *command) updateIface(name string) error {
	settings := c.settings()
	err := c.store.Change(func(tx *db.Tx) error {
		iface, err := tx.Iface(name)
		if err != nil {
			return err
		}
		if using, _ := c.matchingSessions(ifacePattern(iface)); len(using) > 0 {
			c.Errorf("Updating iface while iscsi sessions are using it. " +
				"You must logout the running sessions then log back in for the new settings to take affect.")
		}
		if err := checkIfaceUpdate(iface, settings); err != nil {
			return err
		}
		nodes, err := c.matchingNodes(tx.Store, ifacePattern(iface))
		if err != nil {
			return err
		}
		return update(tx, append([]*db.Record{iface}, c.usable(nodes)...), settings)
	})
	if err == nil {
		c.Printf("%s updated.\n", cli.Printable(name))
		return nil
	}
	code := c.report(err)
	c.Errorf("Could not update iface %s: %s", name, code)
	if code == exit.Invalid {
		return nil // As in open-iscsi. Kubernetes copies an iface key by key, and stops at a failure.
	}
	return exit.Silent(code)
}

func checkIfaceUpdate(iface *db.Record, settings []db.Setting) error {
	const rebind = "Can not update interface binding from %s to %s. You must delete the interface and create a new one"
	for _, setting := range settings {
		switch {
		case setting.Key == db.KeyIfaceName:
			return exit.Errorf(exit.Invalid, "Can not update iface.iscsi_ifacename. Delete it, and then create a new one.")
		case setting.Key == db.KeyNetdev && binding(iface, db.KeyHWAddress) != "":
			return exit.Errorf(exit.Invalid, rebind, "hwaddress", "net_ifacename")
		case setting.Key == db.KeyHWAddress && binding(iface, db.KeyNetdev) != "":
			return exit.Errorf(exit.Invalid, rebind, "net_ifacename", "hwaddress")
		}
	}
	if db.IsBuiltinIface(iface.IfaceName()) {
		return exit.Errorf(exit.Invalid, "iface %s is a special interface and cannot be modified.", iface.IfaceName())
	}
	return nil
}

// binding returns a key that ties an iface to a network card, for which "default" means none.
func binding(iface *db.Record, key string) string {
	if value := iface.Get(key); !strings.EqualFold(value, "default") {
		return value
	}
	return ""
}

// deleteIface deletes an iface and the nodes that are bound to it.
func (c *command) deleteIface(name string) error {
	if name == "" {
		return exit.Errorf(exit.Invalid, "Could not delete interface. No interface passed in.")
	}
	err := c.store.Change(func(tx *db.Tx) error {
		iface, err := tx.Iface(name)
		if damaged, ok := errors.AsType[*db.DamagedError](err); ok && damaged.Record != nil {
			iface = damaged.Record
		} else if err != nil {
			c.reportUnlessMissing(err)
			return exit.Errorf(exit.Invalid, "Could not read iface info for %s.", name)
		}
		nodes, err := c.matchingNodes(tx.Store, ifacePattern(iface))
		if err != nil {
			return err
		}
		// open-iscsi deletes every node of a built-in iface before it refuses.
		if db.IsBuiltinIface(name) {
			return exit.Errorf(exit.Invalid, "iface %s is a special interface and cannot be deleted.", name)
		}
		if err := c.deleteNodes(tx, nodes); err != nil {
			return err
		}
		return tx.Delete(iface)
	})
	if err != nil {
		code := c.report(err)
		return exit.Errorf(code, "Could not delete iface %s: %s", name, code)
	}
	c.Printf("%s unbound and deleted.\n", cli.Printable(name))
	return nil
}
