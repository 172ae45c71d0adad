//go:build rdmacore

package rdmacore

/*
#include <rdma/rdma_cma.h>

enum { batch_size = 64 };

// These hold no pointers, so that Go can pass arrays of them without pinning.
struct work {
	uint64_t id, addr, remote_addr;
	uint32_t len, local_key, remote_key, opcode, flags, segments;
};

struct result {
	uint64_t id;
	uint32_t status, vendor_code, len, invalidated, invalidated_key;
};

static int post_sends(struct ibv_qp *qp, const struct work *work, int n)
{
	struct ibv_send_wr wr[batch_size], *bad;
	struct ibv_sge sge[batch_size];

	for (int i = 0; i < n; i++) {
		const struct work *w = &work[i];
		sge[i] = (struct ibv_sge){.addr = w->addr, .length = w->len, .lkey = w->local_key};
		wr[i] = (struct ibv_send_wr){
			.wr_id = w->id,
			.next = i + 1 < n ? &wr[i + 1] : NULL,
			.sg_list = &sge[i],
			.num_sge = w->segments,
			.opcode = w->opcode,
			.send_flags = w->flags,
			// siw takes the key to invalidate from here too.
			.wr.rdma = {.remote_addr = w->remote_addr, .rkey = w->remote_key},
		};
		if (w->opcode == IBV_WR_SEND_WITH_INV)
			wr[i].invalidate_rkey = w->remote_key;
	}
	return ibv_post_send(qp, wr, &bad);
}

static int post_receives(struct ibv_qp *qp, const struct work *work, int n)
{
	struct ibv_recv_wr wr[batch_size], *bad;
	struct ibv_sge sge[batch_size];

	for (int i = 0; i < n; i++) {
		const struct work *w = &work[i];
		sge[i] = (struct ibv_sge){.addr = w->addr, .length = w->len, .lkey = w->local_key};
		wr[i] = (struct ibv_recv_wr){
			.wr_id = w->id,
			.next = i + 1 < n ? &wr[i + 1] : NULL,
			.sg_list = &sge[i],
			.num_sge = w->segments,
		};
	}
	return ibv_post_recv(qp, wr, &bad);
}

static int poll_results(struct ibv_cq *cq, struct result *results)
{
	struct ibv_wc wc[batch_size];
	int n = ibv_poll_cq(cq, batch_size, wc);

	for (int i = 0; i < n; i++) {
		struct result *r = &results[i];
		*r = (struct result){.id = wc[i].wr_id, .status = wc[i].status, .vendor_code = wc[i].vendor_err};
		if (wc[i].status != IBV_WC_SUCCESS || !(wc[i].opcode & IBV_WC_RECV))
			continue;
		// A Write with immediate data uses up a receive and leaves it unfilled.
		r->len = wc[i].opcode == IBV_WC_RECV ? wc[i].byte_len : 0;
		if (wc[i].wc_flags & IBV_WC_WITH_INV) {
			r->invalidated = 1;
			r->invalidated_key = wc[i].invalidated_rkey;
		}
	}
	return n;
}

// Polls and, if there is nothing, asks for a notice and covers what completed
// meanwhile. Each request yields at most one notice, so one read clears the channel.
static int poll_or_request(struct ibv_cq *cq, struct result *results)
{
	struct ibv_cq *noticed;
	void *context;
	int n = poll_results(cq, results);

	if (n != 0)
		return n;
	if (ibv_get_cq_event(cq->channel, &noticed, &context) == 0)
		ibv_ack_cq_events(noticed, 1);
	return ibv_req_notify_cq(cq, 0) ? -1 : poll_results(cq, results);
}
*/
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"rdmastor/verbs"
)

// batchSize is the most work that one call into C posts or polls.
const batchSize = C.batch_size

// A queuePair is a connection's objects in the device. Its methods are not
// safe for concurrent use.
type queuePair struct {
	pd      *C.struct_ibv_pd
	channel *C.struct_ibv_comp_channel
	cq      *C.struct_ibv_cq
	qp      *C.struct_ibv_qp

	// emptySegments is how many segments describe no data. Some adapters take a
	// length of zero for 2 GiB, and siw cannot do without a segment.
	emptySegments C.uint32_t
	// Data up to maxInline goes in its work request, so the device need not fetch it.
	maxInline int
	// siw drops a connection on which a Send with Invalidate is inline.
	siw     bool
	batch   []C.struct_work
	results []C.struct_result
}

// A result is a completion as the device reports it.
type result struct {
	id                 uint64
	status, vendorCode uint32
	len                int
	invalidated        bool
	invalidatedKey     uint32
}

// open leaves what it made, even after an error, to stop and close.
func (p *queuePair) open(ep *endpoint, sendDepth, receiveDepth int) (err error) {
	dev := ep.device
	failed := func(what string, err error) error {
		return fmt.Errorf("cannot create a %s on %s: %w", what, dev.name, explainAllocation(err))
	}
	if p.pd, err = C.ibv_alloc_pd(dev.context); p.pd == nil {
		return failed("protection domain", err)
	}
	if p.channel, err = C.ibv_create_comp_channel(dev.context); p.channel == nil {
		return failed("completion channel", err)
	}
	if err := syscall.SetNonblock(p.notices(), true); err != nil {
		return failed("completion channel", err)
	}
	vector := C.int(dev.queues.Add(1) % uint32(dev.vectors))
	if p.cq, err = C.ibv_create_cq(dev.context, C.int(sendDepth+receiveDepth), nil, p.channel, vector); p.cq == nil {
		return failed("completion queue", err)
	}
	if err := p.create(ep, sendDepth, receiveDepth); err != nil {
		return failed(fmt.Sprintf("queue pair for %d sends and %d receives", sendDepth, receiveDepth), err)
	}
	if p.siw = dev.siw; p.siw {
		p.emptySegments = 1
	}
	p.batch, p.results = make([]C.struct_work, 0, batchSize), make([]C.struct_result, batchSize)
	return nil
}

// notices becomes readable on the first completion after poll has asked for it.
func (p *queuePair) notices() int { return int(p.channel.fd) }

// create makes the queue pair, with as much room for inline data as the device grants.
func (p *queuePair) create(ep *endpoint, sendDepth, receiveDepth int) (err error) {
	for _, inline := range inlineSizes {
		attr := &C.struct_ibv_qp_init_attr{
			send_cq: p.cq,
			recv_cq: p.cq,
			qp_type: C.IBV_QPT_RC,
			cap: C.struct_ibv_qp_cap{
				max_send_wr: C.uint32_t(sendDepth), max_send_sge: 1,
				max_recv_wr: C.uint32_t(receiveDepth), max_recv_sge: 1,
				max_inline_data: C.uint32_t(inline),
			},
		}
		var rc C.int
		if rc, err = C.rdma_create_qp(ep.id, p.pd, attr); rc == 0 {
			p.qp, p.maxInline = ep.id.qp, min(inline, int(attr.cap.max_inline_data))
			return nil
		}
	}
	return cmp.Or(err, errNoReason)
}

// stop destroys the queue pair. It does not use rdma_destroy_qp, which hides failure.
func (p *queuePair) stop(ep *endpoint) error {
	if p.qp == nil {
		return nil
	}
	ep.device.forget(p.qp)
	err := destroyed("queue pair", C.ibv_destroy_qp(p.qp))
	ep.id.qp = nil
	return err
}

// close frees the rest, once the regions are gone.
func (p *queuePair) close() (err error) {
	if p.cq != nil {
		err = destroyed("completion queue", C.ibv_destroy_cq(p.cq))
	}
	if p.channel != nil && C.ibv_destroy_comp_channel(p.channel) != 0 {
		// libibverbs still counts the queue, which the kernel took with its device.
		_ = syscall.Close(int(p.channel.fd))
	}
	if p.pd != nil {
		err = errors.Join(err, destroyed("protection domain", C.ibv_dealloc_pd(p.pd)))
	}
	return err
}

// destroyed takes EIO for success: the kernel freed the object with its device.
func destroyed(what string, rc C.int) error {
	if rc == 0 || errno(rc) == syscall.EIO {
		return nil
	}
	return fmt.Errorf("cannot free the %s: %w", what, errno(rc))
}

func (p *queuePair) batchFull() bool { return len(p.batch) == batchSize }

// addReceive adds to the batch. The region of data keeps it from moving.
func (p *queuePair) addReceive(id uint64, data []byte, localKey uint32) {
	w := C.struct_work{
		id:        C.uint64_t(id),
		addr:      C.uint64_t(address(data)),
		len:       C.uint32_t(len(data)),
		local_key: C.uint32_t(localKey),
		segments:  1,
	}
	if len(data) == 0 {
		w.segments = p.emptySegments
	}
	p.batch = append(p.batch, w)
}

func (p *queuePair) addSend(id uint64, work *verbs.Work, signalled bool) {
	p.addReceive(id, work.Data, work.LocalKey)
	w := &p.batch[len(p.batch)-1]
	w.remote_addr, w.remote_key = C.uint64_t(work.RemoteAddr), C.uint32_t(work.RemoteKey)
	switch work.Op {
	case verbs.OpSendInvalidate:
		w.opcode = C.IBV_WR_SEND_WITH_INV
	case verbs.OpWrite:
		w.opcode = C.IBV_WR_RDMA_WRITE
	case verbs.OpRead:
		w.opcode = C.IBV_WR_RDMA_READ
	default:
		w.opcode = C.IBV_WR_SEND
	}
	if signalled {
		w.flags = C.IBV_SEND_SIGNALED
	}
	if n := len(work.Data); n > 0 && n <= p.maxInline && p.mayInline(work.Op) {
		w.flags |= C.IBV_SEND_INLINE
	}
}

func (p *queuePair) mayInline(op verbs.Op) bool {
	return op != verbs.OpRead && (op != verbs.OpSendInvalidate || !p.siw)
}

func address(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }

// postSends gives the batch, which must not be empty, to the send queue.
func (p *queuePair) postSends() error {
	return p.posted(C.post_sends(p.qp, &p.batch[0], C.int(len(p.batch))))
}

// postReceives gives the batch, which must not be empty, to the receive queue.
func (p *queuePair) postReceives() error {
	return p.posted(C.post_receives(p.qp, &p.batch[0], C.int(len(p.batch))))
}

func (p *queuePair) posted(rc C.int) error {
	p.batch = p.batch[:0]
	if rc != 0 {
		return errno(rc)
	}
	return nil
}

// poll fetches a batch of results and returns their number, or less than zero
// if the queue is broken. With notify, 0 means that a notice has been asked for.
func (p *queuePair) poll(notify bool) int {
	if notify {
		return int(C.poll_or_request(p.cq, &p.results[0]))
	}
	return int(C.poll_results(p.cq, &p.results[0]))
}

func (p *queuePair) result(i int) result {
	r := &p.results[i]
	return result{
		id: uint64(r.id), status: uint32(r.status), vendorCode: uint32(r.vendor_code),
		len: int(r.len), invalidated: r.invalidated != 0, invalidatedKey: uint32(r.invalidated_key),
	}
}
