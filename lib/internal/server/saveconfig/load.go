package saveconfig

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
)

// A loader gathers the problems of one [Load].
type loader struct {
	config.Problems
	fabric  config.Fabric
	gateway int
	machine machineID
	listen  []config.Portal
	probes  map[string]probe // by path
	unused  []string
	tpgs    int
}

// Load returns the configuration and every problem with it. The Config is nil
// exactly when the problems are fatal; otherwise it leaves out what is wrong. It does not look at whether the stores
// of a file can be opened: package store does.
func Load(opts config.Options) (*config.Config, config.Problems) {
	machine, err := readMachineID()
	if err != nil {
		return nil, config.Problems{{Severity: config.Error, Message: err.Error()}}
	}
	return load(opts, machine, systemPaths())
}

func load(opts config.Options, machine machineID, searchPaths []string) (*config.Config, config.Problems) {
	l := &loader{fabric: opts.Fabric, gateway: opts.Gateway, machine: machine, probes: map[string]probe{}}
	l.parseListen(opts.Listen)
	var c *config.Config
	if len(opts.Disks) > 0 {
		c = l.fromDisks(opts)
	} else {
		c = l.fromFile(opts, searchPaths)
	}
	if c != nil {
		l.becomeGateway(c, opts.SingleOwner)
		l.namePorts(c)
		c.NumberPorts(nil)
		if l.fabric == config.SRPT {
			l.finishSRP(c, opts.GUID)
		}
	}
	if l.Fatal() {
		return nil, l.Problems
	}
	c.Problems = l.Problems
	return c, slices.Clone(l.Problems)
}

// namePorts follows RFC 7143 4.2.7.1. In SRP a target is a port.
func (l *loader) namePorts(c *config.Config) {
	for _, target := range c.Targets {
		for _, tpg := range target.TPGs {
			if tpg.PortName = target.Name; l.fabric == config.ISCSI {
				tpg.PortName = fmt.Sprintf("%s,t,0x%04x", target.Name, tpg.Tag)
			} else if l.gateway != 0 {
				tpg.PortName = fmt.Sprintf("%s,g,%d", target.Name, l.gateway)
			}
		}
	}
}

func (l *loader) fromFile(opts config.Options, searchPaths []string) *config.Config {
	if opts.Name != "" {
		l.Errorf("--name", "is for DISK arguments; a configuration file names its own targets")
	}
	if len(opts.Allow) > 0 {
		l.Errorf("--allow", "is for DISK arguments; a configuration file has its own ACLs")
	}
	if opts.PageCache {
		l.Errorf("--page-cache", "is for DISK arguments; in a configuration file, fileio uses the page cache unless its aio is true")
	}
	if opts.ReadOnly {
		l.Errorf("--read-only", "is for DISK arguments; in a configuration file, set write_protect on a mapped LUN")
	}
	if opts.BlockSize != 0 {
		l.Errorf("--block-size", "is for DISK arguments; in a configuration file, set a storage object's attribute block_size")
	}
	path := cmp.Or(opts.File, firstPresent(searchPaths))
	if path == "" {
		l.Errorf("", "nothing to serve: give a DISK or --config, since none of these exists: %s",
			strings.Join(searchPaths, ", "))
		return nil
	}
	var (
		text = opts.Text
		root *value
		err  error
	)
	if text == nil {
		text, err = readText(path)
	}
	if err == nil {
		root, err = parseJSON(text)
	}
	if err != nil {
		l.Errorf("", "%s: %v", config.Quote(path), err)
		return nil
	}
	c := l.saveconfig(node{value: root, problems: &l.Problems})
	c.File, c.Text = path, text
	return c
}

// firstPresent stops at a file that it may not look at, so that a lack of
// permission never selects another configuration.
func firstPresent(paths []string) string {
	for _, path := range paths {
		if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
			return path
		}
	}
	return ""
}

// withoutPath drops the unquoted path from an error of package os.
func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}

// distinct finds two stores that a host would take for one disk, and one disk that
// it would take for two. It returns the stores without the later of each pair.
func (l *loader) distinct(stores []*config.Store, effect string) []*config.Store {
	byPath, byWWID := map[string]*config.Store{}, map[string]*config.Store{}
	return slices.DeleteFunc(slices.Clone(stores), func(s *config.Store) bool {
		at := node{path: s.Origin, subject: s.Object, problems: &l.Problems}
		path, wwid := l.probes[s.Path].canonical, s.Identity.WWID()
		if s.Kind == store.RBD {
			path = s.RBD.Key()
		}
		if first := byPath[path]; first != nil && path != "" {
			at.errorf("%s is already served as %s", config.Quote(path), first.Origin)
		} else if first := byWWID[wwid]; first != nil {
			at.errorf("its WWID %s is also that of %s, so hosts would take them for one disk; "+
				"the first 25 hex digits of each wwn must differ", wwid, first.Origin)
		} else {
			byPath[path], byWWID[wwid] = s, s
			return false
		}
		l.Problems[len(l.Problems)-1].Effect = effect
		return true
	})
}

func (l *loader) parseListen(flags []string) {
	for _, text := range flags {
		addr, ok := parseListenAddr(strings.TrimSpace(text), l.fabric.DefaultPort())
		portal := config.Portal{Addr: addr, ISER: l.fabric == config.ISCSI}
		switch {
		case !ok:
			l.Errorf("--listen", "%s is not an IP address and port, such as 192.0.2.1:%d or [::]:%[2]d",
				config.Quote(text), l.fabric.DefaultPort())
		case slices.Contains(l.listen, portal):
			l.Errorf("--listen", "%v is given twice", addr)
		default:
			l.listen = append(l.listen, portal)
		}
	}
}

func parseListenAddr(text string, defaultPort uint16) (netip.AddrPort, bool) {
	if addr, ok := parseAddr(text); ok {
		return netip.AddrPortFrom(addr, defaultPort), true
	}
	if strings.HasPrefix(text, ":") {
		text = "0.0.0.0" + text
	} else if port, ok := strings.CutPrefix(config.Fold(text), "localhost:"); ok {
		text = "127.0.0.1:" + port
	}
	addr, err := netip.ParseAddrPort(text)
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port()), err == nil
}

// parseAddr takes an IPv6 address with or without brackets.
func parseAddr(text string) (netip.Addr, bool) {
	if config.Fold(text) == "localhost" {
		text = "127.0.0.1"
	} else if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
		text = text[1 : len(text)-1]
	}
	addr, err := netip.ParseAddr(text)
	return addr.Unmap(), err == nil
}

// finishSRP adds what SRP has for the whole daemon.
func (l *loader) finishSRP(c *config.Config, guidFlag string) {
	portals := l.listen
	if c.File == "" {
		portals = c.Targets[0].TPGs[0].Portals
	}
	for _, portal := range portals {
		c.Listen = append(c.Listen, portal.Addr)
	}
	if guidFlag == "" {
		id := l.machine.derive("srp guid")
		id[7] ^= uint8(l.gateway) // Two gateways on one machine are two targets.
		// A locally administered EUI-64 is no vendor's, so Linux applies no quirk to it.
		id[0] = id[0]&^0x01 | 0x02
		c.GUID = binary.BigEndian.Uint64(id[:])
		return
	}
	digits := strings.NewReplacer(":", "", "-", "").Replace(strings.TrimPrefix(config.Fold(strings.TrimSpace(guidFlag)), "0x"))
	if c.GUID, _ = strconv.ParseUint(digits, 16, 64); !isHex(digits, 16) || c.GUID == 0 {
		l.Errorf("--guid", "%s is not 16 hex digits, other than all zeros, such as 0002:c903:0000:1678", config.Quote(guidFlag))
	}
}
