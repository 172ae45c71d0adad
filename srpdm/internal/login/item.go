package login

import (
	"encoding/hex"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"rdmastor/internal/cli"
)

// An Item is one key=value of a login string or a rule.
type Item struct{ Key, Value string }

func (i Item) String() string { return i.Key + "=" + i.Value }

// Wrong returns the error for a value that is not what want describes.
func (i Item) Wrong(want string) error {
	return fmt.Errorf("%s is %q: want %s", i.Key, cli.Clip(i.Value, 60), want)
}

// maxItems keeps a login string, with a rule's options, within the one page
// that a write to sysfs carries.
const maxItems = 64

// Split divides text at commas and blanks. Keys come back in lower case.
func Split(text string) ([]Item, error) {
	var items []Item
	for _, field := range strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		key, value, found := strings.Cut(field, "=")
		if !found {
			return nil, fmt.Errorf("%q is not of the form key=value", cli.Clip(field, 60))
		}
		if len(items) == maxItems {
			return nil, fmt.Errorf("it has more than the limit of %d items", maxItems)
		}
		items = append(items, Item{strings.ToLower(key), value})
	}
	return items, nil
}

// Hex reads a number of at most so many hex digits.
func (i Item) Hex(digits int) (uint64, error) {
	n, err := strconv.ParseUint(i.Value, 16, 64)
	if err != nil || len(i.Value) > digits {
		return 0, i.Wrong(fmt.Sprintf("up to %d hex digits, without 0x", digits))
	}
	return n, nil
}

// GID reads 32 hex digits.
func (i Item) GID() ([16]byte, error) {
	gid, err := hex.DecodeString(i.Value)
	if err != nil || len(gid) != 16 {
		return [16]byte{}, i.Wrong("32 hex digits, without 0x or colons")
	}
	return [16]byte(gid), nil
}

// AddrPort reads an IP address and a port.
func (i Item) AddrPort() (netip.AddrPort, error) {
	addr, err := netip.ParseAddrPort(i.Value)
	if err != nil || addr.Port() == 0 || addr.Addr().IsUnspecified() || !hasPlainZone(addr.Addr()) {
		return netip.AddrPort{}, i.Wrong("an address and a port, such as 192.0.2.1:5555 or [2001:db8::1]:5555")
	}
	return addr, nil
}

// source checks a local address, whose port is optional, and spells it as the
// kernel needs it: IPv6 in brackets, and IPv4 without.
func (i Item) source() (Item, error) {
	addr, err := parseSource(i.Value)
	if err != nil || !hasPlainZone(addr.Addr()) {
		return Item{}, i.Wrong("an IP address")
	}
	return Item{i.Key, strings.TrimSuffix(addr.String(), ":0")}, nil
}

func parseSource(text string) (netip.AddrPort, error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return netip.AddrPortFrom(addr, 0), nil
	}
	if addr, err := netip.ParseAddrPort(text); err == nil {
		return addr, nil
	}
	return netip.ParseAddrPort(text + ":0")
}

// hasPlainZone reports whether the zone, if any, looks like an interface's name.
// netip takes any bytes there, and they would reach add_target and the terminal.
func hasPlainZone(addr netip.Addr) bool {
	const longest = 15
	return len(addr.Zone()) <= longest && !strings.ContainsFunc(addr.Zone(), func(r rune) bool {
		return r <= ' ' || r > '~' || strings.ContainsRune(",=:[]%/#", r)
	})
}

// IsTuning reports whether key is one of ib_srp's decimal options.
func IsTuning(key string) bool {
	return slices.Contains([]string{
		"allow_ext_sg", "ch_count", "cmd_sg_entries", "comp_vector", "max_cmd_per_lun", "max_it_iu_size",
		"max_sect", "queue_size", "sg_tablesize", "target_can_queue", "tl_retry_count",
	}, key)
}

// Tuning checks one of ib_srp's decimal options, and spells it so that the
// kernel cannot take it for octal.
func (i Item) Tuning() (Item, error) {
	low, high := uint64(0), uint64(math.MaxInt32)
	if !IsTuning(i.Key) {
		return Item{}, fmt.Errorf("unknown key %q", cli.Clip(i.Key, 60))
	}
	if i.Key == "tl_retry_count" {
		low, high = 2, 7
	}
	n, err := strconv.ParseUint(i.Value, 10, 64)
	if err != nil || n < low || n > high {
		return Item{}, i.Wrong(fmt.Sprintf("a decimal number from %d to %d", low, high))
	}
	return Item{i.Key, strconv.FormatUint(n, 10)}, nil
}
