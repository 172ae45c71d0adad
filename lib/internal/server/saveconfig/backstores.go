package saveconfig

import (
	"math"
	"path/filepath"
	"strings"
	"unicode"

	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
)

const (
	maxStoreName = 240 // leaves room in a file name for a plugin's
	maxSerial    = 253 // as in LIO
	// maxStoreSize keeps every offset plus a length far from overflow.
	maxStoreSize = 1 << 62

	commonStoreKeys = "name plugin wwn attributes alua_tpgs exists buffered_mode index"
)

// A backstore is an entry of storage_objects.
type backstore struct {
	plugin, name string
	store        *config.Store // nil if it is left out, which has been reported
	groups       map[string]*config.PortGroup
	ordered      []*config.PortGroup // the same, as in the file
}

// backstores are listed under their names in lower case.
type backstores map[string][]*backstore

func normalPlugin(plugin string) string {
	switch plugin {
	case "iblock":
		return "block"
	case "rd_mcp":
		return "ramdisk"
	}
	return plugin
}

// readBackstores also returns the usable entries in the file's order.
func (l *loader) readBackstores(list node) (backstores, []*backstore) {
	all, names := backstores{}, uniqueSet[string]{}
	var usable []*backstore
	for o := range list.objects() {
		plugin, hasPlugin := o.get("plugin").required().word()
		name, hasName := readStoreName(o.get("name").required())
		b := &backstore{plugin: normalPlugin(plugin), name: name}
		if !hasPlugin || !hasName || names.add(config.Quote(b.plugin+"/"+name), o.get("name")) {
			all[config.Fold(name)] = append(all[config.Fold(name)], b)
			if hasPlugin {
				l.readALUAGroups(o.get("alua_tpgs"), b)
				b.store = l.readStore(o, b)
			}
		}
		if o.isLeftOut("storage object") {
			b.store = nil
		} else if b.store != nil {
			usable = append(usable, b)
		}
	}
	return all, usable
}

// find resolves /backstores/PLUGIN/NAME. The name's case matters only where it
// tells two objects apart.
func (all backstores) find(reference string) *backstore {
	parts := strings.SplitN(strings.TrimSpace(reference), "/", 4)
	if len(parts) != 4 || parts[0] != "" || config.Fold(parts[1]) != "backstores" {
		return nil
	}
	plugin, name := normalPlugin(config.Fold(parts[2])), parts[3]
	var matches []*backstore
	for _, b := range all[config.Fold(name)] {
		if b.plugin != plugin && b.plugin != "" { // a missing plugin is reported already
			continue
		}
		if b.name == name {
			return b
		}
		matches = append(matches, b)
	}
	if len(matches) == 1 {
		return matches[0]
	}
	return nil
}

func readStoreName(n node) (string, bool) {
	name, ok := n.text()
	name = strings.TrimSpace(name)
	if ok && (name == "" || name == "." || name == ".." || len(name) > maxStoreName ||
		strings.Contains(name, "/") || strings.ContainsFunc(name, isBlankOrControl)) {
		n.errorf("%s is not a name: want 1 to %d bytes with no slash or white space, other than . and ..",
			config.Quote(name), maxStoreName)
		return name, false
	}
	return name, ok
}

// readStore returns nil for an object that cannot be served as written.
func (l *loader) readStore(o object, b *backstore) *config.Store {
	s := &config.Store{Name: b.name, Origin: o.path, Object: b.plugin + "/" + b.name, Groups: b.ordered}
	var product, keys string
	switch b.plugin {
	case "fileio":
		product, keys = "FILEIO", "dev size write_back aio"
		l.readFileio(o, s)
	case "block":
		product, keys = "IBLOCK", "dev readonly exclusive write_back"
		l.readBlock(o, s)
	case "ramdisk":
		product, keys = "RAMDISK-MCP", "size nullio"
		readRamdisk(o, s)
	case "user":
		if keys = "config size hw_max_sectors control"; !readUser(o, s) {
			return nil
		}
	default:
		o.get("plugin").omitDiskf("%s is left out: plugin %s is not supported, only fileio, block, ramdisk and user",
			config.Quote(b.name), config.Quote(b.plugin))
		return nil
	}
	attributes := o.get("attributes").object()
	var servable bool
	o.tuning(func() {
		if attributes.get("emulate_model_alias").looseFlag(false) {
			product = b.name[:min(len(b.name), 15)]
		}
		servable = readStoreAttributes(attributes, s)
	})
	s.Identity = config.Identity{Vendor: "LIO-ORG", Product: product, Revision: "4.0", Serial: l.readSerial(o.get("wwn"), s)}
	if s.Kind == store.RBD { // as tcmu-runner shows it
		s.Identity.Product, s.Identity.Revision = "TCMU device", "0002"
	}
	var closed closedBy
	l.unused = append(l.unused, closed.attributes(attributes, "block_size is_nonrot pi_prot_type force_pr_aptpl emulate_model_alias emulate_write_cache "+
		"emulate_tpu emulate_tpws emulate_caw emulate_3pc emulate_pr emulate_tas emulate_rest_reord emulate_ua_intlck_ctrl "+limitKeys, guardsWrites)...)
	s.ReadOnly = s.ReadOnly || closed.writes != ""
	if s.Size > 0 && s.Size < blockSize(s) {
		o.get("size").errorf("%d bytes is less than one block", s.Size)
	}
	// rtslib does the same, and the key may be a misspelt readonly.
	for _, stray := range o.strays(commonStoreKeys + " " + keys) {
		stray.omitDiskf("%s is left out: this is not a key of plugin %s, whose own are %s",
			config.Quote(b.name), b.plugin, strings.ReplaceAll(keys, " ", ", "))
		servable = false
	}
	if !servable {
		return nil
	}
	return s
}

func (l *loader) readFileio(o object, s *config.Store) {
	s.Kind, s.Path = store.File, l.readDev(o.get("dev").required())
	s.WriteBack, s.Direct = o.get("write_back").looseFlag(false), o.get("aio").looseFlag(false)
	// A block device has its own size, and an absent one is for the store to report.
	size := o.get("size")
	if l.probes[s.Path].mayBeDevice() {
		s.Size = size.integerOr(0, 0, maxStoreSize)
	} else if stated, ok := size.required().integer(0, maxStoreSize); ok && stated == 0 {
		size.warnf("is 0, so the disk is as long as its file")
	} else {
		s.Size = stated
	}
}

func (l *loader) readBlock(o object, s *config.Store) {
	s.Kind, s.Path, s.Direct = store.Block, l.readDev(o.get("dev").required()), true
	s.ReadOnly = o.get("readonly").looseFlag(false)
	o.tuning(func() { o.get("write_back").looseFlag(false) }) // As in LIO, hosts are told of the device's own cache.
	if exclusive := o.get("exclusive"); !exclusive.looseFlag(true) {
		exclusive.warnf("has no effect: a device is always opened exclusively")
	}
}

func readRamdisk(o object, s *config.Store) {
	s.Kind, s.NonRotational = store.RAM, true
	if o.get("nullio").looseFlag(false) {
		s.Kind = store.Null
	}
	// rtslib rounds to the nearest page; a tie goes to the even one, as in Python.
	const page = 4096
	size := o.get("size").required().integerOr(page, 0, maxStoreSize)
	pages, rest := size/page, size%page
	if rest > page/2 || rest == page/2 && pages%2 == 1 {
		pages++
	}
	s.Size = max(pages, 1) * page
}

func (l *loader) readDev(n node) string {
	path, ok := n.text()
	if ok && (!filepath.IsAbs(path) || strings.ContainsRune(path, 0)) {
		n.errorf("%s is not an absolute path", config.Quote(path))
		return ""
	}
	// Guessing wrong would create an empty disk beside the real one.
	if found := l.probes[path]; path != strings.TrimSpace(path) && found.answered && !found.exists {
		n.errorf("%s ends in white space, and there is no such file", config.Quote(path))
	}
	return path
}

func (l *loader) readSerial(n node, s *config.Store) string {
	serial, _ := n.text()
	serial = strings.TrimSpace(serial)
	if serial == "" {
		s.FreshIdentity, s.Unidentified = s.Path == "" && s.Kind != store.RBD, s.Path != "" && !l.probes[s.Path].answered
		return l.serial(s)
	}
	if len(serial) > maxSerial || strings.ContainsFunc(serial, unicode.IsControl) {
		n.errorf("%s is not a serial number: want at most %d printable ASCII characters", config.Quote(serial), maxSerial)
	} else if strings.ContainsFunc(serial, func(r rune) bool { return r > unicode.MaxASCII }) {
		n.warnf("%s is not printable ASCII, which hosts expect of a serial number", config.Quote(serial))
	}
	return serial
}

// readStoreAttributes reports whether the store can be served. The set of
// attributes varies with the kernel, so unknown ones pass.
func readStoreAttributes(attributes object, s *config.Store) bool {
	blockSize := attributes.get("block_size")
	if size, ok := blockSize.integer(0, math.MaxUint32); ok {
		if isBlockSize(size) {
			s.BlockSize = int(size)
		} else {
			blockSize.errorf("%d is not 512, 1024, 2048 or 4096", size)
		}
	}
	s.Limits = readLimits(attributes)
	s.NonRotational = attributes.get("is_nonrot").looseFlag(s.NonRotational)
	// A host that is told of no cache sends no flushes.
	s.WriteBack = attributes.get("emulate_write_cache").looseFlag(true) && s.WriteBack
	flag := func(key string, fallback bool) bool { return attributes.get(key).looseFlag(fallback) }
	s.Features = config.Features{
		Unmap: flag("emulate_tpu", s.Kind == store.RBD), WriteSameUnmap: flag("emulate_tpws", s.Kind == store.RBD),
		NoCompareAndWrite: !flag("emulate_caw", true), NoCopy: !flag("emulate_3pc", true), NoReservations: !flag("emulate_pr", true),
		AlwaysPersist: flag("force_pr_aptpl", false),
	}
	for _, fixed := range []struct {
		key   string
		value bool
		why   string
	}{
		{"emulate_tas", true, "commands that another initiator aborts always end in TASK ABORTED"},
		{"emulate_rest_reord", false, "commands that are not ORDERED may be reordered, and the control mode page says so"},
		{"emulate_ua_intlck_ctrl", false, "a unit attention is cleared when it is reported"},
	} {
		if flag(fixed.key, fixed.value) != fixed.value {
			attributes.get(fixed.key).warnf("has no effect: %s", fixed.why)
		}
	}
	if protection := attributes.get("pi_prot_type"); protection.looseFlag(false) {
		protection.omitDiskf("%s is left out: protection information is not supported; set this to 0 to do without",
			config.Quote(s.Name))
		return false
	}
	return true
}

// defaultALUAGroup is saved but never restored, so it is always active.
const defaultALUAGroup = "default_tg_pt_gp"

func (l *loader) readALUAGroups(list node, b *backstore) {
	const implicit, explicit = 1, 2
	b.ordered = []*config.PortGroup{{Implicit: true, Explicit: true}}
	b.groups = map[string]*config.PortGroup{defaultALUAGroup: b.ordered[0]}
	names, ids := uniqueSet[string]{}, uniqueSet[int64]{}
	for o := range list.objects() {
		name, ok := o.get("name").required().word()
		if state := o.get("alua_access_state"); name == defaultALUAGroup && state.looseFlag(false) {
			state.warnf("has no effect: the default group starts active, as in the kernel's target; use another group")
		}
		if !ok || name == defaultALUAGroup || !names.add(name, o.get("name")) {
			o.isLeftOut("group")
			continue
		}
		l.noteUnused(o, "name tg_pt_gp_id alua_access_state alua_access_type preferred")
		id, ok := o.get("tg_pt_gp_id").required().integer(1, math.MaxUint16)
		if ok {
			ids.add(id, o.get("tg_pt_gp_id"))
		}
		state, access := o.get("alua_access_state").integerOr(0, 0, 15), o.get("alua_access_type").integerOr(implicit|explicit, 0, 3)
		if state > 3 && state < 14 {
			o.get("alua_access_state").warnf("%d is not supported, so the group is unavailable", state)
			state = 3
		}
		group := &config.PortGroup{
			ID: uint16(id), State: uint8(state), Preferred: o.get("preferred").looseFlag(false),
			Implicit: access&implicit != 0, Explicit: access&explicit != 0,
		}
		if !o.isLeftOut("group") {
			b.groups[name], b.ordered = group, append(b.ordered, group)
		}
	}
}
