// Preloaded, this makes rxe or siw as strict as an adapter; see StrictAdapter.
// A request beyond a limit fails as the adapter's driver would fail it. What an
// adapter would punish later, or only now and then, aborts the program at once.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#undef ibv_reg_mr
#define REAL(name, version) ((__typeof__(name) *)dlvsym(RTLD_NEXT, #name, version))
#define require(condition, ...) \
	do if (!(condition)) dprintf(2, "strict adapter: " __VA_ARGS__), dprintf(2, "\n"), abort(); while (0)
#define count(what) __atomic_add_fetch(&counts->what, 1, __ATOMIC_RELAXED)

enum { max_batch = 64, siw_head_start_us = 500000, established_delay_us = 20000 };

static long vendor, max_wr, max_cqe, max_inline, max_ird, max_ord, max_region, hides_offer;
static const char *event_file;
static struct { uint64_t sends, invalidations, inlined, writes, reads, registrations, relaxed; } *counts;
static struct ibv_context_ops real_ops;

struct send {
	uint64_t id;
	char signalled, done;
	struct ibv_wc wc;
};

// A pair is a queue pair and its one completion queue, whose context it is.
struct pair {
	int entries, siw, must_wait;
	struct ibv_qp_cap cap;
	int receives, signalled;
	// Sends from freed to posted hold their slots. Those before scanned are done.
	uint64_t freed, scanned, posted;
	struct send *sends;
};

static pthread_mutex_t regions_lock = PTHREAD_MUTEX_INITIALIZER;
static struct region {
	struct region *next;
	struct ibv_mr *mr;
} *writable;

static long setting(const char *name) { return atol(getenv(name)); }

__attribute__((constructor)) static void start(void)
{
	vendor = setting("STRICT_VENDOR");
	max_wr = setting("STRICT_MAX_WR");
	max_cqe = setting("STRICT_MAX_CQE");
	max_inline = setting("STRICT_MAX_INLINE");
	max_ird = setting("STRICT_MAX_IRD");
	max_ord = setting("STRICT_MAX_ORD");
	max_region = setting("STRICT_MAX_REGION");
	hides_offer = setting("STRICT_HIDES_OFFER");
	event_file = getenv("STRICT_EVENT");
	int fd = open(getenv("STRICT_COUNTS"), O_RDWR);
	require(fd >= 0 && ftruncate(fd, sizeof(*counts)) == 0, "cannot open the counts");
	counts = mmap(NULL, sizeof(*counts), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	int err = REAL(ibv_query_device, "IBVERBS_1.1")(context, attr);
	attr->vendor_id = vendor;
	attr->max_qp_wr = max_wr;
	attr->max_cqe = max_cqe;
	attr->max_qp_rd_atom = max_ird;
	attr->max_qp_init_rd_atom = max_ord;
	return err;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned int access)
{
	if (max_region && length > max_region)
		return errno = EINVAL, NULL;
	struct ibv_mr *mr = REAL(ibv_reg_mr_iova2, "IBVERBS_1.8")(pd, addr, length, iova, access);
	if (!mr)
		return NULL;
	count(registrations);
	if (access & IBV_ACCESS_RELAXED_ORDERING)
		count(relaxed);
	if (access & IBV_ACCESS_REMOTE_WRITE) {
		struct region *r = malloc(sizeof(*r));
		pthread_mutex_lock(&regions_lock);
		*r = (struct region){writable, mr};
		writable = r;
		pthread_mutex_unlock(&regions_lock);
	}
	return mr;
}

// find_writable returns the link to a region that the peer may write, or the list's end.
static struct region **find_writable(struct ibv_pd *pd, uint32_t key)
{
	struct region **link = &writable;
	while (*link && ((*link)->mr->pd != pd || (*link)->mr->lkey != key))
		link = &(*link)->next;
	return link;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	pthread_mutex_lock(&regions_lock);
	struct region **link = find_writable(mr->pd, mr->lkey), *r = *link;
	if (r)
		*link = r->next;
	pthread_mutex_unlock(&regions_lock);
	free(r);
	return REAL(ibv_dereg_mr, "IBVERBS_1.1")(mr);
}

static void check_room(struct pair *p)
{
	require(p->posted - p->freed <= p->cap.max_send_wr, "the send queue of %u is full", p->cap.max_send_wr);
	require(p->receives <= p->cap.max_recv_wr, "the receive queue of %u is full", p->cap.max_recv_wr);
	require(p->receives + p->signalled <= p->entries, "the completion queue of %d can overflow", p->entries);
}

// check_segments returns the length. It gives siw the empty segment that only siw needs.
static uint32_t check_segments(struct pair *p, struct ibv_sge **list, int *n)
{
	static struct ibv_sge empty;

	require(*n <= 1, "a request has %d segments", *n);
	require(*n == 0 || (*list)->length > 0, "a segment of length 0 stands for 2 GiB");
	if (*n > 0)
		return (*list)->length;
	if (p->siw)
		*list = &empty, *n = 1;
	return 0;
}

static void check_send(struct ibv_qp *qp, struct pair *p, struct ibv_send_wr *wr)
{
	uint32_t length = check_segments(p, &wr->sg_list, &wr->num_sge);

	if (wr->send_flags & IBV_SEND_INLINE) {
		require(length <= p->cap.max_inline_data && wr->opcode != IBV_WR_RDMA_READ, "%u bytes cannot go inline", length);
		count(inlined);
	}
	if (wr->opcode == IBV_WR_SEND_WITH_INV)
		count(invalidations);
	if (wr->opcode == IBV_WR_RDMA_WRITE) {
		count(writes);
	} else if (wr->opcode != IBV_WR_RDMA_READ) {
		count(sends);
	} else {
		count(reads);
		pthread_mutex_lock(&regions_lock);
		require(!p->siw || !length || *find_writable(qp->pd, wr->sg_list->lkey), "on iWARP a Read's destination needs remote write access");
		pthread_mutex_unlock(&regions_lock);
	}
}

// The program must not use one queue pair from two threads at once.
static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct pair *p = qp->send_cq->cq_context;
	struct ibv_send_wr batch[max_batch], *refused;
	int n = 0;

	// An adapter holds an acceptor's work until the dialler is ready, and siw does not.
	if (p->must_wait)
		usleep(siw_head_start_us), p->must_wait = 0;
	for (*bad = wr; wr; wr = wr->next, n++) {
		require(n < max_batch, "a batch is too long for this library");
		struct send send = {.id = wr->wr_id, .signalled = !!(wr->send_flags & IBV_SEND_SIGNALED)};
		batch[n] = *wr;
		batch[n].next = wr->next ? &batch[n + 1] : NULL;
		batch[n].wr_id = p->posted++;
		check_send(qp, p, &batch[n]);
		p->signalled += send.signalled;
		check_room(p);
		p->sends[batch[n].wr_id % p->cap.max_send_wr] = send;
		// Unless told to signal, siw completes work while TCP still has its pages.
		if (p->siw)
			batch[n].send_flags |= IBV_SEND_SIGNALED;
		// Only siw cannot do both at once. The data is registered all the same.
		if (p->siw && wr->opcode == IBV_WR_SEND_WITH_INV)
			batch[n].send_flags &= ~IBV_SEND_INLINE;
	}
	return real_ops.post_send(qp, batch, &refused);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct pair *p = qp->recv_cq->cq_context;

	for (struct ibv_recv_wr *w = wr; w; w = w->next) {
		require(w->wr_id >> 63, "this library tells receives by the top bit of their ID");
		check_segments(p, &w->sg_list, &w->num_sge);
		p->receives++;
	}
	check_room(p);
	return real_ops.post_recv(qp, wr, bad);
}

// next_send yields sends in order, which siw does not, and only then frees their slots.
static int next_send(struct pair *p, struct ibv_wc *wc)
{
	for (struct send *s; p->scanned < p->posted && (s = &p->sends[p->scanned % p->cap.max_send_wr])->done;) {
		p->scanned++;
		if (s->signalled) {
			*wc = s->wc;
			p->signalled--;
			p->freed = p->scanned;
			return 1;
		}
	}
	return 0;
}

// record reports whether a completion is for the program at once.
static int record(struct pair *p, struct ibv_wc *wc)
{
	uint64_t sequence = wc->wr_id;

	if (sequence >> 63) {
		p->receives--;
		p->must_wait = 0;
		return 1;
	}
	struct send *s = &p->sends[sequence % p->cap.max_send_wr];
	wc->wr_id = s->id;
	if (p->siw && wc->status == IBV_WC_LOC_QP_OP_ERR) // its socket has closed
		wc->status = IBV_WC_WR_FLUSH_ERR;
	if (wc->status != IBV_WC_SUCCESS)
		return 1;
	s->wc = *wc;
	for (uint64_t i = p->siw ? sequence : p->scanned; i <= sequence; i++)
		p->sends[i % p->cap.max_send_wr].done = 1;
	return 0;
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *wc)
{
	struct pair *p = cq->cq_context;
	int n = 0, got = 1;

	while (n < most && got > 0) {
		if (next_send(p, &wc[n]) || ((got = real_ops.poll_cq(cq, 1, &wc[n])) > 0 && record(p, &wc[n])))
			n++;
	}
	return n == 0 && got < 0 ? got : n;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *unused, struct ibv_comp_channel *channel, int vector)
{
	if (entries > max_cqe || vector >= context->num_comp_vectors)
		return errno = EINVAL, NULL;
	// Posting and polling are inline functions, which call through the context.
	pthread_mutex_lock(&regions_lock);
	if (context->ops.poll_cq != poll_cq) {
		real_ops = context->ops;
		context->ops.post_send = post_send;
		context->ops.post_recv = post_recv;
		context->ops.poll_cq = poll_cq;
	}
	pthread_mutex_unlock(&regions_lock);
	struct pair *p = calloc(1, sizeof(*p));
	p->entries = entries;
	p->siw = context->device->transport_type == IBV_TRANSPORT_IWARP;
	return REAL(ibv_create_cq, "IBVERBS_1.1")(context, entries, p, channel, vector);
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	struct pair *p = cq->cq_context;
	int err = REAL(ibv_destroy_cq, "IBVERBS_1.1")(cq);

	free(p->sends);
	free(p);
	return err;
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct pair *p = attr->send_cq->cq_context;

	require(attr->send_cq == attr->recv_cq, "this library needs one completion queue for a queue pair");
	p->cap = attr->cap;
	if (p->cap.max_send_wr > max_wr || p->cap.max_recv_wr > max_wr || p->cap.max_inline_data > max_inline)
		return errno = EINVAL, -1;
	if (REAL(rdma_create_qp, "RDMACM_1.0")(id, pd, attr))
		return -1;
	attr->cap = p->cap; // the software devices round up
	p->sends = calloc(p->cap.max_send_wr, sizeof(*p->sends));
	return 0;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **taken)
{
	if (REAL(rdma_get_cm_event, "RDMACM_1.0")(channel, taken))
		return -1;
	struct rdma_cm_event *e = *taken;
	if (e->event == RDMA_CM_EVENT_ESTABLISHED) // so that the peer's first Send comes before it
		usleep(established_delay_us);
	if (e->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
		e->id->context = (void *)(uintptr_t)e->param.conn.initiator_depth;
		if (hides_offer) {
			e->param.conn.initiator_depth = max_ird;
			e->param.conn.responder_resources = 0;
		}
	}
	return 0;
}

// With no retries, a Send that finds the receive queue empty ends the connection.
int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	param->rnr_retry_count = 0;
	return REAL(rdma_connect, "RDMACM_1.0")(id, param);
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	struct pair *p = id->qp->send_cq->cq_context;
	int offered = (uintptr_t)id->context;

	require(param->initiator_depth <= offered, "accepted with %d Reads where the dialler answers %d", param->initiator_depth, offered);
	p->must_wait = p->siw;
	param->rnr_retry_count = 0;
	return REAL(rdma_accept, "RDMACM_1.0")(id, param);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	if (unlink(event_file) == 0) {
		*event = (struct ibv_async_event){.event_type = IBV_EVENT_DEVICE_FATAL};
		return 0;
	}
	return REAL(ibv_get_async_event, "IBVERBS_1.1")(context, event);
}
