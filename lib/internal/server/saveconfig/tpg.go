package saveconfig

import (
	"cmp"
	"math"
	"slices"
	"time"

	"rdmastor/internal/server/config"
)

const defaultLoginTimeout = 15 * time.Second

const overriddenByAuthMethod = "is 0, but CHAP is required because AuthMethod lacks None; the kernel's target would not require it, " +
	"so set this to 1 or add None to AuthMethod"

// A tpgPolicy is what a TPG says of the authentication of all its initiators.
type tpgPolicy struct {
	CHAPPolicy
	noCHAP bool // as in a policy
}

// lunTable has every index of a TPG's luns. The store is nil for one that is left out.
type lunTable map[int64]config.Mapping

// readTPG reads all but the tag and the portals, which depend on the other TPGs.
func (l *loader) readTPG(o object, stores backstores, closed closedBy) *config.TPG {
	closed.keys(o, "tag enable luns portals node_acls attributes parameters "+authKeys("chap_"), guardsNothing, guardsLogins)
	tpg := &config.TPG{
		Origin: o.path, Enabled: o.get("enable").flag(true),
		CommandDepth: 64, LoginTimeout: defaultLoginTimeout, Params: lioParams(),
	}
	attributes := o.get("attributes").object()
	var auth tpgPolicy
	used := "srp_sq_size srp_max_rsp_size srp_max_rdma_size prod_mode_write_protect"
	// SRP has neither authentication nor a demo mode.
	if l.fabric == config.ISCSI {
		used = "authentication generate_node_acls demo_mode_write_protect demo_mode_discovery " +
			"tpg_enabled_sendtargets default_cmdsn_depth login_timeout t10_pi prod_mode_write_protect"
		readISCSIAttributes(attributes, tpg)
		auth.CHAPPolicy = GetCHAPPolicy(o.value)
		auth.noCHAP = readParameters(o.get("parameters").object(), tpg, &closed)
		if setting := attributes.get(authenticationKey); !setting.flag(true) && auth.Forced {
			setting.warnf(overriddenByAuthMethod)
		}
		if tpg.DemoMode {
			tpg.DemoAuth = readAuth(o, "chap_", policy{auth.Required, auth.noCHAP})
		}
		l.unused = append(l.unused, closed.attributes(attributes, used, guardsLogins)...)
	} else {
		o.tuning(func() { tpg.SRP = readSRPSettings(attributes) })
		l.unused = append(l.unused, closed.attributes(attributes, used+" demo_mode_write_protect", guardsWrites)...)
	}
	var table lunTable
	tpg.LUNs, table = readLUNs(o.get("luns"), stores, tpg, closed.writes != "")
	writeProtect := attributes.get("prod_mode_write_protect").flag(false)
	tpg.ClosedBy = closed.logins
	// After an error the TPG may look closed only because a value was unreadable.
	sound := tpg.Enabled && tpg.ClosedBy == "" && !l.Problems[o.first:].HasErrors()
	names := uniqueSet[string]{}
	for entry := range o.get("node_acls").objects() {
		acl := l.readACL(entry, names, auth, table, writeProtect)
		if acl.Initiator != "" {
			tpg.ACLs = append(tpg.ACLs, acl)
		} else if text, _ := entry.get("node_wwn").quiet().text(); !l.isName(text) && tpg.DemoMode {
			entry.omitf("closes demo mode, which would admit its initiator with none of its restrictions")
			tpg.DemoClosedBy = entry.path
		}
		sound = sound && !l.Problems[entry.first:].HasErrors()
		if err := cmp.Or(acl.Auth.Check(), tpg.CheckNameIdentifiesHost(acl.Initiator)); err != nil && sound && acl.ClosedBy == "" {
			entry.warnf("admits nobody: %v", err)
		}
	}
	if sound {
		warnIfClosed(o, tpg)
		warnIfDemoModeBypassesCHAP(o, tpg)
	}
	return tpg
}

func warnIfClosed(o object, tpg *config.TPG) {
	switch err := tpg.DemoAuth.Check(); {
	case err != nil:
		o.warnf("admits nobody in demo mode: %v", err)
	case !tpg.DemoMode && len(tpg.ACLs) == 0 && len(tpg.LUNs) > 0:
		o.warnf("admits nobody: it has LUNs, but no node_acls and no demo mode (generate_node_acls)")
	}
}

// warnIfDemoModeBypassesCHAP leaves a TPG that has a secret of its own to readAuth's warning.
func warnIfDemoModeBypassesCHAP(o object, tpg *config.TPG) {
	if !tpg.DemoMode || tpg.DemoClosedBy != "" || tpg.DemoAuth.Required || tpg.DemoAuth.CHAP.Enabled() {
		return
	}
	if slices.ContainsFunc(tpg.ACLs, func(acl config.ACL) bool { return acl.Auth.Required && acl.Auth.CHAP.Enabled() }) {
		o.warnf("admits any initiator name that has no ACL without CHAP, although an ACL has a secret; " +
			"set generate_node_acls to 0, or require CHAP with a secret on the TPG")
	}
}

// readISCSIAttributes has LIO's defaults and ranges.
func readISCSIAttributes(attributes object, tpg *config.TPG) {
	tpg.DemoMode = attributes.get("generate_node_acls").flag(false)
	tpg.DemoWriteProtect = attributes.get("demo_mode_write_protect").flag(true)
	tpg.DemoDiscovery = attributes.get("demo_mode_discovery").flag(true)
	attributes.tuning(func() {
		tpg.ListDisabled = !attributes.get("tpg_enabled_sendtargets").flag(true)
		tpg.CommandDepth = int(attributes.get("default_cmdsn_depth").integerOr(int64(tpg.CommandDepth), 1, 512))
		if seconds, ok := attributes.get("login_timeout").integer(5, 30); ok {
			tpg.LoginTimeout = time.Duration(seconds) * time.Second
		}
		if protection := attributes.get("t10_pi"); protection.flag(false) {
			protection.warnf("has no effect: protection information is not supported")
		}
	})
}

// noteUnused lists the attributes other than those given. Their set varies
// with the kernel, and none that guards access or integrity is left to this.
func (l *loader) noteUnused(attributes object, used string) {
	for _, n := range attributes.strays(used) {
		l.unused = append(l.unused, n.path)
	}
}

func readLUNs(list node, stores backstores, tpg *config.TPG, readOnly bool) ([]config.Mapping, lunTable) {
	var luns []config.Mapping
	table, indexes := lunTable{}, uniqueSet[int64]{}
	for o := range list.objects() {
		var closed closedBy
		closed.keys(o, "index storage_object alua_tg_pt_gp_name alias", guardsWrites, guardsWrites)
		index, ok := o.get("index").required().integer(0, math.MaxUint16)
		store := readLUNStore(o, stores, tpg)
		if ok = ok && indexes.add(index, o.get("index")); ok {
			table[index] = config.Mapping{}
		}
		if !o.isLeftOut("LUN") && store != nil && addressable(index, o) {
			table[index] = config.Mapping{LUN: uint16(index), Store: store, ReadOnly: store.ReadOnly || readOnly || closed.writes != ""}
			luns = append(luns, table[index])
		}
	}
	return sortedByLUN(luns), table
}

func addressable(index int64, o object) bool {
	if index > MaxLUN {
		o.get("index").omitDiskf("the LUN is left out: the highest that is supported is %d", MaxLUN)
	}
	return index <= MaxLUN
}

func readLUNStore(o object, stores backstores, tpg *config.TPG) *config.Store {
	reference, ok := o.get("storage_object").required().text()
	if !ok {
		return nil
	}
	b := stores.find(reference)
	if b == nil {
		o.get("storage_object").errorf("%s is not the /backstores/PLUGIN/NAME of anything in storage_objects",
			config.Quote(reference))
		return nil
	}
	key := o.get("alua_tg_pt_gp_name")
	name, _ := key.word()
	group := b.groups[cmp.Or(name, defaultALUAGroup)]
	switch joined := slices.IndexFunc(b.ordered, func(g *config.PortGroup) bool { return slices.Contains(g.TPGs, tpg) }); {
	case b.store == nil:
		return nil
	case group == nil:
		key.errorf("%s is not among the alua_tpgs of %s", config.Quote(name), b.store.Origin)
		return nil
	case joined < 0:
		group.TPGs = append(group.TPGs, tpg)
	case b.ordered[joined] != group:
		key.omitDiskf("the LUN is left out: the TPG has this storage object in another ALUA group already")
		return nil
	}
	return b.store
}

// readACL returns one without an initiator if it is left out. One with any other mistake
// stays, closed: without it, demo mode would admit its initiator to every LUN.
func (l *loader) readACL(o object, names uniqueSet[string], auth tpgPolicy, table lunTable, writeProtect bool) (acl config.ACL) {
	var closed closedBy
	closed.keys(o, "node_wwn mapped_luns tag tcq_depth attributes parameters "+authKeys("chap_"), guardsWrites, guardsLogins)
	o.confining("the ACL is left out", func() { acl.Initiator = l.readName(o.get("node_wwn"), names) })
	attributes := o.get("attributes").object()
	if l.fabric == config.ISCSI {
		if setting := attributes.get(authenticationKey); setting.integerOr(followTPG, followTPG, 1) == 0 && auth.Forced {
			setting.warnf(overriddenByAuthMethod)
		}
		acl.Auth = readAuth(o, "chap_", policy{auth.RequiresCHAP(o.value), auth.noCHAP})
		o.tuning(func() { acl.Timeouts = readTimeouts(attributes) })
	}
	l.unused = append(l.unused, closed.attributes(attributes, "authentication "+timeoutKeys+" "+limitKeys, guardsLogins)...)
	o.tuning(func() { l.noteUnused(o.get("parameters").object(), "") })
	acl.LUNs = readMappedLUNs(o.get("mapped_luns"), table, writeProtect, closed.writes != "")
	o.tuning(func() { limit(&acl, readLimits(attributes)) })
	acl.ClosedBy = cmp.Or(o.fault("the ACL admits nobody"), closed.logins)
	return acl
}

func readMappedLUNs(list node, table lunTable, protectByDefault, protectAll bool) []config.Mapping {
	var luns []config.Mapping
	indexes := uniqueSet[int64]{}
	for o := range list.objects() {
		var closed closedBy
		closed.keys(o, "index tpg_lun write_protect alias tag", guardsWrites, guardsWrites)
		index, hasIndex := o.get("index").required().integer(0, math.MaxUint16)
		if hasIndex {
			indexes.add(index, o.get("index"))
		}
		var protected bool
		unreadable := o.confining("the LUN is read-only", func() { protected = o.get("write_protect").looseFlag(protectByDefault) })
		tpgLUN, ok := o.get("tpg_lun").required().integer(0, math.MaxUint16)
		lun, listed := table[tpgLUN]
		if ok && !listed {
			o.get("tpg_lun").errorf("the TPG's luns have no index %d", tpgLUN)
		}
		if !o.isLeftOut("mapped LUN") && lun.Store != nil && addressable(index, o) {
			lun.LUN, lun.ReadOnly = uint16(index), lun.ReadOnly || protected || unreadable || protectAll || closed.writes != ""
			luns = append(luns, lun)
		}
	}
	return sortedByLUN(luns)
}

func sortedByLUN(luns []config.Mapping) []config.Mapping {
	slices.SortFunc(luns, func(a, b config.Mapping) int { return cmp.Compare(a.LUN, b.LUN) })
	return luns
}

const timeoutKeys = "nopin_timeout nopin_response_timeout dataout_timeout dataout_timeout_retries"

// readTimeouts has LIO's defaults and upper limits. Nothing is asked for again
// at error recovery level 0, so the retries only lengthen the wait.
func readTimeouts(attributes object) (t config.Timeouts) {
	if seconds, ok := attributes.get("nopin_timeout").integer(0, 60); ok {
		t.Ping = cmp.Or(time.Duration(seconds)*time.Second, config.NoPing)
	}
	t.Answer = time.Duration(attributes.get("nopin_response_timeout").integerOr(0, 1, 60)) * time.Second
	seconds := attributes.get("dataout_timeout").integerOr(3, 1, 60)
	t.DataOut = time.Duration(seconds*attributes.get("dataout_timeout_retries").integerOr(5, 1, 15)) * time.Second
	return t
}
