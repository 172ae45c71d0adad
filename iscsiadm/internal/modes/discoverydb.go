package modes

import (
	"cmp"
	"errors"
	"slices"

	"rdmastor/internal/cli"
	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
)

func (c *command) discoveryMode() error {
	o, stored := c.o, c.o.Mode == "discoverydb"
	switch o.Type {
	case "slp":
		return exit.Errorf(exit.Invalid, "SLP discovery is not fully implemented yet.")
	case "isns":
		return exit.Errorf(exit.ISNSUnavailable, "Could not perform iSNS discovery: %s", exit.ISNSUnavailable)
	case "fw":
		return c.discoverFirmware()
	case "sendtargets", "st":
		if o.Address == "" {
			return exit.Errorf(exit.Invalid, "Please specify portal as <ipaddr>[:<ipport>]")
		}
		if stored {
			return c.operateOnDiscovery()
		}
		return c.discoverAfresh()
	}
	switch {
	case o.Address == "" && o.Op&^admin.OpShow == 0:
		return c.listDiscoveries()
	case o.Address == "":
		return exit.Errorf(exit.Invalid, "Invalid operation.%s", only(stored, " Operation not supported."))
	case !stored:
		return c.operateOnDiscoveryWithoutType()
	case o.Op != 0:
		return exit.Errorf(exit.Invalid, "Invalid command. Possibly missing discovery --type.")
	}
	return exit.Errorf(exit.Invalid, "Invalid command. Portal not needed or Possibly missing discovery --type.")
}

// newDiscovery returns the record that iscsid.conf gives the portal.
func (c *command) newDiscovery() (*db.Record, error) {
	config, err := c.readConfig()
	if err != nil {
		return nil, err
	}
	return config.NewDiscovery(c.o.Address, c.port())
}

func (c *command) saveDiscovery(discovery *db.Record) error {
	if err := c.store.Change(func(tx *db.Tx) error { return tx.Put(discovery) }); err != nil {
		return exit.Errorf(c.report(err), "Could not add new discovery record.")
	}
	return nil
}

// discoverAfresh replaces a stored discovery record, of which it keeps only the CHAP settings.
func (c *command) discoverAfresh() error {
	discovery, err := c.newDiscovery()
	if err != nil {
		return err
	}
	if previous, err := c.store.Discovery(c.o.Address, c.port()); err == nil { // A damaged record is replaced.
		c.config.InheritCHAP(discovery, previous)
	}
	return c.discover(discovery, c.o.Op&admin.OpNonpersistent == 0)
}

func (c *command) operateOnDiscovery() error {
	o := c.o
	if o.Op&admin.OpNew != 0 && !o.Discover {
		discovery, err := c.newDiscovery()
		if err == nil {
			err = c.saveDiscovery(discovery)
		}
		if err == nil {
			c.Printf("New discovery record for [%s,%d] added.\n", cli.Printable(o.Address), c.port())
		}
		return err
	}
	discovery, err := c.readDiscovery()
	_, damaged := errors.AsType[*db.DamagedError](err)
	switch {
	case o.Discover && (damaged || errors.Is(err, db.ErrNotFound)):
		return c.discoverAfresh()
	case err != nil:
		c.reportUnlessMissing(err)
		return exit.Errorf(exit.Database, "Discovery record [%s,%d] not found.", o.Address, c.port())
	case o.Discover:
		return c.discover(discovery, false)
	case o.Op&^admin.OpShow == 0:
		return c.showDiscovery(discovery)
	case o.Op == admin.OpDelete:
		return c.deleteDiscovery(discovery)
	case o.Op != admin.OpUpdate:
		return exit.Errorf(exit.Invalid, "Operation is not supported.")
	case len(o.Settings) == 0:
		return exit.Errorf(exit.Invalid, "Update requires name and value.")
	}
	return c.store.Change(func(tx *db.Tx) error {
		current, err := tx.Discovery(o.Address, c.port())
		if err != nil {
			return err
		}
		return update(tx, []*db.Record{current}, c.settings())
	})
}

// readDiscovery returns the portal's record: even a damaged one, if it is to be deleted.
func (c *command) readDiscovery() (*db.Record, error) {
	discovery, err := c.store.Discovery(c.o.Address, c.port())
	if damaged, ok := errors.AsType[*db.DamagedError](err); ok && damaged.Record != nil && c.o.Op == admin.OpDelete && !c.o.Discover && !c.o.Login {
		return damaged.Record, nil
	}
	return discovery, err
}

func (c *command) operateOnDiscoveryWithoutType() error {
	o := c.o
	discovery, err := c.readDiscovery()
	switch {
	case err != nil:
		c.reportUnlessMissing(err)
		return exit.Errorf(exit.Invalid, "Discovery record [%s,%d] not found!", o.Address, c.port())
	case o.Discover || o.Login:
		return c.discover(discovery, false)
	case o.Op&^admin.OpShow == 0:
		return c.showDiscovery(discovery)
	case o.Op == admin.OpDelete:
		return c.deleteDiscovery(discovery)
	case o.Op == admin.OpUpdate || o.Op == admin.OpNew:
		return exit.Errorf(exit.Invalid, "Operations new and update for discovery mode is not supported. Use discoverydb mode.")
	}
	return exit.Errorf(exit.Invalid, "Invalid operation.")
}

func (c *command) showDiscovery(discovery *db.Record) error {
	if c.o.JSON {
		return c.printDiscoveriesJSON([]*db.Record{discovery})
	}
	return discovery.Print(c.Out, c.o.ShowSecrets)
}

func (c *command) deleteDiscovery(discovery *db.Record) error {
	if err := c.store.Change(func(tx *db.Tx) error { return tx.Delete(discovery) }); err != nil {
		return exit.Errorf(c.report(err), "Unable to delete record!")
	}
	return nil
}

func (c *command) listDiscoveries() error {
	all, err := c.store.Discoveries()
	if err != nil {
		return err
	}
	for _, server := range c.store.ISNSServers() {
		c.hint("the iSNS discovery record %s is not listed, since iSNS is not supported", server)
	}
	discoveries := c.listable(all)
	found := len(discoveries) > 0
	switch {
	case c.o.JSON:
		err = c.printDiscoveriesJSON(discoveries)
	case c.o.Print >= 1:
		found, err = c.printDiscoveryTree(discoveries)
	default:
		for _, discovery := range discoveries {
			c.Printf("%s:%d via sendtargets\n", cli.Printable(discovery.Address()), discovery.Port())
		}
	}
	if err == nil && !found {
		return exit.Silent(exit.NotFound)
	}
	return err
}

func (c *command) printDiscoveryTree(discoveries []*db.Record) (found bool, err error) {
	all, err := c.store.NodesInDirectoryOrder()
	if err != nil {
		return false, err
	}
	const none = "No targets found.\n"
	nodes := c.listable(all)
	found = len(discoveries) > 0
	c.Printf("SENDTARGETS:\n%s", only(!found, none))
	for _, discovery := range discoveries {
		c.Printf("DiscoveryAddress: %s,%d\n%s", cli.Printable(discovery.Address()), discovery.Port(),
			tree{ifaces: true}.text(foundBy(nodes, discovery)))
	}
	for _, section := range []struct{ title, origin string }{{"iSNS", db.OriginISNS}, {"STATIC", db.OriginStatic}, {"FIRMWARE", db.OriginFirmware}} {
		text := tree{ifaces: true}.text(withValue(nodes, db.KeyDiscoveryType, section.origin))
		c.Printf("%s:\n%s", section.title, cmp.Or(text, none))
		found = found || text != ""
	}
	return found, nil
}

// foundBy takes a nil discovery for the firmware.
func foundBy(nodes []*db.Record, discovery *db.Record) []*db.Record {
	if discovery == nil {
		return withValue(nodes, db.KeyDiscoveryType, db.OriginFirmware)
	}
	return slices.DeleteFunc(slices.Clone(nodes), func(node *db.Record) bool { return !node.FoundBy(discovery) })
}

func withValue(records []*db.Record, key, value string) []*db.Record {
	return slices.DeleteFunc(slices.Clone(records), func(record *db.Record) bool { return record.Get(key) != value })
}
