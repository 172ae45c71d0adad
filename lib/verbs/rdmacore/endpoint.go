//go:build rdmacore

package rdmacore

/*
#include <rdma/rdma_cma.h>

static struct rdma_conn_param *event_param(struct rdma_cm_event *event) { return &event->param.conn; }

static struct rdma_conn_param conn_param(const void *data, int len, int outbound, int inbound)
{
	return (struct rdma_conn_param){
		.private_data = data,
		.private_data_len = len,
		.initiator_depth = outbound,
		.responder_resources = inbound,
		.flow_control = 1,
		.retry_count = 7,
		// 7 would wait for ever on a peer that posts no receive.
		.rnr_retry_count = 6,
	};
}

static int connect_id(struct rdma_cm_id *id, const void *data, int len, int outbound, int inbound)
{
	struct rdma_conn_param param = conn_param(data, len, outbound, inbound);
	return rdma_connect(id, &param);
}

static int accept_id(struct rdma_cm_id *id, const void *data, int len, int outbound, int inbound)
{
	struct rdma_conn_param param = conn_param(data, len, outbound, inbound);
	return rdma_accept(id, &param);
}
*/
import "C"

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"rdmastor/verbs"
)

// An endpoint is a connection manager identifier with its own event channel.
type endpoint struct {
	channel *C.struct_rdma_event_channel
	// events is the channel as Go's poller sees it. Closing it ends a wait.
	events *os.File
	id     *C.struct_rdma_cm_id
	// device is nil until the identifier is bound to one and holds it.
	device *device
	// log, if set, becomes that device's.
	log *slog.Logger
}

// An event is a copy of a connection manager event.
type event struct {
	kind        C.enum_rdma_cm_event_type
	status      int
	id          *C.struct_rdma_cm_id
	privateData []byte
	// The limits on Reads are from this end's point of view.
	outboundReads, inboundReads int
}

func newEndpoint(addr verbs.Addr, log *slog.Logger) (*endpoint, error) {
	ep := &endpoint{log: log}
	if err := ep.openChannel(); err != nil {
		return nil, err
	}
	id := new(*C.struct_rdma_cm_id)
	if rc, err := C.rdma_create_id(ep.channel, id, nil, portSpace(addr)); rc != 0 {
		ep.close()
		return nil, fmt.Errorf("cannot create an RDMA endpoint: %w", err)
	}
	ep.id = *id
	return ep, nil
}

func (ep *endpoint) openChannel() error {
	channel, err := C.rdma_create_event_channel()
	if channel == nil {
		return explainOpen(err)
	}
	events, err := pollable(channel.fd, "RDMA event channel")
	if err != nil {
		C.rdma_destroy_event_channel(channel)
		return err
	}
	ep.channel, ep.events = channel, events
	return nil
}

// pollable makes fd non-blocking and returns a duplicate, since the library
// closes the original.
func pollable(fd C.int, name string) (*os.File, error) {
	if err := unix.SetNonblock(int(fd), true); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return os.NewFile(uintptr(duplicate), name), nil
}

// close frees whatever the endpoint has. Its queue pair must be gone.
func (ep *endpoint) close() {
	if ep.events != nil {
		_ = ep.events.Close()
	}
	if ep.device != nil {
		ep.device.release()
	}
	if ep.id != nil {
		C.rdma_destroy_id(ep.id)
	}
	if ep.channel != nil {
		C.rdma_destroy_event_channel(ep.channel)
	}
}

// bind gives the endpoint a local address and, unless that is a wildcard, a device.
func (ep *endpoint) bind(addr verbs.Addr) error {
	sa, err := toSockaddr(addr)
	if err != nil {
		return err
	}
	if addr.IP.Addr().Is6() {
		// Otherwise [::] would take IPv4 too on RoCE, and not on iWARP.
		only := C.int(1)
		if rc, err := C.rdma_set_option(ep.id, C.RDMA_OPTION_ID, C.RDMA_OPTION_ID_AFONLY, unsafe.Pointer(&only), C.sizeof_int); rc != 0 { //nolint:gocritic // it sees the pointer check that cgo generates
			return explainBind(err)
		}
	}
	if rc, err := C.rdma_bind_addr(ep.id, sa); rc != 0 {
		// A port that either side binds with a wildcard is "not available" too.
		if errors.Is(err, syscall.EADDRNOTAVAIL) && anyPort(addr) != addr && ep.bind(anyPort(addr)) == nil {
			return syscall.EADDRINUSE
		}
		return explainBind(err)
	}
	if ep.id.verbs == nil {
		return nil
	}
	return ep.holdDevice()
}

// setTypeOfService must come before the route is resolved.
func (ep *endpoint) setTypeOfService(tos uint8) error {
	if tos == 0 {
		return nil // the port's default_roce_tos stands
	}
	if rc, err := C.rdma_set_option(ep.id, C.RDMA_OPTION_ID, C.RDMA_OPTION_ID_TOS, unsafe.Pointer(&tos), 1); rc != 0 { //nolint:gocritic // it sees the pointer check that cgo generates
		return fmt.Errorf("cannot set the type of service to %d: %w", tos, err)
	}
	return nil
}

func (ep *endpoint) localAddr() verbs.Addr { return fromSockaddr(C.rdma_get_local_addr(ep.id)) }

// peer describes the two ends. The endpoint must hold its device.
func (ep *endpoint) peer(privateData []byte) verbs.Peer {
	peer := verbs.Peer{
		Local:       ep.localAddr(),
		Remote:      fromSockaddr(C.rdma_get_peer_addr(ep.id)),
		PrivateData: privateData,
		Device:      ep.device.name,
		Port:        int(ep.id.port_num),
	}
	var gid C.union_ibv_gid
	if C.ibv_query_gid(ep.id.verbs, ep.id.port_num, 0, &gid) == 0 {
		peer.GID = gid
	}
	return peer
}

func (ep *endpoint) connect(data []byte, outboundReads, inboundReads int) error {
	if rc, err := C.connect_id(ep.id, bytesPointer(data), C.int(len(data)), C.int(outboundReads), C.int(inboundReads)); rc != 0 {
		return err
	}
	return nil
}

func (ep *endpoint) accept(data []byte, outboundReads, inboundReads int) error {
	if rc, err := C.accept_id(ep.id, bytesPointer(data), C.int(len(data)), C.int(outboundReads), C.int(inboundReads)); rc != 0 {
		return err
	}
	return nil
}

func (ep *endpoint) reject(data []byte) error {
	if rc, err := C.rdma_reject(ep.id, bytesPointer(data), C.uint8_t(len(data))); rc != 0 {
		return err
	}
	return nil
}

// bytesPointer copies data, which may be part of an object that holds Go
// pointers and so must not be passed to C.
func bytesPointer(data []byte) unsafe.Pointer {
	return unsafe.Pointer(unsafe.SliceData(append([]byte(nil), data...)))
}

// wait passes events to handle until it reports that it is done, or ctx ends,
// or ep.events is closed (net.ErrClosed). Closing that file waits for handle.
// Once ctx has ended a wait, the endpoint is of no more use.
func (ep *endpoint) wait(ctx context.Context, handle func(event) (done bool)) error {
	raw, err := ep.events.SyscallConn()
	if err != nil {
		return net.ErrClosed
	}
	stop := context.AfterFunc(ctx, func() { _ = ep.events.SetReadDeadline(time.Unix(1, 0)) })
	var failure error
	err = raw.Read(func(uintptr) bool {
		for {
			e, err := ep.takeEvent()
			if errors.Is(err, syscall.EAGAIN) {
				return false
			}
			if failure = err; err != nil || handle(e) {
				return true
			}
		}
	})
	switch {
	case !stop():
		return ctx.Err()
	case err != nil:
		return net.ErrClosed
	case failure != nil:
		return fmt.Errorf("cannot read RDMA connection events: %w", failure)
	}
	return nil
}

func (ep *endpoint) takeEvent() (event, error) {
	taken := new(*C.struct_rdma_cm_event)
	if rc, err := C.rdma_get_cm_event(ep.channel, taken); rc != 0 {
		return event{}, err
	}
	raw := *taken
	defer C.rdma_ack_cm_event(raw)
	param := C.event_param(raw)
	e := event{
		kind: raw.event, status: int(raw.status), id: raw.id,
		outboundReads: int(param.initiator_depth), inboundReads: int(param.responder_resources),
	}
	if param.private_data_len > 0 {
		e.privateData = C.GoBytes(param.private_data, C.int(param.private_data_len))
	}
	if e.kind == C.RDMA_CM_EVENT_DEVICE_REMOVAL && ep.device != nil {
		ep.device.markRemoved()
	}
	return e, nil
}

// harmless reports an event that changes nothing for a connection.
func (e event) harmless() bool { return e.kind == C.RDMA_CM_EVENT_TIMEWAIT_EXIT }

// expect waits for the next step of set-up.
func (ep *endpoint) expect(ctx context.Context, kind C.enum_rdma_cm_event_type) (event, error) {
	var got event
	err := ep.wait(ctx, func(e event) bool {
		got = e
		return !e.harmless()
	})
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return got, fmt.Errorf("no answer from the peer: %w", err)
	case err == nil && got.kind != kind:
		return got, explainEvent(got)
	}
	return got, err
}
