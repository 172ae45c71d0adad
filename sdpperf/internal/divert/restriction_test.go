package divert

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"strconv"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// rejectionMilliseconds is how long a rejected client is given to reach a listener. A silent client takes 200 ms.
	rejectionMilliseconds = 400
	// socketVariable is the number of an inherited descriptor.
	socketVariable = "DIVERT_TEST_SOCKET"
)

func setMD5Key(s *testSocket, peer netip.Addr) error {
	key := unix.TCPMD5Sig{Keylen: 3, Key: [unix.TCP_MD5SIG_MAXKEYLEN]uint8{'k', 'e', 'y'}}
	key.Addr.Family = unix.AF_INET
	copy(key.Addr.Data[2:], peer.AsSlice())
	return unix.SetsockoptTCPMD5Sig(s.fd(), unix.IPPROTO_TCP, unix.TCP_MD5SIG, &key)
}

// attachAddressFilter drops packets from peer, and passes those of the loopback connection to the supervisor.
func attachAddressFilter(s *testSocket, peer netip.Addr) error {
	const networkHeader, sourceOffset = 0xfff00000, 12 // SKF_NET_OFF
	code := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: networkHeader + sourceOffset},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: binary.BigEndian.Uint32(peer.AsSlice()), Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K},
		{Code: unix.BPF_RET | unix.BPF_K, K: 1 << 20},
	}
	return unix.SetsockoptSockFprog(s.fd(), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(code)), Filter: &code[0]})
}

// getRestrictionSetters returns functions that each make a socket unreachable for peer.
func getRestrictionSetters() map[string]func(s *testSocket, peer netip.Addr) error {
	return map[string]func(*testSocket, netip.Addr) error{
		"filter": attachAddressFilter,
		"MD5":    setMD5Key,
		"device": func(s *testSocket, _ netip.Addr) error {
			const absentIndex = 1 << 30
			return unix.SetsockoptInt(s.fd(), unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, absentIndex)
		},
		"minimum TTL": func(s *testSocket, _ netip.Addr) error {
			return unix.SetsockoptInt(s.fd(), unix.IPPROTO_IP, unix.IP_MINTTL, 200)
		},
	}
}

func skipIfUnsupported(t *testing.T, err error) {
	t.Helper()
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOPROTOOPT) {
		t.Skipf("this kernel or user cannot set the option: %v", err)
	}
	check(t, err)
}

// excludedIP is not an address of the loopback connections to the supervisor, so a restriction on it leaves those working.
var excludedIP = netip.MustParseAddr("127.0.0.9")

func openExcludedClient(t *testing.T) *testSocket {
	t.Helper()
	client := open(t, unix.AF_INET, unix.SOCK_NONBLOCK)
	check(t, client.bind(netip.AddrPortFrom(excludedIP, 0)))
	return client
}

// expectUnreachable connects client, and fails if the listener gets the connection.
func expectUnreachable(t *testing.T, listener, client *testSocket) {
	t.Helper()
	_ = client.connect(listener.local()) // it may fail at once, or never complete
	if listener.poll(unix.POLLIN, rejectionMilliseconds)&unix.POLLIN == 0 {
		return
	}
	if fd, _, err := unix.Accept(listener.fd()); err == nil {
		socket(fd).close()
		t.Error("the connection bypassed the restriction")
	}
}

func TestRestrictionIsEnforced(t *testing.T) {
	if !supervised() {
		wantLog(t, underSupervisor(t, "", "^"+t.Name()+"$"), "TCP, because the program set SO_BINDTOIFINDEX")
	}
	for name, setRestriction := range getRestrictionSetters() {
		t.Run(name+" before listen", func(t *testing.T) {
			l := bound(t, unix.SOCK_NONBLOCK)
			skipIfUnsupported(t, setRestriction(l, excludedIP))
			check(t, unix.Listen(l.fd(), 1))
			expectUnreachable(t, l, openExcludedClient(t))
		})
		t.Run(name+" after listen", func(t *testing.T) {
			l := listening(t, unix.SOCK_NONBLOCK)
			skipIfUnsupported(t, setRestriction(l, excludedIP))
			expectUnreachable(t, l, openExcludedClient(t))
		})
	}
	t.Run("MD5 on the client", func(t *testing.T) {
		client := open(t, unix.AF_INET, unix.SOCK_NONBLOCK)
		skipIfUnsupported(t, setMD5Key(client, serverIP))
		expectUnreachable(t, listening(t, unix.SOCK_NONBLOCK), client)
	})
}

func TestRestrictedListenerStillServes(t *testing.T) {
	if !supervised() {
		wantLog(t, underSupervisor(t, "", "^"+t.Name()+"$"), "TCP, because the program set SO_BINDTODEVICE",
			"TCP, because the server offers no SDP")
	}
	l := listening(t, 0)
	queuedClient := dialled(t, l.local())
	l.poll(unix.POLLIN, patience)
	check(t, unix.BindToDevice(l.fd(), "lo"))
	server, _ := l.accept(0)
	server.send("queued")
	queuedClient.expect("queued")

	skipIfUnsupported(t, setMD5Key(l, loopback4))
	keyedClient := open(t, unix.AF_INET, 0)
	check(t, errors.Join(setMD5Key(keyedClient, serverIP), keyedClient.connect(l.local())))
	server, _ = l.accept(0)
	server.send("keyed")
	keyedClient.expect("keyed")

	l = listening(t, 0)
	wantError(t, "setsockopt with an unknown device", unix.BindToDevice(l.fd(), "no-such-device"), unix.ENODEV)
	skipIfUnsupported(t, attachAddressFilter(l, loopback4))
	check(t, unix.SetsockoptInt(l.fd(), unix.SOL_SOCKET, unix.SO_DETACH_FILTER, 0))
	dialled(t, l.local())
	l.accept(0)
}

func TestRestrictionFailsWhereTCPIsImpossible(t *testing.T) {
	if !supervised() {
		log := underSupervisor(t, "use sdp server * *:*\n"+onlySDP, "^"+t.Name()+"$")
		wantLog(t, log, "cannot listen for SDP", "is sdp", "already carries this connection", "failed: the program set SO_BINDTODEVICE")
		return
	}
	l := bound(t, 0)
	check(t, unix.BindToDevice(l.fd(), "lo"))
	wantError(t, "listen", unix.Listen(l.fd(), 1), unix.EOPNOTSUPP)

	l = listening(t, 0)
	wantError(t, "setsockopt on a listener", unix.BindToDevice(l.fd(), "lo"), unix.EOPNOTSUPP)
	check(t, unix.SetsockoptInt(l.fd(), unix.IPPROTO_IP, unix.IP_MINTTL, 0)) // 0 is no restriction
	const tcpAOAddKey = 38
	for _, o := range []option{
		{unix.IPPROTO_TCP, tcpAOAddKey}, {unix.IPPROTO_TCP, unix.TCP_MD5SIG_EXT}, {unix.SOL_SOCKET, unix.SO_ATTACH_BPF}, {unix.IPPROTO_IP, unix.IP_XFRM_POLICY},
	} {
		wantError(t, "setsockopt "+strconv.Itoa(o.name), unix.SetsockoptInt(l.fd(), o.level, o.name, 1), unix.EOPNOTSUPP)
	}
	wantError(t, "setsockopt on a connection", setMD5Key(dialled(t, l.local()), serverIP), unix.EOPNOTSUPP)

	client := open(t, unix.AF_INET, 0)
	check(t, unix.BindToDevice(client.fd(), "lo"))
	wantError(t, "connect", client.connect(l.local()), unix.ECONNREFUSED)
}

// In this test the filter does not see setsockopt, because a process outside the supervisor calls it.
func TestRestrictionFromAnotherProcess(t *testing.T) {
	if supervised() {
		fd, err := strconv.Atoi(os.Getenv(socketVariable))
		l := own(t, fd, err)
		check(t, unix.Listen(l.fd(), 1))
		for start := time.Now(); l.getOptionBytes() == 0; time.Sleep(time.Millisecond) {
			if time.Since(start) > time.Minute {
				t.Fatal("the parent set no restriction")
			}
		}
		expectUnreachable(t, l, openExcludedClient(t))
		return
	}
	for _, afterListen := range []bool{false, true} {
		l := open(t, unix.AF_INET, unix.SOCK_NONBLOCK)
		skipIfUnsupported(t, setMD5Key(open(t, unix.AF_INET, 0), loopback4))
		check(t, l.bind(netip.AddrPortFrom(serverIP, 0)))
		result := make(chan error, 1)
		setRestriction := func() { result <- setMD5Key(l, excludedIP) }
		if afterListen {
			go func() {
				for l.idle() && t.Context().Err() == nil {
					time.Sleep(time.Millisecond)
				}
				time.Sleep(100 * time.Millisecond) // for listen to return
				setRestriction()
			}()
		} else {
			setRestriction()
		}
		inherited, err := unix.Dup(l.fd())
		own(t, inherited, err)
		wantLog(t, underSupervisor(t, "", "^"+t.Name()+"$", socketVariable+"="+strconv.Itoa(inherited)), "the socket has a filter, TCP MD5 keys")
		check(t, <-result)
	}
}

func TestClientOfAnotherUserStaysOnTCP(t *testing.T) {
	const nobody = 65534
	client := open(t, unix.AF_INET, 0)
	if err := unix.Fchown(client.fd(), nobody, -1); err != nil || os.Geteuid() == nobody {
		t.Skipf("cannot give a socket to another user: %v", err)
	}
	if !supervised() {
		wantLog(t, underSupervisor(t, "", "^"+t.Name()+"$"), "TCP, because the socket's user or group")
		return
	}
	check(t, client.connect(listening(t, 0).local()))
}

func TestBPFProgramAfterListenIsEnforced(t *testing.T) {
	// The instructions are "r0 = 0" and "exit", which drop every packet.
	instructions, license := [2]uint64{0xb7, 0x95}, [1]byte{}
	attributes := struct {
		programType, instructionCount uint32
		instructions                  *[2]uint64
		license                       *[1]byte
	}{unix.BPF_PROG_TYPE_SOCKET_FILTER, uint32(len(instructions)), &instructions, &license}
	fd, _, errno := unix.Syscall(unix.SYS_BPF, unix.BPF_PROG_LOAD, uintptr(unsafe.Pointer(&attributes)), unsafe.Sizeof(attributes))
	if errno != 0 {
		t.Skipf("cannot load a BPF program: %v", errno)
	}
	program := own(t, int(fd), nil)
	if !supervised() {
		wantLog(t, underSupervisor(t, "", "^"+t.Name()+"$"), "TCP, because the program set SO_ATTACH_BPF")
		return
	}
	l := listening(t, unix.SOCK_NONBLOCK)
	check(t, unix.SetsockoptInt(l.fd(), unix.SOL_SOCKET, unix.SO_ATTACH_BPF, program.fd()))
	expectUnreachable(t, l, open(t, unix.AF_INET, unix.SOCK_NONBLOCK))
}
