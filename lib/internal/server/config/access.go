package config

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"time"
)

// Every refusal wraps one of these.
var (
	ErrNotAuthorized       = errors.New("not authorized")
	ErrNeedsAuthentication = errors.New("authentication is required")
	ErrUnavailable         = errors.New("the portal group is unavailable")
)

// Admit returns the LUNs that an initiator may use, in order, or an error that
// says why it may not log in and what would change that. An initiator may be
// admitted to no LUNs, and must still pass [TPG.Auth]. The address is the zero
// Addr on a fabric without IP.
func (t *TPG) Admit(initiator string, from netip.Addr) ([]Mapping, error) {
	acl := t.findACL(initiator)
	switch {
	case !t.reachableFrom(from) && !from.IsValid():
		return nil, fmt.Errorf("%w: a native InfiniBand login has no address in %v; give --allow only names, such as %s",
			ErrNotAuthorized, t.Networks, Quote(Fold(initiator)))
	case !t.reachableFrom(from):
		return nil, fmt.Errorf("%w: address %v is outside %v; add --allow %v",
			ErrNotAuthorized, from, t.Networks, plain(from))
	case !t.Enabled:
		return nil, fmt.Errorf("%w: %s.enable is false", ErrUnavailable, t.Origin)
	case t.ClosedBy != "":
		return nil, fmt.Errorf("%w: it is closed until %s is corrected", ErrUnavailable, t.ClosedBy)
	case acl != nil && acl.ClosedBy != "":
		return nil, fmt.Errorf("%w: the initiator's ACL is closed until %s is corrected", ErrUnavailable, acl.ClosedBy)
	case acl == nil && t.DemoMode && t.DemoClosedBy != "":
		return nil, fmt.Errorf("%w: demo mode is closed until %s is corrected", ErrUnavailable, t.DemoClosedBy)
	}
	if err := t.CheckNameIdentifiesHost(initiator); err != nil {
		return nil, err
	} else if acl == nil && !t.DemoMode {
		return nil, t.unlisted(initiator)
	}
	if err := t.Auth(initiator).Check(); err != nil {
		return nil, err
	}
	if acl != nil {
		return slices.Clone(acl.LUNs), nil
	}
	luns := slices.Clone(t.LUNs)
	for i := range luns {
		luns[i].ReadOnly = luns[i].ReadOnly || t.DemoWriteProtect
	}
	return luns, nil
}

// sharedSRPName matches the SRP names without a port GUID whose initiator_ext is
// zero, or is that of an IPv4 or IPv6 login line. Every iWARP host has these names.
var sharedSRPName = regexp.MustCompile(`^ib\.(0{16}|000[46][0-9a-f]{12})0{16}$`)

// CheckNameIdentifiesHost returns an error if the TPG would admit an initiator by its
// name alone, and other hosts have the same name by default.
func (t *TPG) CheckNameIdentifiesHost(initiator string) error {
	if t.DemoMode || len(t.Networks) > 0 || !sharedSRPName.MatchString(initiator) {
		return nil
	}
	return fmt.Errorf("%w: every iWARP host has the name %s, because its port has no GUID; give the host's login line "+
		"its own initiator_ext, such as 0000000000000001, and use that as the first half of the name", ErrNotAuthorized, initiator)
}

// AdmitUser returns an error if AllowedUIDs excludes the user behind a connection
// from the address from. It calls lookUpUID only if there are AllowedUIDs.
func (c *Config) AdmitUser(from netip.Addr, lookUpUID func() (uint32, error)) error {
	if len(c.AllowedUIDs) == 0 {
		return nil
	}
	remedy := "add --allow with the initiator's name"
	if from.IsValid() {
		remedy = fmt.Sprintf("add --allow %v to admit every user at that address", plain(from))
	}
	switch uid, err := lookUpUID(); {
	case err != nil:
		return fmt.Errorf("%w: the peer's uid is unknown: %w; %s", ErrNotAuthorized, err, remedy)
	case !slices.Contains(c.AllowedUIDs, uid):
		return fmt.Errorf("%w: uid %d is neither root nor the daemon's user; %s", ErrNotAuthorized, uid, remedy)
	}
	return nil
}

// Discoverable reports whether SendTargets lists the TPG to an initiator. As
// in LIO, that does not promise a login.
func (t *TPG) Discoverable(initiator string, from netip.Addr) bool {
	return t.reachableFrom(from) && t.ClosedBy == "" && (t.Enabled || t.ListDisabled) &&
		(t.DemoMode || t.DemoDiscovery || t.findACL(initiator) != nil)
}

// AdmitDiscovery returns an error if discovery sessions are refused.
func (c *Config) AdmitDiscovery() error {
	if c.DiscoveryAuth.Check() != nil {
		return fmt.Errorf("%w for discovery, but %s", ErrNeedsAuthentication,
			cmp.Or(c.DiscoveryAuth.Unusable, "there is no discovery_userid and discovery_password"))
	}
	return nil
}

// Auth returns how an initiator authenticates.
func (t *TPG) Auth(initiator string) Auth {
	if acl := t.findACL(initiator); acl != nil {
		return acl.Auth
	}
	return t.DemoAuth
}

func (t *TPG) findACL(initiator string) *ACL {
	name := Fold(initiator)
	for i := range t.ACLs {
		if t.ACLs[i].Initiator == name {
			return &t.ACLs[i]
		}
	}
	return nil
}

func (t *TPG) reachableFrom(from netip.Addr) bool {
	return len(t.Networks) == 0 ||
		slices.ContainsFunc(t.Networks, func(p netip.Prefix) bool { return p.Contains(plain(from)) })
}

// plain undoes what a dual-stack or link-local socket adds to a peer's address.
func plain(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

func (t *TPG) unlisted(initiator string) error {
	name := Quote(Fold(initiator))
	if t.Origin == "" {
		return fmt.Errorf("%w: the initiator is not listed; add --allow %s", ErrNotAuthorized, name)
	}
	return fmt.Errorf("%w: the initiator has no ACL; add one with node_wwn %s to %s.node_acls",
		ErrNotAuthorized, name, t.Origin)
}

// Check returns an error if no initiator could authenticate.
func (a Auth) Check() error {
	if a.Required && !a.CHAP.Enabled() {
		return fmt.Errorf("%w, but %s; to do without, set the attribute authentication to 0 and have None in AuthMethod",
			ErrNeedsAuthentication, cmp.Or(a.Unusable, "there is no chap_userid and chap_password"))
	}
	return nil
}

// Fold lowers ASCII only, as LIO does. Unicode folding would let a name with a
// Kelvin sign match the ACL of one with a k.
func Fold(s string) string {
	b := []byte(s)
	for i, c := range b {
		if 'A' <= c && c <= 'Z' {
			b[i] = c + 'a' - 'A'
		}
	}
	return string(b)
}

// Timeouts say when a session is taken for dead. A zero field is not set.
type Timeouts struct {
	// Ping is the silence after which the initiator is pinged, or [NoPing].
	Ping time.Duration
	// Answer is how long it may stay silent after that.
	Answer time.Duration
	// DataOut is how long writes may wait with none of their data coming.
	DataOut time.Duration
}

// NoPing leaves a silent initiator alone.
const NoPing time.Duration = -1

// DefaultTimeouts are those of LIO's iSCSI target.
func DefaultTimeouts() Timeouts {
	return Timeouts{Ping: 15 * time.Second, Answer: 30 * time.Second, DataOut: 15 * time.Second}
}

// Or fills what t leaves unset from other.
func (t Timeouts) Or(other Timeouts) Timeouts {
	return Timeouts{cmp.Or(t.Ping, other.Ping), cmp.Or(t.Answer, other.Answer), cmp.Or(t.DataOut, other.DataOut)}
}

// Timeouts returns those that an initiator's ACL sets.
func (t *TPG) Timeouts(initiator string) Timeouts {
	if acl := t.findACL(initiator); acl != nil {
		return acl.Timeouts
	}
	return Timeouts{}
}
