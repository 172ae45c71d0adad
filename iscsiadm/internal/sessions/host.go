package sessions

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/sysfs"
)

// Host runs host mode.
func (m *Manager) Host(o *admin.Options) error {
	if o.Submode != "" {
		return exit.Errorf(exit.Unsupported, "-m host -C %s is not supported: it is for offload cards", o.Submode)
	}
	if o.Print > 4 {
		return exit.Errorf(exit.Invalid, "Invalid info level %d. Try 0 - 4.", o.Print)
	}
	hosts, err := m.selectedHosts(o.Host)
	if err != nil {
		return err
	}
	list, err := m.Match(Filter{})
	if err != nil {
		return err
	}
	p := printer{streams: m.streams}
	if o.Print == 4 && !o.JSON {
		m.printVersions(p)
	}
	if len(hosts) == 0 {
		return exit.Errorf(exit.NotFound, "No iSCSI hosts.")
	}
	if o.JSON {
		return m.printHostsJSON(hosts, list)
	}
	for _, h := range hosts {
		if o.Print < 1 {
			p.line("%s: [%d] %s,[%s],%s %s", cmp.Or(h.Transport, empty), h.Number, cmp.Or(bracketed(h.IPAddress), empty),
				cmp.Or(h.HWAddress, empty), cmp.Or(h.Netdev, empty), cmp.Or(h.InitiatorName, empty))
		} else {
			m.printHost(p, h, onHost(list, h), o.Print)
		}
	}
	return nil
}

// selectedHosts takes -H: nothing, a number or a MAC address.
func (m *Manager) selectedHosts(name string) ([]sysfs.Host, error) {
	hosts, err := m.root.Hosts()
	switch {
	case err != nil:
		return nil, exit.Errorf(exit.Sysfs, "Can not get list of iSCSI hosts: %w", err)
	case name == "":
		return hosts, nil
	case strings.Contains(name, ":"):
		hosts = slices.DeleteFunc(hosts, func(h sysfs.Host) bool { return !strings.EqualFold(h.HWAddress, name) })
		if len(hosts) == 0 {
			return nil, exit.Errorf(exit.Invalid, "Could not match MAC to host.")
		}
		return hosts, nil
	}
	number, err := strconv.Atoi(name)
	if err != nil || number < 0 {
		return nil, exit.Errorf(exit.Invalid, "Invalid host no %s. It is neither a number nor a MAC address.", name)
	}
	return slices.DeleteFunc(hosts, func(h sysfs.Host) bool { return h.Number != number }), nil
}

func onHost(list []sysfs.Session, host sysfs.Host) []sysfs.Session {
	return slices.DeleteFunc(slices.Clone(list), func(s sysfs.Session) bool { return s.Host.Number != host.Number })
}

func (m *Manager) printHost(p printer, h sysfs.Host, list []sysfs.Session, level int) {
	p.line("Host Number: %d", h.Number)
	p = p.indented(1)
	p.field("State", cmp.Or(h.State, unknown))
	p.field("Transport", h.Transport)
	p.field("Initiatorname", h.InitiatorName)
	p.field("IPaddress", bracketed(h.IPAddress))
	p.field("HWaddress", h.HWAddress)
	p.field("Netdev", h.Netdev)
	if level >= 2 && len(list) > 0 {
		p.heading("Sessions:")
		m.printTree(p, list, sections{params: level >= 3, devices: level == 4})
	}
}
