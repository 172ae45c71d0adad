package main

import (
	"bufio"
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"

	"rdmastor/internal/net/rdma"
	"rdmastor/sdpperf/internal/link"
)

// serverFlags say which server a test is run against.
type serverFlags struct {
	Host host  `short:"H" placeholder:"HOST" help:"Where sdpperf serve runs (default: start a server on loopback)."`
	Port *port `short:"p" placeholder:"PORT" help:"The server's port (default: 12866)."`
}

// withServer calls use with the server that the flags name, or else with one of our own.
func (f serverFlags) withServer(flags rdmaFlags, use func(link.Target) error) error {
	target := link.Target{Host: string(f.Host), Port: defaultPort, Options: flags.options()}
	switch {
	case f.Host == "" && f.Port != nil:
		return usagef("--port needs --host; for a server on this machine, add -H %s", loopback)
	case f.Host == "" && flags.RDMA == rdma.Verbs:
		return usagef("--rdma verbs needs --host: without it the server is on loopback, which no adapter reaches")
	case f.Host == "":
		return withOwnServer(target, use)
	case f.Port != nil && *f.Port == 0:
		return usagef("there can be no server on port 0")
	case f.Port != nil:
		target.Port = uint16(*f.Port)
	}
	return use(target)
}

// withOwnServer runs the server as another process, so that each end's CPU time is its own.
func withOwnServer(target link.Target, use func(link.Target) error) error {
	server := exec.Command("/proc/self/exe", "serve", "--rdma", "iwarp", "--listen", loopback+":0")
	server.Args[0], server.Stderr = os.Args[0], os.Stderr
	server.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	output, err := server.StdoutPipe()
	if err != nil {
		return err
	}
	runtime.LockOSThread() // the signal is sent when the parent thread ends
	err = server.Start()
	if err != nil {
		return fmt.Errorf("cannot start a server: %w", err)
	}
	defer func() {
		_ = server.Process.Kill()
		_ = server.Wait()
		runtime.UnlockOSThread()
	}()
	line, readErr := bufio.NewReader(output).ReadString('\n')
	addr, err := netip.ParseAddrPort(strings.TrimSpace(strings.TrimPrefix(line, listeningPrefix)))
	if err != nil {
		return fmt.Errorf("the server on loopback did not start: %w", cmp.Or(readErr, err))
	}
	target.Host, target.Port = addr.Addr().String(), addr.Port()
	return use(target)
}
