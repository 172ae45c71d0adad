package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/verbs/device"
)

func (c *command) line(indent, format string, args ...any) {
	fmt.Fprintln(c.out, indent+cli.Printable(fmt.Sprintf(format, args...)))
}

// printDevice prints in rdma-core's layout.
func (c *command) printDevice(d *device.Status) {
	switch {
	case c.guids:
		for _, p := range d.Ports {
			if p.GUID() != 0 {
				c.line("", "%s", guidText(p.GUID()))
			}
		}
	case c.names:
		c.line("", "%s", d.Name)
		return
	case isManagementFunction(d) && !c.all:
		c.hint(d.Name + " is a management function, not an RDMA endpoint; --all shows it")
		return
	case c.short:
		c.printHeader(d)
	case c.port >= 0:
		c.line("", "%s: '%s'", nodeLabel(d), d.Name)
		c.printPort(d, &c.selectPorts(d)[0], "")
	default:
		c.printHeader(d)
		for i := range d.Ports {
			c.printPort(d, &d.Ports[i], "\t")
		}
	}
	c.reportUnreadable(d)
}

// fields returns a function that prints a value, unless its file was unreadable.
func (c *command) fields(indent string, unreadable map[string]error) func(label, file, value string) {
	return func(label, file, value string) {
		if !known(unreadable, file) {
			value = unknown
		}
		c.line(indent, "%s: %s", label, value)
	}
}

// lastPort is what rdma-core calls the number of ports: 0 on a switch.
func lastPort(d *device.Status) int {
	if len(d.Ports) == 0 {
		return 0
	}
	return d.Ports[len(d.Ports)-1].Number
}

func (c *command) printHeader(d *device.Status) {
	c.line("", "%s '%s'", nodeLabel(d), d.Name)
	field := c.fields("\t", d.Unreadable)
	field(nodeLabel(d)+" type", "hca_type", d.Model)
	field("Number of ports", "ports", strconv.Itoa(lastPort(d)))
	field("Firmware version", "fw_ver", d.FirmwareVersion)
	field("Hardware version", "hw_rev", d.HardwareVersion)
	field("Node GUID", "node_guid", guidText(d.NodeGUID))
	field("System image GUID", "sys_image_guid", guidText(d.SystemImageGUID))
}

func (c *command) printPort(d *device.Status, p *device.PortStatus, indent string) {
	c.line(indent, "Port %d:", p.Number)
	indent += indent
	field := c.fields(indent, p.Unreadable)
	field("State", "state", stateName(p.State))
	field("Physical state", "phys_state", physicalStateName(p.PhysicalState))
	field("Rate", "rate", stockRate(p.Rate))
	field("Base lid", "lid", fmt.Sprint(p.LID))
	field("LMC", "lid_mask_count", fmt.Sprint(p.LMC))
	field("SM lid", "sm_lid", fmt.Sprint(p.SMLID))
	field("Capability mask", "cap_mask", fmt.Sprintf("0x%08x", p.CapabilityMask))
	field("Port GUID", "gids/0", guidText(p.GUID()))
	field("Link layer", "link_layer", cmp.Or(p.LinkLayer, "IB"))
	if !c.all {
		return
	}
	for _, netdev := range c.tree.interfaces(d, p) {
		text := netdev.Name
		if netdev.IPoIBMode != "" {
			text += ", " + netdev.IPoIBMode + " mode"
		}
		if netdev.MTU != 0 {
			text += ", MTU " + strconv.Itoa(netdev.MTU)
		}
		c.line(indent, "Netdev: %s", text)
	}
	field("Capabilities", "cap_mask", cmp.Or(strings.Join(capabilityNames(p), " "), "none"))
	c.line(indent, "Error counters: %s", countersText(c.tree.errorCounters(d, p)))
}

// stockRate is whole Gb/s, but for rdma-core's two special cases.
func stockRate(rate device.Rate) string {
	whole := strconv.Itoa(rate.Mbps / 1000)
	switch {
	case strings.EqualFold(rate.Speed, "FDR10"):
		return whole + " (FDR10)"
	case whole == "2":
		return "2.5"
	}
	return whole
}

func countersText(counters map[string]uint64) string {
	if len(counters) == 0 {
		return "not available"
	}
	var raised []string
	for _, name := range slices.Sorted(maps.Keys(counters)) {
		if counters[name] != 0 {
			raised = append(raised, fmt.Sprintf("%s=%d", name, counters[name]))
		}
	}
	return cmp.Or(strings.Join(raised, " "), "all zero")
}
