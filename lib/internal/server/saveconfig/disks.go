package saveconfig

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
)

const (
	// MaxLUN is the highest that SAM's flat space addressing can carry.
	MaxLUN = 16383
)

// fromDisks builds one target with one TPG around the DISK arguments.
func (l *loader) fromDisks(opts config.Options) *config.Config {
	if opts.File != "" {
		l.Errorf("--config", "cannot be combined with DISK arguments; give one or the other")
	}
	if len(opts.Disks) > MaxLUN+1 {
		l.Errorf("", "there are %d DISK arguments; the limit is %d", len(opts.Disks), MaxLUN+1)
		return nil
	}
	if opts.BlockSize != 0 && !isBlockSize(int64(opts.BlockSize)) {
		l.Errorf("--block-size", "%d is not 512, 1024, 2048 or 4096", opts.BlockSize)
		return nil
	}
	tpg := &config.TPG{
		Tag: 1, Enabled: true, Portals: l.listen,
		CommandDepth: 128, LoginTimeout: defaultLoginTimeout, Params: fastParams(), SRP: defaultSRPSettings(),
	}
	if len(opts.Listen) == 0 {
		addr := netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), l.fabric.DefaultPort())
		tpg.Portals = []config.Portal{{Addr: addr, ISER: l.fabric == config.ISCSI}}
	}
	c := &config.Config{Targets: []*config.Target{{Name: l.targetName(opts.Name), TPGs: []*config.TPG{tpg}}}}
	for lun, arg := range opts.Disks {
		s := &config.Store{Name: fmt.Sprintf("disk%d", lun), Origin: fmt.Sprintf("DISK %d (%s)", lun, config.Quote(arg))}
		s.Object = s.Origin
		s.ReadOnly, s.BlockSize = opts.ReadOnly, opts.BlockSize
		if err := l.parseDisk(s, arg); err != nil {
			l.Errorf(s.Origin, "%v", err)
			continue
		}
		s.Identity = config.Identity{
			Vendor: "RDMASTOR", Product: strings.ToUpper(string(s.Kind)), Revision: "1.0", Serial: l.serial(s),
		}
		s.Direct = s.Path != "" && !opts.PageCache
		s.FreshIdentity, s.Features = s.Path == "" && s.Kind != store.RBD, config.Features{Unmap: true, WriteSameUnmap: true}
		c.Stores = append(c.Stores, s)
		tpg.LUNs = append(tpg.LUNs, config.Mapping{LUN: uint16(lun), Store: s})
	}
	if opts.Name == "" && l.gateway != 0 && l.fabric == config.ISCSI {
		c.Targets[0].Name = sharedTargetName(c.Stores)
	}
	l.allow(tpg, opts.Allow)
	if len(opts.Allow) == 0 {
		c.AllowedUIDs = slices.Compact([]uint32{0, uint32(os.Geteuid())})
	}
	l.distinct(c.Stores, "")
	return c
}

// targetName defaults to a name that is the machine's own and outlasts a change
// of host name. The domain is reserved (RFC 2606), so it is nobody else's.
func (l *loader) targetName(flag string) string {
	if flag != "" {
		name, err := l.parseName(flag)
		if err != nil {
			l.Errorf("--name", "%v", err)
		}
		return name
	}
	id := l.machine.derive("target")
	if l.fabric == config.SRPT {
		return fmt.Sprintf("ib.fe80000000000000%x", id[:8])
	}
	return fmt.Sprintf("iqn.2026-12.invalid.rdmastor:%x", id[:6])
}

func (l *loader) parseDisk(s *config.Store, arg string) error {
	prefix, rest, found := strings.Cut(arg, ":")
	if kind := store.Kind(config.Fold(prefix)); found && (kind == store.RAM || kind == store.Null) {
		s.Kind, s.NonRotational = kind, true
		return parseMemoryDisk(s, rest)
	} else if _, absent := os.Lstat(arg); found && kind == store.RBD && absent != nil {
		return parseImage(s, rest, ":")
	}
	path, info, err := locateImage(s, arg)
	block := blockSize(s)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return errors.New("no such file or device; create it first (truncate -s SIZE FILE), or use ram:SIZE or null:SIZE")
	case err != nil:
		return err
	case info.Mode().Type() == fs.ModeDevice:
		s.Kind = store.Block
	case !info.Mode().IsRegular():
		return errors.New("is neither a regular file nor a block device")
	case info.Size() < block:
		return fmt.Errorf("has %d bytes, less than one block; give it a size first (truncate -s SIZE FILE)", info.Size())
	default:
		s.Kind = store.File
		if tail := info.Size() % block; tail != 0 {
			l.Warnf(s.Origin, "its last %d bytes do not fill a block of %d and are not served", tail, block)
		}
	}
	s.Path, s.WriteBack, l.probes[path] = path, true, probePath(path)
	return nil
}

func blockSize(s *config.Store) int64 { return int64(cmp.Or(s.BlockSize, store.DefaultBlockSize)) }

func isBlockSize(size int64) bool { return slices.Contains([]int64{512, 1024, 2048, 4096}, size) }

// parseMemoryDisk prefers a size: an image that is named like one needs a ./ in front.
func parseMemoryDisk(s *config.Store, text string) error {
	size, sizeErr := cli.ParseSize(text)
	block := blockSize(s)
	switch {
	case sizeErr == nil && (size == 0 || size%block != 0):
		return fmt.Errorf("%d bytes is not a positive multiple of the block size, %d", size, block)
	case sizeErr == nil:
		s.Size = size
		return nil
	case s.Kind == store.Null || text == "":
		return sizeErr
	}
	path, info, err := locateImage(s, text)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("there is no such image file, and %w", sizeErr)
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return errors.New("the image is not a regular file")
	}
	s.Image = path
	return nil
}

// CutRawPrefix removes raw: from the front of a path, and reports whether it was there.
func CutRawPrefix(text string) (path string, isRaw bool) {
	if prefix, rest, found := strings.Cut(text, ":"); found && config.Fold(prefix) == "raw" {
		return rest, true
	}
	return text, false
}

// locateImage is locate for a path that may begin with raw:. An existing file with such a name comes first.
func locateImage(s *config.Store, text string) (string, fs.FileInfo, error) {
	path, isRaw := CutRawPrefix(text)
	if _, err := os.Lstat(text); err == nil {
		path, isRaw = text, false
	}
	s.MustBeRawFormat = !isRaw
	return locate(path)
}

// locate makes a path absolute without changing the file that it names, which
// cleaning it would do where ".." follows a link.
func locate(path string) (string, fs.FileInfo, error) {
	info, err := os.Stat(path)
	if err != nil {
		return "", nil, withoutPath(err)
	}
	if !filepath.IsAbs(path) {
		dir, err := os.Getwd()
		if err != nil {
			return "", nil, err
		}
		path = dir + "/" + path
	}
	if slices.Contains(strings.Split(path, "/"), "..") {
		return canonicalPath(path), info, nil
	}
	return filepath.Clean(path), info, nil
}

// allow applies --allow. Names and networks each restrict only if given.
func (l *loader) allow(tpg *config.TPG, flags []string) {
	if len(flags) == 0 {
		tpg.Networks = []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("::1/128")}
		for _, portal := range tpg.Portals {
			if !portal.Addr.Addr().IsLoopback() {
				l.Errorf("--listen", "%v can be reached from other machines, so say who may log in: "+
					"--allow with an initiator's name, a network such as 192.0.2.0/24, or any", portal.Addr)
			}
		}
	}
	anyone := false
	for _, flag := range flags {
		text := strings.TrimSpace(flag)
		if config.Fold(text) == "any" {
			anyone = true
		} else if network, ok := parseNetwork(text); ok {
			tpg.Networks = append(tpg.Networks, network)
		} else if name, err := l.parseName(text); err != nil {
			l.Errorf("--allow", "want any, a network such as 192.0.2.0/24, or a name, but %v", err)
		} else if !slices.ContainsFunc(tpg.ACLs, func(acl config.ACL) bool { return acl.Initiator == name }) {
			tpg.ACLs = append(tpg.ACLs, config.ACL{Initiator: name, LUNs: tpg.LUNs})
		}
	}
	if anyone && len(tpg.Networks)+len(tpg.ACLs) > 0 {
		l.Errorf("--allow", "any contradicts the names and networks given with it; give one or the other")
	}
	tpg.DemoMode = len(tpg.ACLs) == 0
	for _, acl := range tpg.ACLs {
		if err := tpg.CheckNameIdentifiesHost(acl.Initiator); err != nil {
			l.Errorf("--allow", "%v, or add --allow with the host's address", err)
		}
	}
}

// parseNetwork takes a lone address as a network of one.
func parseNetwork(text string) (netip.Prefix, bool) {
	if addr, ok := parseAddr(text); ok {
		return netip.PrefixFrom(addr, addr.BitLen()), addr.Zone() == ""
	}
	network, err := netip.ParsePrefix(text)
	if addr := network.Addr(); addr.Is4In6() && network.Bits() >= 96 {
		network = netip.PrefixFrom(addr.Unmap(), network.Bits()-96)
	}
	return network.Masked(), err == nil
}
