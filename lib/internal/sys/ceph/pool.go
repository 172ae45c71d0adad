//go:build ceph

package ceph

// #include "ceph.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"
	"time"
	"unsafe"
)

// headerPrefix followed by an image ID is the name of that image's header object.
const headerPrefix = "rbd_header."

// A Pool is one client's connection to one pool.
type Pool struct {
	// FSID names the cluster, and Address the client.
	FSID, Address string
	ID            int64

	handle   handle
	cluster  C.rados_t
	pool     C.rados_ioctx_t
	instance C.uint64_t
}

// Connect reads Ceph's configuration and CEPH_ARGS as Ceph's own tools do, and then applies forced.
func Connect(access Access, name string, forced map[string]string) (*Pool, error) {
	if err := load(); err != nil {
		return nil, err
	}
	var texts cStrings
	defer texts.free()
	p := &Pool{}
	if err := check(C.x_rados_create(&p.cluster, texts.orNull(access.User))); err != nil {
		return nil, fmt.Errorf("making a Ceph client: %w", err)
	}
	if err := p.connect(&texts, access, name, forced); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Pool) connect(texts *cStrings, access Access, name string, forced map[string]string) error {
	// With no file at all, CEPH_ARGS or DNS may still name the monitors.
	confErr := check(C.x_rados_conf_read_file(p.cluster, texts.orNull(access.ConfigFile)))
	if confErr != nil && (access.ConfigFile != "" || !errors.Is(confErr, syscall.ENOENT)) {
		return fmt.Errorf("reading Ceph's configuration %q: %w", cmp.Or(access.ConfigFile, "ceph.conf"), confErr)
	}
	if err := check(C.x_rados_conf_parse_env(p.cluster, nil)); err != nil {
		return fmt.Errorf("reading CEPH_ARGS: %w", err)
	}
	for key, value := range forced {
		err := check(C.x_rados_conf_set(p.cluster, texts.of(key), texts.of(value)))
		if key == ReplicaReadPolicy && errors.Is(err, syscall.ENOENT) {
			continue
		} else if err != nil {
			return fmt.Errorf("setting Ceph's %s: %w", key, err)
		}
	}
	user := "client." + cmp.Or(access.User, "admin")
	switch err := check(C.x_rados_connect(p.cluster)); {
	case err == nil:
	case errors.Is(err, syscall.ETIMEDOUT):
		return fmt.Errorf("no Ceph monitor answers: %w", err)
	case confErr != nil:
		return fmt.Errorf("cannot connect to Ceph (%w), and there is no /etc/ceph/ceph.conf; CEPH_CONF or conf= names another", err)
	default:
		return fmt.Errorf("cannot connect to Ceph as %q (%w); check mon_host and that user's keyring", user, err)
	}
	if err := check(C.x_rados_ioctx_create(p.cluster, texts.of(name), &p.pool)); errors.Is(err, syscall.ENOENT) {
		return fmt.Errorf("there is no pool %q", name)
	} else if err != nil {
		return fmt.Errorf("opening the pool %q: %w", name, err)
	}
	// By default librados queues all writes to a full pool, including watches and deletions. Images inherit this flag.
	C.x_rados_set_pool_full_try(p.pool)
	var fsid [64]C.char
	var address *C.char
	if err := cmp.Or(check(C.x_rados_cluster_fsid(p.cluster, &fsid[0], C.size_t(len(fsid)))), check(C.x_rados_getaddrs(p.cluster, &address))); err != nil {
		return fmt.Errorf("asking for the cluster's ID and this client's address: %w", err)
	}
	defer C.free(unsafe.Pointer(address))
	p.FSID, p.Address, p.ID = C.GoString(&fsid[0]), C.GoString(address), int64(C.x_rados_ioctx_get_id(p.pool))
	p.instance = C.x_rados_get_instance_id(p.cluster)
	return nil
}

// Close waits until the pool's images and objects have been closed.
func (p *Pool) Close() {
	if !p.handle.close() {
		return
	}
	if p.pool != nil {
		C.x_rados_watch_flush(p.cluster)
		C.x_rados_ioctx_destroy(p.pool)
	}
	C.x_rados_shutdown(p.cluster)
}

// Blocklist has the OSDs refuse a client, once they have the new map.
func (p *Pool) Blocklist(address string, term time.Duration) error {
	return p.handle.call(func(s *cStrings) C.int {
		return C.x_rados_blocklist_add(p.cluster, s.of(address), C.uint32_t(term/time.Second))
	})
}

// AwaitMap fetches the latest OSD map.
func (p *Pool) AwaitMap() error {
	return p.handle.call(func(*cStrings) C.int { return C.x_rados_wait_for_latest_osdmap(p.cluster) })
}

// ImageExists reports whether the pool has the header object of the image with this id. An image in the trash exists.
func (p *Pool) ImageExists(id string) (bool, error) {
	err := p.handle.call(func(s *cStrings) C.int { return C.x_rados_stat(p.pool, s.of(headerPrefix+id), nil, nil) })
	if errors.Is(err, syscall.ENOENT) {
		return false, nil
	}
	return err == nil, err
}

// ProbeSpace appends one byte to object in the pool with the ID poolID, and then deletes object.
// The error is ENOSPC if an OSD of that pool is full, and EDQUOT if the pool has reached its quota.
func (p *Pool) ProbeSpace(poolID int64, object string) error {
	return p.handle.call(func(s *cStrings) C.int {
		var ioContext C.rados_ioctx_t
		if rc := C.x_rados_ioctx_create2(p.cluster, C.int64_t(poolID), &ioContext); rc < 0 {
			return rc
		}
		defer C.x_rados_ioctx_destroy(ioContext)
		C.x_rados_set_pool_full_try(ioContext)
		rc := C.x_rados_append(ioContext, s.of(object), s.of("0"), 1)
		if rc == 0 {
			C.x_rados_remove(ioContext, s.of(object)) // Another client may have deleted it first.
		}
		return rc
	})
}
