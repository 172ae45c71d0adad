//go:build rdmacore

package rdmacore

// #include <rdma/rdma_cma.h>
import "C"

import (
	"encoding/binary"
	"fmt"
	"math"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"unsafe"

	"rdmastor/verbs"
)

// sockaddr holds a sockaddr_in, sockaddr_in6 or sockaddr_ib (rdma/ib.h).
type sockaddr [C.sizeof_struct_sockaddr_storage]byte

const familyIB = 27 // AF_IB

func toSockaddr(addr verbs.Addr) (*C.struct_sockaddr, error) {
	storage := new(C.struct_sockaddr_storage)
	err := (*sockaddr)(unsafe.Pointer(storage)).encode(addr)
	return (*C.struct_sockaddr)(unsafe.Pointer(storage)), err
}

func fromSockaddr(sa *C.struct_sockaddr) verbs.Addr {
	return (*sockaddr)(unsafe.Pointer(sa)).decode()
}

func (sa *sockaddr) encode(addr verbs.Addr) error {
	be, native := binary.BigEndian, binary.NativeEndian
	switch ip := addr.IP.Addr().Unmap(); {
	case ip.Is4():
		native.PutUint16(sa[0:], syscall.AF_INET)
		be.PutUint16(sa[2:], addr.IP.Port())
		copy(sa[4:], ip.AsSlice())
	case ip.Is6():
		scope, err := scopeID(ip.Zone())
		if err != nil {
			return err
		}
		native.PutUint16(sa[0:], syscall.AF_INET6)
		be.PutUint16(sa[2:], addr.IP.Port())
		copy(sa[8:], ip.AsSlice())
		native.PutUint32(sa[24:], scope)
	default:
		pkey := addr.IB.PKey
		if pkey == 0 {
			pkey = 0xffff // zero is invalid; this is the default partition
		}
		native.PutUint16(sa[0:], familyIB)
		be.PutUint16(sa[2:], pkey)
		copy(sa[8:], addr.IB.GID[:])
		be.PutUint64(sa[24:], addr.IB.ServiceID)
		be.PutUint64(sa[32:], math.MaxUint64) // every bit of the service ID counts
	}
	return nil
}

func (sa *sockaddr) decode() verbs.Addr {
	be, native := binary.BigEndian, binary.NativeEndian
	switch native.Uint16(sa[0:]) {
	case syscall.AF_INET:
		return verbs.Addr{IP: netip.AddrPortFrom(netip.AddrFrom4([4]byte(sa[4:])), be.Uint16(sa[2:]))}
	case syscall.AF_INET6:
		ip := netip.AddrFrom16([16]byte(sa[8:])).Unmap()
		if ip.IsLinkLocalUnicast() {
			ip = ip.WithZone(zoneName(native.Uint32(sa[24:])))
		}
		return verbs.Addr{IP: netip.AddrPortFrom(ip, be.Uint16(sa[2:]))}
	case familyIB:
		return verbs.Addr{IB: verbs.IBAddr{PKey: be.Uint16(sa[2:]), GID: [16]byte(sa[8:]), ServiceID: be.Uint64(sa[24:])}}
	}
	return verbs.Addr{}
}

func scopeID(zone string) (uint32, error) {
	if zone == "" {
		return 0, nil
	}
	if index, err := strconv.ParseUint(zone, 10, 32); err == nil {
		return uint32(index), nil
	}
	link, err := net.InterfaceByName(zone)
	if err != nil {
		return 0, fmt.Errorf("zone %q: %w", zone, err)
	}
	return uint32(link.Index), nil
}

func zoneName(scope uint32) string {
	if scope == 0 {
		return ""
	}
	if link, err := net.InterfaceByIndex(int(scope)); err == nil {
		return link.Name
	}
	return strconv.FormatUint(uint64(scope), 10)
}

// portSpace is the one in which addr can be bound. A service ID carries its own.
func portSpace(addr verbs.Addr) C.enum_rdma_port_space {
	if addr.IP.IsValid() || addr.IB.ServiceID>>16 == C.RDMA_PS_TCP {
		return C.RDMA_PS_TCP
	}
	return C.RDMA_PS_IB
}

// anyPort leaves the choice of port to the kernel.
func anyPort(addr verbs.Addr) verbs.Addr {
	if addr.IP.IsValid() {
		return verbs.Addr{IP: netip.AddrPortFrom(addr.IP.Addr(), 0)}
	}
	addr.IB.ServiceID &^= 0xffff
	return addr
}

func isLoopback(addr verbs.Addr) bool {
	if addr.IP.IsValid() {
		return addr.IP.Addr().IsLoopback()
	}
	return addr.IB.GID == netip.IPv6Loopback().As16()
}
