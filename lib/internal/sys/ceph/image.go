//go:build ceph

package ceph

// #include "ceph.h"
import "C"

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"sync"
	"syscall"
	"unsafe"
)

// An Image is open until Close.
type Image struct {
	pool     *Pool
	image    C.rbd_image_t
	handle   handle // also counts the requests that Ceph has
	listener uint64
	watch    C.uint64_t

	mu        sync.Mutex
	slots     []Request // Done is nil in those that are free or abandoned
	free      []uint32
	abandoned error
}

// OpenImage opens the image with the ID if there is one, and else that with the name. changed
// is called, on a goroutine of its own, when its size or anything else about it may have changed.
func (p *Pool) OpenImage(name, id string, changed func(*Image)) (*Image, error) {
	if !p.handle.enter() {
		return nil, ErrClosed
	}
	i := &Image{pool: p}
	err := i.handle.call(func(s *cStrings) C.int {
		var image C.rbd_image_t
		defer func() { i.image = image }()
		if id != "" {
			return C.x_rbd_open_by_id(p.pool, s.of(id), &image, nil)
		}
		return C.x_rbd_open(p.pool, s.of(name), &image, nil)
	})
	if err != nil {
		p.handle.calls.Done()
		return nil, err
	}
	i.listener = listen(func(C.struct_event) { changed(i) })
	listeners.Lock()
	listeners.images[i.listener] = i
	listeners.Unlock()
	var watch C.uint64_t
	err = check(C.watch_image(i.image, C.uint64_t(i.listener), &watch))
	if i.watch = watch; err != nil {
		return nil, cmp.Or(err, i.Close())
	}
	return i, nil
}

// Close waits for the requests that Ceph has, abandoned ones too.
func (i *Image) Close() error {
	if !i.handle.close() {
		return nil
	}
	defer i.pool.handle.calls.Done()
	unlisten(i.listener)
	C.x_rbd_update_unwatch(i.image, i.watch)
	return check(C.x_rbd_close(i.image))
}

// Info asks the cluster if the image has changed.
func (i *Image) Info() (info ImageInfo, err error) {
	err = i.handle.call(func(*cStrings) C.int {
		var stat C.rbd_image_info_t
		var features C.uint64_t
		var id [128]C.char
		rc := min(C.x_rbd_stat(i.image, &stat, C.sizeof_rbd_image_info_t), C.x_rbd_get_features(i.image, &features),
			C.x_rbd_get_id(i.image, &id[0], C.size_t(len(id))))
		info = ImageInfo{ID: C.GoString(&id[0]), Size: int64(stat.size), ObjectSize: int(stat.obj_size), Features: uint64(features)}
		info.DataPoolID = int64(C.x_rbd_get_data_pool_id(i.image))
		return rc
	})
	return info, err
}

// ReadHeaderSize reads the image's size from its header object, whereas [Image.Info] returns what librbd has cached.
// The error is ENOENT if the image has been deleted.
func (i *Image) ReadHeaderSize() (int64, error) {
	var reply [9]byte // the object order, then the size
	err := i.handle.call(func(s *cStrings) C.int {
		var id [128]C.char
		if rc := C.x_rbd_get_id(i.image, &id[0], C.size_t(len(id))); rc < 0 {
			return rc
		}
		snapshotID := binary.LittleEndian.AppendUint64(nil, C.LIBRADOS_SNAP_HEAD)
		return C.x_rados_exec(i.pool.pool, s.of(headerPrefix+C.GoString(&id[0])), s.of("rbd"), s.of("get_size"),
			chars(snapshotID), C.size_t(len(snapshotID)), chars(reply[:]), C.size_t(len(reply)))
	})
	return int64(binary.LittleEndian.Uint64(reply[1:])), err
}

// Overrides returns the settings that the image or its pool makes, which win over the client's.
func (i *Image) Overrides() (map[string]string, error) {
	settings := map[string]string{}
	return settings, i.handle.call(func(*cStrings) C.int {
		var options []C.rbd_config_option_t
		// Each call reads the metadata of the pool and the image, so start with room for all options.
		count, rc := C.int(256), -C.int(syscall.ERANGE)
		for rc == -C.int(syscall.ERANGE) {
			options = make([]C.rbd_config_option_t, count)
			rc = C.x_rbd_config_image_list(i.image, &options[0], &count)
		}
		if rc < 0 {
			return rc
		}
		defer C.x_rbd_config_image_list_cleanup(&options[0], count)
		for _, option := range options[:count] {
			if option.source != C.RBD_CONFIG_SOURCE_CONFIG {
				settings[C.GoString(option.name)] = C.GoString(option.value)
			}
		}
		return 0
	})
}

// Lock takes the image's exclusive lock, and keeps it until Close whoever asks.
func (i *Image) Lock() error {
	return i.handle.call(func(*cStrings) C.int { return C.x_rbd_lock_acquire(i.image, C.RBD_LOCK_MODE_EXCLUSIVE) })
}

// Extent returns the first run of bytes that hold data, of the length at offset. Without one, it is empty and at their end.
func (i *Image) Extent(offset, length int64) (start, end int64, err error) {
	var found C.struct_extent
	err = i.handle.call(func(*cStrings) C.int { return C.find_extent(i.image, C.uint64_t(offset), C.uint64_t(length), &found) })
	return int64(found.start), int64(found.end), err
}

// Start does not block. r.Data is the image's until r.Done.
func (i *Image) Start(r Request) {
	if !i.handle.enter() {
		r.Done(ErrClosed)
		return
	}
	// The lock keeps Abandon from giving the data back while it is copied.
	i.mu.Lock()
	err := i.abandoned
	if err == nil {
		if len(i.free) == 0 {
			i.free, i.slots = append(i.free, uint32(len(i.slots))), append(i.slots, Request{})
		}
		slot := i.free[len(i.free)-1]
		length := C.size_t(cmp.Or(int64(len(r.Data)), r.Length))
		if err = check(C.start(i.image, C.uint64_t(i.listener<<32|uint64(slot)), C.int(r.Op), C.uint64_t(r.Offset), length, chars(r.Data))); err == nil {
			i.free, i.slots[slot] = i.free[:len(i.free)-1], r
		}
	}
	if i.mu.Unlock(); err != nil {
		i.handle.calls.Done()
		r.Done(err)
	}
}

func complete(t *C.struct_transfer, result int64) {
	listeners.Lock()
	i, slot := listeners.images[uint64(t.token>>32)], uint32(t.token)
	listeners.Unlock()
	i.mu.Lock()
	r := i.slots[slot]
	i.slots[slot], i.free = Request{}, append(i.free, slot)
	i.mu.Unlock()

	err := check(result)
	switch {
	case r.Done == nil:
	case r.Op == CompareAndWrite && result == -int64(syscall.EILSEQ):
		err = Mismatch(t.mismatch % MaxCompare) // Ceph 16 gets the rest of the offset wrong.
	case r.Op != Read || err != nil:
	case result != int64(len(r.Data)):
		err = fmt.Errorf("the image ends after %d of them", result)
	default:
		copy(r.Data, unsafe.Slice((*byte)(unsafe.Add(unsafe.Pointer(t), C.sizeof_struct_transfer)), result))
	}
	C.free(unsafe.Pointer(t))
	if i.handle.calls.Done(); r.Done != nil {
		r.Done(err)
	}
}

// Busy reports whether Ceph has a request.
func (i *Image) Busy() bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	return len(i.free) < len(i.slots)
}

// Abandon fails every request, now and from now on. Those that Ceph has may still take effect.
func (i *Image) Abandon(cause error) {
	var dones []func(error)
	i.mu.Lock()
	i.abandoned = cause
	for slot, r := range i.slots {
		if i.slots[slot] = (Request{}); r.Done != nil {
			dones = append(dones, r.Done)
		}
	}
	i.mu.Unlock()
	for _, done := range dones {
		done(cause)
	}
}
