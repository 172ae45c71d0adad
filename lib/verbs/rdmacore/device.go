//go:build rdmacore

package rdmacore

/*
#include <infiniband/verbs.h>

static int max_message(struct ibv_context *context, int port, uint32_t *size)
{
	struct ibv_port_attr attr = {0};
	int err = ibv_query_port(context, port, &attr);
	*size = attr.max_msg_sz;
	return err;
}
*/
import "C"

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"rdmastor/verbs"
)

const (
	// maxQueueDepth is below what adapters advertise, which they grant only for
	// their smallest kind of work request.
	maxQueueDepth = 4096
	// maxReads fits the connection manager's byte, in which 255 means "any".
	maxReads   = 254
	maxMessage = 1 << 30
)

// A device is an open adapter that endpoints share.
type device struct {
	context *C.struct_ibv_context
	name    string
	// entry is what path, in sysfs, was when the device was opened. It may be nil.
	path  string
	entry fs.FileInfo

	driver
	maxDepth                          int
	maxOutboundReads, maxInboundReads int
	// Completion queues take the first so many vectors in turn.
	vectors int
	queues  atomic.Uint32

	// present ends when the kernel begins to remove the device.
	present     context.Context
	markRemoved context.CancelFunc

	// These are guarded by devices.
	holders int
	watched bool
	pairs   map[*C.struct_ibv_qp]*pairWatch
	log     *slog.Logger
}

// devices is process-wide because librdmacm is: it opens each device once.
var devices = struct {
	sync.Mutex
	held map[*C.struct_ibv_context]*device
}{held: map[*C.struct_ibv_context]*device{}}

// holdDevice gives the endpoint the device to which its identifier is bound.
func (ep *endpoint) holdDevice() error {
	devices.Lock()
	defer devices.Unlock()
	d := devices.held[ep.id.verbs]
	if d == nil {
		var err error
		if d, err = describeDevice(ep.id.verbs); err != nil {
			return err
		}
		devices.held[d.context] = d
	}
	d.holders++
	d.log = cmp.Or(ep.log, d.log)
	ep.device = d
	if d.present.Err() != nil {
		return verbs.ErrDeviceRemoved
	}
	return nil
}

func describeDevice(handle *C.struct_ibv_context) (*device, error) {
	name := C.GoString(C.ibv_get_device_name(handle.device))
	var attr C.struct_ibv_device_attr
	if rc := C.ibv_query_device(handle, &attr); rc != 0 {
		return nil, fmt.Errorf("cannot query %s: %w", name, errno(rc))
	}
	if err := unix.SetNonblock(int(handle.async_fd), true); err != nil {
		return nil, fmt.Errorf("cannot watch %s for faults: %w", name, err)
	}
	iwarp := handle.device.transport_type == C.IBV_TRANSPORT_IWARP
	path := C.GoString(&handle.device.dev_path[0])
	entry, _ := os.Stat(path) // without it, removal is known only from the connection manager
	present, markRemoved := context.WithCancel(context.Background())
	return &device{
		context:          handle,
		present:          present,
		markRemoved:      markRemoved,
		name:             name,
		path:             path,
		entry:            entry,
		driver:           describeDriver(uint32(attr.vendor_id), iwarp, attr.device_cap_flags&C.IBV_DEVICE_MEM_MGT_EXTENSIONS != 0),
		vectors:          nearVectors(C.GoString(&handle.device.ibdev_path[0]), int(handle.num_comp_vectors)),
		maxDepth:         min(int(attr.max_qp_wr), int(attr.max_cqe)/2, maxQueueDepth),
		maxOutboundReads: min(int(attr.max_qp_init_rd_atom), maxReads),
		maxInboundReads:  min(int(attr.max_qp_rd_atom), maxReads),
		pairs:            map[*C.struct_ibv_qp]*pairWatch{},
	}, nil
}

// errno converts a result of libibverbs, whose drivers disagree on its sign.
func errno(rc C.int) syscall.Errno { return syscall.Errno(max(rc, -rc)) }

func (d *device) maxMessage(port int) (int, error) {
	var size C.uint32_t
	if rc := C.max_message(d.context, C.int(port), &size); rc != 0 {
		return 0, fmt.Errorf("cannot query port %d of %s: %w", port, d.name, errno(rc))
	}
	if size == 0 { // not every driver says
		return maxMessage, nil
	}
	return int(min(size, maxMessage)), nil
}

// release must come before the holder's identifier is destroyed.
func (d *device) release() {
	devices.Lock()
	defer devices.Unlock()
	if d.holders--; d.holders > 0 {
		return
	}
	delete(devices.held, d.context)
	if d.present.Err() != nil {
		d.disconnectContext()
	}
}
