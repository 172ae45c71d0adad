package targetcli

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/saveconfig"
)

const anyAddress, defaultPort = "0.0.0.0", 3260

// bracketed is an address as the file has it.
func bracketed(address string) string {
	return choose(strings.Contains(address, ":"), "["+strings.Trim(address, "[]")+"]", address)
}

func parseAddress(text string) netip.Addr {
	addr, _ := netip.ParseAddr(strings.Trim(text, "[]"))
	return addr
}

func portalName(portal *value) string {
	return bracketed(portal.Get("ip_address").Text()) + ":" + portal.Get("port").Text()
}

func findPortal(tpg *value, address string, port int64) *value {
	for _, portal := range tpg.Items("portals") {
		text := portal.Get("ip_address").Text()
		if addr := parseAddress(text); portal.Get("port").Int() == port && (text == address || addr.IsValid() && addr == parseAddress(address)) {
			return portal
		}
	}
	return nil
}

// addPortal refuses what the kernel's target could not restore: one address twice in a
// target, and on one port, a single address beside all addresses.
func (c *call) addPortal(target, tpg *value, address string, port int64) error {
	const message = "Could not create NetworkPortal in configFS"
	addr := parseAddress(address)
	if !addr.IsValid() || port < 1 || port > 65535 {
		return refuse("Give an IP address, and a port from 1 to 65535.", message)
	}
	for _, other := range c.targets(config.ISCSI) {
		for _, group := range other.Items("tpgs") {
			for _, portal := range group.Items("portals") {
				taken := parseAddress(portal.Get("ip_address").Text())
				overlaps := taken != addr && taken.Is4() == addr.Is4() && (taken.IsUnspecified() || addr.IsUnspecified())
				if portal.Get("port").Int() == port && (overlaps || taken == addr && other == target) {
					return refuse(fmt.Sprintf("%s is in the way. Remove it with: /iscsi/%s/tpg%d/portals delete %s %d", portalName(portal),
						nameOf(config.ISCSI, other, "wwn"), tagsOf(other)[group], portal.Get("ip_address").Text(), port), message)
				}
			}
		}
	}
	tpg.Append("portals", saveconfig.Object().Set("ip_address", saveconfig.String(bracketed(address))).Set("port", saveconfig.Number(port)).
		Set("iser", saveconfig.Bool(false)).Set("offload", saveconfig.Bool(false)))
	return nil
}

func (g portalGroup) portalsNode() *node {
	return folder("portals", "Portals", itemsOf(g.tpg, "portals"), portalNode,
		command{"create", "[ip_address] [ip_port]", "Listen on an address. The defaults are 0.0.0.0 and 3260.", g.createPortal},
		command{"delete", "ip_address ip_port", "Stop listening on an address.", g.deletePortal})
}

func (g portalGroup) createPortal(c *call, n *node, args arguments) error {
	address := cmp.Or(args.text("ip_address"), anyAddress)
	port, err := parseNumber(cmp.Or(args.text("ip_port"), fmt.Sprint(defaultPort)))
	if err != nil {
		return err
	}
	if port == defaultPort {
		c.say("Using default IP port %d", port)
	}
	if address == anyAddress {
		c.say("Binding to INADDR_ANY (0.0.0.0)")
	}
	if c.notices = len(c.Output); findPortal(g.tpg, address, port) != nil {
		return exists("NetworkPortal", n)
	}
	c.say("Created network portal %s:%d.", address, port)
	return cmp.Or(c.addPortal(g.target, g.tpg, address, port), c.created(n, fmt.Sprint(bracketed(address), ":", port)))
}

func (g portalGroup) deletePortal(c *call, n *node, args arguments) error {
	address := args.text("ip_address")
	port, err := parseNumber(args.text("ip_port"))
	if err != nil {
		return refuse("", "Invalid port")
	} else if !g.tpg.Remove("portals", is(findPortal(g.tpg, address, port))) {
		return absent("NetworkPortal", n, fmt.Sprint(bracketed(address), ":", port))
	}
	c.say("Deleted network portal %s:%d", address, port)
	return nil
}

func portalNode(portal *value) *node {
	enableISER := func(c *call, _ *node, args arguments) error {
		on, err := args.flag("boolean", false)
		portal.Set("iser", saveconfig.Bool(on))
		c.say("iSER enable now: %s", titled(on))
		return err
	}
	return &node{
		name: portalName(portal), item: portal,
		summary:  func() (string, string) { return choose(portal.Get("iser").IsSet(false), "iser", ""), green },
		commands: []command{{"enable_iser", "boolean", "Offer iSER beside TCP, or stop that.", enableISER}},
	}
}
