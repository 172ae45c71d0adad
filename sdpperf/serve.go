package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"os/signal"
	"syscall"
	"time"

	"rdmastor/internal/cli"
	"rdmastor/internal/cli/logging"
	"rdmastor/internal/net/rdma"
	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/measure"
)

// listeningPrefix begins the line that tells a script the port, and that it is open.
const listeningPrefix = "listening on "

type serveCommand struct {
	Listen address `default:"127.0.0.1" placeholder:"ADDR:PORT" help:"Listen here (default: 127.0.0.1:12866). Port 0 picks one."`
}

func (c serveCommand) run(flags rdmaFlags) error {
	ctx, stop := untilSignalled()
	defer stop()
	log := logging.New(os.Stderr, slog.LevelWarn)
	defer log.Close(time.Second)
	listener, err := listen(ctx, c.Listen, link.ListenConfig{TCP: true, SDP: true, Options: flags.options(), Log: log.Logger}, cli.Stdout())
	if err != nil {
		return err
	}
	server := measure.NewServer(log.Logger)
	listener.Serve(ctx, func(conn link.Conn) { server.Handle(ctx, conn) })
	return nil
}

func untilSignalled() (context.Context, context.CancelFunc) {
	return signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
}

// listen fills in config's address, and announces it once it is bound.
func listen(ctx context.Context, at address, config link.ListenConfig, announce io.Writer) (*link.Listener, error) {
	ips, err := link.Resolve(ctx, string(at.host))
	if err != nil {
		return nil, err
	}
	config.Addr = netip.AddrPortFrom(ips[0], uint16(at.port))
	if config.SDP && config.RDMA == rdma.Verbs && ips[0].IsLoopback() {
		return nil, usagef("--rdma verbs cannot listen on loopback, which Linux takes for every adapter: give an adapter's address")
	}
	listener, err := link.Listen(config)
	if err != nil {
		return nil, err
	}
	fmt.Fprintf(announce, "%s%v\n", listeningPrefix, listener.Addr())
	return listener, nil
}
