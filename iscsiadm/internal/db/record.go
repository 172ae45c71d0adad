package db

import (
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A Kind says what a record describes.
type Kind string

// The kinds of record.
const (
	Node      Kind = "node"
	Discovery Kind = "discovery"
	Iface     Kind = "iface"
)

// Keys that say what a record is for and how it is bound.
const (
	KeyTarget           = "node.name"
	KeyTPGT             = "node.tpgt"
	KeyAddress          = "node.conn[0].address"
	KeyPort             = "node.conn[0].port"
	KeyStartup          = "node.startup"
	KeyConnStartup      = "node.conn[0].startup"
	KeyDiscoveryAddress = "node.discovery_address"
	KeyDiscoveryPort    = "node.discovery_port"
	KeyDiscoveryType    = "node.discovery_type"
	KeyCHAPAlgorithms   = "node.session.auth.chap_algs"
	KeyIfaceName        = "iface.iscsi_ifacename"
	KeyTransport        = "iface.transport_name"
	KeyNetdev           = "iface.net_ifacename"
	KeyHWAddress        = "iface.hwaddress"
	KeyIPAddress        = "iface.ipaddress"
	KeyInitiatorName    = "iface.initiatorname"

	keyPrefixLen          = "iface.prefix_len"
	keyBootProto          = "iface.bootproto"
	keyDiscoveryStartup   = "discovery.startup"
	keySendTargetsAddress = "discovery.sendtargets.address"
	keySendTargetsPort    = "discovery.sendtargets.port"
)

// Values of KeyDiscoveryType.
const (
	OriginSendTargets = "send_targets"
	OriginStatic      = "static"
	OriginISNS        = "isns"
	OriginFirmware    = "fw"
)

// The built-in ifaces, which have no file and cannot be changed.
const (
	DefaultIface = "default"
	ISERIface    = "iser"
)

// UnknownTPGT is the portal group of a node that was given none.
const UnknownTPGT = -1

// A Setting is a key and its value.
type Setting struct{ Key, Value string }

// A Record is a node, discovery or iface record.
type Record struct {
	kind    Kind
	values  map[string]string // those that differ from the default
	unknown []Setting         // keys of other open-iscsi versions, in file order
	path    string            // the file it came from, if any
}

// New returns a record with the built-in defaults. See [Config] for records
// seeded from iscsid.conf.
func New(kind Kind) *Record { return &Record{kind: kind, values: map[string]string{}} }

// NewIface returns an iface record with the defaults: TCP, bound to nothing.
func NewIface(name string) (*Record, error) {
	if err := checkIfaceName(name); err != nil {
		return nil, err
	}
	r := New(Iface)
	r.values[KeyIfaceName] = name
	return r, nil
}

// Kind returns the record's kind.
func (r *Record) Kind() Kind { return r.kind }

// Clone returns an independent copy.
func (r *Record) Clone() *Record {
	return &Record{kind: r.kind, values: maps.Clone(r.values), unknown: slices.Clone(r.unknown), path: r.path}
}

// Get returns a key's value, or "" if it has none.
func (r *Record) Get(key string) string {
	if value, ok := r.values[key]; ok {
		return value
	}
	if f := schemas[r.kind].byKey[key]; f != nil {
		return f.initial
	}
	for _, s := range slices.Backward(r.unknown) {
		if s.Key == key {
			return s.Value
		}
	}
	return ""
}

// Int returns a key's value as a number, or 0 if it is not one.
func (r *Record) Int(key string) int {
	n, _ := strconv.Atoi(r.Get(key))
	return n
}

// Bool reports whether a key's value is Yes.
func (r *Record) Bool(key string) bool { return r.Get(key) == "Yes" }

// Seconds returns a key's value as a number of seconds.
func (r *Record) Seconds(key string) time.Duration { return time.Duration(r.Int(key)) * time.Second }

// List returns the items of a value such as "SHA256,MD5" or "CRC32C,None".
func (r *Record) List(key string) []string { return listItems(r.Get(key)) }

// Target returns a node's target name.
func (r *Record) Target() string { return r.Get(KeyTarget) }

// TPGT returns a node's portal group tag, or UnknownTPGT.
func (r *Record) TPGT() int { return r.Int(KeyTPGT) }

// IfaceName returns the name of an iface, or of a node's iface.
func (r *Record) IfaceName() string { return r.Get(KeyIfaceName) }

// Transport returns the transport of an iface, or of a node's iface.
func (r *Record) Transport() string { return r.Get(KeyTransport) }

// Address returns the host of a node or discovery record, with no brackets.
func (r *Record) Address() string {
	if r.kind == Discovery {
		return r.Get(keySendTargetsAddress)
	}
	return r.Get(KeyAddress)
}

// Port returns the port of a node or discovery record.
func (r *Record) Port() int {
	if r.kind == Discovery {
		return r.Int(keySendTargetsPort)
	}
	return r.Int(KeyPort)
}

// Set sets any key that the record's kind has, those that identify it
// included. Settings from users go through [Record.Update].
func (r *Record) Set(key, value string) error {
	f := schemas[r.kind].byKey[key]
	if f == nil {
		return invalidf("Cannot modify %s. Invalid param name.", key)
	}
	stored, err := f.canonical(value)
	if errors.Is(err, errNotAChoice) {
		refusal := invalidf("unknown value format '%s' for parameter name '%s'", value, key)
		if r.kind == Node {
			refusal.Lines = append(refusal.Lines, "Unknown parameter "+key+".")
		}
		return refusal
	}
	if err != nil {
		return invalidf("Cannot modify %s: %v.", key, err)
	}
	r.put(f, stored)
	return nil
}

func (r *Record) put(f *field, value string) {
	if value == f.initial {
		delete(r.values, f.key)
	} else {
		r.values[f.key] = value
	}
}

// Update applies a user's settings as "-o update" does: all of them, or none
// and an [InvalidError]. As in open-iscsi, a word given for a number is 0.
func (r *Record) Update(settings []Setting) error {
	if r.kind == Iface && IsBuiltinIface(r.IfaceName()) {
		return invalidf("iface %s is a special interface and cannot be modified.", r.IfaceName())
	}
	fields := r.storedFields()
	for _, s := range settings {
		switch i := indexOf(fields, s.Key); {
		case i < 0:
			return invalidf("Cannot modify %s. Invalid param name.", s.Key)
		case fields[i].identity:
			return invalidf("Cannot modify %s. It is used to look up the record and cannot be changed.", s.Key)
		}
	}
	updated := r.Clone()
	for _, s := range settings {
		if err := updated.Set(s.Key, s.Value); err != nil {
			return err
		}
	}
	*r = *updated
	return nil
}

// BindIface copies into a node the keys that iface sets. Like open-iscsi, it
// leaves out the prefix length.
func (r *Record) BindIface(iface *Record) {
	for key, f := range schemas[Iface].byKey {
		value := iface.Get(key)
		unset := value == "" || f.form == formNumber && value == "0"
		if !unset && key != keyPrefixLen {
			r.put(f, value)
		}
	}
}

// storedFields returns the keys that the record's file may have.
func (r *Record) storedFields() []field {
	ipv6 := r.namedIPv6()
	if ip := r.Get(KeyIPAddress); r.kind != Discovery && ip != "" && ip != "<empty>" {
		ipv6 = r.Get(keyBootProto) != "dhcp" && !strings.Contains(ip, ".")
	}
	return schemas[r.kind].stored.fields(ipv6)
}

func (r *Record) namedIPv6() bool {
	return r.kind != Discovery && strings.Contains(r.IfaceName(), "ipv6")
}

// IsBuiltinIface reports whether name is DefaultIface or ISERIface.
func IsBuiltinIface(name string) bool { return name == DefaultIface || name == ISERIface }

func builtinIface(name string) *Record {
	r := New(Iface)
	r.values[KeyIfaceName] = name
	if name == ISERIface {
		r.values[KeyTransport] = "iser"
	}
	return r
}
