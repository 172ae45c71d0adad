#include <stdlib.h>
#include <rados/librados.h>
#include <rbd/librbd.h>

// Each becomes x_NAME, which calls the loaded library's NAME.
#define FUNCTIONS(F) \
	F(int, rados_create, (rados_t *a, const char *b), (a, b)) \
	F(int, rados_conf_read_file, (rados_t a, const char *b), (a, b)) \
	F(int, rados_conf_parse_env, (rados_t a, const char *b), (a, b)) \
	F(int, rados_conf_set, (rados_t a, const char *b, const char *c), (a, b, c)) \
	F(int, rados_connect, (rados_t a), (a)) \
	F(void, rados_shutdown, (rados_t a), (a)) \
	F(int, rados_cluster_fsid, (rados_t a, char *b, size_t c), (a, b, c)) \
	F(int, rados_getaddrs, (rados_t a, char **b), (a, b)) \
	F(uint64_t, rados_get_instance_id, (rados_t a), (a)) \
	F(int, rados_blocklist_add, (rados_t a, char *b, uint32_t c), (a, b, c)) \
	F(int, rados_wait_for_latest_osdmap, (rados_t a), (a)) \
	F(int, rados_ioctx_create, (rados_t a, const char *b, rados_ioctx_t *c), (a, b, c)) \
	F(int, rados_ioctx_create2, (rados_t a, int64_t b, rados_ioctx_t *c), (a, b, c)) \
	F(void, rados_set_pool_full_try, (rados_ioctx_t a), (a)) \
	F(void, rados_ioctx_destroy, (rados_ioctx_t a), (a)) \
	F(int64_t, rados_ioctx_get_id, (rados_ioctx_t a), (a)) \
	F(void, rados_buffer_free, (char *a), (a)) \
	F(int, rados_exec, (rados_ioctx_t a, const char *b, const char *c, const char *d, const char *e, size_t f, char *g, size_t h), (a, b, c, d, e, f, g, h)) \
	F(int, rados_append, (rados_ioctx_t a, const char *b, const char *c, size_t d), (a, b, c, d)) \
	F(int, rados_remove, (rados_ioctx_t a, const char *b), (a, b)) \
	F(int, rados_stat, (rados_ioctx_t a, const char *b, uint64_t *c, time_t *d), (a, b, c, d)) \
	F(int, rados_watch3, (rados_ioctx_t a, const char *b, uint64_t *c, rados_watchcb2_t d, rados_watcherrcb_t e, uint32_t f, void *g), (a, b, c, d, e, f, g)) \
	F(int, rados_unwatch2, (rados_ioctx_t a, uint64_t b), (a, b)) \
	F(int, rados_watch_flush, (rados_t a), (a)) \
	F(int, rados_notify2, (rados_ioctx_t a, const char *b, const char *c, int d, uint64_t e, char **f, size_t *g), (a, b, c, d, e, f, g)) \
	F(int, rados_notify_ack, (rados_ioctx_t a, const char *b, uint64_t c, uint64_t d, const char *e, int f), (a, b, c, d, e, f)) \
	F(int, rados_decode_notify_response, (char *a, size_t b, struct notify_ack_t **c, size_t *d, struct notify_timeout_t **e, size_t *f), (a, b, c, d, e, f)) \
	F(void, rados_free_notify_response, (struct notify_ack_t *a, size_t b, struct notify_timeout_t *c), (a, b, c)) \
	F(rados_write_op_t, rados_create_write_op, (void), ()) \
	F(void, rados_release_write_op, (rados_write_op_t a), (a)) \
	F(void, rados_write_op_create, (rados_write_op_t a, int b, const char *c), (a, b, c)) \
	F(void, rados_write_op_omap_cmp, (rados_write_op_t a, const char *b, uint8_t c, const char *d, size_t e, int *f), (a, b, c, d, e, f)) \
	F(void, rados_write_op_omap_set, (rados_write_op_t a, char const *const *b, char const *const *c, const size_t *d, size_t e), (a, b, c, d, e)) \
	F(void, rados_write_op_omap_rm_keys, (rados_write_op_t a, char const *const *b, size_t c), (a, b, c)) \
	F(int, rados_write_op_operate, (rados_write_op_t a, rados_ioctx_t b, const char *c, time_t *d, int e), (a, b, c, d, e)) \
	F(rados_read_op_t, rados_create_read_op, (void), ()) \
	F(void, rados_release_read_op, (rados_read_op_t a), (a)) \
	F(void, rados_read_op_omap_get_vals2, (rados_read_op_t a, const char *b, const char *c, uint64_t d, rados_omap_iter_t *e, unsigned char *f, int *g), (a, b, c, d, e, f, g)) \
	F(int, rados_read_op_operate, (rados_read_op_t a, rados_ioctx_t b, const char *c, int d), (a, b, c, d)) \
	F(int, rados_omap_get_next, (rados_omap_iter_t a, char **b, char **c, size_t *d), (a, b, c, d)) \
	F(void, rados_omap_get_end, (rados_omap_iter_t a), (a)) \
	F(int, rbd_open, (rados_ioctx_t a, const char *b, rbd_image_t *c, const char *d), (a, b, c, d)) \
	F(int, rbd_open_by_id, (rados_ioctx_t a, const char *b, rbd_image_t *c, const char *d), (a, b, c, d)) \
	F(int, rbd_close, (rbd_image_t a), (a)) \
	F(int, rbd_stat, (rbd_image_t a, rbd_image_info_t *b, size_t c), (a, b, c)) \
	F(int, rbd_get_id, (rbd_image_t a, char *b, size_t c), (a, b, c)) \
	F(int64_t, rbd_get_data_pool_id, (rbd_image_t a), (a)) \
	F(int, rbd_get_features, (rbd_image_t a, uint64_t *b), (a, b)) \
	F(int, rbd_lock_acquire, (rbd_image_t a, rbd_lock_mode_t b), (a, b)) \
	F(int, rbd_config_image_list, (rbd_image_t a, rbd_config_option_t *b, int *c), (a, b, c)) \
	F(void, rbd_config_image_list_cleanup, (rbd_config_option_t *a, int b), (a, b)) \
	F(int, rbd_update_watch, (rbd_image_t a, uint64_t *b, rbd_update_callback_t c, void *d), (a, b, c, d)) \
	F(int, rbd_update_unwatch, (rbd_image_t a, uint64_t b), (a, b)) \
	F(int, rbd_diff_iterate2, (rbd_image_t a, const char *b, uint64_t c, uint64_t d, uint8_t e, uint8_t f, int (*g)(uint64_t, size_t, int, void *), void *h), (a, b, c, d, e, f, g, h)) \
	F(int, rbd_aio_create_completion, (void *a, rbd_callback_t b, rbd_completion_t *c), (a, b, c)) \
	F(ssize_t, rbd_aio_get_return_value, (rbd_completion_t a), (a)) \
	F(void, rbd_aio_release, (rbd_completion_t a), (a)) \
	F(int, rbd_aio_read, (rbd_image_t a, uint64_t b, size_t c, char *d, rbd_completion_t e), (a, b, c, d, e)) \
	F(int, rbd_aio_write, (rbd_image_t a, uint64_t b, size_t c, const char *d, rbd_completion_t e), (a, b, c, d, e)) \
	F(int, rbd_aio_write_zeroes, (rbd_image_t a, uint64_t b, size_t c, rbd_completion_t d, int e, int f), (a, b, c, d, e, f)) \
	F(ssize_t, rbd_aio_compare_and_write, (rbd_image_t a, uint64_t b, size_t c, const char *d, const char *e, rbd_completion_t f, uint64_t *g, int h), (a, b, c, d, e, f, g, h)) \
	F(int, rbd_aio_flush, (rbd_image_t a, rbd_completion_t b), (a, b))

#define DECLARE(result, name, parameters, arguments) result x_##name parameters;
FUNCTIONS(DECLARE)

// A transfer is a request's memory, from start until Go frees it.
struct transfer {
	uint64_t token, mismatch;
	char data[];
};

// An event is what Ceph's threads write to the pipe: the end of a transfer, or else news for a listener.
struct event {
	struct transfer *transfer;
	int64_t result;
	uint64_t listener, notify_id, cookie, payload;
};

// load returns NULL, or the loader's complaint. Events go to the descriptor events.
const char *load(int events);
int start(rbd_image_t image, uint64_t token, int op, uint64_t offset, size_t length, const char *data);
int watch_image(rbd_image_t image, uint64_t listener, uint64_t *handle);
int watch_object(rados_ioctx_t pool, const char *object, uint64_t listener, uint64_t *cookie);
int create_object(rados_ioctx_t pool, const char *object);
int swap_keys(rados_ioctx_t pool, const char *object, const char *guard, const char *was, const char *now,
	      const char *key, const char *value, size_t length, const char *const *deleted, size_t deleted_count);

struct listing {
	rados_omap_iter_t iterator;
	unsigned char more;
	int result;
};
struct listing list_keys(rados_ioctx_t pool, const char *object, const char *after);

// An extent is the first run of bytes in a range that hold data.
struct extent {
	uint64_t start, end;
};
int find_extent(rbd_image_t image, uint64_t offset, uint64_t length, struct extent *found);
