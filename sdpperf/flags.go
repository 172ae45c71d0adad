package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"rdmastor/internal/cli"
	"rdmastor/internal/net/rdma"
	"rdmastor/sdpperf/internal/link"
	"rdmastor/sdpperf/internal/sdp"
)

const (
	loopback = "127.0.0.1"
	// defaultPort follows netperf's.
	defaultPort = 12866
)

type rdmaFlags struct {
	RDMA rdma.Mode `name:"rdma" enum:"auto,verbs,iwarp" default:"auto" placeholder:"MODE" help:"Carry SDP on adapters (verbs), in software (iwarp), or either way (auto, the default)."`
	CRC  bool      `name:"crc" help:"Ask for a CRC on every software iWARP frame."`
	TOS  uint8     `name:"tos" placeholder:"N" help:"The type of service of the SDP connections that are dialled: 4 times the DSCP, plus ECN."`
}

func (f rdmaFlags) options() link.Options { return link.Options{RDMA: f.RDMA, CRC: f.CRC, TOS: f.TOS} }

type thresholdFlag struct {
	ZcopyThreshold threshold `placeholder:"SIZE" help:"Send writes of this size or more by zero-copy, or never (default: 64K)."`
}

// A threshold has the values of sdp.Config's.
type threshold int

func (t *threshold) UnmarshalText(text []byte) error {
	if strings.EqualFold(strings.TrimSpace(string(text)), "never") {
		*t = -1
		return nil
	}
	size, err := cli.ParseSize(string(text))
	if err != nil {
		return fmt.Errorf("%w, or never", err)
	}
	if size == 0 { // OFED took it for never, and others would for always
		return errors.New("0 is ambiguous: use 1 for always, or never")
	}
	*t = threshold(min(size, math.MaxInt32))
	return nil
}

func (t threshold) bytes() int { return cmp.Or(int(t), sdp.DefaultZcopyThreshold) }

// A length is a time, in seconds as for netperf or with a unit.
type length time.Duration

func (l *length) UnmarshalText(text []byte) error {
	trimmed := strings.TrimSpace(string(text))
	duration, err := time.ParseDuration(trimmed)
	if strings.Trim(trimmed, "+-.0123456789") == "" {
		duration, err = time.ParseDuration(trimmed + "s")
	}
	switch {
	case err != nil:
		return fmt.Errorf("%q is not a time: want seconds, or a number with a unit such as 500ms or 2m", text)
	case duration <= 0:
		return fmt.Errorf("the time must be more than 0, not %s; to send a number of messages, use --count", trimmed)
	}
	*l = length(duration)
	return nil
}

// A sizePair is REQUEST[,RESPONSE]. One size stands for both.
type sizePair struct{ request, response int64 }

func (p *sizePair) UnmarshalText(text []byte) (err error) {
	request, response, both := strings.Cut(string(text), ",")
	if !both {
		response = request
	}
	if p.request, err = cli.ParseSize(request); err == nil {
		p.response, err = cli.ParseSize(response)
	}
	return err
}

// A host is a name or an address. It is never empty, so that an unset variable
// cannot have loopback measured in place of a link.
type host string

func (h *host) UnmarshalText(text []byte) error {
	name := strings.TrimSpace(string(text))
	if bare, ok := strings.CutPrefix(name, "["); ok && strings.HasSuffix(bare, "]") {
		name = strings.TrimSuffix(bare, "]")
	}
	if name == "" {
		return errors.New("the host is empty")
	}
	if _, err := netip.ParseAddr(name); err != nil && strings.Contains(name, ":") {
		return fmt.Errorf("%q is not a host: want a name or an IP address, without a port", text)
	}
	*h = host(name)
	return nil
}

type port uint16

func (p *port) UnmarshalText(text []byte) error {
	number, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 16)
	if err != nil {
		return fmt.Errorf("%q is not a port: want a number up to 65535", text)
	}
	*p = port(number)
	return nil
}

// An address is HOST:PORT, or either alone. The host defaults to loopback.
type address struct {
	host    host
	port    port
	hasPort bool
}

func (a *address) UnmarshalText(text []byte) error {
	*a = address{host: loopback, port: defaultPort}
	whole := strings.TrimSpace(string(text))
	if whole != "" && strings.Trim(whole, "0123456789") == "" {
		a.hasPort = true
		return a.port.UnmarshalText([]byte(whole))
	}
	name, number, err := net.SplitHostPort(whole)
	if err != nil {
		return a.host.UnmarshalText([]byte(whole))
	}
	if name == "" {
		return fmt.Errorf("%q has no host: give the port alone for loopback, or 0.0.0.0 or [::] for every interface", whole)
	}
	a.hasPort = true
	return cmp.Or(a.host.UnmarshalText([]byte(name)), a.port.UnmarshalText([]byte(number)))
}
