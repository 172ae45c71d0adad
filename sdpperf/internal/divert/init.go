package divert

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// LaunchCommand is the first argument of the child that [runAsInit] starts, which must pass the others to [Launch].
const LaunchCommand = "run-launch"

const (
	initPID = 1
	// signalExitBase plus a signal's number is a shell's status for a process that the signal killed.
	signalExitBase = 128
)

// runAsInit runs the program as a child, and is its supervisor. Linux kills every process of
// a PID namespace when the first exits, so that process must outlive the delivery of the data.
func runAsInit(path string, args []string, settings Settings) (exitStatus int, err error) {
	s, err := newSupervisor(settings)
	if err != nil {
		return 0, err
	}
	program, control, err := startLauncher(path, args)
	if err != nil {
		return 0, fmt.Errorf("starting the program: %w", err)
	}
	defer control.Close()
	go s.forwardSignals(program, subscribeToSignals())
	listener, err := receiveListener(int(control.Fd()))
	if err != nil && !errors.Is(err, errNoListener) {
		return 0, err
	}
	served := make(chan error, 1)
	if err != nil { // the child has printed the cause, and exits
		served <- nil
	} else {
		if err := confirmLaunch(program, control); err != nil {
			return 0, err
		}
		go func() {
			defer unix.Close(int(listener)) // after a failure, the program's calls must not block
			served <- s.serve(listener)
		}()
	}
	if exitStatus, err = reapChildren(program); err != nil {
		return 0, err
	}
	err = <-served
	if abort := s.abort.Load(); abort != nil {
		fmt.Fprintf(os.Stderr, "sdpperf: %v\n", abort)
		exitStatus = signalExitBase + int(abort.signal)
	}
	return exitStatus, err
}

// An abortError names the signal that aborted the delivery of data.
type abortError struct{ signal syscall.Signal }

func (e *abortError) Error() string {
	return unix.SignalName(e.signal) + " aborted the delivery of the program's data; unfinished connections were reset"
}

func startLauncher(path string, args []string) (launcher *os.Process, control *os.File, err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, nil, err
	}
	// The child inherits its end under the same number, which is therefore not one of the program's descriptors.
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, nil, err
	}
	defer unix.Close(pair[1])
	unix.CloseOnExec(pair[0])
	// In a process group of its own, the program gets a signal to this process's group only once.
	attributes := &syscall.SysProcAttr{Setpgid: true}
	if terminal, err := os.Open("/dev/tty"); err == nil {
		defer terminal.Close()
		foreground, err := unix.IoctlGetUint32(int(terminal.Fd()), unix.TIOCGPGRP)
		attributes.Foreground, attributes.Ctty = err == nil && int(foreground) == unix.Getpgrp(), int(terminal.Fd())
	}
	launcher, err = os.StartProcess(self, slices.Concat([]string{self, LaunchCommand, strconv.Itoa(pair[1]), path}, args),
		&os.ProcAttr{Files: []*os.File{os.Stdin, os.Stdout, os.Stderr}, Sys: attributes})
	if err != nil {
		_ = unix.Close(pair[0])
		return nil, nil, err
	}
	return launcher, os.NewFile(uintptr(pair[0]), "program"), nil
}

// confirmLaunch lets the launcher execute the program, if its descriptors can be borrowed.
func confirmLaunch(launcher *os.Process, control *os.File) error {
	process, err := openProcess(launcher.Pid)
	if err != nil {
		return err
	}
	return errors.Join(unix.Close(process), releaseInheritedDescriptors(), sendVerdict(control, nil))
}

// releaseInheritedDescriptors leaves the program's pipes, sockets and locks to the program. It keeps stderr.
func releaseInheritedDescriptors() error {
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return err
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		// Every descriptor that this process opened has FD_CLOEXEC.
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err == nil && flags&unix.FD_CLOEXEC == 0 && fd != unix.Stderr {
			if err := unix.Dup3(int(null.Fd()), fd, unix.O_CLOEXEC); err != nil {
				return err
			}
		}
	}
	return nil
}

// subscribeToSignals follows the start of the child, which thus inherits the signals that the caller ignores.
func subscribeToSignals() <-chan os.Signal {
	const signalCount = 64
	signals := make(chan os.Signal, signalCount)
	signal.Notify(signals)
	signal.Reset(unix.SIGCHLD, unix.SIGURG)   // this process's own; the Go runtime preempts with SIGURG
	signal.Ignore(unix.SIGPIPE, unix.SIGTTOU) // caused by this process's writes to stderr and to sockets
	return signals
}

// forwardSignals sends signals to program. Once that is reaped, SIGTERM and SIGINT abort the delivery.
func (s *supervisor) forwardSignals(program *os.Process, signals <-chan os.Signal) {
	for received := range signals {
		isReaped := errors.Is(program.Signal(received), os.ErrProcessDone)
		if number, _ := received.(syscall.Signal); isReaped && (number == unix.SIGTERM || number == unix.SIGINT) {
			s.abortDelivery(&abortError{number})
		}
	}
}

// reapChildren returns the program's exit status once no child is left. When the
// program exits it kills the namespace's other processes, as Linux does when the first exits.
func reapChildren(program *os.Process) (exitStatus int, err error) {
	for programPID := program.Pid; ; {
		var status unix.WaitStatus
		switch pid, err := unix.Wait4(-1, &status, unix.WALL, nil); {
		case errors.Is(err, unix.EINTR):
		case errors.Is(err, unix.ECHILD):
			return exitStatus, nil
		case err != nil:
			return 0, fmt.Errorf("waiting for the program: %w", err)
		case pid == programPID:
			if programPID, exitStatus = 0, status.ExitStatus(); status.Signaled() {
				exitStatus = signalExitBase + int(status.Signal())
			}
			_ = unix.Kill(-1, unix.SIGKILL) // fails if there is no other process
		}
	}
}

// Launch replaces this process with the program. args are the control descriptor, the program's path and its argv.
func Launch(args []string) error {
	if len(args) < 3 {
		return fmt.Errorf("%s is internal to sdpperf run, and got too few arguments: %q", LaunchCommand, args)
	}
	fd, err := strconv.Atoi(args[0])
	if err != nil {
		return fmt.Errorf("%s is internal to sdpperf run, and got an invalid descriptor: %w", LaunchCommand, err)
	}
	unix.CloseOnExec(fd)
	if os.Getenv("LISTEN_PID") == strconv.Itoa(initPID) { // socket activation; see sd_listen_fds(3)
		if err := os.Setenv("LISTEN_PID", strconv.Itoa(os.Getpid())); err != nil {
			return err
		}
	}
	return execFiltered(os.NewFile(uintptr(fd), "supervisor"), args[1], args[2:])
}
