package divert

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"rdmastor/sdpperf/internal/rules"
	"rdmastor/sdpperf/internal/seccomp"
)

// Only the kernel's TCP can enforce a [seccomp.Restriction], so a socket that has one never uses SDP.
// The supervisor detects a restriction in two ways. It intercepts setsockopt, since some options cannot
// be read back. It also inspects the socket, which may have come from a process without the filter.

// setsockopt handles a call that sets or removes a restriction.
func (s *supervisor) setsockopt(call seccomp.Call, sock socket) error {
	restriction := call.Restriction()
	var cause error
	if restriction.IsEnabledBy(call) {
		cause = fmt.Errorf("the program set %s, which SDP cannot enforce", restriction.Symbol)
	}
	s.listening.Lock()
	defer s.listening.Unlock()
	known, _ := s.sockets.find(sock)
	var err error
	switch l := known.listener; {
	case l != nil && l.use == rules.Both:
		return s.restrictListener(call, l, cause)
	case cause == nil:
	case l != nil:
		err = fmt.Errorf("the rule for %v is sdp: %w", l.addr, unix.EOPNOTSUPP)
	default:
		if sock.idle() && known.local.IsValid() { // its connection has ended
			s.sockets.remove(sock)
		}
		err = s.sockets.markRestricted(sock, cause)
	}
	if err != nil {
		s.log.Warn("cannot apply a socket option", "program", call.Program(), "option", restriction.Symbol, "cause", err)
		return err
	}
	return errUntouched
}

// restrictListener applies the call to the socket that listens for the program. Unless cause is nil, it also stops SDP.
// The program's own socket cannot take over: Linux may refuse listen on a socket that has been connected.
func (s *supervisor) restrictListener(call seccomp.Call, l *listener, cause error) error {
	raw, err := l.tcp.SyscallConn()
	if err != nil {
		return err
	}
	if controlErr := raw.Control(func(fd uintptr) { err = call.RepeatSetsockopt(int(fd)) }); controlErr != nil {
		return errUntouched // the program has shut the listener down
	}
	if err == nil && cause != nil && l.port.StopSDP() {
		s.report(l.program, "listen on %v: TCP, because %v", l.addr, cause)
	}
	return err
}

// checkDivertible returns the restriction that keeps an idle socket on TCP.
func (s *supervisor) checkDivertible(sock socket) error {
	if known, _ := s.sockets.find(sock); known.restriction != nil {
		return known.restriction
	}
	reference, err := newSocket(sock.family())
	if err != nil {
		return err
	}
	defer reference.close()
	return sock.readRestrictions().checkEqual(reference.readRestrictions())
}

// checkListener closes a listener whose socket got a restriction from a call that the supervisor
// did not handle, such as an untraceable process's. The option's value cannot be copied then.
func (s *supervisor) checkListener(l *listener, sock socket) error {
	state := sock.readRestrictions()
	state.ttl = l.restrictions.ttl // the default follows a sysctl and the route
	cause := state.checkEqual(l.restrictions)
	if cause == nil {
		return nil
	}
	s.log.Warn("closed a listener whose restriction cannot be enforced; give it the rule tcp", "program", l.program, "address", l.addr.String(), "cause", cause)
	l.close()
	return unix.EINVAL
}

// hasOtherOwner reports that a firewall would attribute the socket and the supervisor's sockets to different users or groups.
func (s socket) hasOtherOwner() bool {
	var info unix.Stat_t
	return unix.Fstat(int(s), &info) != nil || int(info.Uid) != unix.Geteuid() || int(info.Gid) != unix.Getegid()
}

// A restrictionState holds the restrictions that can be read from a socket.
type restrictionState struct {
	deviceIndex, mark, dontRoute int
	ttl, minTTL                  [2]int // IPv4 and IPv6
	// optionBytes is the kernel memory of the socket's options, which include filters, TCP MD5 keys and TCP-AO keys.
	optionBytes uint32
}

func (s socket) readRestrictions() restrictionState {
	return restrictionState{
		deviceIndex: s.get(device),
		mark:        s.get(option{unix.SOL_SOCKET, unix.SO_MARK}),
		dontRoute:   s.get(option{unix.SOL_SOCKET, unix.SO_DONTROUTE}),
		ttl:         [2]int{s.get(option{unix.IPPROTO_IP, unix.IP_TTL}), s.get(option{unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS})},
		minTTL:      [2]int{s.get(option{unix.IPPROTO_IP, unix.IP_MINTTL}), s.get(option{unix.IPPROTO_IPV6, unix.IPV6_MINHOPCOUNT})},
		optionBytes: s.getOptionBytes(),
	}
}

// checkEqual names a restriction that r has and the unrestricted reference lacks.
func (r restrictionState) checkEqual(reference restrictionState) error {
	switch {
	case r.deviceIndex != reference.deviceIndex:
		return errors.New("the socket is bound to a device, or to a link-local address")
	case r.mark != reference.mark, r.dontRoute != reference.dontRoute:
		return errors.New("the socket has SO_MARK or SO_DONTROUTE")
	case r.ttl != reference.ttl, r.ttl[0] == gateTTL, r.ttl[1] == gateTTL:
		return errors.New("the socket has a TTL of its own, or a TTL of 255")
	case r.minTTL != reference.minTTL:
		return errors.New("the socket demands a minimum TTL")
	case r.optionBytes > reference.optionBytes:
		return errors.New("the socket has a filter, TCP MD5 keys, TCP-AO keys or IP options")
	}
	return nil
}

func (s socket) getOptionBytes() uint32 {
	var memory [unix.SK_MEMINFO_VARS]uint32
	length := uint32(unsafe.Sizeof(memory))
	// This cannot fail on an open socket. x/sys has no wrapper for SO_MEMINFO.
	_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(s), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&memory)), uintptr(unsafe.Pointer(&length)), 0)
	return memory[unix.SK_MEMINFO_OPTMEM]
}
