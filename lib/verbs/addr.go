package verbs

import (
	"fmt"
	"net/netip"
)

// Addr is an IP address and port or, where IP is the zero value, a native
// InfiniBand (AF_IB) address. It is a net.Addr.
type Addr struct {
	IP netip.AddrPort
	IB IBAddr
}

// IBAddr names a service on an InfiniBand port. A zero GID means every port.
type IBAddr struct {
	GID       [16]byte
	PKey      uint16
	ServiceID uint64
}

// Network is "rdma" for an IP address and "ib" otherwise.
func (a Addr) Network() string {
	if a.IP.IsValid() {
		return "rdma"
	}
	return "ib"
}

func (a Addr) String() string {
	if a.IP.IsValid() {
		return a.IP.String()
	}
	return fmt.Sprintf("[%s]:0x%016x", netip.AddrFrom16(a.IB.GID), a.IB.ServiceID)
}
