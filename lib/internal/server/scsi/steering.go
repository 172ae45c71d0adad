package scsi

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"

	"rdmastor/internal/store/gateway"
)

// A gateway's target port group has its number plus firstGatewayGroupID.
const firstGatewayGroupID = 0xff00

// isSteered reports whether ALUA directs each host to one gateway. Groups that the operator has configured take precedence.
func (c *UnitConfig) isSteered() bool {
	return c.Gateway && !slices.ContainsFunc(c.Groups, func(g PortGroup) bool {
		return g.ID != 0 || g.State != ActiveOptimized || g.Preferred
	})
}

// newGatewayGroup returns the group of all of this gateway's ports.
func (u *Unit) newGatewayGroup(ports []Port) PortGroup {
	group := PortGroup{ID: uint16(firstGatewayGroupID + u.lastUpdate.Load().Number), Implicit: true}
	for _, port := range ports {
		group.Ports = append(group.Ports, port.RelativeID)
	}
	return group
}

// choosePreferredGateway spreads hosts and images over the gateways by rendezvous hashing. Every gateway computes
// the same result, and a change of gateways moves only the hosts that it must.
func (p *path) choosePreferredGateway(update *gateway.Update) (number int) {
	var highest [sha256.Size]byte
	key, serial := p.getHostKey(), p.unit.settings.Load().Serial
	for _, candidate := range update.Gateways {
		if score := sha256.Sum256(fmt.Appendf(nil, "%s %s %d", serial, key, candidate)); bytes.Compare(score[:], highest[:]) > 0 {
			number, highest = candidate, score
		}
	}
	return number
}

// listGatewayGroups reports active/optimized where the host's writes need no transfer of ownership.
// The preferred bit brings a host back after a failover. Only this gateway's ports are known.
func (p *path) listGatewayGroups(own PortGroup) (groups []PortGroup) {
	update := p.unit.lastUpdate.Load()
	preferred := p.choosePreferredGateway(update)
	optimized := cmp.Or(update.Owners[p.getHostKey()], preferred)
	for _, number := range slices.Sorted(slices.Values(update.Gateways)) {
		group := PortGroup{ID: uint16(firstGatewayGroupID + number), State: ActiveNonOptimized, Preferred: number == preferred}
		if number == optimized {
			group.State = ActiveOptimized
		}
		if group.ID == own.ID {
			if group.Ports = own.Ports; !slices.Contains(own.Ports, p.nexus.port.RelativeID) {
				group.Ports = append(slices.Clip(own.Ports), p.nexus.port.RelativeID)
			}
		}
		groups = append(groups, group)
	}
	return groups
}

// followGateways raises a unit attention for the hosts whose preferred gateway changes.
func (u *Unit) followGateways(update *gateway.Update) {
	previous := u.lastUpdate.Swap(update)
	if !u.settings.Load().steered || slices.Equal(previous.Gateways, update.Gateways) {
		return
	}
	u.eachPath(func(p *path) {
		if p.choosePreferredGateway(previous) != p.choosePreferredGateway(update) {
			p.raise(accessChanged)
		}
	})
}
