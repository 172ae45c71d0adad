package modes

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
)

// discover asks a portal for its targets.
func (c *command) discover(discovery *db.Record, save bool) error {
	ifaces, err := c.discoveryIfaces()
	if err != nil {
		return err
	}
	c.hintIgnored(discovery)
	if save {
		if err := c.saveDiscovery(discovery); err != nil {
			return err
		}
	}
	nodes, err := c.findNodes(discovery, ifaces)
	if err != nil {
		code := c.report(err)
		return exit.Errorf(code, "Could not perform SendTargets discovery: %s", code)
	}
	return c.useDiscovered(discovery, nodes)
}

// useDiscovered stores, prints and logs in to what a portal has named, or with a nil discovery the firmware.
func (c *command) useDiscovered(discovery *db.Record, nodes []*db.Record) (err error) {
	var code exit.Code
	if len(nodes) > 0 {
		code = c.report(c.storeNodes(discovery, nodes))
	}
	switch {
	case c.o.JSON:
		err = c.printNodesJSON(nodes)
	case c.o.Print == 1:
		c.Printf("%s", tree{ifaces: true}.text(nodes))
	case c.o.Print < 1:
		c.Printf("%s", flatText(nodes, false))
	}
	if len(nodes) == 0 {
		return exit.Errorf(exit.NotFound, "No portals found")
	}
	if c.o.Login {
		code = cmp.Or(code, c.login(nodes, control.LoginOptions{}))
	}
	return cmp.Or(err, exit.Silent(code))
}

// discoveryIfaces returns those of -I, or else the user's own TCP ifaces, or else the default.
func (c *command) discoveryIfaces() (ifaces []*db.Record, err error) {
	names := c.o.Ifaces
	if len(names) == 0 {
		all, err := c.store.Ifaces()
		if err != nil {
			return nil, err
		}
		for _, iface := range withValue(c.usable(all), db.KeyTransport, "tcp") {
			if !db.IsBuiltinIface(iface.IfaceName()) {
				ifaces = append(ifaces, iface)
			}
		}
		if len(ifaces) == 0 {
			names = []string{db.DefaultIface}
		}
	}
	failure := exit.NotFound
	for _, name := range names {
		iface, err := c.store.Iface(name)
		if err != nil {
			c.reportUnlessMissing(err)
			c.Errorf("Could not read iface info for %s. Make sure an iface config with the file name and "+
				"iface.iscsi_ifacename %[1]s is in %s/ifaces.", name, c.store.Root())
		} else if err := checkTransport(iface); err != nil {
			failure = c.Report(err)
		} else {
			ifaces = append(ifaces, iface)
		}
	}
	if len(ifaces) == 0 {
		return nil, exit.Silent(failure)
	}
	return ifaces, nil
}

// findNodes returns a new record for each target, portal and iface.
func (c *command) findNodes(discovery *db.Record, ifaces []*db.Record) (nodes []*db.Record, err error) {
	config, err := c.readConfig()
	if err != nil {
		return nil, err
	}
	for _, iface := range ifaces {
		targets, err := c.sendTargets(discovery, iface)
		code := exit.CodeOf(err)
		chosen := len(c.o.Ifaces) > 0 || iface.IfaceName() != db.DefaultIface
		if chosen && (code == exit.Connection || code == exit.ConnectTimeout) {
			c.Report(err) // Another iface may get through.
		} else if err != nil {
			return nil, err
		}
		for _, target := range targets {
			nodes = append(nodes, c.nodesOf(target, config, discovery, iface)...)
		}
	}
	return nodes, nil
}

// nodesOf names and skips what cannot be stored, so that it costs no other target.
func (c *command) nodesOf(target initiator.Target, config *db.Config, discovery, iface *db.Record) (nodes []*db.Record) {
	addresses := target.Addresses
	if len(addresses) == 0 {
		addresses = []string{"[" + discovery.Address() + "]:" + strconv.Itoa(discovery.Port())}
	}
	for _, portal := range addresses {
		address, port, tpgt, ok := admin.SplitPortal(portal)
		if !ok || address == "" {
			c.Errorf("Ignoring the portal %.300q of target %.300q: it is not HOST[:PORT][,TPGT].", portal, target.Name)
			continue
		}
		if port == admin.Unset {
			port = defaultPort
		}
		if binding(iface, db.KeyNetdev) == "" && binding(iface, db.KeyHWAddress) == "" {
			address = inZoneOf(discovery.Address(), address)
		}
		node, err := config.NewNode(target.Name, address, port, tpgt, iface)
		if err != nil {
			c.Errorf("Ignoring target %.300q: %v", target.Name, err)
			continue
		}
		nodes = append(nodes, node)
	}
	return nodes
}

// inZoneOf gives a link-local address the zone of the portal that named it.
// The target cannot know our name for the link, and without one it is out of reach.
func inZoneOf(portal, address string) string {
	_, zone, _ := strings.Cut(portal, "%")
	if ip, err := netip.ParseAddr(address); err == nil && zone != "" && ip.Is6() && ip.IsLinkLocalUnicast() {
		return ip.WithZone(zone).String()
	}
	return address
}

func (c *command) storeNodes(discovery *db.Record, nodes []*db.Record) error {
	const changes = admin.OpNew | admin.OpUpdate | admin.OpDelete
	op := cmp.Or(c.o.Op, changes)
	if op&changes == 0 {
		return c.inheritNodeCHAP(c.store, discovery, nodes) // A login uses these records.
	}
	return c.store.Change(func(tx *db.Tx) error {
		if err := c.inheritNodeCHAP(tx.Store, discovery, nodes); err != nil {
			return err
		}
		if op&admin.OpDelete != 0 {
			if err := c.deleteVanished(tx, discovery, nodes); err != nil {
				return err
			}
		}
		var failure exit.Code
		if op&(admin.OpNew|admin.OpUpdate) != 0 {
			for _, node := range nodes {
				if err := tx.AddNode(node, discovery, op&admin.OpUpdate != 0); err != nil {
					failure = c.report(err)
					c.Errorf("Could not add/update %s", describeBinding(node))
				}
			}
		}
		return exit.Silent(failure)
	})
}

// deleteVanished deletes the nodes that the discovery found before and not now,
// but for those in use.
func (c *command) deleteVanished(tx *db.Tx, discovery *db.Record, found []*db.Record) error {
	all, err := tx.NodesInDirectoryOrder()
	if err != nil {
		return err
	}
	byTarget := map[string][]*db.Record{}
	for _, node := range found {
		byTarget[node.Target()] = append(byTarget[node.Target()], node)
	}
	for _, old := range foundBy(all.Records, discovery) {
		if slices.ContainsFunc(byTarget[old.Target()], func(node *db.Record) bool { return sameNode(old, node) }) {
			continue
		}
		if err := c.deleteNodes(tx, db.Listing{Records: []*db.Record{old}}); exit.CodeOf(err) == exit.SessionExists {
			c.Report(err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func sameNode(a, b *db.Record) bool {
	return a.Address() == b.Address() && a.Port() == b.Port() && a.IfaceName() == b.IfaceName()
}
