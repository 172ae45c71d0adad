package control

import (
	"encoding/binary"
	"io"
	"net"
	"slices"
	"time"

	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/netlink"
)

// open-iscsi's protocol is a C struct each way, in the host's byte order. A request
// has a command, a payload length, a session id and a node record. Only the record,
// which only a login uses, differs between releases.
const (
	stockLogin      = 1
	stockLogout     = 2
	stockStats      = 7
	stockName       = 8
	stockAlias      = 9
	stockConfigFile = 10
	stockStop       = 11
	stockState      = 13

	stockSIDOffset  = 8
	minStockRequest = 16080
	// maxStockRequest leaves room for the records of later releases.
	maxStockRequest = 32 << 10

	// A reply has the command, a status, and a union.
	stockReplySize = 2464
	stockUnionSize = stockReplySize - 8
	// stockStatsOffset is where the union has the statistics: after the kernel's event.
	stockStatsOffset = 56
	maxStockText     = 255
)

// serveStock answers open-iscsi's iscsiadm, whose request began with preamble.
func (s *Server) serveStock(conn *net.UnixConn, preamble [preambleSize]byte) {
	// Nothing marks the end of a request. It is sent in one write, so it arrives whole.
	request := append(preamble[:], make([]byte, maxStockRequest)...)
	n, _ := io.ReadAtLeast(conn, request[preambleSize:], minStockRequest-preambleSize) // What is short is refused next.
	union, err := s.performStock(request[:preambleSize+n])
	if code := exit.CodeOf(err); code == exit.BadRequest || code == exit.Invalid { // The protocol cannot carry a cause.
		s.Log.Warn("refused a request in open-iscsi's protocol", "cause", err)
	}
	sendStock(conn, preamble, exit.CodeOf(err), union)
}

func sendStock(conn *net.UnixConn, preamble [preambleSize]byte, code exit.Code, union []byte) {
	answer := make([]byte, stockReplySize)
	copy(answer, preamble[:4])
	binary.NativeEndian.PutUint32(answer[4:], uint32(code))
	copy(answer[stockReplySize-stockUnionSize:], union)
	_ = conn.SetWriteDeadline(time.Now().Add(patience))
	_, _ = conn.Write(answer) // A caller that does not wait has gone.
}

func (s *Server) performStock(request []byte) (union []byte, err error) {
	if len(request) < minStockRequest || len(request) > maxStockRequest || int32At(request, 4) != 0 {
		return nil, exit.Errorf(exit.BadRequest, "its %d bytes are no request of open-iscsi 2.0.874 or later", len(request))
	}
	switch command, sid := int32At(request, 0), int32At(request, stockSIDOffset); command {
	case stockLogin:
		node, options, err := parseStockLogin(request)
		if err == nil {
			_, err = s.Daemon.Login(node, options)
		}
		return nil, err
	case stockLogout:
		return nil, s.Daemon.Logout(sid)
	case stockStats:
		counters, err := s.Daemon.Stats(sid)
		return netlink.AppendCounters(make([]byte, stockStatsOffset), counters), err
	case stockName:
		return stockText(s.Daemon.Identity().Name)
	case stockAlias:
		return stockText(s.Daemon.Identity().Alias)
	case stockConfigFile:
		return stockText(s.Daemon.Identity().ConfigFile)
	case stockStop:
		s.Stop()
		return nil, nil
	case stockState:
		state, err := s.Daemon.State(sid)
		stage := slices.Index([]string{"NO CHANGE", "CLEANUP", "REOPEN", "REDIRECT"}, state.Session)
		connection := slices.Index([]string{"FREE", "TRANSPORT WAIT", "IN LOGIN", "LOGGED IN", "IN LOGOUT"}, state.Connection)
		return binary.NativeEndian.AppendUint32(binary.NativeEndian.AppendUint32(nil, uint32(stage)), uint32(connection)), err
	default:
		return nil, exit.Errorf(exit.BadRequest, "the command %d is not supported", command)
	}
}

func stockText(text string) ([]byte, error) {
	if len(text) > maxStockText {
		return nil, exit.Errorf(exit.Invalid, "%q is longer than the %d bytes that open-iscsi takes", text, maxStockText)
	}
	return []byte(text), nil
}

func int32At(b []byte, offset int) int { return int(int32(binary.NativeEndian.Uint32(b[offset:]))) }
