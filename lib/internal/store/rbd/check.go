package rbd

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"rdmastor/internal/store"
	"rdmastor/internal/sys/ceph"
)

// A Spec says what to open.
type Spec struct {
	Name      Name
	BlockSize int // zero means the default
	ReadOnly  bool
	// Settings must be the same at every gateway of the image.
	Settings map[string]string
	// Known, unless it is zero, is the image that hosts know by this name.
	Known Identity
}

// An Identity tells an image from every other, whatever it is called.
type Identity struct {
	ImageID string `json:"image_id"`
	Serial  string `json:"serial"`
}

var errImageNotFound = errors.New("there is none; make it with rbd create --size SIZE --image-feature layering")

// discardGranularity is librbd's default. BlueStore frees every aligned range of this size, also inside an object.
const discardGranularity = 64 << 10

// checkerLinger lets the checks of one configuration share a connection.
const checkerLinger = time.Second

type checker struct {
	mu         sync.Mutex
	connection *ceph.Pool
	idle       *time.Timer
}

// Check reports what [Client.Open] would, but joins nothing, and does not mind who serves the image.
func (c *Client) Check(spec Spec) (_ store.Info, err error) {
	defer func() { err = about(spec.Name, err) }()
	k := &c.pool(spec.Name.poolName).checker
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.idle == nil || !k.idle.Stop() {
		if k.connection, err = ceph.Connect(spec.Name.access, spec.Name.pool, forced); err != nil {
			return store.Info{}, err
		}
		k.idle = time.AfterFunc(time.Hour, k.connection.Close)
	}
	defer k.idle.Reset(checkerLinger)
	image, err := openImage(k.connection, spec.Name, "", func(*ceph.Image) {})
	if err != nil {
		return store.Info{}, err
	}
	info, _, err := c.describe(k.connection, image, spec)
	return info, errors.Join(err, image.Close())
}

func about(name Name, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the Ceph image %q: %w", name, err)
}

func openImage(connection *ceph.Pool, name Name, id string, changed func(*ceph.Image)) (*ceph.Image, error) {
	image, err := connection.OpenImage(name.image, id, changed)
	if errors.Is(err, syscall.ENOENT) {
		return nil, errImageNotFound
	}
	return image, err
}

// describe refuses an image that cannot be served safely.
func (c *Client) describe(connection *ceph.Pool, image *ceph.Image, spec Spec) (store.Info, ceph.ImageInfo, error) {
	own, err := image.Info()
	var overrides map[string]string
	if err == nil {
		overrides, err = image.Overrides()
	}
	if err != nil {
		return store.Info{}, own, err
	}
	for _, key := range slices.Sorted(maps.Keys(forced)) {
		if value, ok := overrides[key]; ok && value != forced[key] {
			return store.Info{}, own, fmt.Errorf("it or its pool sets %s to %.64q, but that must be %s; remove the setting with rbd config", key, value, forced[key])
		}
	}
	if c.self.Number != 0 && own.Features&ceph.ExclusiveLock != 0 {
		var features []string
		for bit, name := range map[uint64]string{ceph.ExclusiveLock: "exclusive-lock", ceph.ObjectMap: "object-map", ceph.FastDiff: "fast-diff", ceph.Journaling: "journaling"} {
			if own.Features&bit != 0 {
				features = append(features, name)
			}
		}
		slices.Sort(features)
		return store.Info{}, own, fmt.Errorf("its exclusive lock rules out several gateways; run rbd feature disable %s %s", spec.Name, strings.Join(features, " "))
	}
	block := cmp.Or(spec.BlockSize, store.DefaultBlockSize)
	if own.Size < int64(block) {
		return store.Info{}, own, fmt.Errorf("it has %d bytes, less than one block of %d", own.Size, block)
	}
	// Hosts remember the result, so the rule must never change.
	sum := sha256.Sum256(fmt.Appendf(nil, "rdmastor rbd %s %d %s", connection.FSID, connection.ID, own.ID))
	serial := store.SerialOf([16]byte(sum[:]))
	return store.Info{
		Size: own.Size - own.Size%int64(block), IsDevice: true, BlockSize: block, ReadOnly: spec.ReadOnly, NonRotational: true,
		Serial: serial, BackingID: store.NewUniqueBackingID("rbd:" + serial),
		Geometry: store.Geometry{DiscardGranularity: min(discardGranularity, own.ObjectSize)},
	}, own, nil
}
