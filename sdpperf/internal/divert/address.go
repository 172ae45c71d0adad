package divert

import (
	"encoding/binary"
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"rdmastor/sdpperf/internal/seccomp"
	"rdmastor/verbs"
)

const (
	// shortInet6 is a struct sockaddr_in6 without its scope, which Linux accepts.
	shortInet6 = 24
	// maxAddress is the size of struct sockaddr_storage.
	maxAddress = 128
)

var loopback4 = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// readAddress returns connect's address, or false if it is not one of the socket's family.
func readAddress(call seccomp.Call, family int) (netip.AddrPort, bool) {
	length := int32(call.Args[2])
	if length < unix.SizeofSockaddrInet4 || length > maxAddress {
		return netip.AddrPort{}, false
	}
	b := make([]byte, length)
	if call.Read(call.Args[1], b) != nil || int(binary.NativeEndian.Uint16(b)) != family {
		return netip.AddrPort{}, false
	}
	port := binary.BigEndian.Uint16(b[2:])
	if family == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(b[4:])), port), true
	}
	if length < shortInet6 {
		return netip.AddrPort{}, false
	}
	var scope uint32
	if length >= unix.SizeofSockaddrInet6 {
		scope = binary.NativeEndian.Uint32(b[24:])
	}
	return netip.AddrPortFrom(scoped([16]byte(b[8:]), scope), port), true
}

// writeAddress fills the second and third arguments of accept, getsockname or getpeername.
func writeAddress(call seccomp.Call, family int, addr netip.AddrPort) error {
	b := binary.NativeEndian.AppendUint16(nil, uint16(family))
	b = binary.BigEndian.AppendUint16(b, addr.Port())
	if ip := addr.Addr().As16(); family == unix.AF_INET {
		b = append(append(b, ip[12:]...), make([]byte, 8)...)
	} else {
		b = binary.NativeEndian.AppendUint32(append(append(b, make([]byte, 4)...), ip[:]...), scopeOf(addr.Addr()))
	}
	return writeSized(call, call.Args[1], call.Args[2], b)
}

// writeSized cuts value to the room that the caller has stated at lengthAt, and puts its whole length there.
func writeSized(call seccomp.Call, valueAt, lengthAt uint64, value []byte) error {
	length := make([]byte, 4)
	if err := call.Read(lengthAt, length); err != nil {
		return err
	}
	room := int(int32(binary.NativeEndian.Uint32(length)))
	if room < 0 {
		return unix.EINVAL
	}
	if err := call.Write(valueAt, value[:min(room, len(value))]); err != nil {
		return err
	}
	binary.NativeEndian.PutUint32(length, uint32(len(value)))
	return call.Write(lengthAt, length)
}

func scoped(bytes [16]byte, scope uint32) netip.Addr {
	ip := netip.AddrFrom16(bytes).Unmap()
	if scope != 0 && ip.IsLinkLocalUnicast() {
		return ip.WithZone(strconv.Itoa(int(scope)))
	}
	return ip
}

func scopeOf(ip netip.Addr) uint32 {
	index, err := strconv.Atoi(ip.Zone())
	if err != nil && ip.Zone() != "" {
		if device, err := net.InterfaceByName(ip.Zone()); err == nil {
			index = device.Index
		}
	}
	return uint32(index)
}

func sockaddr(family int, addr netip.AddrPort) unix.Sockaddr {
	if family == unix.AF_INET {
		return &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	return &unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port()), ZoneId: scopeOf(addr.Addr())}
}

// ends returns the addresses of a TCP or SDP connection.
func ends(conn net.Conn) (local, remote netip.AddrPort) {
	plain := func(addr net.Addr) netip.AddrPort {
		rdma, _ := addr.(verbs.Addr)
		ip := rdma.IP
		if tcp, ok := addr.(*net.TCPAddr); ok {
			ip = tcp.AddrPort()
		}
		return netip.AddrPortFrom(ip.Addr().Unmap(), ip.Port())
	}
	return plain(conn.LocalAddr()), plain(conn.RemoteAddr())
}
