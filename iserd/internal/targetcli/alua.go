package targetcli

import (
	"cmp"
	"errors"
	"fmt"

	"rdmastor/internal/server/saveconfig"
)

const (
	groupsKey, lunGroupKey = "alua_tpgs", "alua_tg_pt_gp_name"
	defaultGroup           = "default_tg_pt_gp"
)

func (c *call) aluaNode(store *value) *node {
	items := func() []*value {
		groups := store.Items(groupsKey)
		if find(groups, "name", defaultGroup) == nil {
			groups = append(groups, saveconfig.Object().Set("name", saveconfig.String(defaultGroup)))
		}
		return groups
	}
	create := func(c *call, n *node, args arguments) error {
		name := args.text("name")
		id, err := parseNumber(args.text("tag"))
		if err != nil {
			return err
		} else if find(items(), "name", name) != nil {
			return fmt.Errorf("the ALUA group %q exists", name)
		}
		store.Append(groupsKey, saveconfig.Object().Set("name", saveconfig.String(name)).Set("tg_pt_gp_id", saveconfig.Number(id)))
		c.say("Created ALUA TPG %s.", name)
		return c.created(n, name)
	}
	remove := func(_ *call, _ *node, args arguments) error {
		if name := args.text("name"); name == defaultGroup || !store.Remove(groupsKey, is(find(items(), "name", name))) {
			return refuse("", "Invalid ALUA group name")
		}
		return nil
	}
	return folder("alua", "ALUA Groups", items, aluaGroupNode,
		command{"create", "name tag", "Add an ALUA group. The tag is its ID, from 1.", create},
		command{"delete", "name", "Delete an ALUA group that has no LUN.", remove})
}

func aluaGroupNode(item *value) *node {
	name := item.Get("name").Text()
	settings := group{name: "alua", defaults: "alua_access_state=0 alua_access_type=3 preferred=0", stored: itself(item)}
	if name == defaultGroup {
		settings.put = func(string, *value) error {
			return errors.New("the default group is always active; create another, and move the LUN to it with: set alua " + lunGroupKey + "=NAME")
		}
	}
	return &node{name: name, item: item, groups: []group{settings}, summary: func() (string, string) {
		states := map[string]string{"0": "Active/optimized", "1": "Active/non-optimized", "2": "Standby", "14": "Offline", "15": "Transitioning"}
		return "ALUA state: " + cmp.Or(states[settings.get("alua_access_state")], "Unavailable"), green
	}}
}
