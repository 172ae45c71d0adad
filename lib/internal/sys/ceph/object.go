//go:build ceph

package ceph

// #include "ceph.h"
import "C"

import (
	"encoding/binary"
	"errors"
	"slices"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"
)

// An Object is one whose omap is used, and which its client watches.
type Object struct {
	pool     *Pool
	name     string
	handle   handle
	listener uint64
	cookie   atomic.Uint64 // of the watch, or 0
}

// Watch creates the object if need be. answer is called for each Notify of any client,
// on a goroutine of its own, and returns nil to stay silent.
func (p *Pool) Watch(name string, answer func(number uint64) []byte) (*Object, error) {
	if !p.handle.enter() {
		return nil, ErrClosed
	}
	o := &Object{pool: p, name: name}
	o.listener = listen(func(e C.struct_event) {
		if reply := answer(binary.LittleEndian.Uint64(binary.NativeEndian.AppendUint64(nil, uint64(e.payload)))); reply != nil {
			_ = o.handle.call(func(s *cStrings) C.int { // Its failure is silence too.
				return C.x_rados_notify_ack(p.pool, s.of(name), e.notify_id, e.cookie, chars(reply), C.int(len(reply)))
			})
		}
	})
	err := o.handle.call(func(s *cStrings) C.int { return C.create_object(p.pool, s.of(name)) })
	if err == nil {
		err = o.rewatch()
	}
	if err != nil {
		o.Close()
		return nil, err
	}
	return o, nil
}

func (o *Object) rewatch() error {
	return o.handle.call(func(s *cStrings) C.int {
		var cookie C.uint64_t
		rc := C.watch_object(o.pool.pool, s.of(o.name), C.uint64_t(o.listener), &cookie)
		if rc == 0 {
			o.replaceWatch(uint64(cookie))
		}
		return rc
	})
}

func (o *Object) replaceWatch(cookie uint64) {
	if old := o.cookie.Swap(cookie); old != 0 {
		C.x_rados_unwatch2(o.pool.pool, C.uint64_t(old)) // It is freed whatever the OSD says.
	}
}

// Close ends the watch.
func (o *Object) Close() {
	if unlisten(o.listener); o.handle.close() {
		o.replaceWatch(0)
		o.pool.handle.calls.Done()
	}
}

// Notify returns the answers that come in time. If its own watch has expired, it makes a new one.
func (o *Object) Notify(number uint64, limit time.Duration) (answers [][]byte, err error) {
	watching := false
	err = o.handle.call(func(s *cStrings) C.int {
		var reply *C.char
		var length, answered, late C.size_t
		payload := binary.LittleEndian.AppendUint64(nil, number)
		rc := C.x_rados_notify2(o.pool.pool, s.of(o.name), chars(payload), C.int(len(payload)), C.uint64_t(limit.Milliseconds()), &reply, &length)
		defer C.x_rados_buffer_free(reply)
		if watching = length == 0; rc < 0 && rc != -C.int(syscall.ETIMEDOUT) {
			return rc
		} else if length == 0 {
			return 0
		}
		var acks *C.struct_notify_ack_t
		var timeouts *C.struct_notify_timeout_t
		if rc = C.x_rados_decode_notify_response(reply, length, &acks, &answered, &timeouts, &late); rc < 0 {
			return rc
		}
		defer C.x_rados_free_notify_response(acks, answered, timeouts)
		watching = slices.ContainsFunc(unsafe.Slice(timeouts, late), func(t C.struct_notify_timeout_t) bool { return t.notifier_id == o.pool.instance })
		for _, ack := range unsafe.Slice(acks, answered) {
			answers = append(answers, C.GoBytes(unsafe.Pointer(ack.payload), C.int(ack.payload_len)))
			watching = watching || ack.notifier_id == o.pool.instance
		}
		return 0
	})
	if err == nil && !watching {
		err = o.rewatch()
	}
	return answers, err
}

// List returns the pairs whose keys come after one, in order. A long list takes several requests.
func (o *Object) List(after string) (pairs []Pair, err error) {
	for more := true; more && err == nil; {
		err = o.handle.call(func(s *cStrings) C.int {
			listing := C.list_keys(o.pool.pool, s.of(o.name), s.of(after))
			defer C.x_rados_omap_get_end(listing.iterator)
			var key, value *C.char
			var length C.size_t
			for listing.result >= 0 && C.x_rados_omap_get_next(listing.iterator, &key, &value, &length) == 0 && key != nil {
				after = C.GoString(key)
				pairs = append(pairs, Pair{after, C.GoBytes(unsafe.Pointer(value), C.int(length))})
			}
			more = listing.more != 0
			return listing.result
		})
	}
	return pairs, err
}

// Swap does all of this or none: it changes the key guard from was to now, sets a pair, and
// deletes the keys in deleted. A key that is missing counts as empty.
func (o *Object) Swap(guard, was, now string, set Pair, deleted ...string) (won bool, err error) {
	err = o.handle.call(func(s *cStrings) C.int {
		keys := make([]*C.char, len(deleted))
		for i, key := range deleted {
			keys[i] = s.of(key)
		}
		return C.swap_keys(o.pool.pool, s.of(o.name), s.of(guard), s.of(was), s.of(now), s.of(set.Key), chars(set.Value), C.size_t(len(set.Value)),
			unsafe.SliceData(keys), C.size_t(len(keys)))
	})
	if errors.Is(err, syscall.ECANCELED) {
		return false, nil
	}
	return err == nil, err
}
