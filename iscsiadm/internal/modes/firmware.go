package modes

import (
	"cmp"
	"slices"
	"strconv"

	"rdmastor/internal/cli"
	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/sysfs"
)

// firmwareTPGT is what open-iscsi assumes, since the table has none.
const firmwareTPGT = 1

func (c *command) bootTargets() ([]sysfs.BootTarget, error) {
	targets, err := sysfs.System.BootTargets()
	if err != nil {
		return nil, exit.Errorf(exit.Sysfs, "Could not get list of targets from firmware: %w", err)
	}
	if len(targets) == 0 {
		c.hint("/sys/firmware/ibft has no target: this host did not boot from iSCSI, or the module iscsi_ibft is not loaded")
		return nil, exit.Errorf(exit.NotFound, "Could not get list of targets from firmware. (err %d)", int(exit.NotFound))
	}
	for i := range targets {
		if targets[i].Port <= 0 {
			targets[i].Port = defaultPort
		}
	}
	return targets, nil
}

// firmwareMode is "-m fw". It stores nothing.
func (c *command) firmwareMode() error {
	if c.o.JSON {
		return exit.Errorf(exit.Invalid, "--json does not apply to -m fw; use -m discovery -t fw -o nonpersistent.")
	}
	targets, err := c.bootTargets()
	if err != nil {
		return err
	}
	if c.o.Login {
		return c.loginToFirmware(targets)
	}
	for _, target := range targets {
		c.printBootTarget(target)
	}
	return nil
}

func (c *command) printBootTarget(t sysfs.BootTarget) {
	protocol := "STATIC"
	if t.NIC.DHCP {
		protocol = "DHCP"
	}
	c.Printf("# BEGIN RECORD %s\n", db.Version)
	for _, line := range [][2]string{
		{db.KeyInitiatorName, t.InitiatorName}, {"iface.isid", t.ISID}, {db.KeyTransport, "tcp"},
		{db.KeyHWAddress, t.NIC.MAC}, {"iface.bootproto", protocol}, {db.KeyIPAddress, t.NIC.Address},
		{"iface.prefix_len", only(t.NIC.PrefixLength > 0, strconv.Itoa(t.NIC.PrefixLength))},
		{"iface.subnet_mask", t.NIC.Mask}, {"iface.gateway", t.NIC.Gateway},
		{"iface.primary_dns", t.NIC.PrimaryDNS}, {"iface.secondary_dns", t.NIC.SecondaryDNS},
		{"iface.vlan_id", t.NIC.VLAN}, {db.KeyNetdev, t.NIC.Netdev},
		{db.KeyTarget, t.Name}, {db.KeyAddress, t.Address}, {db.KeyPort, strconv.Itoa(t.Port)},
		{"node.session.auth.username", t.Username}, {"node.session.auth.password", t.Password},
		{"node.session.auth.username_in", t.UsernameIn}, {"node.session.auth.password_in", t.PasswordIn},
		{"node.boot_lun", t.LUN},
	} {
		if line[1] != "" {
			c.Printf("%s = %s\n", line[0], cli.Printable(line[1]))
		}
	}
	c.Printf("# END RECORD\n")
}

// bootNodes makes a record for each target. One that cannot have a record is named, and costs no other.
func (c *command) bootNodes(targets []sysfs.BootTarget) (nodes []*db.Record, err error) {
	config, err := c.readConfig()
	if err != nil {
		return nil, err
	}
	for _, t := range targets {
		node, err := config.NewNode(t.Name, t.Address, t.Port, firmwareTPGT, nil)
		for key, value := range map[string]string{
			db.KeyDiscoveryType: db.OriginFirmware, db.KeyInitiatorName: t.InitiatorName,
			"node.session.auth.username": t.Username, "node.session.auth.password": t.Password,
			"node.session.auth.username_in": t.UsernameIn, "node.session.auth.password_in": t.PasswordIn,
		} {
			if err == nil {
				err = node.Set(key, value)
			}
		}
		if err != nil {
			c.Errorf("Ignoring target %.300q: %v", t.Name, err)
			continue
		}
		nodes = append(nodes, node)
	}
	return nodes, nil
}

func (c *command) loginToFirmware(targets []sysfs.BootTarget) error {
	// A root disk must wait for its network, must not be dropped for a missed ping, and must be found.
	settings := []db.Setting{
		{Key: "node.session.initial_login_retry_max", Value: "30"},
		{Key: "node.conn[0].timeo.noop_out_interval", Value: "0"},
		{Key: "node.conn[0].timeo.noop_out_timeout", Value: "0"},
		{Key: "node.session.scan", Value: "auto"},
	}
	for _, s := range c.settings() {
		if slices.Contains([]string{db.KeyNetdev, db.KeyHWAddress, db.KeyTransport}, s.Key) {
			c.Errorf("Cannot override interface parameters for firmware logins")
			return exit.Errorf(exit.Invalid, "Could not merge user params")
		}
		settings = append(settings, s)
	}
	nodes, err := c.bootNodes(targets)
	if err != nil {
		return err
	}
	if len(nodes) == 0 {
		return errNoRecords
	}
	running, err := c.allSessions()
	if err != nil {
		return err
	}
	// An initramfs runs this again for each interface that comes up, and firmware may list a portal for each card.
	var missing []*db.Record
	for _, node := range nodes {
		if err := node.Update(settings); err != nil {
			return err
		}
		repeated := slices.ContainsFunc(missing, func(other *db.Record) bool { return pathOf(other) == pathOf(node) })
		if !repeated && countPresent(c.among(running, pathOf(node)), 1) == 0 {
			missing = append(missing, node)
		}
	}
	if code := c.login(missing, control.LoginOptions{NoWait: c.o.NoWait}); code != exit.SessionExists {
		return exit.Silent(code)
	}
	return nil
}

// discoverFirmware is "-t fw".
func (c *command) discoverFirmware() error {
	if c.o.Mode == "discoverydb" && !c.o.Discover {
		return exit.Errorf(exit.Invalid, "Invalid command. Possibly missing --discover argument.")
	}
	targets, err := c.bootTargets()
	if err != nil {
		return err
	}
	unbound, err := c.bootNodes(targets)
	ifaces, ifacesErr := c.discoveryIfaces()
	if err = cmp.Or(err, ifacesErr); err != nil {
		return err
	}
	var nodes []*db.Record
	for _, iface := range ifaces {
		for _, node := range unbound {
			node = node.Clone()
			node.BindIface(iface)
			nodes = append(nodes, node)
		}
	}
	return c.useDiscovered(nil, nodes)
}
