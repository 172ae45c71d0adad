//go:build rdmacore

package rdmacore

/*
#include <infiniband/verbs.h>

static struct ibv_qp *event_qp(struct ibv_async_event *event) { return event->element.qp; }
static int event_port(struct ibv_async_event *event) { return event->element.port_num; }
*/
import "C"

import (
	"context"
	"errors"
	"log/slog"
)

var errDeviceFailed = errors.New("the RDMA device has failed; see the kernel log")

// A pairWatch is what a device knows of one queue pair.
type pairWatch struct {
	fault error
	// end is called once there is a fault.
	end func(fault error)
}

// watchPair has the device's faults reach a queue pair's connection, until forget.
func (d *device) watchPair(qp *C.struct_ibv_qp, end func(fault error)) {
	devices.Lock()
	defer devices.Unlock()
	d.pairs[qp] = &pairWatch{end: end}
}

// forget must come before a queue pair is destroyed, since its address will be reused.
func (d *device) forget(qp *C.struct_ibv_qp) {
	devices.Lock()
	defer devices.Unlock()
	delete(d.pairs, qp)
}

// fault returns why the device stopped qp, if it has said. What a peer did
// wrong is reported only in the device's one stream of asynchronous events.
func (d *device) fault(qp *C.struct_ibv_qp) error {
	d.readEvents()
	devices.Lock()
	defer devices.Unlock()
	if w := d.pairs[qp]; w != nil {
		return w.fault
	}
	return nil
}

// A notice is an event that concerns more than one connection.
type notice struct {
	level slog.Level
	text  string
	port  int // 0 for the whole device
}

// readEvents takes the asynchronous events that have come.
func (d *device) readEvents() {
	var notices []notice
	devices.Lock()
	log := d.log
	for e := new(C.struct_ibv_async_event); C.ibv_get_async_event(d.context, e) == 0; C.ibv_ack_async_event(e) {
		if fault := explainFault(e.event_type); fault != nil {
			d.pairs[C.event_qp(e)].fail(fault)
		} else if n, ok := explainNotice(e.event_type, int(C.event_port(e))); ok {
			notices = append(notices, n)
		}
		if e.event_type == C.IBV_EVENT_DEVICE_FATAL { // a dead device may flush no queue
			for _, w := range d.pairs {
				w.fail(errDeviceFailed)
			}
		}
	}
	devices.Unlock()
	if log == nil {
		return
	}
	for _, n := range notices {
		about := []slog.Attr{slog.String("device", d.name)}
		if n.port != 0 {
			about = append(about, slog.Int("port", n.port))
		}
		log.LogAttrs(context.Background(), n.level, n.text, about...)
	}
}

// fail keeps the first fault. w may be nil.
func (w *pairWatch) fail(fault error) {
	if w != nil && w.fault == nil {
		w.fault = fault
		go w.end(fault) // the caller may hold this connection's lock, or another's
	}
}

// explainNotice takes a port that means something only for a port's events.
func explainNotice(kind C.enum_ibv_event_type, port int) (notice, bool) {
	switch kind {
	case C.IBV_EVENT_DEVICE_FATAL:
		return notice{slog.LevelError, "an RDMA device has failed, which ends its connections; see the kernel log", 0}, true
	case C.IBV_EVENT_CQ_ERR:
		return notice{slog.LevelError, "a completion queue of an RDMA device overflowed or failed", 0}, true
	case C.IBV_EVENT_PORT_ERR:
		return notice{slog.LevelWarn, "an RDMA port went down; check its cable, its switch and its interface", port}, true
	case C.IBV_EVENT_PORT_ACTIVE: // at the same level, or the log would show the port down for ever
		return notice{slog.LevelWarn, "an RDMA port came up", port}, true
	case C.IBV_EVENT_LID_CHANGE:
		return notice{slog.LevelWarn, "the subnet manager gave an RDMA port another LID; its connections may time out", port}, true
	case C.IBV_EVENT_PKEY_CHANGE:
		return notice{slog.LevelInfo, "the partitions of an RDMA port changed", port}, true
	case C.IBV_EVENT_GID_CHANGE:
		return notice{slog.LevelInfo, "the addresses of an RDMA port changed", port}, true
	case C.IBV_EVENT_SM_CHANGE, C.IBV_EVENT_CLIENT_REREGISTER:
		return notice{slog.LevelInfo, "the subnet manager of an RDMA port restarted or was replaced", port}, true
	}
	return notice{}, false
}
