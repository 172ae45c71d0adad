//go:build ceph

#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "ceph.h"

// The pointer has the header's type, so the compiler checks the table against the header.
#define DEFINE(result, name, parameters, arguments) \
	static __typeof__(name) *loaded_##name; \
	result x_##name parameters { return loaded_##name arguments; }
FUNCTIONS(DEFINE)

static int event_pipe;

const char *load(int events)
{
	// librbd brings librados, whose symbols dlsym finds through it.
	void *library = dlopen("librbd.so.1", RTLD_NOW);

	if (!library)
		return dlerror();
#define FIND(result, name, parameters, arguments) \
	if (!(loaded_##name = dlsym(library, #name))) \
		return dlerror();
	FUNCTIONS(FIND)
	event_pipe = events;
	return NULL;
}

// An event is shorter than PIPE_BUF, so it is written whole.
static void post(struct event event)
{
	while (write(event_pipe, &event, sizeof(event)) < 0 && errno == EINTR)
		;
}

static void completed(rbd_completion_t completion, void *transfer)
{
	int64_t result = x_rbd_aio_get_return_value(completion);

	x_rbd_aio_release(completion);
	post((struct event){.transfer = transfer, .result = result});
}

enum { op_read, op_write, op_zero, op_compare_and_write, op_flush };

int start(rbd_image_t image, uint64_t token, int op, uint64_t offset, size_t length, const char *data)
{
	struct transfer *t = malloc(sizeof(*t) + (op == op_zero ? 0 : length));
	rbd_completion_t c;
	int rc;

	if (!t)
		return -ENOMEM;
	t->token = token;
	if (op == op_write || op == op_compare_and_write)
		memcpy(t->data, data, length);
	if ((rc = x_rbd_aio_create_completion(t, completed, &c)) < 0) {
		free(t);
		return rc;
	}
	switch (op) {
	case op_read:
		rc = x_rbd_aio_read(image, offset, length, t->data, c);
		break;
	case op_write:
		rc = x_rbd_aio_write(image, offset, length, t->data, c);
		break;
	case op_zero:
		rc = x_rbd_aio_write_zeroes(image, offset, length, c, 0, 0);
		break;
	case op_compare_and_write:
		rc = x_rbd_aio_compare_and_write(image, offset, length / 2, t->data, t->data + length / 2, c, &t->mismatch, 0);
		break;
	default:
		rc = x_rbd_aio_flush(image, c);
	}
	if (rc < 0) {
		x_rbd_aio_release(c);
		free(t);
	}
	return rc;
}

static void image_changed(void *listener) { post((struct event){.listener = (uintptr_t)listener}); }

int watch_image(rbd_image_t image, uint64_t listener, uint64_t *handle)
{
	return x_rbd_update_watch(image, handle, image_changed, (void *)(uintptr_t)listener);
}

static void notified(void *listener, uint64_t notify_id, uint64_t cookie, uint64_t notifier, void *data, size_t length)
{
	struct event event = {.listener = (uintptr_t)listener, .notify_id = notify_id, .cookie = cookie};

	if (length >= sizeof(event.payload))
		memcpy(&event.payload, data, sizeof(event.payload));
	post(event);
}

// A watch that has failed shows when its client is missing from the answers to its own notify.
static void watch_failed(void *listener, uint64_t cookie, int error) {}

int watch_object(rados_ioctx_t pool, const char *object, uint64_t listener, uint64_t *cookie)
{
	return x_rados_watch3(pool, object, cookie, notified, watch_failed, 0, (void *)(uintptr_t)listener);
}

// FULL_FORCE lets these small metadata writes succeed in a full pool, where fencing must still work.
static int operate(rados_write_op_t op, rados_ioctx_t pool, const char *object)
{
	int rc = x_rados_write_op_operate(op, pool, object, NULL, LIBRADOS_OPERATION_FULL_FORCE);

	x_rados_release_write_op(op);
	return rc;
}

int create_object(rados_ioctx_t pool, const char *object)
{
	rados_write_op_t op = x_rados_create_write_op();

	x_rados_write_op_create(op, LIBRADOS_CREATE_IDEMPOTENT, NULL);
	return operate(op, pool, object);
}

int swap_keys(rados_ioctx_t pool, const char *object, const char *guard, const char *was, const char *now,
	      const char *key, const char *value, size_t length, const char *const *deleted, size_t deleted_count)
{
	rados_write_op_t op = x_rados_create_write_op();
	const char *keys[] = {guard, key}, *values[] = {now, value};
	size_t lengths[] = {strlen(now), length};

	x_rados_write_op_omap_cmp(op, guard, LIBRADOS_CMPXATTR_OP_EQ, was, strlen(was), NULL);
	x_rados_write_op_omap_rm_keys(op, deleted, deleted_count);
	x_rados_write_op_omap_set(op, keys, values, lengths, 2);
	return operate(op, pool, object);
}

struct listing list_keys(rados_ioctx_t pool, const char *object, const char *after)
{
	rados_read_op_t op = x_rados_create_read_op();
	struct listing listing = {0};
	int rc;

	x_rados_read_op_omap_get_vals2(op, after, "", 1024, &listing.iterator, &listing.more, &listing.result);
	if ((rc = x_rados_read_op_operate(op, pool, object, 0)) < 0)
		listing.result = rc;
	x_rados_release_read_op(op);
	return listing;
}

static int note_extent(uint64_t offset, size_t length, int exists, void *extent)
{
	struct extent *found = extent;

	if (!exists)
		return 0;
	if (offset < found->start)
		*found = (struct extent){offset, offset + length};
	else if (offset == found->end)
		found->end += length;
	return 0;
}

int find_extent(rbd_image_t image, uint64_t offset, uint64_t length, struct extent *found)
{
	*found = (struct extent){offset + length, offset + length};
	return x_rbd_diff_iterate2(image, NULL, offset, length, 1, 0, note_extent, found);
}
