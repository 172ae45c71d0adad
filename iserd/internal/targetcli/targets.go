package targetcli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/saveconfig"
)

var iqnPattern = regexp.MustCompile(`^iqn\.\d{4}-[01]\d\..*\.`)

func fabricOf(target *value) config.Fabric {
	return config.Fabric(strings.TrimPrefix(config.Fold(target.Get("fabric").Text()), "ib_"))
}

func daemonOf(fabric config.Fabric) string {
	return map[config.Fabric]string{config.ISCSI: iserd, config.SRPT: srptd}[fabric]
}

// nameOf is the normal form of the name under a key.
func nameOf(fabric config.Fabric, item *value, key string) string {
	name, _ := saveconfig.ParseName(fabric, item.Get(key).Text())
	return cmp.Or(name, item.Get(key).Text())
}

// lookUp returns the normal form of a name, and the item that has it, if any.
func lookUp(fabric config.Fabric, items []*value, key, text string) (string, *value, error) {
	name, err := saveconfig.ParseName(fabric, text)
	for _, item := range items {
		if nameOf(fabric, item, key) == cmp.Or(name, text) {
			return cmp.Or(name, text), item, nil
		}
	}
	// The kernel's target could not restore an iSCSI name without a date and a domain.
	if strings.HasPrefix(name, "iqn.") && !iqnPattern.MatchString(name) {
		err = errors.New("an iSCSI name looks like iqn.2004-10.com.example:host")
	}
	if err != nil {
		return "", nil, refuse(err.Error(), "WWN not valid as: %s", choose(fabric == config.SRPT, "ib", "iqn, naa, eui"))
	}
	return name, nil, nil
}

// exists and absent speak of configfs, which we do not use, because scripts match these words.
func exists(class string, n *node) error {
	return refuse("See it with: "+n.path()+" ls", "This %s already exists in configFS", class)
}

func absent(class string, n *node, below string) error {
	path := strings.NewReplacer("/tpg", "/tpgt_", "/portals", "/np", "/luns", "/lun").Replace(n.path() + "/" + below)
	return refuse("See what is there with: "+n.path()+" ls", "No such %s in configfs: /sys/kernel/config/target%s", class, path)
}

func (c *call) targets(fabric config.Fabric) []*value {
	return slices.DeleteFunc(c.doc.Items("targets"), func(target *value) bool { return fabricOf(target) != fabric })
}

func (c *call) fabricNode(fabric config.Fabric) *node {
	n := folder(string(fabric), "Targets", func() []*value { return c.targets(fabric) }, c.targetNode,
		command{"create", "[wwn]", "Add a target. " + choose(fabric == config.SRPT, "Its name is its port's GID.", "Without a name, it gets a new one."), (*call).createTarget},
		command{"delete", "wwn", "Delete a target. Its storage objects stay.", (*call).deleteTarget})
	if n.owner = daemonOf(fabric); fabric != config.ISCSI {
		return n
	}
	module := func(create bool) *value {
		module := find(c.doc.Items("fabric_modules"), "name", "iscsi")
		if module == nil && create {
			return c.doc.Append("fabric_modules", saveconfig.Object().Set("name", saveconfig.String("iscsi")))
		}
		return module
	}
	discovery, count := newDiscoveryAuthGroup(module), n.summary
	n.groups, n.summary = []group{discovery}, func() (string, string) {
		text, _ := count()
		if discovery.get("enable") == "0" {
			return text, ""
		}
		way, color := describeAuth(discovery)
		return way + " disc auth, " + text, color
	}
	return n
}

func describeAuth(auth group) (way, color string) {
	return choose(auth.get("mutual_userid") != "" && auth.get("mutual_password") != "", "mutual", "1-way"),
		choose(auth.get("userid") != "" && auth.get("password") != "", green, red)
}

func newTargetName() string {
	host, _ := os.Hostname() // Without it, the name is still unique.
	var system unix.Utsname
	_ = unix.Uname(&system)
	host, _, _ = strings.Cut(host, ".")
	return strings.ReplaceAll(fmt.Sprintf("iqn.2003-01.org.linux-iscsi.%s.%s:sn.%s", host, unix.ByteSliceToString(system.Machine[:]), randomHex(12)), "_", "")
}

func (c *call) createTarget(n *node, args arguments) error {
	fabric := config.Fabric(n.name)
	if fabric == config.SRPT && args.text("wwn") == "" {
		return refuse("Give the port's GID, from /sys/class/infiniband/*/ports/*/gids/0.", "Fabric cannot generate WWN but it was not given")
	}
	name, old, err := lookUp(fabric, c.targets(fabric), "wwn", cmp.Or(args.text("wwn"), newTargetName()))
	if err != nil {
		return err
	} else if old != nil {
		return exists("Target", n)
	}
	target := c.doc.Append("targets", saveconfig.Object().Set("fabric", saveconfig.String(n.name)).Set("wwn", saveconfig.String(name)))
	c.say("Created target %s.", name)
	if fabric == config.SRPT {
		addTPG(target, 1, true)
		return c.created(n, name)
	}
	return c.createTPG(&node{name: name, parent: n, item: target}, arguments{})
}

func (c *call) deleteTarget(n *node, args arguments) error {
	name, target, err := lookUp(config.Fabric(n.name), c.targets(config.Fabric(n.name)), "wwn", args.text("wwn"))
	if target == nil {
		return cmp.Or(err, absent("Target", n, name))
	}
	c.doc.Remove("targets", is(target))
	c.say("Deleted Target %s.", args.text("wwn"))
	return nil
}

// tagsOf gives a TPG without a tag the one that the daemons give it.
func tagsOf(target *value) map[*value]int64 {
	tags, taken := map[*value]int64{}, numbersOf(target.Items("tpgs"), "tag")
	for _, tpg := range target.Items("tpgs") {
		if tags[tpg] = tpg.Get("tag").Int(); tpg.Get("tag") == nil {
			tags[tpg] = lowestFree(taken, 1)
			taken[tags[tpg]] = tpg
		}
	}
	return tags
}

// pinTags writes the tags down, so that adding or deleting a TPG renumbers no other.
func pinTags(target *value) map[int64]*value {
	for tpg, tag := range tagsOf(target) {
		if tpg.Get("tag") == nil {
			tpg.Set("tag", saveconfig.Number(tag))
		}
	}
	return numbersOf(target.Items("tpgs"), "tag")
}

func numbersOf(items []*value, key string) map[int64]*value {
	numbers := map[int64]*value{}
	for _, item := range slices.Backward(items) {
		numbers[item.Get(key).Int()] = item
	}
	return numbers
}

func lowestFree(taken map[int64]*value, from int64) int64 {
	for taken[from] != nil {
		from++
	}
	return from
}

func (c *call) targetNode(target *value) *node {
	fabric, tpgs := fabricOf(target), target.Items("tpgs")
	name := nameOf(fabric, target, "wwn")
	if fabric == config.SRPT && len(tpgs) > 0 { // It has one TPG, which the path leaves out.
		return c.tpgNode(name, fabric, target, tpgs[0])
	}
	n := folder(name, "TPGs", itemsOf(target, "tpgs"),
		func(tpg *value) *node { return c.tpgNode(fmt.Sprint("tpg", tagsOf(target)[tpg]), fabric, target, tpg) },
		command{"create", "[tag]", "Add a target portal group.", (*call).createTPG},
		command{"delete", "tag", "Delete a target portal group.", (*call).deleteTPG})
	n.item = target
	return n
}

func parseTag(text string) (int64, error) {
	tag, err := parseNumber(strings.TrimPrefix(text, "tpg"))
	if err != nil {
		return 0, refuse("", "Tag argument must be a number.")
	}
	return tag, nil
}

func addTPG(target *value, tag int64, enabled bool) *value {
	return target.Append("tpgs", saveconfig.Object().Set("tag", saveconfig.Number(tag)).Set("enable", saveconfig.Bool(enabled)).
		Set("luns", saveconfig.List()).Set("node_acls", saveconfig.List()).Set("portals", saveconfig.List()))
}

func (c *call) createTPG(n *node, args arguments) error {
	taken := pinTags(n.item)
	tag, err := parseTag(cmp.Or(args.text("tag"), fmt.Sprint(lowestFree(taken, 1))))
	if err != nil {
		return err
	} else if taken[tag] != nil {
		return exists("TPG", n)
	}
	tpg := addTPG(n.item, tag, c.prefs.isOn("auto_enable_tpgt"))
	saveconfig.DeriveAuthentication(tpg, false)
	c.say("Created TPG %d.", tag)
	switch {
	case !c.prefs.isOn("auto_add_default_portal"):
	case c.addPortal(n.item, tpg, anyAddress, defaultPort) != nil:
		c.say("Default portal not created, TPGs within a target cannot share ip:port.")
	default:
		c.say("Global pref auto_add_default_portal=true")
		c.say("Created default portal listening on all IPs (0.0.0.0), port 3260.")
	}
	return c.created(n, fmt.Sprint("tpg", tag))
}

func (c *call) deleteTPG(n *node, args arguments) error {
	tag, err := parseTag(args.text("tag"))
	if err != nil || !n.item.Remove("tpgs", is(pinTags(n.item)[tag])) {
		return cmp.Or(err, absent("TPG", n, fmt.Sprint("tpg", tag)))
	}
	c.say("Deleted TPGT %d.", tag)
	return nil
}

// A portalGroup is a TPG, with what its nodes need to know of it.
type portalGroup struct {
	fabric      config.Fabric
	target, tpg *value
}

func (g portalGroup) has(attribute string, fallback bool) bool {
	return g.fabric == config.ISCSI && g.tpg.Get("attributes").Get(attribute).IsSet(fallback)
}

func (c *call) tpgNode(name string, fabric config.Fabric, target, tpg *value) *node {
	g := portalGroup{fabric, target, tpg}
	turn := func(on bool, word string) command {
		return command{word, "", choose(on, "Let hosts log in.", "End this TPG's sessions, and refuse logins."), func(c *call, _ *node, _ arguments) error {
			if tpg.Get("enable").IsSet(true) == on {
				c.say("The TPGT is already %sd.", word)
			} else {
				tpg.Set("enable", saveconfig.Bool(on))
				c.say("The TPGT has been %sd.", word)
			}
			return nil
		}}
	}
	n := &node{
		name: name, item: tpg, summary: g.describe, commands: []command{turn(true, "enable"), turn(false, "disable")},
		groups: []group{attributeGroup(tpg, srpDefaults)},
		children: func() []*node {
			return []*node{c.aclsNode(g), c.lunsNode(g), g.portalsNode()}[:choose(fabric == config.ISCSI, 3, 2)]
		},
	}
	if fabric == config.ISCSI {
		n.groups = []group{g.attributes(), g.newCHAPGroup(tpg), g.parameters()}
	}
	return n
}

// attributes has the side effects of the kernel's.
func (g portalGroup) attributes() group {
	attributes := attributeGroup(g.tpg, tpgDefaults)
	attributes.effective = map[string]func() int64{"authentication": func() int64 { return choose[int64](g.getCHAPPolicy().Required, 1, 0) }}
	attributes.afterSet = g.updateAuthentication
	put := attributes.put
	attributes.put = func(name string, setting *value) error {
		on := setting.Int() == 1
		if name == "authentication" {
			saveconfig.MarkAuthenticationExplicit(g.tpg)
		}
		if methods := g.parameters().get("AuthMethod"); name == "authentication" && methods == choose(on, "CHAP,None", "CHAP") {
			g.tpg.Section("parameters").Set("AuthMethod", saveconfig.String(choose(on, "CHAP", "CHAP,None")))
		} else if name == "generate_node_acls" && on {
			g.tpg.Section("attributes").Set("cache_dynamic_acls", saveconfig.Number(1))
		}
		return put(name, setting)
	}
	return attributes
}

func (g portalGroup) parameters() group {
	return group{name: "parameter", defaults: parameterDefaults, stored: section(g.tpg, "parameters"), put: func(name string, setting *value) error {
		g.tpg.Section("parameters").Set(name, saveconfig.String(setting.Text()))
		return nil
	}, afterSet: g.updateAuthentication}
}

func (g portalGroup) describe() (text, color string) {
	switch demo := g.has("generate_node_acls", false); {
	case !g.tpg.Get("enable").IsSet(true):
		return "disabled", red
	case g.fabric == config.SRPT:
		return "no-gen-acls", ""
	case !demo:
		return "no-gen-acls, " + choose(g.anyHostRequiresCHAP(), "auth per-acl", "no-auth"), ""
	case !g.getCHAPPolicy().Required:
		return "gen-acls, " + choose(g.anyHostRequiresCHAP(), "auth per-acl", "no-auth"), green
	}
	way, color := describeAuth(g.newCHAPGroup(g.tpg))
	return "gen-acls, tpg-auth, " + way + " auth", color
}
