// Package rules reads libsdp.conf, which chooses SDP or TCP for each socket.
package rules

import (
	"net/netip"
	"path"
)

// A Use is the transport that a rule chooses.
type Use string

// The choices.
const (
	SDP  Use = "sdp"
	TCP  Use = "tcp"
	Both Use = "both"
)

// A Role tells listening from connecting.
type Role string

// The roles.
const (
	Server Role = "server"
	Client Role = "client"
)

// A Rule is one "use" line.
type Rule struct {
	Use  Use
	Role Role
	// Program is a pattern for [path.Match].
	Program string
	// Network is the zero value for any address.
	Network             netip.Prefix
	FirstPort, LastPort uint16
}

// A File is a list of rules. The zero value chooses [Both] for everything.
type File struct {
	Rules []Rule
	// Verbose is set by a "log" line that asks for each connection.
	Verbose bool
}

// Choose applies the first rule that matches. A server's address is its own, and a client's is the server's.
func (f File) Choose(role Role, program string, addr netip.AddrPort) Use {
	ip := addr.Addr().Unmap().WithZone("")
	for _, r := range f.Rules {
		named, _ := path.Match(r.Program, program) // Parse has checked the pattern
		if named && r.Role == role && r.FirstPort <= addr.Port() && addr.Port() <= r.LastPort &&
			(!r.Network.IsValid() || r.Network.Contains(ip)) {
			return r.Use
		}
	}
	return Both
}
