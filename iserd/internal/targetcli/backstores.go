package targetcli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/saveconfig"
	"rdmastor/internal/store/rbd"
	"rdmastor/internal/sys/threads"
)

const storesKey = "storage_objects"

func pluginOf(store *value) string { return normalPlugin(store.Get("plugin").Text()) }

func normalPlugin(plugin string) string {
	plugin = config.Fold(plugin)
	return cmp.Or(map[string]string{"iblock": "block", "rd_mcp": "ramdisk"}[plugin], plugin)
}

// pluginIn returns the plugin of a folder of /backstores, whose name may also have tcmu-runner's handler.
func pluginIn(folder string) string {
	plugin, _, _ := strings.Cut(folder, ":")
	return plugin
}

// storeName is PLUGIN/NAME.
func storeName(store *value) string { return pluginOf(store) + "/" + store.Get("name").Text() }

// A storeIndex relates storage objects and LUNs, as they were when a line first asked.
type storeIndex struct {
	byName, byFoldedName map[string]*value
	fabrics              map[*value][]config.Fabric // of its LUNs
}

func (c *call) stores() *storeIndex {
	if c.index != nil {
		return c.index
	}
	c.index = &storeIndex{map[string]*value{}, map[string]*value{}, map[*value][]config.Fabric{}}
	for _, store := range slices.Backward(c.doc.Items(storesKey)) {
		c.index.byName[storeName(store)], c.index.byFoldedName[config.Fold(storeName(store))] = store, store
	}
	for _, target := range c.doc.Items("targets") {
		for _, tpg := range target.Items("tpgs") {
			for _, lun := range tpg.Items("luns") {
				store := c.index.of(lun)
				c.index.fabrics[store] = append(c.index.fabrics[store], fabricOf(target))
			}
		}
	}
	return c.index
}

// of returns a LUN's storage object, as the daemons find it.
func (x *storeIndex) of(lun *value) *value {
	parts := strings.SplitN(strings.TrimSpace(lun.Get("storage_object").Text()), "/", 4)
	if len(parts) != 4 {
		return nil
	}
	name := normalPlugin(parts[2]) + "/" + parts[3]
	return cmp.Or(x.byName[name], x.byFoldedName[config.Fold(name)])
}

func (c *call) backstoresNode() *node {
	plugin := func(name string, create command) *node {
		items := func() []*value {
			return slices.DeleteFunc(c.doc.Items(storesKey), func(store *value) bool { return pluginOf(store) != pluginIn(name) })
		}
		return folder(name, "Storage Objects", items, c.storeNode, create,
			command{"delete", "name [save]", "Delete a storage object and its LUNs. A file or device keeps its data.", (*call).deleteStore})
	}
	return &node{name: "backstores", children: func() []*node {
		return []*node{
			plugin("block", command{"create", "name dev [readonly] [wwn]", "Add a block device.", (*call).createBlock}),
			plugin("fileio", command{"create", "name file_or_dev [size] [write_back] [sparse] [wwn]", "Add a file. A missing one is made, and needs a size.", (*call).createFileio}),
			plugin("ramdisk", command{"create", "name size [nullio] [wwn]", "Add a disk in memory.", (*call).createRamdisk}),
			plugin("user:rbd", command{"create", "name size cfgstring [wwn] [hw_max_sectors] [control]", "Add a Ceph image, as POOL/IMAGE. It keeps its own size.", (*call).createImage}),
		}
	}}
}

func (c *call) storeNode(store *value) *node {
	plugin, writeBack := pluginOf(store), store.Get("write_back").IsSet(false)
	n := &node{
		name: store.Get("name").Text(), item: store,
		summary:  func() (string, string) { return c.describeStore(store) },
		children: func() []*node { return []*node{c.aluaNode(store)} },
		groups: []group{attributeGroup(store, storeDefaults+choose(writeBack, " emulate_write_cache=1", " emulate_write_cache=0")+
			choose(plugin == "ramdisk" || plugin == "user", " is_nonrot=1", " is_nonrot=0")+
			choose(plugin == "user", " emulate_tpu=1 emulate_tpws=1", " emulate_tpu=0 emulate_tpws=0"))},
	}
	if plugin != "block" && plugin != "user" {
		n.commands = []command{{"resize", "size", "Grow the disk while hosts use it.", (*call).resize}}
	}
	if fabrics := slices.Compact(c.stores().fabrics[store]); len(fabrics) == 1 && c.turn.Absent[daemonOf(fabrics[0])] == nil {
		n.owner = daemonOf(fabrics[0])
	}
	return n
}

func (c *call) describeStore(store *value) (text, color string) {
	state, size := choose(len(c.stores().fabrics[store]) > 0, "activated", "deactivated"), store.Get("size").Int()
	if pluginOf(store) == "ramdisk" {
		return fmt.Sprintf("%s(%s) %s", choose(store.Get("nullio").IsSet(false), "nullio ", ""), humanSize(size), state), green
	}
	if pluginOf(store) == "user" {
		_, image, _ := strings.Cut(store.Get("config").Text(), "/")
		return fmt.Sprintf("%s (%s) %s", image, humanSize(size), state), green
	}
	path, color := store.Get("dev").Text(), green
	if size <= 0 {
		var err error
		if size, _, err = measure(path, choose(c.storeTimedOut, repeatTimeout, readTimeout)); err != nil {
			color, c.storeTimedOut = red, c.storeTimedOut || isTimeout(err)
		}
	}
	return fmt.Sprintf("%s (%s) %s%s %s", path, humanSize(size), choose(store.Get("readonly").IsSet(false), "ro ", ""),
		choose(store.Get("write_back").IsSet(false), "write-back", "write-thru"), state), color
}

func humanSize(size int64) string {
	if size < 1024 {
		return fmt.Sprint(size, " bytes")
	}
	amount, units := float64(size)/1024, "KMGTPE"
	for ; amount >= 1024; units = units[1:] {
		amount /= 1024
	}
	return fmt.Sprintf("%.1f%ciB", amount, units[0])
}

var sizePattern = regexp.MustCompile(`(?i)^[0-9]+([kmgt]i?)?b?$`)

func parseSize(text string) (int64, error) {
	size, err := cli.ParseSize(strings.TrimRight(text, "ibIB"))
	if err != nil || !sizePattern.MatchString(text) {
		return 0, refuse("Give a whole number, with K, M, G or T.", "Cannot interpret size, wrong format: %s", text)
	}
	return size, nil
}

func isBlockDevice(info fs.FileInfo) bool { return info != nil && info.Mode().Type() == fs.ModeDevice }

func randomHex(digits int) string {
	b := make([]byte, digits)
	_, _ = rand.Read(b) // documented never to fail
	return fmt.Sprintf("%x", b)[:digits]
}

// addStore gives each object a wwn, so that its identity is the same for the kernel's target.
func (c *call) addStore(plugin, name, wwn string) (*value, error) {
	if strings.ContainsAny(name, "/ \t\n") {
		return nil, refuse("", "A storage object's name cannot contain  /, newline or spaces/tabs")
	} else if name != cli.Printable(name) || strings.TrimSpace(name) != name {
		return nil, fmt.Errorf("%q is not a name: it has a control character", name)
	} else if c.stores().byName[plugin+"/"+name] != nil {
		return nil, refuse("Choose another name, or delete that one first.", "Storage object %s/%s exists", plugin, name)
	}
	uuid := randomHex(8) + "-" + randomHex(4) + "-4" + randomHex(3) + "-a" + randomHex(3) + "-" + randomHex(12)
	store := saveconfig.Object().Set("name", saveconfig.String(name)).Set("plugin", saveconfig.String(plugin))
	if wwn != "" || plugin != "user" {
		store.Set("wwn", saveconfig.String(cmp.Or(wwn, uuid)))
	}
	if c.prefs.isOn("export_backstore_name_as_model") {
		store.Section("attributes").Set("emulate_model_alias", saveconfig.Number(1))
	}
	c.index = nil
	return c.doc.Append(storesKey, store), nil
}

func (c *call) createBlock(n *node, args arguments) error {
	_, err := c.addBlock(args)
	c.say("Created block storage object %s using %s.", args.text("name"), args.text("dev"))
	return cmp.Or(err, c.created(n, args.text("name")))
}

func (c *call) addBlock(args arguments) (*value, error) {
	path, err := absolute(args.text("dev"))
	if err != nil {
		return nil, err
	}
	info, err := statPath(path)
	var readOnly bool
	if isBlockDevice(info) {
		_, readOnly, err = measure(path, readTimeout)
	}
	if isTimeout(err) {
		return nil, err
	} else if err != nil {
		return nil, refuse(err.Error(), "Could not open %s", args.text("dev"))
	} else if readOnly, err = args.flag("readonly", readOnly); err != nil {
		return nil, err
	}
	user := c.userOf(info)
	store, err := c.addStore("block", args.text("name"), args.text("wwn"))
	switch {
	case err != nil:
		return nil, err
	case !isBlockDevice(info):
		return nil, refuse("A file belongs in /backstores/fileio.", "Device %s is not a TYPE_DISK block device", args.text("dev"))
	case user != nil || isClaimed(path):
		return nil, refuse(choose(user != nil, "It belongs to "+storeName(user)+".", "Unmount it, or stop what holds it."),
			"Cannot configure StorageObject because device %s is already in use", args.text("dev"))
	}
	return store.Set("dev", saveconfig.String(path)).Set("readonly", saveconfig.Bool(readOnly)).Set("write_back", saveconfig.Bool(false)), nil
}

func (c *call) createFileio(n *node, args arguments) error {
	_, size, err := c.addFileio(args)
	c.say("Created fileio %s with size %d", args.text("name"), size)
	return cmp.Or(err, c.created(n, args.text("name")))
}

func (c *call) addFileio(args arguments) (store *value, size int64, err error) {
	given, isRaw := saveconfig.CutRawPrefix(args.text("file_or_dev"))
	sized := args.text("size") != ""
	path, pathErr := absolute(given)
	sparse, sparseErr := args.flag("sparse", true)
	writeBack, writeBackErr := args.flag("write_back", true)
	if err := cmp.Or(pathErr, sparseErr, writeBackErr); err != nil {
		return nil, 0, err
	}
	info, absent := statPath(path)
	if isTimeout(absent) {
		return nil, 0, absent
	} else if absent == nil {
		if user := c.userOf(info); user != nil {
			c.newFile = nil // Another caller has taken it, so it must not be removed.
			return nil, 0, refuse("", "storage object for %s already exists: %s", given, user.Get("name").Text())
		}
	}
	if store, err = c.addStore("fileio", args.text("name"), args.text("wwn")); err != nil {
		return nil, 0, err
	}
	switch {
	case absent != nil && !sized:
		err = refuse("Add one, such as size=10G.", "Attempting to create file for new fileio backstore, need a size")
	case absent != nil:
		if size, err = parseSize(args.text("size")); err == nil {
			err = &fileRequest{path, size, sparse}
		}
	case c.newFile != nil && c.newFile.path == path:
		if size = info.Size(); !sparse {
			c.say("Writing %d bytes", size)
		}
	case isBlockDevice(info) && isClaimed(path):
		err = refuse("Unmount it, or stop what holds it.", "Device %s is already in use", given)
	case isBlockDevice(info):
		if size, _, err = measure(path, readTimeout); sized {
			c.say("Block device, size parameter ignored")
		}
		c.say("Note: block backstore preferred for best results")
	case !info.Mode().IsRegular():
		err = refuse("", "Path %s exists but is not a file", given)
	default:
		size, err = inspectFile(c.turn.GetDataDir(), path, isRaw)
		size = max(size, info.Size())
		if sized {
			c.say("%s exists, using its size (%d bytes) instead", given, size)
		}
	}
	if err == nil && size == 0 {
		err = fmt.Errorf("%q would be a disk of 0 bytes; give it a length with truncate(1), or a new file a size", path)
	}
	store.Set("dev", saveconfig.String(path)).Set("size", saveconfig.Number(size)).Set("write_back", saveconfig.Bool(writeBack)).Set("aio", saveconfig.Bool(false))
	return store, size, err
}

func (c *call) createRamdisk(n *node, args arguments) error {
	null, nullErr := args.flag("nullio", false)
	size, sizeErr := parseSize(args.text("size"))
	store, err := c.addStore("ramdisk", args.text("name"), args.text("wwn"))
	if err = cmp.Or(nullErr, sizeErr, err); err != nil {
		return err
	}
	if store.Set("size", saveconfig.Number(size)); null {
		store.Set("nullio", saveconfig.Bool(true))
	}
	c.say("Created ramdisk %s with size %s.", args.text("name"), args.text("size"))
	return c.created(n, args.text("name"))
}

// createImage gives no wwn unasked, so that every gateway derives the same from the image.
func (c *call) createImage(n *node, args arguments) error {
	size, sizeErr := parseSize(args.text("size"))
	if _, err := rbd.ParseName(args.text("cfgstring"), ";"); err != nil {
		return refuse("", "cfgstring invalid: %v", err)
	}
	store, err := c.addStore("user", args.text("name"), args.text("wwn"))
	if err = cmp.Or(sizeErr, err); err != nil {
		return err
	}
	store.Set("config", saveconfig.String("rbd/"+args.text("cfgstring"))).Set("size", saveconfig.Number(size))
	c.say("Created user-backed storage object %s size %d.", args.text("name"), size)
	return c.created(n, args.text("name"))
}

func (c *call) resize(n *node, args arguments) error {
	size, err := parseSize(args.text("size"))
	path, had := n.item.Get("dev").Text(), n.item.Get("size").Int()
	info, statErr := statPath(path)
	switch {
	case err != nil:
		return err
	case isTimeout(statErr):
		return statErr
	case isBlockDevice(info):
		return errors.New("a device has its own size; grow the device, and its LUN follows")
	case size < had:
		return fmt.Errorf("%s has %d bytes, and a disk can only grow", n.name, had)
	// The file's length then shows the new size, even if that is never saved. One that was cut short must stay so.
	case info != nil && info.Size() >= had && info.Size() < size:
		if err := threads.Run(path, writeTimeout, func(context.Context) error { return os.Truncate(path, size) }); err != nil {
			return err
		}
	}
	n.item.Set("size", saveconfig.Number(size))
	c.say("Resized %s to %d bytes.", n.name, size)
	return nil
}

func (c *call) deleteStore(n *node, args arguments) error {
	store := c.stores().byName[pluginIn(n.name)+"/"+args.text("name")]
	if store == nil {
		return refuse("See what is there with: "+n.path()+" ls", "No storage object named %s.", args.text("name"))
	}
	save, err := args.flag("save", false)
	if save {
		c.then = func(c *call) error { return c.save(c.turn.Saved) }
	}
	for _, target := range c.doc.Items("targets") {
		for _, tpg := range target.Items("tpgs") {
			for _, lun := range tpg.Items("luns") {
				if c.stores().of(lun) == store {
					removeLUN(tpg, lun)
				}
			}
		}
	}
	c.doc.Remove(storesKey, is(store))
	c.say("Deleted storage object %s.", args.text("name"))
	return err
}
