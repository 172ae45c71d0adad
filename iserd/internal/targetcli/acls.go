package targetcli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/saveconfig"
)

func (c *call) aclsNode(g portalGroup) *node {
	luns := sync.OnceValue(func() map[int64]*value { return numbersOf(g.tpg.Items("luns"), "index") })
	getPolicy := sync.OnceValue(g.getCHAPPolicy)
	return folder("acls", "ACLs", itemsOf(g.tpg, "node_acls"), func(acl *value) *node { return c.aclNode(g, acl, luns, getPolicy) },
		command{"create", "wwn [add_mapped_luns]", "Admit an initiator, and map every LUN for it.", g.createACL},
		command{"delete", "wwn", "Delete an initiator's ACL, which ends its sessions.", g.deleteACL})
}

func addMapping(acl *value, index, lun int64, readOnly bool) {
	acl.Append("mapped_luns", saveconfig.Object().Set("index", saveconfig.Number(index)).Set("tpg_lun", saveconfig.Number(lun)).
		Set("write_protect", saveconfig.Bool(readOnly)))
}

func (g portalGroup) createACL(c *call, n *node, args arguments) error {
	mapAll, flagErr := args.flag("add_mapped_luns", c.prefs.isOn("auto_add_mapped_luns"))
	name, old, err := lookUp(g.fabric, g.tpg.Items("node_acls"), "node_wwn", args.text("wwn"))
	if err = cmp.Or(flagErr, err); err != nil {
		return err
	} else if old != nil {
		return exists("NodeACL", n)
	}
	acl := g.tpg.Append("node_acls", saveconfig.Object().Set("node_wwn", saveconfig.String(name)).Set("mapped_luns", saveconfig.List()))
	g.updateAuthentication()
	c.say("Created Node ACL for %s", name)
	for _, lun := range choose(mapAll, g.tpg.Items("luns"), nil) {
		index := lun.Get("index").Int()
		addMapping(acl, index, index, false)
		c.say("Created mapped LUN %d.", index)
	}
	return c.created(n, name)
}

func (g portalGroup) deleteACL(c *call, n *node, args arguments) error {
	name, acl, err := lookUp(g.fabric, g.tpg.Items("node_acls"), "node_wwn", args.text("wwn"))
	if acl == nil {
		return cmp.Or(err, absent("NodeACL", n, name))
	}
	g.tpg.Remove("node_acls", is(acl))
	g.updateAuthentication()
	c.say("Deleted Node ACL %s.", args.text("wwn"))
	return nil
}

func (c *call) aclNode(g portalGroup, acl *value, luns func() map[int64]*value, getPolicy func() saveconfig.CHAPPolicy) *node {
	n := folder(nameOf(g.fabric, acl, "node_wwn"), "Mapped LUNs", itemsOf(acl, "mapped_luns"),
		func(mapping *value) *node { return c.mappingNode(mapping, luns) },
		command{"create", "mapped_lun tpg_lun_or_backstore [write_protect]", "Show this initiator a LUN, under a number of its own.", g.createMapping},
		command{"delete", "mapped_lun", "Take a LUN away from this initiator.", (*call).deleteMapping})
	if n.item, n.groups = acl, []group{attributeGroup(acl, limitDefaults)}; g.fabric == config.SRPT {
		return n
	}
	count := n.summary
	n.groups, n.summary = []group{g.newACLAttributeGroup(acl), g.newCHAPGroup(acl)}, func() (string, string) {
		text, _ := count()
		if policy := getPolicy(); !policy.RequiresCHAP(acl) {
			return choose(policy.Required, "no-auth, ", "") + text, ""
		}
		way, color := describeAuth(g.newCHAPGroup(acl))
		return way + " auth, " + text, color
	}
	return n
}

func (c *call) mappingNode(mapping *value, luns func() map[int64]*value) *node {
	return &node{name: "mapped_lun" + mapping.Get("index").Text(), item: mapping, summary: func() (string, string) {
		index := mapping.Get("tpg_lun").Int()
		store := c.stores().of(luns()[index])
		if store == nil {
			return "BROKEN LUN LINK", red
		}
		return fmt.Sprintf("lun%d %s (%s)", index, storeName(store), choose(mapping.Get("write_protect").IsSet(false), "ro", "rw")), green
	}}
}

// parseProtection takes what callers of targetcli send. A word that may mean either is refused.
func parseProtection(text string) (bool, error) {
	if text = config.Fold(text); slices.Contains([]string{"1", "yes", "on"}, text) {
		return true, nil
	} else if slices.Contains([]string{"", "0", "no", "off"}, text) {
		return false, nil
	}
	return parseFlag(text)
}

func (g portalGroup) createMapping(c *call, n *node, args arguments) error {
	index, err := parseNumber(args.text("mapped_lun"))
	if err != nil {
		return refuse("", "mapped_lun must be an integer")
	}
	readOnly, err := parseProtection(args.text("write_protect"))
	if err != nil {
		return err
	}
	lun, err := g.lunFor(c, n, args.text("tpg_lun_or_backstore"))
	if err != nil {
		return err
	}
	mappings := n.item.Items("mapped_luns")
	if numbersOf(mappings, "index")[index] != nil {
		return exists("MappedLUN", n)
	} else if numbersOf(mappings, "tpg_lun")[lun] != nil {
		c.say("Warning: TPG LUN %d already mapped to this NodeACL", lun)
	}
	addMapping(n.item, index, lun, readOnly)
	c.say("Created Mapped LUN %d.", index)
	return c.created(n, fmt.Sprint("mapped_lun", index))
}

// lunFor takes a LUN's number, or a path, which gets a LUN if it has none.
func (g portalGroup) lunFor(c *call, n *node, text string) (int64, error) {
	taken := numbersOf(g.tpg.Items("luns"), "index")
	if index, err := parseLUN(text); err == nil && taken[index] == nil {
		return 0, refuse("Make it first, in ../../luns.", "LUN %d does not exist in this TPG", index)
	} else if err == nil {
		return index, nil
	}
	store, err := c.storeAt(n, text)
	if err != nil || store == nil {
		return 0, cmp.Or(err, refuse("", "LUN, storage object, or path not valid"))
	} else if lun := g.lunOf(c, store); lun != nil {
		return lun.Get("index").Int(), nil
	}
	index := chooseLUN(taken, g.listRetiredLUNs(c, store))
	g.addLUN(c, index, store)
	return index, nil
}

func (c *call) deleteMapping(n *node, args arguments) error {
	index, err := parseLUN(strings.TrimPrefix(args.text("mapped_lun"), "mapped_"))
	if err != nil {
		return refuse("", "The mapped_lun parameter must be an integer value")
	} else if !n.item.Remove("mapped_luns", is(numbersOf(n.item.Items("mapped_luns"), "index")[index])) {
		return absent("MappedLUN", n, fmt.Sprint("lun_", index))
	}
	c.say("Deleted Mapped LUN %d.", index)
	return nil
}
