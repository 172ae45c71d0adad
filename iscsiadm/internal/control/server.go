package control

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
)

// A Daemon does what the [Client]'s methods of the same names ask.
// Its methods must return soon after the server's context has ended.
type Daemon interface {
	Login(node *db.Record, options LoginOptions) (sid int, err error)
	Logout(sid int) error
	State(sid int) (State, error)
	Stats(sid int) ([]Counter, error)
	Discover(discovery, iface *db.Record) ([]initiator.Target, error)
	Identity() Identity
}

// Identity is what open-iscsi's iscsiadm asks its daemon, where ours reads the files.
type Identity struct{ Name, Alias, ConfigFile string }

// A Server takes requests from root.
type Server struct {
	Daemon Daemon
	// Stop is called when a client asks the daemon to exit.
	Stop func()
	Log  *slog.Logger

	owner uint32 // root, but in tests
}

// Serve runs until ctx ends. It closes the listener and waits for requests in progress.
func (s *Server) Serve(ctx context.Context, listener *net.UnixListener) {
	var requests sync.WaitGroup
	defer requests.Wait()
	strangers := make(chan struct{}, maxStrangers)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	for {
		conn, err := listener.AcceptUnix()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			s.Log.Warn("cannot accept a request", "cause", err)
			time.Sleep(time.Second)
		case checkPeer(conn, s.owner) != nil:
			select {
			case strangers <- struct{}{}:
				requests.Go(func() { refuseUser(conn); <-strangers })
			default:
				_ = conn.Close()
			}
		default:
			requests.Go(func() { s.serve(ctx, conn) })
		}
	}
}

// Other users get a few connections for a moment each, so that they cannot tie up the daemon's memory or descriptors.
const (
	maxStrangers     = 32
	strangerPatience = 2 * time.Second
)

// refuseUser reads just enough to refuse in the caller's protocol.
func refuseUser(conn *net.UnixConn) {
	defer conn.Close()
	var preamble [preambleSize]byte
	_ = conn.SetReadDeadline(time.Now().Add(strangerPatience))
	if _, err := io.ReadFull(conn, preamble[:]); err == nil && preamble != [preambleSize]byte{} {
		sendStock(conn, preamble, exit.Access, nil)
		return
	}
	send(conn, outcome(reply{}, exit.Errorf(exit.Access, "iscsid takes requests only from root")))
}

func (s *Server) serve(ctx context.Context, conn *net.UnixConn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.CloseRead() })()
	_ = conn.SetReadDeadline(time.Now().Add(patience))
	input := io.LimitReader(conn, maxRequest)
	var preamble [preambleSize]byte
	if _, err := io.ReadFull(input, preamble[:]); err != nil {
		return
	}
	if preamble != [preambleSize]byte{} {
		s.serveStock(conn, preamble)
		return
	}
	send(conn, reply{})
	text, err := io.ReadAll(input)
	if err != nil {
		return
	}
	finished := make(chan reply, 1)
	go func() { finished <- outcome(s.perform(text)) }()
	for pulse := time.Tick(heartbeat); ; {
		select {
		case <-pulse:
			send(conn, reply{})
		case answer := <-finished:
			send(conn, answer)
			return
		}
	}
}

func (s *Server) perform(text []byte) (answer reply, err error) {
	var r request
	err = json.Unmarshal(text, &r)
	switch {
	case r.Version != version && r.Version != 0:
		err = exit.Errorf(exit.BadRequest, "iscsid speaks version %d of the control protocol, not %d", version, r.Version)
	case err != nil || r.Version == 0:
		err = exit.Errorf(exit.BadRequest, "the request is malformed, or longer than %d bytes", maxRequest)
	case r.Operation == opLogin && r.Record != nil:
		answer.SID, err = s.Daemon.Login(r.Record, r.Options)
	case r.Operation == opLogout:
		err = s.Daemon.Logout(r.SID)
	case r.Operation == opState:
		answer.State, err = s.Daemon.State(r.SID)
	case r.Operation == opStats:
		answer.Counters, err = s.Daemon.Stats(r.SID)
	case r.Operation == opDiscover && r.Record != nil && r.Iface != nil:
		answer.Targets, err = s.Daemon.Discover(r.Record, r.Iface)
	case r.Operation == opStop:
		s.Stop()
	default:
		err = exit.Errorf(exit.BadRequest, "the request %.32q is unknown or incomplete", r.Operation)
	}
	return answer, err
}

func outcome(answer reply, err error) reply {
	answer.Done, answer.Code = true, exit.CodeOf(err)
	if err != nil {
		answer.Cause = err.Error()
	}
	return answer
}

// send ignores failure: work goes on when its caller has been killed.
func send(conn *net.UnixConn, answer reply) {
	answer.Version = version
	_ = conn.SetWriteDeadline(time.Now().Add(patience))
	_ = json.NewEncoder(conn).Encode(answer) //nolint:errchkjson // See above.
}
