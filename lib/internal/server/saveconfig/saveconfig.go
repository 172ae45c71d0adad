// Package saveconfig builds a [config.Config] from targetcli's saveconfig.json,
// or from DISK arguments, which stand for a file with one target. It finds
// every problem in one pass, and creates and changes no file.
//
// Like rtslib's restore, it leaves out an item that is wrong and goes on. Unlike
// that, it closes an item when one of its guards cannot be read or may be misspelt.
package saveconfig

import (
	"cmp"
	"math"
	"net/netip"
	"slices"
	"strings"

	"rdmastor/internal/server/config"
)

func (l *loader) saveconfig(root node) *config.Config {
	c := &config.Config{}
	if root.value.kind != jsonObject {
		root.errorf("the file must hold a JSON object, not %s", root.value.kind)
		return c
	}
	top := root.object()
	var closed closedBy // The only logins that are guarded up here are discovery's.
	closed.keys(top, "storage_objects fabric_modules targets", guardsNothing, guardsLogins)
	l.probeDevs(top.get("storage_objects"))
	stores, usable := l.readBackstores(top.get("storage_objects"))
	l.readFabricModules(top.get("fabric_modules"), c, closed)
	names := uniqueSet[string]{}
	for o := range top.get("targets").objects() {
		if target := l.readTarget(o, stores, names, closedBy{writes: closed.writes}); !o.isLeftOut("target") && target != nil {
			c.Targets = append(c.Targets, target)
		}
	}
	if len(c.Targets) == 0 && !l.HasErrors() {
		top.get("targets").warnf("there is no %s target, so nothing is served", l.fabric)
	}
	mapped, unmapped := partitionStores(c, usable)
	c.Stores, c.Unmapped, c.Unused = l.distinct(mapped, "the storage object is left out"), unmapped, l.unused
	dropLUNsWithoutStores(c)
	return c
}

func dropLUNsWithoutStores(c *config.Config) {
	served := map[*config.Store]bool{}
	for _, s := range c.Stores {
		served[s] = true
	}
	isLeftOut := func(m config.Mapping) bool { return !served[m.Store] }
	for _, tpg := range c.TPGs() {
		tpg.LUNs = slices.DeleteFunc(tpg.LUNs, isLeftOut)
		for i := range tpg.ACLs {
			tpg.ACLs[i].LUNs = slices.DeleteFunc(tpg.ACLs[i].LUNs, isLeftOut)
		}
	}
}

// noteUnusedSettings is for an object none of whose attributes and parameters count.
func (l *loader) noteUnusedSettings(o object) {
	l.noteUnused(o.get("attributes").object(), "")
	l.noteUnused(o.get("parameters").object(), "")
}

func readFabric(n node) (config.Fabric, bool) {
	name, ok := n.required().word()
	if name == "ib_srpt" { // its name until 2013
		return config.SRPT, ok
	}
	return config.Fabric(name), ok
}

func (l *loader) readFabricModules(list node, c *config.Config, closed closedBy) {
	names := uniqueSet[config.Fabric]{} // a second entry must not switch authentication off
	first := len(l.Problems)
	for o := range list.objects() {
		fabric, ok := readFabric(o.get("name"))
		if ok && !isFabric(fabric) && l.fabric == config.ISCSI {
			o.get("name").omitf("%s is not a fabric, and may be meant for iscsi, so nobody can discover targets", config.Quote(string(fabric)))
			closed.logins = o.get("name").path
		}
		if fabric != config.ISCSI || l.fabric != config.ISCSI || !names.add(fabric, o.get("name")) {
			continue
		}
		l.noteUnusedSettings(o)
		closed.keys(o, "name discovery_enable_auth "+authKeys("discovery_")+" attributes parameters", guardsLogins, guardsLogins)
		required := o.get("discovery_enable_auth")
		if c.DiscoveryAuth = readAuth(o, "discovery_", policy{required: required.looseFlag(false)}); c.AdmitDiscovery() != nil {
			required.warnf("nobody can discover targets: %v", c.AdmitDiscovery())
		}
	}
	if path := cmp.Or(confine(l.Problems, first, "nobody can discover targets"), closed.logins); path != "" {
		c.DiscoveryAuth = config.Auth{Required: true, Unusable: path + " is wrong"}
	}
}

// isFabric knows rtslib's.
func isFabric(name config.Fabric) bool {
	return slices.Contains(strings.Fields("iscsi srpt loopback vhost qla2xxx tcm_fc efct sbp xen-pvscsi xen_pvscsi ibmvscsis usb_gadget"), string(name))
}

func (l *loader) readTarget(o object, stores backstores, names uniqueSet[string], closed closedBy) *config.Target {
	fabric, ok := readFabric(o.get("fabric"))
	if !ok {
		return nil
	}
	if fabric != l.fabric {
		hasDaemon := fabric == config.ISCSI || fabric == config.SRPT
		o.get("fabric").report(config.Problem{Severity: config.Warning, Omits: !isFabric(fabric), OmitsDisk: !hasDaemon && hasLUNs(o)},
			"the target is left out: its fabric is %s, not %s", []any{config.Quote(string(fabric)), l.fabric})
		return nil
	}
	closed.keys(o, "wwn fabric tpgs attributes parameters", guardsNothing, guardsLogins)
	o.tuning(func() { l.noteUnusedSettings(o) })
	target := &config.Target{Name: l.readName(o.get("wwn"), names)}
	tags, portals := newTagger(o.get("tpgs")), uniqueSet[netip.AddrPort]{}
	for entry := range o.get("tpgs").objects() {
		if l.tpgs++; l.tpgs > maxTPGs {
			o.get("tpgs").errorf("this makes more than %d TPGs, the limit for a configuration", maxTPGs)
			return nil
		}
		var tag uint16
		leftOut := entry.confining("the TPG is left out", func() { tag = tags.next(entry.get("tag")) })
		tpg := l.readTPG(entry, stores, closed)
		tpg.Tag, tpg.Portals = tag, readPortals(entry.get("portals"), portals)
		if tpg.ClosedBy = cmp.Or(entry.fault("the TPG admits nobody"), tpg.ClosedBy); !leftOut {
			target.TPGs = append(target.TPGs, tpg)
		}
	}
	slices.SortFunc(target.TPGs, func(a, b *config.TPG) int { return cmp.Compare(a.Tag, b.Tag) })
	if len(l.listen) > 0 {
		l.replacePortals(target)
	}
	return target
}

func hasLUNs(target object) bool {
	for tpg := range target.get("tpgs").quiet().objects() {
		for range tpg.get("luns").objects() {
			return true
		}
	}
	return false
}

// readName returns "" for a name that is wrong or is among names already.
func (l *loader) readName(n node, names uniqueSet[string]) string {
	text, ok := n.required().text()
	if !ok {
		return ""
	}
	name, err := l.parseName(text)
	if err != nil {
		n.errorf("%v", err)
		return ""
	}
	if !names.add(name, n) {
		return ""
	}
	return name
}

// A tagger gives a TPG that has no tag the lowest one that no other has.
type tagger struct {
	stated map[int64]bool
	used   uniqueSet[int64]
	given  int64
}

func newTagger(tpgs node) *tagger {
	t := &tagger{stated: map[int64]bool{}, used: uniqueSet[int64]{}}
	for o := range tpgs.quiet().objects() {
		t.stated[o.get("tag").integerOr(0, 0, math.MaxUint16)] = true
	}
	return t
}

func (t *tagger) next(n node) uint16 {
	if n.present() {
		tag, ok := n.integer(0, math.MaxUint16)
		if ok {
			t.used.add(tag, n)
		}
		return uint16(tag)
	}
	for t.given++; t.stated[t.given]; {
		t.given++
	}
	return uint16(t.given)
}

// readPortals takes the addresses that the target's other TPGs have: a login
// names only a target, so the address must tell the TPG.
func readPortals(list node, taken uniqueSet[netip.AddrPort]) []config.Portal {
	var portals []config.Portal
	for o := range list.objects() {
		o.warnOfStrays("ip_address port iser offload")
		text, hasAddr := o.get("ip_address").required().text()
		addr, valid := parseAddr(strings.TrimSpace(text))
		if hasAddr && !valid {
			o.get("ip_address").errorf("%s is not an IP address", config.Quote(text))
		}
		port, _ := o.get("port").required().integer(1, math.MaxUint16)
		portal := config.Portal{Addr: netip.AddrPortFrom(addr, uint16(port))}
		o.tuning(func() {
			portal.ISER = o.get("iser").looseFlag(false)
			if offload := o.get("offload"); offload.looseFlag(false) {
				offload.warnf("has no effect: the portal is served without iSCSI offload")
			}
		})
		switch {
		case o.isLeftOut("portal"):
		case addr.Is6() && addr.IsLinkLocalUnicast() && addr.Zone() == "":
			o.omitf("the portal is left out: a link-local address needs its interface, as in [%v%%eth0]", addr)
		case taken.add(portal.Addr, o.node):
			portals = append(portals, portal)
		default:
			o.isLeftOut("portal")
		}
	}
	return portals
}

// replacePortals gives the --listen addresses to one TPG of a target: the first
// enabled one, preferring those that could be reached before.
func (l *loader) replacePortals(target *config.Target) {
	hadPortals := slices.ContainsFunc(target.TPGs, func(t *config.TPG) bool { return len(t.Portals) > 0 })
	var chosen *config.TPG
	for _, tpg := range target.TPGs {
		eligible := tpg.Enabled && (len(tpg.Portals) > 0 || !hadPortals)
		tpg.Portals = nil
		switch {
		case !eligible:
		case chosen == nil:
			chosen, tpg.Portals = tpg, l.listen
		default:
			l.Warnf(tpg.Origin, "cannot be reached: an address leads to one TPG of a target, "+
				"and those of --listen lead to tag %d", chosen.Tag)
		}
	}
}

// partitionStores separates the stores that have a LUN from the others. Two plugins may have an object
// of the same name; each of those then gets its plugin's name too.
func partitionStores(c *config.Config, usable []*backstore) (stores, unmapped []*config.Store) {
	mapped, uses := map[*config.Store]bool{}, map[string]int{}
	for _, tpg := range c.TPGs() {
		for _, lun := range tpg.LUNs {
			mapped[lun.Store] = true
		}
	}
	for _, b := range usable {
		if !mapped[b.store] {
			unmapped = append(unmapped, b.store)
		}
	}
	usable = slices.DeleteFunc(usable, func(b *backstore) bool { return !mapped[b.store] })
	for _, b := range usable {
		uses[b.name]++
	}
	for _, b := range usable {
		if uses[b.name] > 1 {
			b.store.Name += "@" + b.plugin
			for uses[b.store.Name] > 0 {
				b.store.Name += "@"
			}
		}
		stores = append(stores, b.store)
	}
	return stores, unmapped
}
