package control

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
)

// ErrForeignDaemon means that open-iscsi's daemon holds the socket.
var ErrForeignDaemon = errors.New("the running iscsid is open-iscsi's, which this iscsiadm cannot drive; " +
	"stop it (its sessions stay up and will be taken over), or use open-iscsi's iscsiadm")

// A Client calls the daemon, and starts it if need be. The zero value is ready,
// and any goroutine may use it. Every error is an [*exit.Error] that says why.
type Client struct {
	// Tests replace the socket, and the user who must own it.
	socket string
	owner  uint32

	startLock sync.Mutex
	startErr  error
}

// Login logs in to a node and returns the session's id once its LUNs have been
// scanned, or 0 with NoWait. The daemon finishes the login even if the caller dies.
func (c *Client) Login(node *db.Record, options LoginOptions) (sid int, err error) {
	answer, err := c.call(request{Operation: opLogin, Record: node, Options: options})
	return answer.SID, err
}

// Logout ends a session, whatever its state.
func (c *Client) Logout(sid int) error {
	_, err := c.call(request{Operation: opLogout, SID: sid})
	return err
}

// State says what the daemon is doing with a session.
func (c *Client) State(sid int) (State, error) {
	answer, err := c.call(request{Operation: opState, SID: sid})
	return answer.State, err
}

// Stats returns a session's counters, in the order that open-iscsi prints them.
func (c *Client) Stats(sid int) ([]Counter, error) {
	answer, err := c.call(request{Operation: opStats, SID: sid})
	return answer.Counters, err
}

// Discover runs SendTargets in a temporary kernel session, as iSER needs.
func (c *Client) Discover(discovery, iface *db.Record) ([]initiator.Target, error) {
	answer, err := c.call(request{Operation: opDiscover, Record: discovery, Iface: iface})
	return answer.Targets, err
}

// Stop ends the daemon, and never starts one. Sessions stay up.
func (c *Client) Stop() error {
	_, err := c.call(request{Operation: opStop})
	return err
}

func (c *Client) call(r request) (reply, error) {
	r.Version = version
	message, err := json.Marshal(r)
	if err != nil {
		return reply{}, exit.Errorf(exit.Internal, "cannot encode the request: %w", err)
	}
	message = append(make([]byte, preambleSize), message...)
	answer, err := c.exchange(message, r.Operation != opStop)
	if errors.Is(err, ErrForeignDaemon) { // A daemon of ours that was just exiting hangs up in the same way.
		answer, err = c.exchange(message, r.Operation != opStop)
	}
	if err == nil && answer.Code != exit.OK {
		err = exit.Errorf(answer.Code, "%s", answer.Cause)
	}
	return answer, err
}

func (c *Client) exchange(message []byte, mayStart bool) (reply, error) {
	conn, err := c.dial()
	if errors.Is(err, syscall.ECONNREFUSED) && mayStart {
		conn, err = c.startAndDial()
	}
	if _, explained := errors.AsType[*exit.Error](err); explained {
		return reply{}, err
	} else if err != nil {
		return reply{}, exit.Errorf(exit.DaemonUnreachable, "cannot reach iscsid: %w", err)
	}
	defer conn.Close()
	if err := checkPeer(conn, c.owner); err != nil {
		return reply{}, exit.Errorf(exit.DaemonUnreachable, "iscsid's socket is not held by root: %w", err)
	}
	// If sending fails, the reply or its absence says why.
	_ = conn.SetWriteDeadline(time.Now().Add(patience))
	_, _ = conn.Write(message)
	_ = conn.CloseWrite()
	return awaitReply(conn)
}

func awaitReply(conn *net.UnixConn) (reply, error) {
	decoder := json.NewDecoder(conn)
	for greeted := false; ; greeted = true {
		var answer reply
		_ = conn.SetReadDeadline(time.Now().Add(patience)) // It fails only if reading will.
		err := decoder.Decode(&answer)
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return reply{}, exit.Errorf(exit.RequestTimeout, "iscsid has been silent for %v", patience)
		case err != nil && !greeted:
			return reply{}, &exit.Error{Code: exit.DaemonIO, Err: ErrForeignDaemon}
		case errors.Is(err, io.EOF):
			return reply{}, exit.Errorf(exit.DaemonIO, "iscsid exited before it had finished")
		case err != nil:
			return reply{}, exit.Errorf(exit.DaemonIO, "cannot read iscsid's reply: %w", err)
		case answer.Version != version:
			return reply{}, exit.Errorf(exit.DaemonIO, "iscsid speaks version %d of the control protocol and this iscsiadm version %d; "+
				"restart iscsid (its sessions stay up)", answer.Version, version)
		case answer.Done:
			return answer, nil
		}
	}
}

func (c *Client) dial() (*net.UnixConn, error) {
	address := &net.UnixAddr{Net: "unix", Name: cmp.Or(c.socket, Socket)}
	for deadline := time.Now().Add(patience); ; time.Sleep(10 * time.Millisecond) {
		conn, err := net.DialUnix("unix", nil, address)
		if !errors.Is(err, syscall.EAGAIN) || time.Now().After(deadline) { // EAGAIN is a full backlog.
			return conn, err
		}
	}
}

func (c *Client) startAndDial() (*net.UnixConn, error) {
	c.startLock.Lock()
	defer c.startLock.Unlock()
	if conn, err := c.dial(); err == nil {
		return conn, nil
	}
	if c.startErr == nil {
		c.startErr = startDaemon()
	}
	conn, err := c.dial()
	if err == nil { // If ours failed, it lost a race to another.
		c.startErr = nil
	}
	return conn, cmp.Or(c.startErr, err)
}

// startDaemon runs this program as iscsid, which returns once it is serving in the background.
func startDaemon() error {
	if os.Geteuid() != 0 {
		return exit.Errorf(exit.Access, "iscsid is not running, and only root can start it")
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	defer cancel()
	command := exec.CommandContext(ctx, "/proc/self/exe")
	command.Args = []string{"iscsid"}
	command.Env = []string{}
	command.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	output, err := command.CombinedOutput()
	if err == nil {
		return nil
	}
	code := exit.DaemonUnreachable
	if command.ProcessState != nil && command.ProcessState.ExitCode() == int(exit.NoTransport) {
		code = exit.NoTransport
	}
	cause := strings.TrimPrefix(strings.TrimSpace(string(output)), "iscsid: ")
	return exit.Errorf(code, "cannot start iscsid: %s", cmp.Or(cause, err.Error()))
}
