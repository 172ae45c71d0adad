package main

import (
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"rdmastor/internal/cli/logging"
	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/relay"
)

type relayCommand struct {
	From endpoint `arg:"" help:"Where to listen: sdp:[ADDR:]PORT or tcp:[ADDR:]PORT, on loopback without ADDR; or - for standard input and output."`
	To   endpoint `arg:"" help:"Where to connect: sdp:[HOST:]PORT, tcp:[HOST:]PORT or -."`
	thresholdFlag
}

// An endpoint without a transport is standard input and output.
type endpoint struct {
	transport link.Transport
	address
}

func (e *endpoint) UnmarshalText(text []byte) error {
	if string(text) == "-" {
		return nil
	}
	scheme, rest, _ := strings.Cut(strings.TrimSpace(string(text)), ":")
	e.transport = link.Transport(strings.ToLower(scheme))
	if e.transport != link.SDP && e.transport != link.TCP || rest == "" {
		return fmt.Errorf("%q is not an endpoint: want sdp:[HOST:]PORT, tcp:[HOST:]PORT or -", text)
	}
	if err := e.address.UnmarshalText([]byte(rest)); err != nil {
		return err
	}
	if !e.hasPort {
		return fmt.Errorf("%q has no port", text)
	}
	return nil
}

func (c relayCommand) run(flags rdmaFlags) error {
	if (c.From.transport == link.SDP) == (c.To.transport == link.SDP) {
		return usagef("one end of a relay, and only one, must be sdp")
	}
	if c.To.transport != "" && c.To.port == 0 {
		return usagef("a relay cannot connect to port 0")
	}
	ctx, stop := untilSignalled()
	defer stop()
	options := flags.options()
	options.ZcopyThreshold = c.ZcopyThreshold.bytes()
	target := link.Target{Transport: c.To.transport, Host: string(c.To.host), Port: uint16(c.To.port), Options: options}
	stdio := relay.Stdio{In: os.Stdin, Out: os.Stdout}
	if c.From.transport == "" {
		return relay.To(ctx, stdio, target)
	}

	log := logging.New(os.Stderr, slog.LevelWarn)
	defer log.Close(time.Second)
	config := link.ListenConfig{TCP: c.From.transport == link.TCP, SDP: c.From.transport == link.SDP, Options: options, Log: log.Logger}
	listener, err := listen(ctx, c.From.address, config, os.Stderr) // standard output may carry data
	if err != nil {
		return err
	}
	if c.To.transport == "" {
		return relay.First(ctx, listener, stdio)
	}
	relay.Forward(ctx, listener, target, log.Logger)
	return nil
}
