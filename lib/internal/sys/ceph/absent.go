//go:build !ceph

package ceph

import (
	"errors"
	"time"
)

var errAbsent = errors.New("this build has no Ceph support; install librbd-dev and a C compiler, and run make again")

// Without the tag ceph, Connect fails, so there never is one of these.
type (
	Pool struct {
		FSID, Address string
		ID            int64
	}
	Object struct{}
	Image  struct{}
)

func Connect(Access, string, map[string]string) (*Pool, error) { return nil, errAbsent }

func (*Pool) Close()                                                 {}
func (*Pool) Blocklist(string, time.Duration) error                  { return errAbsent }
func (*Pool) ProbeSpace(int64, string) error                         { return errAbsent }
func (*Pool) AwaitMap() error                                        { return errAbsent }
func (*Pool) ImageExists(string) (bool, error)                       { return false, errAbsent }
func (*Pool) Watch(string, func(uint64) []byte) (*Object, error)     { return nil, errAbsent }
func (*Pool) OpenImage(string, string, func(*Image)) (*Image, error) { return nil, errAbsent }

func (*Object) Close()                                                     {}
func (*Object) Notify(uint64, time.Duration) ([][]byte, error)             { return nil, errAbsent }
func (*Object) List(string) ([]Pair, error)                                { return nil, errAbsent }
func (*Object) Swap(string, string, string, Pair, ...string) (bool, error) { return false, errAbsent }

func (*Image) Close() error                              { return errAbsent }
func (*Image) Info() (ImageInfo, error)                  { return ImageInfo{}, errAbsent }
func (*Image) Overrides() (map[string]string, error)     { return nil, errAbsent }
func (*Image) Lock() error                               { return errAbsent }
func (*Image) Extent(int64, int64) (int64, int64, error) { return 0, 0, errAbsent }
func (*Image) Start(r Request)                           { r.Done(errAbsent) }
func (*Image) Busy() bool                                { return false }
func (*Image) Abandon(error)                             {}
func (*Image) ReadHeaderSize() (int64, error)            { return 0, errAbsent }
