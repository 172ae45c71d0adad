package iscsid

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"strconv"
	"syscall"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"rdmastor/internal/cli"
	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/netlink"
	"rdmastor/iscsiadm/internal/sysfs"
)

// Main is the program when it is run as iscsid. args lacks the program's name.
// It returns the exit status, and may start the program again under that name.
func Main(args []string) int {
	err := run(args)
	if err != nil && !exit.IsSilent(err) {
		fmt.Fprintln(os.Stderr, "iscsid:", cli.Printable(err.Error()))
	}
	return int(exit.CodeOf(err))
}

func run(args []string) error {
	o, proceed, err := parseOptions(args, cli.Stdout())
	if err != nil || !proceed {
		return err
	}
	if os.Geteuid() != 0 {
		return errors.New("only root can run the daemon")
	}
	switch role := os.Getenv(roleVariable); {
	case role == roleBackground:
		return runBackground(o)
	case !o.Foreground:
		return launch(args)
	case role == "":
		restartAsFlusher(args)
	}
	listener, err := claimSocket()
	if err != nil {
		return err
	}
	log, flush := newLogger(o.Debug > 0, toStream(os.Stderr))
	defer flush()
	return serve(o, listener, log, func() {})
}

func runBackground(o options) error {
	reporter := os.NewFile(reportDescriptor, "report")
	syscall.CloseOnExec(reportDescriptor)
	log, flush := newLogger(o.Debug > 0, toSyslog())
	defer flush()
	listener, err := listenerOf(os.NewFile(socketDescriptor, "socket"))
	if err == nil {
		err = serve(o, listener, log, func() { reportStart(reporter, nil) })
	}
	if err != nil {
		log.Error("cannot start", "cause", err)
		reportStart(reporter, err)
	}
	return err
}

// serve runs the daemon until a signal or a client stops it.
func serve(o options, listener *net.UnixListener, log *slog.Logger, started func()) error {
	defer listener.Close()
	signal.Ignore(syscall.SIGHUP)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	if err := settle(o, log); err != nil {
		return err
	}
	if config, err := db.ReadConfig(o.Config); err == nil { // Whatever needs the file reports a failure.
		for _, warning := range config.Warnings {
			log.Warn("check the configuration", "cause", warning.Cause)
		}
	}
	d := newDaemon(ctx, &host{Root: sysfs.System, configFile: o.Config, nameFile: o.InitiatorName, log: log}, log)
	conn, err := openKernel(d.dispatch)
	if err != nil {
		return err
	}
	defer conn.Close()
	d.kernel = conn
	removePIDFile, err := writePIDFile(o, log)
	if err != nil {
		return err
	}
	// Taking over may block the disk that this program is read from. With no session, it need not delay the first login.
	if sessions, _ := d.machine.Sessions(); len(sessions) > 0 {
		harden(log)
	} else {
		go harden(log)
	}
	if err := d.adoptAll(); err != nil {
		removePIDFile()
		return err
	}
	log.Info("started", "version", cli.Version())
	notify(log, systemd.SdNotifyReady)
	started()

	// The socket is held until no session is being changed, so that the next daemon finds them at rest.
	serving, release := context.WithCancel(context.Background())
	defer release()
	context.AfterFunc(ctx, func() {
		notify(log, systemd.SdNotifyStopping)
		d.wait()
		removePIDFile()
		_ = listener.Close()
		release()
	})
	server := control.Server{Daemon: d, Log: log, Stop: func() { stop(); <-serving.Done() }}
	server.Serve(serving, listener)
	log.Info("exiting; sessions stay up, but will not recover until iscsid runs again")
	return nil
}

// settle gives the process the name that other programs look for, and frees the caller's directory.
func settle(o options, log *slog.Logger) error {
	if err := os.WriteFile("/proc/self/comm", []byte("iscsid"), 0); err != nil {
		log.Warn("cannot name the process iscsid", "cause", err)
	}
	if o.GID != 0 {
		if err := syscall.Setgid(int(o.GID)); err != nil {
			return fmt.Errorf("cannot change to group %d: %w", o.GID, err)
		}
	}
	return os.Chdir("/")
}

func openKernel(handle func(netlink.Event)) (*netlink.Conn, error) {
	conn, err := netlink.Open(handle)
	if !errors.Is(err, syscall.EPROTONOSUPPORT) {
		return conn, err
	}
	if err := loadModule("scsi_transport_iscsi"); err != nil {
		return nil, err
	}
	return netlink.Open(handle)
}

// writePIDFile fails only for a file that was asked for by name.
func writePIDFile(o options, log *slog.Logger) (remove func(), err error) {
	if o.Foreground || o.NoPIDFile {
		return func() {}, nil
	}
	path := cmp.Or(o.PID, defaultPIDFile)
	if err := os.WriteFile(path, []byte(strconv.Itoa(os.Getpid())+"\n"), 0o644); err != nil { //nolint:gosec // It is no secret.
		if o.PID != "" {
			return nil, fmt.Errorf("cannot write the pid file: %w", err)
		}
		log.Warn("cannot write the pid file", "cause", err)
	}
	return func() { _ = os.Remove(path) }, nil
}

func notify(log *slog.Logger, state string) {
	if _, err := systemd.SdNotify(false, state); err != nil {
		log.Warn("cannot notify systemd", "cause", err)
	}
}
