// Package config describes what a daemon serves, and decides who may use it.
// Package saveconfig builds a [Config]. Once served it is not modified, so
// goroutines may share it.
package config

import (
	"net/netip"
	"time"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/internal/server/load"
	"rdmastor/internal/store"
	"rdmastor/internal/store/rbd"
)

// A Fabric is a transport family, named as in saveconfig.json.
type Fabric string

// The fabrics that have a daemon.
const (
	ISCSI Fabric = "iscsi" // includes iSER
	SRPT  Fabric = "srpt"
)

// DefaultPort is where the fabric's daemon listens unless told otherwise.
func (f Fabric) DefaultPort() uint16 {
	if f == SRPT {
		return 5555
	}
	return 3260
}

// Options are a daemon's command line, as typed.
type Options struct {
	Fabric Fabric
	Disks  []string // a path, ram:SIZE, ram:IMAGE, null:SIZE or rbd:POOL/IMAGE each
	File   string   // --config; without it or Disks, the usual places are searched
	Listen []string // --listen: ADDR:PORT, ADDR or :PORT; each offers iSER too
	Name   string   // --name
	GUID   string   // --guid
	Allow  []string // --allow: an initiator's name, an address, a network or "any"
	// These are --page-cache, --read-only and --block-size.
	PageCache, ReadOnly bool
	BlockSize           int
	// Gateway is --gateway, or 0.
	Gateway     int
	SingleOwner bool
	// Text, if set, is used in place of what the file holds now.
	Text []byte
	// DataDir is --data-dir or its default. It is empty if there is neither.
	DataDir string
}

// A Config is everything that one daemon serves.
type Config struct {
	File    string   // the saveconfig.json that was read; empty with DISK arguments
	Text    []byte   // what it held
	Stores  []*Store // only those behind a LUN of Targets
	Targets []*Target
	// Unmapped are the usable storage objects that have no LUN in Targets. They are not opened.
	Unmapped []*Store
	// GUID is SRP's id_ext and ioc_guid, and Listen its IP addresses. With a file
	// and no --listen there are none.
	GUID          uint64
	Listen        []netip.AddrPort
	DiscoveryAuth Auth
	// AllowedUIDs, unless empty, are the only local users who may log in or discover. See [Config.AdmitUser].
	AllowedUIDs []uint32
	// Gateway is [Options.Gateway]. The tags and relative port IDs are counted from PortsPerGateway times it.
	Gateway int
	// Unused holds the JSON paths of harmless settings that have no effect here.
	Unused []string
	// Problems are those of the load.
	Problems Problems
}

// PortsPerGateway keeps the tags and relative port IDs of one gateway from those of the next.
const PortsPerGateway = 256

// A Store describes a storage object.
type Store struct {
	Name   string // unique in its Config, and safe as a file name
	Origin string // where it was defined, in the form of [Problem.Path]
	// Object is PLUGIN/NAME. Unlike Name and Origin, it does not depend on other objects.
	Object string

	// These are explained at [store.Spec].
	Kind                        store.Kind
	Path, Image                 string
	Size                        int64
	BlockSize                   int
	ReadOnly, WriteBack, Direct bool

	// RBD is the image of a store of that kind.
	RBD rbd.Name

	// MustBeRawFormat marks a DISK argument without raw:, which is refused if it is an image of another format.
	MustBeRawFormat bool

	NonRotational bool
	Identity      Identity
	// IdentityInStore marks a serial number that only stands for the one that the store will give.
	IdentityInStore bool
	// FreshIdentity marks a serial number that was drawn for this load.
	FreshIdentity bool
	// Unidentified marks one that had to derive from a path that did not answer.
	Unidentified bool
	Features     Features
	Limits       Limits
	// Groups are the ALUA groups.
	Groups []*PortGroup
}

// Spec returns what package store needs to open s.
func (s *Store) Spec() *store.Spec {
	return &store.Spec{
		Kind: s.Kind, Path: s.Path, Image: s.Image, Size: s.Size, BlockSize: s.BlockSize,
		ReadOnly: s.ReadOnly, WriteBack: s.WriteBack, Direct: s.Direct, WWID: s.Identity.WWID(),
	}
}

// OpensAs reports whether opening s gives the same store as opening other.
func (s *Store) OpensAs(other *Store) bool {
	return *s.Spec() == *other.Spec() && s.RBD == other.RBD && (s.Kind != store.RBD || s.Features == other.Features)
}

// Limits are the attributes max_iops and max_bytes_per_sec.
type Limits = load.Limits

// Features are the optional parts of SCSI that a store offers.
type Features struct {
	Unmap, WriteSameUnmap                     bool
	NoCompareAndWrite, NoCopy, NoReservations bool
	AlwaysPersist                             bool
	// Gateway says that other processes may serve the store too, and SingleOwner that one at a time writes it.
	Gateway, SingleOwner bool
}

// A PortGroup is the TPGs through which a store has one ALUA state.
type PortGroup struct {
	ID                            uint16
	State                         uint8
	Preferred, Implicit, Explicit bool
	TPGs                          []*TPG
}

// Auth says how an initiator may, or must, prove who it is.
type Auth struct {
	Required bool
	// CHAP is used whenever it is enabled and the initiator offers it.
	CHAP chap.Config
	// Unusable says why secrets that were given are not in CHAP.
	Unusable string
}

// A Target is an iSCSI target node or an SRP target port.
type Target struct {
	Name string // lower case
	TPGs []*TPG // ordered by tag
}

// A TPG is a target portal group: some LUNs, the addresses that reach them and
// who may use them. Ask [TPG.Admit] rather than reading the access fields.
type TPG struct {
	Tag uint16
	// PortID is the relative target port, which no other TPG of the Config has.
	PortID uint16
	// PortName is the target port's name in SCSI.
	PortName string
	Origin   string // its JSON path; empty with DISK arguments
	Enabled  bool
	// ClosedBy is the JSON path of a mistake that keeps everyone out.
	ClosedBy string
	Portals  []Portal  // no address is in two TPGs of one target
	LUNs     []Mapping // ordered by LUN
	ACLs     []ACL

	// Networks, unless empty, are the only places an initiator may come from.
	Networks         []netip.Prefix
	DemoMode         bool // an initiator with no ACL gets every LUN
	DemoWriteProtect bool // but read-only
	DemoDiscovery    bool // discovery lists the TPG to initiators it would refuse
	ListDisabled     bool // discovery lists the TPG even while it is disabled
	DemoAuth         Auth // for initiators with no ACL
	// DemoClosedBy is the JSON path of an ACL whose name cannot be read. Its initiator may be any of those.
	DemoClosedBy string

	CommandDepth int // commands that one session may have outstanding
	LoginTimeout time.Duration
	Alias        string // iSCSI's TargetAlias
	SRP          SRPSettings
	// Params are the target's wishes in an iSCSI login.
	Params negotiate.Params
}

// A Portal is an address to listen on.
type Portal struct {
	Addr netip.AddrPort
	ISER bool // iSER as well as TCP
}

// A Mapping gives a store a LUN.
type Mapping struct {
	LUN      uint16
	Store    *Store // one of Config.Stores
	ReadOnly bool
	// ACL is the initiator of the ACL that has the mapping, if that sets Limits.
	// They bound all its mappings together.
	ACL    string
	Limits Limits
}

// An ACL admits one initiator.
type ACL struct {
	Initiator string    // lower case
	LUNs      []Mapping // as the initiator numbers them, in order
	Auth      Auth
	Timeouts  Timeouts
	ClosedBy  string // as in a TPG
}

// SRPSettings are the attributes of an srpt TPG.
type SRPSettings struct {
	SendDepth   int // srp_sq_size
	MaxResponse int // srp_max_rsp_size
	MaxRDMA     int // srp_max_rdma_size, which is only advertised, as by ib_srpt
}
