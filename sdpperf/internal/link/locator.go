package link

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"rdmastor/internal/net/rdma"
)

// A client that may fall back to TCP first asks, by UDP, whether a port has SDP. Just
// trying would cost a plain server a connection, and put an iWARP request in its input.
//
// A question is locatorMagic, the port and a zero. The answer has offers in place of the zero.
const (
	locatorMagic = "SDP?"
	locatorTries = 2
	locatorWait  = 250 * time.Millisecond

	offersSoftware = 1 << 0
	offersAdapters = 1 << 2 // subject to a port check; bit 1 is reserved
)

// ErrUnanswered means that a host said neither yes nor no.
var ErrUnanswered = errors.New("no answer")

// locatorAddr is above Linux's ephemeral ports, and so leaves programs their own UDP ports.
func locatorAddr(server netip.AddrPort) netip.AddrPort {
	port := server.Port()
	if port >= 0xf000 { // a server may want the same number for UDP as for TCP
		port ^= 0x800
	}
	return netip.AddrPortFrom(server.Addr(), 0xf000|port)
}

func locatorPrefix(port uint16) []byte {
	return binary.BigEndian.AppendUint16([]byte(locatorMagic), port)
}

// Locate asks whether a [SharedListener] is at server, and narrows mode to what that offers.
// Any user can send the answer, so it permits adapters only after a port check.
func Locate(ctx context.Context, server netip.AddrPort, mode rdma.Mode) (rdma.Mode, error) {
	offers, err := askLocator(ctx, server)
	if err != nil {
		return mode, err
	}
	if offers&offersAdapters != 0 && mode != rdma.IWARP {
		switch ownsAdapterPort, err := checkPort(ctx, server); {
		case err != nil:
			return mode, err
		case ownsAdapterPort:
			return mode, nil
		}
	}
	if offers&offersSoftware != 0 && mode != rdma.Verbs { // which connects to the TCP port
		return rdma.IWARP, nil
	}
	return mode, fmt.Errorf("the server offers no SDP that --rdma %s can use", mode)
}

func askLocator(ctx context.Context, server netip.AddrPort) (offers byte, err error) {
	locator := locatorAddr(server)
	udp, err := new(net.Dialer).DialContext(ctx, "udp", locator.String())
	if err != nil {
		return 0, err
	}
	defer udp.Close()
	prefix, answer := locatorPrefix(server.Port()), make([]byte, 64)
	for range locatorTries {
		_ = udp.SetDeadline(time.Now().Add(locatorWait)) // fails only on a closed socket
		n, err := udp.Write(append(prefix, 0))
		if err == nil {
			n, err = udp.Read(answer)
		}
		if errors.Is(err, os.ErrDeadlineExceeded) {
			continue
		}
		if err != nil || n <= len(prefix) || !bytes.HasPrefix(answer, prefix) || answer[len(prefix)] == 0 {
			return 0, errors.New("the server offers no SDP")
		}
		return answer[len(prefix)], nil
	}
	return 0, fmt.Errorf("%w from UDP port %d", ErrUnanswered, locator.Port())
}

// answerLocator serves until udp is closed. It never answers an answer, so two cannot loop.
func answerLocator(udp *net.UDPConn, port uint16, offers byte) {
	prefix, question, destination := locatorPrefix(port), make([]byte, 64), make([]byte, 128)
	for {
		n, destinationLength, _, client, err := udp.ReadMsgUDPAddrPort(question, destination)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil || n != len(prefix)+1 || !bytes.HasPrefix(question, []byte(locatorMagic)) || question[n-1] != 0 {
			continue
		}
		if question[n-1] = offers; !bytes.HasPrefix(question, prefix) { // for another port with the same low bits
			n--
		}
		// The packet information makes the answer come from the address that was asked.
		_, _, _ = udp.WriteMsgUDPAddrPort(question[:n], destination[:destinationLength], client) // the client asks again
	}
}
