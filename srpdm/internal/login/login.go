// Package login reads and writes the strings that ib_srp's add_target takes.
package login

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strconv"
)

// The I/O classes of SRP's final revision and of revision 10.
const (
	ClassStandard = 0x0100
	classRev10    = 0xff00
)

// A Login names a target and a way to it.
type Login struct {
	// IDExt is in hex, as the target spells it.
	IDExt   string
	IOCGUID uint64
	// Dest is set for RDMA/CM. Otherwise DGID, PKey and ServiceID are.
	Dest      netip.AddrPort
	DGID      [16]byte
	PKey      uint16
	ServiceID uint64
	// Options follow in order. Of two with one key the kernel keeps the last.
	Options []Item
}

func (l Login) String() string {
	text := fmt.Sprintf("id_ext=%s,ioc_guid=%016x,", l.IDExt, l.IOCGUID)
	if l.Dest.IsValid() {
		text += "dest=" + l.Dest.String()
	} else {
		text += fmt.Sprintf("dgid=%x,pkey=%04x,service_id=%016x", l.DGID, l.PKey, l.ServiceID)
	}
	for _, option := range l.Options {
		text += "," + option.String()
	}
	return text
}

// Destination returns the address or the GID that the login goes to.
func (l Login) Destination() string {
	if l.Dest.IsValid() {
		return l.Dest.String()
	}
	return fmt.Sprintf("%x", l.DGID)
}

// With returns l with more options.
func (l Login) With(options ...Item) Login {
	l.Options = slices.Concat(l.Options, options)
	return l
}

// Option returns the value of an option, or "".
func (l Login) Option(key string) string {
	for _, option := range slices.Backward(l.Options) {
		if option.Key == key {
			return option.Value
		}
	}
	return ""
}

// ID returns IDExt as a number.
func (l Login) ID() uint64 { return number(l.IDExt) }

// InitiatorExt returns the initiator_ext option, which defaults to zero.
func (l Login) InitiatorExt() uint64 { return number(l.Option("initiator_ext")) }

// number reads hex digits that have been checked, or none.
func number(digits string) uint64 {
	n, _ := strconv.ParseUint(digits, 16, 64)
	return n
}

// Source returns the address in the src option, if there is one.
func (l Login) Source() netip.Addr {
	addr, _ := parseSource(l.Option("src"))
	return addr.Addr()
}

// InitiatorName returns what a target's ACL must hold to admit this login from
// a local port.
func (l Login) InitiatorName(portGUID, nodeGUID uint64) string {
	first, second := l.InitiatorExt(), portGUID
	if oui := l.IOCGUID >> 40; oui == 0x0005ad || oui == 0x001b0d {
		first, second = 0, nodeGUID // ib_srp's workaround for Topspin and Cisco
	} else if number(l.Option("io_class")) == classRev10 {
		first, second = second, first
	}
	return fmt.Sprintf("ib.%016x%016x", first, second)
}

// FromItems checks the parts of a login string, in either of its forms.
func FromItems(items []Item) (Login, error) {
	var l Login
	seen := map[string]bool{}
	for _, item := range items {
		if item.Key == "tid_ext" { // as some targets' login_info spells it
			item.Key = "id_ext"
		}
		if seen[item.Key] {
			return Login{}, fmt.Errorf("%s is given twice: each target needs a line of its own", item.Key)
		}
		seen[item.Key] = true
		if err := l.set(item); err != nil {
			return Login{}, err
		}
	}
	required := []string{"id_ext", "ioc_guid"}
	switch {
	case seen["dest"] == seen["dgid"]:
		return Login{}, errors.New("want either dest or dgid")
	case seen["dgid"]:
		required = append(required, "pkey", "service_id")
	}
	for _, key := range required {
		if !seen[key] {
			return Login{}, fmt.Errorf("%s is missing", key)
		}
	}
	return l, nil
}

func (l *Login) set(item Item) (err error) {
	var n uint64
	switch item.Key {
	case "id_ext":
		n, err = item.Hex(16)
		l.IDExt = fmt.Sprintf("%016x", n)
	case "ioc_guid":
		l.IOCGUID, err = item.Hex(16)
	case "service_id":
		l.ServiceID, err = item.Hex(16)
	case "pkey":
		n, err = item.Hex(4)
		l.PKey = uint16(n)
	case "dgid":
		l.DGID, err = item.GID()
	case "dest":
		l.Dest, err = item.AddrPort()
	case "initiator_ext":
		n, err = item.Hex(16)
		*l = l.With(Item{item.Key, fmt.Sprintf("%016x", n)})
	case "io_class":
		n, err = item.Hex(4)
		*l = l.With(Item{item.Key, fmt.Sprintf("%04x", n)})
	case "src":
		item, err = item.source()
		*l = l.With(item)
	default:
		item, err = item.Tuning()
		*l = l.With(item)
	}
	return err
}

// Read returns the login strings of a file, one to a line, without repeats.
func Read(name string, r io.Reader) ([]Login, error) {
	var logins []Login
	seen := map[string]bool{}
	err := EachLine(name, r, func(_ int, line string) error {
		items, err := Split(line)
		if err != nil {
			return err
		}
		l, err := FromItems(items)
		if err == nil && !seen[l.String()] {
			seen[l.String()] = true
			logins = append(logins, l)
		}
		return err
	})
	return logins, err
}
