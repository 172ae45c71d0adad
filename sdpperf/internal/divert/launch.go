package divert

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/rules"
	"rdmastor/sdpperf/internal/seccomp"
)

// This executable runs again with one of these as its only argument, and must then call [Detach] or [Supervise].
const (
	DetachCommand    = "run-detach"
	SuperviseCommand = "run-supervisor"
)

// controlFD is where both find a socket to the process that becomes the program.
const controlFD = 3

// Settings are what the supervisor needs to know.
type Settings struct {
	rules.File
	link.Options
}

// Run replaces this process with the program at path, and returns only an error, which is
// an *exec.Error if the fault is the program's. In the first process of a PID namespace
// it runs the program as a child instead, and returns its exit status.
//
// Call it on the process's first thread. An exec from another would lose Yama's leave to trace.
func Run(path string, args []string, settings Settings) (exitStatus int, err error) {
	if os.Getpid() == initPID {
		return runAsInit(path, args, settings)
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	control := os.NewFile(uintptr(pair[0]), "supervisor")
	defer control.Close()
	supervisor, err := startSupervisor(os.NewFile(uintptr(pair[1]), "program"))
	if err == nil {
		err = json.NewEncoder(control).Encode(settings)
	}
	if err == nil {
		err = receiveVerdict(control)
	}
	if err != nil {
		return 0, fmt.Errorf("starting the supervisor: %w", err)
	}
	_ = unix.Prctl(unix.PR_SET_PTRACER, uintptr(supervisor), 0, 0, 0) // fails only without Yama, which asks for it
	return 0, execFiltered(control, path, args)
}

// execFiltered installs the seccomp filter, sends its listener to the supervisor and executes the program.
func execFiltered(control *os.File, path string, args []string) error {
	runtime.LockOSThread() // for good: the filter is this thread's
	listener, err := seccomp.Install()
	if err != nil {
		return err
	}
	err = errors.Join(unix.Sendmsg(int(control.Fd()), []byte{0}, unix.UnixRights(listener), nil, unix.MSG_NOSIGNAL), unix.Close(listener))
	if err != nil {
		return fmt.Errorf("starting the supervisor: %w", err)
	}
	if err := receiveVerdict(control); err != nil {
		return err
	}
	return &exec.Error{Name: args[0], Err: syscall.Exec(path, args, os.Environ())}
}

// sendVerdict reports the result of a step of the supervisor's start.
func sendVerdict(control *os.File, failure error) error {
	var message string
	if failure != nil {
		message = failure.Error()
	}
	return json.NewEncoder(control).Encode(message)
}

func receiveVerdict(control *os.File) error {
	var message string
	if err := receiveJSON(control, &message); err != nil {
		return fmt.Errorf("the supervisor did not start: %w", err)
	}
	if message != "" {
		return errors.New(message)
	}
	return nil
}

// receiveJSON consumes a whole line, which a json.Decoder might not. The sender waits for a reply after each.
func receiveJSON[T Settings | string](control *os.File, value *T) error {
	line, err := bufio.NewReader(control).ReadBytes('\n')
	if err != nil {
		return err
	}
	return json.Unmarshal(line, value)
}

// startSupervisor goes through a process that exits at once: a program that waits
// for all its children must not have the supervisor among them.
func startSupervisor(control *os.File) (pid int, err error) {
	defer control.Close()
	detach, err := rerun(DetachCommand, control)
	if err != nil {
		return 0, err
	}
	output, err := detach.Output()
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(string(output))
}

func rerun(command string, control *os.File) (*exec.Cmd, error) {
	self, err := os.Executable()
	cmd := exec.Command(self, command)
	cmd.Dir, cmd.Stderr, cmd.ExtraFiles = "/", os.Stderr, []*os.File{control}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // out of reach of Ctrl-C and Ctrl-Z
	return cmd, err
}

// Detach starts the supervisor and prints its ID.
func Detach() error {
	// The supervisor must not keep the program's pipes and locks open.
	if err := unix.CloseRange(controlFD, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return seccomp.ErrOldKernel
	}
	supervisor, err := rerun(SuperviseCommand, os.NewFile(controlFD, "program"))
	if err == nil {
		err = supervisor.Start()
	}
	if err == nil {
		_, err = fmt.Print(supervisor.Process.Pid)
	}
	return err
}

// Supervise returns when the program and its descendants have gone, and their data is delivered.
func Supervise() error {
	// A service manager signals every process, and the program may need the network while it stops.
	signal.Ignore(unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGQUIT, unix.SIGPIPE)
	control := os.NewFile(controlFD, "program")
	var settings Settings
	if err := receiveJSON(control, &settings); err != nil {
		return err
	}
	s, failure := newSupervisor(settings)
	if err := sendVerdict(control, failure); err != nil || failure != nil {
		return err
	}
	listener, err := receiveListener(controlFD)
	if errors.Is(err, errNoListener) {
		return nil
	}
	if err != nil {
		return err
	}
	peer, err := unix.GetsockoptUcred(controlFD, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return err
	}
	first, failure := openProcess(int(peer.Pid))
	if err := errors.Join(sendVerdict(control, failure), control.Close()); err != nil || failure != nil {
		return err
	}
	go leaveStderrPipe(first)
	return s.serve(listener)
}

// errNoListener means that [execFiltered] has failed, and its process has printed the cause.
var errNoListener = errors.New("the program's process sent no seccomp listener")

func receiveListener(control int) (seccomp.Listener, error) {
	rights := make([]byte, unix.CmsgSpace(4))
	_, length, _, _, err := unix.Recvmsg(control, make([]byte, 1), rights, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return -1, err
	}
	messages, err := unix.ParseSocketControlMessage(rights[:length])
	if err != nil || len(messages) == 0 {
		return -1, errNoListener
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return -1, err
	}
	return seccomp.Listener(fds[0]), nil
}

const accessHint = "it needs the right to trace the program: check sysctl kernel.yama.ptrace_scope, or a container's CAP_SYS_PTRACE"

// openProcess returns a pidfd of the process that becomes the program, if its descriptors can be borrowed.
func openProcess(pid int) (int, error) {
	process, err := unix.PidfdOpen(pid, 0)
	if err == nil {
		_, err = unix.PidfdGetfd(process, -1, 0)
	}
	if !errors.Is(err, unix.EBADF) { // which comes only after the check of access
		return -1, fmt.Errorf("the supervisor cannot reach the program's sockets (%w); %s", err, accessHint)
	}
	return process, nil
}

// leaveStderrPipe lets the reader of a pipe see its end soon after the first process has exited.
// The supervisor may outlive it: for a daemon, or, before Linux 6.11, until that reader has reaped it.
func leaveStderrPipe(first int) {
	const lastLines = 500 * time.Millisecond
	if info, err := os.Stderr.Stat(); err != nil || info.Mode().Type() != os.ModeNamedPipe {
		return
	}
	for exited := 0; exited < 1; {
		exited, _ = unix.Poll([]unix.PollFd{{Fd: int32(first), Events: unix.POLLIN}}, -1)
	}
	time.Sleep(lastLines)
	_ = unix.Dup3(unix.Stdin, unix.Stderr, 0) // which is /dev/null
}
