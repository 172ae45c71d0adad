package seccomp

import (
	"bytes"
	"encoding/binary"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/tcp.h; x/sys lacks them.
const (
	tcpAOAddKey = 38
	tcpAODelKey = 39
	tcpAOInfo   = 40
)

// maxOptionLength exceeds the value of every restriction. Linux limits an IPsec policy to a page.
const maxOptionLength = 64 << 10

// A valueKind says which values of an option enable a restriction.
type valueKind int

const (
	anyValue valueKind = iota
	nonzeroInt
	nonemptyString
	noValue // the option removes or locks a restriction
)

// A Restriction is a socket option that limits a socket's peers or its route to them.
type Restriction struct {
	// Symbol is the option's name in C.
	Symbol      string
	level, name uint32
	enabledBy   valueKind
}

// getRestrictions returns the options for which the filter reports setsockopt.
func getRestrictions() []Restriction {
	return []Restriction{
		{"SO_ATTACH_FILTER", unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, anyValue},
		{"SO_ATTACH_BPF", unix.SOL_SOCKET, unix.SO_ATTACH_BPF, anyValue},
		{"SO_DETACH_FILTER", unix.SOL_SOCKET, unix.SO_DETACH_FILTER, noValue},
		{"SO_LOCK_FILTER", unix.SOL_SOCKET, unix.SO_LOCK_FILTER, noValue},
		{"SO_BINDTODEVICE", unix.SOL_SOCKET, unix.SO_BINDTODEVICE, nonemptyString},
		{"SO_BINDTOIFINDEX", unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, nonzeroInt},
		{"SO_DONTROUTE", unix.SOL_SOCKET, unix.SO_DONTROUTE, nonzeroInt},
		{"SO_MARK", unix.SOL_SOCKET, unix.SO_MARK, nonzeroInt},
		{"TCP_MD5SIG", unix.IPPROTO_TCP, unix.TCP_MD5SIG, anyValue},
		{"TCP_MD5SIG_EXT", unix.IPPROTO_TCP, unix.TCP_MD5SIG_EXT, anyValue},
		{"TCP_AO_ADD_KEY", unix.IPPROTO_TCP, tcpAOAddKey, anyValue},
		{"TCP_AO_DEL_KEY", unix.IPPROTO_TCP, tcpAODelKey, noValue},
		{"TCP_AO_INFO", unix.IPPROTO_TCP, tcpAOInfo, anyValue},
		{"IP_TTL", unix.IPPROTO_IP, unix.IP_TTL, anyValue},
		{"IP_MINTTL", unix.IPPROTO_IP, unix.IP_MINTTL, nonzeroInt},
		{"IP_IPSEC_POLICY", unix.IPPROTO_IP, unix.IP_IPSEC_POLICY, anyValue},
		{"IP_XFRM_POLICY", unix.IPPROTO_IP, unix.IP_XFRM_POLICY, anyValue},
		{"IPV6_UNICAST_HOPS", unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS, anyValue},
		{"IPV6_MINHOPCOUNT", unix.IPPROTO_IPV6, unix.IPV6_MINHOPCOUNT, nonzeroInt},
		{"IPV6_IPSEC_POLICY", unix.IPPROTO_IPV6, unix.IPV6_IPSEC_POLICY, anyValue},
		{"IPV6_XFRM_POLICY", unix.IPPROTO_IPV6, unix.IPV6_XFRM_POLICY, anyValue},
	}
}

// Restriction returns the option of a setsockopt call.
func (c Call) Restriction() Restriction {
	restrictions := getRestrictions()
	return restrictions[slices.IndexFunc(restrictions, func(r Restriction) bool {
		return r.level == uint32(c.Args[1]) && r.name == uint32(c.Args[2])
	})]
}

// IsEnabledBy reports whether the value of a setsockopt call restricts the socket. An unreadable value does.
func (r Restriction) IsEnabledBy(call Call) bool {
	significantBytes := map[valueKind]uint32{nonzeroInt: 4, nonemptyString: 1}[r.enabledBy]
	if significantBytes == 0 {
		return r.enabledBy == anyValue
	}
	value := make([]byte, min(significantBytes, uint32(call.Args[4])))
	return call.Read(call.Args[3], value) != nil || len(bytes.Trim(value, "\x00")) > 0
}

// RepeatSetsockopt makes the caller's setsockopt call on this process's descriptor fd.
func (c Call) RepeatSetsockopt(fd int) error {
	level, name, length := int(int32(c.Args[1])), int(int32(c.Args[2])), uint32(c.Args[4])
	if length > maxOptionLength {
		return unix.EINVAL
	}
	value := make([]byte, length)
	if err := c.Read(c.Args[3], value); err != nil {
		return err
	}
	switch {
	case level == unix.SOL_SOCKET && name == unix.SO_ATTACH_FILTER:
		return c.attachFilter(fd, value)
	case level == unix.SOL_SOCKET && name == unix.SO_ATTACH_BPF:
		return c.attachBPF(fd, value)
	}
	return unix.SetsockoptString(fd, level, name, string(value))
}

// attachFilter takes a struct sock_fprog whose pointer is the caller's.
func (c Call) attachFilter(fd int, value []byte) error {
	if len(value) != unix.SizeofSockFprog {
		return unix.EINVAL
	}
	count := binary.NativeEndian.Uint16(value)
	if count == 0 {
		return unix.EINVAL
	}
	code, instructions := make([]byte, int(count)*unix.SizeofSockFilter), make([]unix.SockFilter, count)
	if err := c.Read(binary.NativeEndian.Uint64(value[unsafe.Offsetof(unix.SockFprog{}.Filter):]), code); err != nil {
		return err
	}
	if _, err := binary.Decode(code, binary.NativeEndian, instructions); err != nil {
		return err
	}
	return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: count, Filter: &instructions[0]})
}

// attachBPF takes one of the caller's descriptors.
func (c Call) attachBPF(fd int, value []byte) error {
	if len(value) != unix.SizeofInt {
		return unix.EINVAL
	}
	program, err := c.copyDescriptor(int32(binary.NativeEndian.Uint32(value)))
	if err != nil {
		return err
	}
	defer unix.Close(program)
	return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ATTACH_BPF, program)
}
