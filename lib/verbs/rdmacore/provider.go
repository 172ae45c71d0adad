//go:build rdmacore

package rdmacore

// #cgo LDFLAGS: -lrdmacm -libverbs
// #include <rdma/rdma_cma.h>
import "C"

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"rdmastor/verbs"
)

const (
	// setUpTime bounds a Dial or Accept whose context has no deadline.
	setUpTime = 30 * time.Second
	// resolveMillis bounds each of address and route resolution.
	resolveMillis = 5000
)

// Provider makes connections through RDMA devices.
type Provider struct {
	// Log, if set, is told of the events of the devices that are used, such as a
	// port going down. A device has one logger: the last that it was given.
	Log *slog.Logger
}

// Name is "rdmacore".
func (Provider) Name() string { return "rdmacore" }

// Dial connects to addr. It fails with [verbs.ErrNoDevice], before it has run
// config.Prepare, if no RDMA device reaches addr.
func (p Provider) Dial(ctx context.Context, addr verbs.Addr, config verbs.Config) (verbs.Conn, error) {
	c, err := p.dial(ctx, addr, config)
	if err != nil {
		return nil, fmt.Errorf("RDMA connection to %s: %w", addr, err)
	}
	return c, nil
}

func (p Provider) dial(ctx context.Context, addr verbs.Addr, config verbs.Config) (*conn, error) {
	if err := checkConfig(config, verbs.MaxDialData); err != nil {
		return nil, err
	}
	ctx, cancel := boundSetUp(ctx)
	defer cancel()

	ep, err := newEndpoint(addr, p.Log)
	if err != nil {
		return nil, err
	}
	if err := ep.resolve(ctx, addr, config.TypeOfService); err != nil {
		ep.close()
		return nil, err
	}
	c := newConn(ep, ep.peer(nil), config)
	if err := c.connect(ctx, config); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

// resolve finds the device and the route that reach addr.
func (ep *endpoint) resolve(ctx context.Context, addr verbs.Addr, tos uint8) error {
	sa, err := toSockaddr(addr)
	if err != nil {
		return err
	}
	if err := ep.setTypeOfService(tos); err != nil {
		return err
	}
	if rc, err := C.rdma_resolve_addr(ep.id, nil, sa, resolveMillis); rc != 0 {
		return noDeviceReaches(err)
	}
	if _, err := ep.expect(ctx, C.RDMA_CM_EVENT_ADDR_RESOLVED); err != nil {
		return err
	}
	if err := ep.holdDevice(); err != nil {
		return err
	}
	ep.watchDevice()
	if rc, err := C.rdma_resolve_route(ep.id, resolveMillis); rc != 0 {
		return fmt.Errorf("cannot find a route from %s: %w", ep.device.name, err)
	}
	_, err = ep.expect(ctx, C.RDMA_CM_EVENT_ROUTE_RESOLVED)
	return err
}

func (c *conn) connect(ctx context.Context, config verbs.Config) error {
	dev := c.device
	outbound, inbound := min(config.OutboundReads, dev.maxOutboundReads), min(config.InboundReads, dev.maxInboundReads)
	if dev.iwarp && config.AcceptorFirst {
		// An acceptor may not send before the dialler (RFC 5044 section 7.1.2),
		// and librdmacm cannot ask for the ready-to-receive message of RFC 6581.
		c.sends.push(verbs.Work{Op: verbs.OpWrite, Quiet: true, RemoteKey: 1})
	}
	if err := c.prepare(config, outbound); err != nil {
		return err
	}
	if err := c.endpoint.connect(config.PrivateData, outbound, inbound); err != nil {
		return fmt.Errorf("cannot connect through %s: %w", dev.name, err)
	}
	reply, err := c.endpoint.expect(ctx, C.RDMA_CM_EVENT_ESTABLISHED)
	if err != nil {
		return err
	}
	switch {
	case dev.siw:
		// siw reports the two limits of a reply the other way round.
		outbound = min(outbound, reply.inboundReads)
	case !dev.iwarp:
		outbound = min(outbound, reply.outboundReads)
	}
	// iWARP adapters disagree on what they report, and enforce the limit themselves.
	c.info.Peer, c.info.OutboundReads = c.endpoint.peer(reply.privateData), outbound
	c.start(0)
	return nil
}

func boundSetUp(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, setUpTime)
}

func checkConfig(config verbs.Config, maxData int) error {
	if min(config.SendDepth, config.ReceiveDepth, config.OutboundReads, config.InboundReads) < 0 {
		return fmt.Errorf("negative depth: %d sends, %d receives, %d outbound and %d inbound Reads",
			config.SendDepth, config.ReceiveDepth, config.OutboundReads, config.InboundReads)
	}
	return checkPrivateData(config.PrivateData, maxData)
}

func checkPrivateData(data []byte, limit int) error {
	if len(data) > limit {
		return fmt.Errorf("%d bytes of private data, where at most %d fit", len(data), limit)
	}
	return nil
}
