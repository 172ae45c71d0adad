package iscsid

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/activation"
	"golang.org/x/sys/unix"

	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/exit"
)

// Go cannot fork, so the daemon starts itself again. roleVariable tells the new process why.
const (
	roleVariable   = "RDMASTOR_ISCSID_ROLE"
	roleBackground = "background"
	roleForeground = "foreground"

	self = "/proc/self/exe"
	// The descriptors that a background daemon inherits.
	socketDescriptor = 3
	reportDescriptor = 4
)

// A report is how a background daemon's start went.
type report struct {
	Code  exit.Code `json:"code"`
	Cause string    `json:"cause"`
}

// claimSocket takes the control socket from systemd, or binds it.
func claimSocket() (*net.UnixListener, error) {
	if files := activation.Files(true); len(files) > 0 {
		return listenerOf(files[0])
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: control.Socket})
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("another iscsid (this one or open-iscsi's), or systemd's iscsid.socket, holds %s; "+
			"two daemons would fight over the sessions", control.Socket)
	}
	return listener, err
}

func listenerOf(file *os.File) (*net.UnixListener, error) {
	defer file.Close()
	listener, err := net.FileListener(file)
	if err != nil {
		return nil, fmt.Errorf("cannot use the inherited socket: %w", err)
	}
	if local, ok := listener.(*net.UnixListener); ok && local.Addr().String() == control.Socket {
		return local, nil
	}
	return nil, errors.Join(fmt.Errorf("the inherited socket is %v, not %s", listener.Addr(), control.Socket), listener.Close())
}

// launch starts a daemon in the background, and returns when it is serving or has failed.
func launch(args []string) error {
	const patience = time.Minute
	listener, err := claimSocket()
	if err != nil {
		return err
	}
	defer listener.Close()
	socket, err := listener.File()
	if err != nil {
		return err
	}
	defer socket.Close()
	reports, reporter, err := os.Pipe()
	if err != nil {
		return err
	}
	defer reports.Close()
	closeInheritedOnExec()
	_ = becomeFlusher()                    // The daemon warns if it is not one.
	command := exec.Command(self, args...) //nolint:noctx // It outlives this process.
	command.Args[0] = "iscsid"
	command.Env = append(os.Environ(), roleVariable+"="+roleBackground)
	command.ExtraFiles = []*os.File{socket, reporter}
	command.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := errors.Join(command.Start(), reporter.Close(), reports.SetReadDeadline(time.Now().Add(patience))); err != nil {
		return err
	}
	var outcome report
	if err := json.NewDecoder(reports).Decode(&outcome); err != nil {
		return fmt.Errorf("the daemon did not report its start (%w); run iscsid -f to see why", err)
	}
	if outcome.Code != exit.OK {
		_ = command.Wait() // Its socket must be gone before the caller looks again.
		return exit.Errorf(outcome.Code, "%s", outcome.Cause)
	}
	return nil
}

// closeInheritedOnExec keeps the caller's pipes and locks out of the daemon, which would hold them for ever.
func closeInheritedOnExec() {
	entries, _ := os.ReadDir("/proc/self/fd") // Without /proc, starting fails next.
	for _, entry := range entries {
		if fd, err := strconv.Atoi(entry.Name()); err == nil && fd > unix.Stderr {
			unix.CloseOnExec(fd)
		}
	}
}

// reportStart tells the launcher how the start went, if it still listens.
func reportStart(to *os.File, err error) {
	outcome := report{Code: exit.CodeOf(err)}
	if err != nil {
		outcome.Cause = err.Error()
	}
	_ = json.NewEncoder(to).Encode(outcome) //nolint:errchkjson // See above.
	_ = to.Close()
}

// restartAsFlusher replaces the process, because only threads made afterwards
// inherit the flag. It returns if that is not allowed.
func restartAsFlusher(args []string) {
	if !isFlusher() && becomeFlusher() == nil {
		_ = unix.Exec(self, append([]string{"iscsid"}, args...), append(os.Environ(), roleVariable+"="+roleForeground))
	}
}
