package sessions

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"time"

	"rdmastor/iscsiadm/internal/sysfs"
)

const (
	// defaultName is the built-in TCP iface, and what stands for an unset binding.
	defaultName    = "default"
	resolveTimeout = 10 * time.Second
)

// A Filter selects sessions. What it leaves empty matches all; a portal group tag never counts.
type Filter struct {
	Target string
	// Address and Port are compared with the persistent portal. A Port below 1 is any.
	Address string
	Port    int
	Ifaces  []string
	// Transport counts only with Ifaces, and not for the default iface, whose
	// records may name any transport.
	Transport string
}

// Matches reports whether s passes. It resolves host names if it must.
func (f Filter) Matches(s sysfs.Session) bool {
	switch {
	case f.Target != "" && f.Target != s.TargetName:
		return false
	case f.Port > 0 && f.Port != s.Connection.PersistentPort:
		return false
	case len(f.Ifaces) > 0 && !slices.Contains(f.Ifaces, s.Iface):
		return false
	case len(f.Ifaces) > 0 && s.Iface != defaultName && f.Transport != "" && f.Transport != s.Host.Transport:
		return false
	}
	return f.Address == "" || sameHost(f.Address, s.Connection.PersistentAddress)
}

func sameHost(a, b string) bool {
	if a == b {
		return true
	}
	others := resolve(b)
	return slices.ContainsFunc(resolve(a), func(address netip.Addr) bool { return slices.Contains(others, address) })
}

// resolve returns nothing for a name that has no address, which then matches only itself.
func resolve(host string) []netip.Addr {
	if address, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{address.Unmap()}
	}
	ctx, cancel := context.WithTimeout(context.Background(), resolveTimeout)
	defer cancel()
	addresses, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for i := range addresses {
		addresses[i] = addresses[i].Unmap()
	}
	return addresses
}
