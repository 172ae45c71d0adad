package targetcli

import (
	"cmp"
	"fmt"
	"path/filepath"
	"strings"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/saveconfig"
)

func (c *call) lunsNode(g portalGroup) *node {
	return folder("luns", "LUNs", itemsOf(g.tpg, "luns"), c.lunNode,
		command{"create", "storage_object [lun] [add_mapped_luns]", "Give a storage object, a file or a device a LUN, and map that in every ACL.", g.createLUN},
		command{"delete", "lun", "Delete a LUN and its mappings.", g.deleteLUN})
}

func (c *call) lunNode(lun *value) *node {
	alua := group{name: "alua", defaults: lunGroupKey + "=" + defaultGroup, stored: itself(lun)}
	return &node{name: "lun" + lun.Get("index").Text(), item: lun, groups: []group{alua}, summary: func() (string, string) {
		store := c.stores().of(lun)
		if store == nil {
			return "BROKEN STORAGE LINK", red
		}
		dev := store.Get("dev").Text()
		return fmt.Sprintf("%s%s (%s)", storeName(store), choose(dev != "", " ("+dev+")", ""), alua.get(lunGroupKey)), green
	}}
}

func parseLUN(text string) (int64, error) {
	return parseNumber(strings.TrimPrefix(config.Fold(text), "lun"))
}

// storeAt takes the path of a storage object, or of a file or device for which it makes one.
// It returns nil for any other.
func (c *call) storeAt(n *node, path string) (store *value, err error) {
	if found, err := c.from(n, path); err == nil {
		return c.stores().byName[storeName(found.item)], nil
	}
	filePath, _ := saveconfig.CutRawPrefix(path)
	args := arguments{given: map[string]string{"name": strings.ReplaceAll(strings.Trim(filepath.Clean(filePath), "/"), "/", "-"), "dev": filePath, "file_or_dev": path}}
	if info, statErr := statPath(filePath); isTimeout(statErr) {
		return nil, statErr
	} else if isBlockDevice(info) {
		store, err = c.addBlock(args)
	} else if info != nil && info.Mode().IsRegular() {
		args.given["write_back"] = "false"
		store, _, err = c.addFileio(args)
	}
	if store != nil {
		store.Set("attributes", nil) // targetcli does not make such an object's name its model.
	}
	c.say("Created storage object %s.", args.text("name"))
	return store, err
}

func (g portalGroup) lunOf(c *call, store *value) *value {
	for _, lun := range g.tpg.Items("luns") {
		if c.stores().of(lun) == store {
			return lun
		}
	}
	return nil
}

func (g portalGroup) addLUN(c *call, index int64, store *value) {
	g.tpg.Append("luns", saveconfig.Object().Set("index", saveconfig.Number(index)).Set("storage_object", saveconfig.String("/backstores/"+storeName(store))))
	c.say("Created LUN %d.", index)
}

func (g portalGroup) createLUN(c *call, n *node, args arguments) error {
	mapAll, err := args.flag("add_mapped_luns", c.prefs.isOn("auto_add_mapped_luns"))
	if err != nil {
		return err
	}
	store, err := c.storeAt(n, args.text("storage_object"))
	if err != nil || store == nil {
		return cmp.Or(err, refuse("Give a path such as /backstores/block/NAME.", "storage object or path not valid"))
	} else if g.lunOf(c, store) != nil {
		return refuse("", "lun for storage object %s already exists", storeName(store))
	}
	taken := numbersOf(g.tpg.Items("luns"), "index")
	retired := g.listRetiredLUNs(c, store)
	index, err := parseLUN(cmp.Or(args.text("lun"), fmt.Sprint(chooseLUN(taken, retired))))
	if err != nil {
		return err
	} else if taken[index] != nil {
		return exists("LUN", n)
	}
	g.addLUN(c, index, store)
	for _, acl := range choose(mapAll, g.tpg.Items("node_acls"), nil) {
		taken, mapped := numbersOf(acl.Items("mapped_luns"), "index"), index
		if args.text("lun") == "" || taken[index] != nil {
			mapped = chooseLUN(taken, retired)
		}
		addMapping(acl, mapped, index, false)
		c.say("Created LUN %d->%d mapping in node ACL %s", index, mapped, nameOf(g.fabric, acl, "node_wwn"))
	}
	return c.created(n, fmt.Sprint("lun", index))
}

func (g portalGroup) deleteLUN(c *call, n *node, args arguments) error {
	index, err := parseLUN(args.text("lun"))
	lun := numbersOf(g.tpg.Items("luns"), "index")[index]
	if err != nil || lun == nil {
		return refuse("See what is there with: "+n.path()+" ls", "Invalid LUN")
	}
	removeLUN(g.tpg, lun)
	c.say("Deleted LUN %d.", index)
	return nil
}

func removeLUN(tpg, lun *value) {
	tpg.Remove("luns", is(lun))
	for _, acl := range tpg.Items("node_acls") {
		acl.Remove("mapped_luns", func(mapping *value) bool { return mapping.Get("tpg_lun").Int() == lun.Get("index").Int() })
	}
}
