// Preloaded before libumad2sim, so that stock OpenSM and ibsrpdm can do SRP discovery on ibsim.
// FABRIC_SM is set for OpenSM: to "forge" if targets are to advertise device management.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include <infiniband/umad.h>
#include <infiniband/verbs.h>
#undef ibv_query_port
#undef ibv_reg_mr

#define NEXT(f) ((__typeof__(&f))dlsym(RTLD_NEXT, #f))

// a. ibsrpdm builds a UD queue pair that one scan never uses.

static int nop(void) { return 0; }
static struct ibv_device device = {.name = "ibsim0"}, *devices[] = {&device, NULL};
static struct ibv_context context = {.ops = {.req_notify_cq = (void *)nop, .post_recv = (void *)nop}};

#define CREATE(type) { struct type *o = calloc(1, sizeof *o); o->context = &context; return o; }
struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *c) CREATE(ibv_comp_channel)
struct ibv_pd *ibv_alloc_pd(struct ibv_context *c) CREATE(ibv_pd)
struct ibv_cq *ibv_create_cq(struct ibv_context *c, int n, void *x, struct ibv_comp_channel *h, int v) CREATE(ibv_cq)
struct ibv_mr *ibv_reg_mr(struct ibv_pd *p, void *a, size_t n, int f) CREATE(ibv_mr)
struct ibv_qp *ibv_create_qp(struct ibv_pd *p, struct ibv_qp_init_attr *a) CREATE(ibv_qp)

int ibv_modify_qp(struct ibv_qp *q, struct ibv_qp_attr *a, int m) { return 0; }
int ibv_destroy_qp(struct ibv_qp *q) { return 0; }
int ibv_dereg_mr(struct ibv_mr *m) { return 0; }
int ibv_destroy_cq(struct ibv_cq *q) { return 0; }
int ibv_destroy_comp_channel(struct ibv_comp_channel *h) { return 0; }
int ibv_dealloc_pd(struct ibv_pd *p) { return 0; }
int ibv_close_device(struct ibv_context *c) { return 0; }
void ibv_free_device_list(struct ibv_device **list) {}
const char *ibv_get_device_name(struct ibv_device *d) { return d->name; }
struct ibv_context *ibv_open_device(struct ibv_device *d) { return &context; }
int ibv_get_pkey_index(struct ibv_context *c, uint8_t port, __be16 key) { return key == 0xffff ? 0 : -1; }

struct ibv_device **ibv_get_device_list(int *n)
{
	if (n)
		*n = 1;
	return devices;
}

int ibv_query_pkey(struct ibv_context *c, uint8_t port, int index, __be16 *key)
{
	*key = 0xffff;
	return index ? -1 : 0;
}

int ibv_query_port(struct ibv_context *c, uint8_t port, struct _compat_ibv_port_attr *compat)
{
	struct ibv_port_attr *attr = (void *)compat;
	umad_port_t p;

	if (umad_get_port("ibsim0", port, &p))
		return EINVAL;
	attr->lid = p.base_lid, attr->sm_lid = p.sm_lid, attr->state = p.state;
	return umad_release_port(&p);
}

// b. libumad2sim crashes on a datagram of a class that has no agent. ibsrpdm sends Device Management
// requests through its SA agent, and OpenSM gets every request for its port, probes included.

enum { CLASS_LID_ROUTED = 1, CLASS_SA = 3, CLASS_DM = 6, CLASS_DIRECTED = 0x81 };

int umad_register(int fd, int class, int version, uint8_t rmpp, long methods[16 / sizeof(long)])
{
	int agent = NEXT(umad_register)(fd, class, version, rmpp, methods);

	if (class == CLASS_SA)
		NEXT(umad_register)(fd, CLASS_DM, 1, 0, NULL);
	return agent;
}

// refuse answers a request as Linux does when no agent wants it.
static void refuse(int fd, int agent, void *umad, int length)
{
	uint8_t *mad = umad_get_mad(umad);

	mad[3] = 0x81, mad[5] = 0x0c;
	NEXT(umad_send)(fd, agent, umad, length, 0, 0);
}

// c. ibsim has no IsDM bit, and hands requests only to a client that sets IsSM. On every port but
// its own (LID 1), OpenSM sees that bit as IsDM, or not at all.

static void swap_sm_for_dm(uint8_t *mask)
{
	if (mask[3] & 2 && !strcmp(getenv("FABRIC_SM"), "forge"))
		mask[1] |= 8;
	mask[3] &= ~2;
}

static void fake_is_dm(uint8_t *mad)
{
	uint8_t *data = mad + 64;
	int remote = mad[1] == CLASS_LID_ROUTED || mad[7] > 0;

	if (mad[3] == 0x81 && mad[16] == 0 && mad[17] == 0x15 && remote && (data[16] || data[17] != 1))
		swap_sm_for_dm(data + 20); // PortInfo
	if (mad[3] == 5 && data[5] == 144 && data[13] != 1)
		swap_sm_for_dm(data + 16); // trap 144
}

// d. ibsim has no RMPP: long SA replies travel as unacknowledged pieces.

enum { SA_HEADER = 56, PIECE = 160, RMPP_FLAGS = 26, ACTIVE = 1, FIRST = 2, LAST = 4 };

int umad_send(int fd, int agent, void *umad, int length, int timeout, int retries)
{
	uint8_t *mad = umad_get_mad(umad), buffer[512], *out = buffer + umad_size();
	int left = length - SA_HEADER, count = (left + PIECE - 1) / PIECE, err = 0;

	if (left <= PIECE || mad[1] != CLASS_SA || !(mad[RMPP_FLAGS] & ACTIVE))
		return NEXT(umad_send)(fd, agent, umad, length, timeout, retries);
	for (int i = 0; i < count && !err; i++, left -= PIECE) {
		int n = left < PIECE ? left : PIECE, last = i == count - 1;

		memcpy(buffer, umad, umad_size() + SA_HEADER);
		memcpy(out + SA_HEADER, mad + SA_HEADER + i * PIECE, n);
		out[24] = out[25] = 1;
		out[RMPP_FLAGS] = ACTIVE | (i ? 0 : FIRST) | (last ? LAST : 0);
		*(uint32_t *)(out + 28) = htobe32(i + 1);
		*(uint32_t *)(out + 32) = htobe32(i == 0 ? left + 20 * count : last ? n + 20 : 0);
		err = NEXT(umad_send)(fd, agent, buffer, SA_HEADER + n, timeout, retries);
	}
	return err;
}

int umad_recv(int fd, void *umad, int *length, int timeout)
{
	int capacity = *length, agent = NEXT(umad_recv)(fd, umad, length, timeout);
	uint8_t *mad = umad_get_mad(umad), buffer[512], *piece = umad_get_mad(buffer);

	if (agent < 0)
		return agent;
	if (getenv("FABRIC_SM") && mad[1] == CLASS_DM) {
		refuse(fd, agent, umad, *length);
		*length = capacity;
		return umad_recv(fd, umad, length, timeout);
	}
	if (getenv("FABRIC_SM") && (mad[1] == CLASS_LID_ROUTED || mad[1] == CLASS_DIRECTED))
		fake_is_dm(mad);
	if (mad[1] != CLASS_SA || (mad[RMPP_FLAGS] & 7) != (ACTIVE | FIRST) || be32toh(*(uint32_t *)(mad + 28)) != 1)
		return agent;
	do {
		int n = 256;

		if (NEXT(umad_recv)(fd, buffer, &n, 2000) < 0)
			return -EIO;
		if (*length + n - SA_HEADER > capacity)
			return -ENOSPC;
		memcpy(mad + *length, piece + SA_HEADER, n - SA_HEADER);
		*length += n - SA_HEADER;
	} while (!(piece[RMPP_FLAGS] & LAST));
	return agent;
}
