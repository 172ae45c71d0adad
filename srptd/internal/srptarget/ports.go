package srptarget

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"hash/fnv"
	"io/fs"
	"net"
	"net/netip"
	"slices"
	"time"

	"rdmastor/internal/net/portal"
	"rdmastor/internal/server/statetree"
	"rdmastor/verbs/device"
)

const portsInterval = 2 * time.Second

// A localAddr is an address of one of this machine's interfaces.
type localAddr struct {
	addr netip.Addr
	link string
}

// A listening says what is answered on an IP address.
type listening struct {
	addr               netip.AddrPort
	software, adapters bool
}

func (s *Server) watchPorts() {
	defer s.discovery.close()
	for {
		select {
		case <-s.host.Context().Done():
			return
		case <-time.After(portsInterval):
			s.findPorts()
		}
	}
}

func (s *Server) findPorts() {
	devices, err := device.List(device.Class())
	if err != nil {
		s.host.Log.Warn("login_info may lack adapters' ports", "cause", err)
	}
	choosePartitions(device.Class(), devices)
	locals, err := localAddrs()
	if err != nil {
		s.host.Log.Warn("login_info may lack addresses", "cause", err)
	}
	ports := s.planPorts(listenings(s.portals), s.discovery.update(devices), locals)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ports = ports
}

// fullMember is the bit of a partition key without which two ports cannot talk
// unless the other has it.
const fullMember = 0x8000

// widestPartition returns the first key under which any member reaches the port, or else the first.
func widestPartition(keys []uint16) uint16 {
	return keys[max(0, slices.IndexFunc(keys, func(key uint16) bool { return key > fullMember }))]
}

// choosePartitions reads a port's whole table, which is slow, only if its first key will not do.
func choosePartitions(class fs.FS, devices []device.Device) {
	for _, d := range devices {
		for i, port := range d.Ports {
			if port.LinkLayer != "InfiniBand" || port.State != device.PortActive || port.PKey > fullMember {
				continue
			}
			if keys, _ := device.PKeys(class, d.Name, port.Number); len(keys) > 0 { // or else the first must do
				d.Ports[i].PKey = widestPartition(keys)
			}
		}
	}
}

func listenings(portals []*portal.Portal) []listening {
	var all []listening
	for _, p := range portals {
		if addr := p.Addr().IP; addr.IsValid() {
			all = append(all, listening{addr, p.Software(), p.Adapters()})
		}
	}
	return all
}

// localAddrs lists the addresses that another machine could name. A link-local
// one is not among them, since the line would need that machine's interface.
func localAddrs() ([]localAddr, error) {
	links, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	var locals []localAddr
	for _, link := range links {
		addrs, err := link.Addrs()
		if err != nil || link.Flags&net.FlagUp == 0 {
			continue // it may have gone meanwhile
		}
		for _, addr := range addrs {
			if prefix, err := netip.ParsePrefix(addr.String()); err == nil && prefix.Addr().IsGlobalUnicast() {
				locals = append(locals, localAddr{prefix.Addr(), link.Name})
			}
		}
	}
	return locals, nil
}

// planPorts gives each line an initiator_ext of its own: Linux refuses a second
// connection from one port that differs only in its destination.
func (s *Server) planPorts(listenings []listening, devices []device.Device, locals []localAddr) []statetree.Port {
	var ports []statetree.Port
	add := func(name, destination string, extension uint64) {
		ports = append(ports, statetree.Port{Name: name, LoginInfo: fmt.Sprintf(
			"id_ext=%016x,ioc_guid=%016[1]x,%s,initiator_ext=%016x", s.config.Load().GUID, destination, extension)})
	}
	servedLinks := map[string]bool{}
	for _, d := range devices {
		for _, port := range d.Ports {
			if port.State != device.PortActive || targetOfPort(s.config.Load(), port.GID) == nil {
				continue
			}
			for _, link := range port.Interfaces {
				servedLinks[link] = true
			}
			if port.LinkLayer == "InfiniBand" && s.serviceID != 0 {
				// The port's GUID is also what srp_daemon -n gives.
				add(fmt.Sprintf("%s-%d", d.Name, port.Number),
					fmt.Sprintf("dgid=%x,pkey=%04x,service_id=%016x", port.GID, port.PKey, s.serviceID), port.GUID())
			}
		}
	}
	addIP := func(addr netip.AddrPort) { add(addr.String(), "dest="+addr.String(), extensionFor(addr)) }
	for _, l := range listenings {
		if !l.addr.Addr().IsUnspecified() {
			addIP(l.addr)
			continue
		}
		for _, local := range locals {
			if (l.addr.Addr().Is6() || local.addr.Is4()) && (l.software || l.adapters && servedLinks[local.link]) {
				addIP(netip.AddrPortFrom(local.addr, l.addr.Port()))
			}
		}
	}
	slices.SortFunc(ports, func(a, b statetree.Port) int { return cmp.Compare(a.Name, b.Name) })
	return slices.Compact(ports)
}

// extensionFor is part of the initiator's name, and so of ACLs and
// reservations: the rule must never change. For IPv4 it is 0004, the port and
// the address; for IPv6, 0006, the port and a hash of the address.
func extensionFor(addr netip.AddrPort) uint64 {
	var low uint32
	family := uint64(4)
	if ip := addr.Addr(); ip.Is4() {
		low = binary.BigEndian.Uint32(ip.AsSlice())
	} else {
		hash := fnv.New32a()
		hash.Write(ip.AsSlice())
		family, low = 6, hash.Sum32()
	}
	return family<<48 | uint64(addr.Port())<<32 | uint64(low)
}
