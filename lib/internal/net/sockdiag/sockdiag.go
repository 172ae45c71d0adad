// Package sockdiag identifies the user at the other end of a local TCP
// connection, through sock_diag(7).
package sockdiag

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// ErrNoPeerSocket means that no process or kernel driver holds the other end of the connection.
var ErrNoPeerSocket = errors.New("the peer's socket is closed or is not in this network namespace")

// loopbackIndex is the interface index of lo in every network namespace.
const loopbackIndex = 1

// socketID is struct inet_diag_sockid. Ports and addresses are in network byte order.
type socketID struct {
	SourcePort, DestinationPort [2]byte
	Source, Destination         [16]byte
	Interface                   uint32
	Cookie                      [2]uint32
}

// request is a netlink header and struct inet_diag_req_v2.
type request struct {
	Header                          unix.NlMsghdr
	Family, Protocol, Extensions, _ uint8
	States                          uint32
	ID                              socketID
}

// response is struct inet_diag_msg.
type response struct {
	Family, State, Timer, Retransmits          uint8
	ID                                         socketID
	Expires, ReadQueue, WriteQueue, UID, Inode uint32
}

// LookUpPeerUID returns the owner of the socket at the other end of conn, as a
// uid of this process's user namespace.
func LookUpPeerUID(conn *net.TCPConn) (uint32, error) {
	peer, err := querySocket(conn.RemoteAddr().(*net.TCPAddr).AddrPort(), conn.LocalAddr().(*net.TCPAddr).AddrPort())
	if err != nil {
		return 0, err
	}
	// The kernel falls back to a listener on the peer's port if no connection matches.
	// A closed socket has inode 0, and may report uid 0 whoever owned it.
	connectedStates := []uint8{unix.BPF_TCP_ESTABLISHED, unix.BPF_TCP_FIN_WAIT1, unix.BPF_TCP_FIN_WAIT2}
	if peer.Inode == 0 || !slices.Contains(connectedStates, peer.State) {
		return 0, ErrNoPeerSocket
	}
	// After a reset, another user's connection may have the same addresses and ports.
	// This check must follow the query.
	if err := checkConnected(conn); err != nil {
		return 0, fmt.Errorf("%w: %w", ErrNoPeerSocket, err)
	}
	if err := checkUIDMapped(peer.UID); err != nil {
		return 0, err
	}
	return peer.UID, nil
}

func checkConnected(conn *net.TCPConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { _, err = unix.Getpeername(int(fd)) })
	return errors.Join(controlErr, err)
}

// newRequest asks for one socket. A dump request would filter by port alone.
func newRequest(source, destination netip.AddrPort) request {
	r := request{
		Header: unix.NlMsghdr{Len: uint32(binary.Size(request{})), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST},
		Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP,
		// The interface matches both an unbound socket and one that is bound to lo. This cookie matches any.
		ID: socketID{Interface: loopbackIndex, Cookie: [2]uint32{^uint32(0), ^uint32(0)}},
	}
	if source.Addr().Unmap().Is4() {
		r.Family = unix.AF_INET
	}
	binary.BigEndian.PutUint16(r.ID.SourcePort[:], source.Port())
	binary.BigEndian.PutUint16(r.ID.DestinationPort[:], destination.Port())
	copy(r.ID.Source[:], source.Addr().Unmap().AsSlice())
	copy(r.ID.Destination[:], destination.Addr().Unmap().AsSlice())
	return r
}

// querySocket describes the TCP socket whose own address is source.
func querySocket(source, destination netip.AddrPort) (response, error) {
	var socket response
	message, err := exchangeMessage(newRequest(source, destination))
	switch {
	case errors.Is(err, unix.ENOENT):
		return socket, fmt.Errorf("%w, or the kernel lacks the module tcp_diag", ErrNoPeerSocket)
	case err == nil:
		_, err = binary.Decode(message, binary.NativeEndian, &socket)
	}
	if err != nil {
		return socket, fmt.Errorf("querying sock_diag over AF_NETLINK: %w", err)
	}
	return socket, nil
}

// exchangeMessage returns the payload of the kernel's reply to r.
func exchangeMessage(r request) ([]byte, error) {
	encoded, err := binary.Append(nil, binary.NativeEndian, r)
	if err != nil {
		return nil, err
	}
	// The kernel queues its reply during the write, so the read need not block.
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	if _, err := unix.Write(fd, encoded); err != nil {
		return nil, err
	}
	buffer := make([]byte, 4096)
	length, sender, err := unix.Recvfrom(fd, buffer, 0)
	if err != nil {
		return nil, err
	}
	if address, ok := sender.(*unix.SockaddrNetlink); !ok || address.Pid != 0 {
		return nil, errors.New("the reply is not from the kernel")
	}
	messages, err := syscall.ParseNetlinkMessage(buffer[:length])
	switch {
	case err != nil:
		return nil, err
	case len(messages) != 1:
		return nil, fmt.Errorf("the reply has %d messages, expected 1", len(messages))
	case messages[0].Header.Type == unix.NLMSG_ERROR:
		return nil, unix.Errno(-int32(binary.NativeEndian.Uint32(messages[0].Data)))
	}
	return messages[0].Data, nil
}
