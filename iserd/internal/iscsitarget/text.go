package iscsitarget

import (
	"bytes"
	"fmt"
	"net/netip"

	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/internal/iscsi/tcp"
	"rdmastor/internal/server/config"
	"rdmastor/pdu/iscsi"
)

// A textExchange is a Text Request and its response, either of which may take
// several PDUs (RFC 7143 11.10).
type textExchange struct {
	request, unsent []byte
	transferTag     uint32 // that the next request of the exchange must carry
	open            bool
}

func (c *conn) handleText(h *iscsi.Header, data []byte) error {
	request, x := iscsi.ParseTextRequest(h), &c.text
	switch {
	case request.TransferTag == iscsi.NoTag:
		x.request, x.unsent = nil, nil
	case !x.open || request.TransferTag != x.transferTag:
		c.reject(h, iscsi.RejectInvalidField)
		return nil
	}
	if len(x.request)+len(data) > maxText {
		return fmt.Errorf("a Text Request is longer than %d bytes", maxText)
	}
	if x.request = append(x.request, data...); !request.Continue && len(x.unsent) == 0 {
		pairs, err := iscsi.ParsePairs(x.request)
		if err != nil {
			return fmt.Errorf("in a Text Request: %w", err)
		}
		x.request, x.unsent = nil, c.answerText(pairs)
	}

	part := x.unsent[:min(len(x.unsent), c.maxReply)]
	if end := bytes.LastIndexByte(part, 0); end >= 0 {
		part = part[:end+1] // whole pairs, where one fits
	}
	x.unsent = x.unsent[len(part):]
	x.open = len(x.unsent) > 0 || !request.Final || request.Continue
	response := iscsi.TextResponse{
		Final: !x.open, Continue: len(x.unsent) > 0, DataLength: len(part), LUN: request.LUN,
		TaskTag: request.TaskTag, TransferTag: iscsi.NoTag, Sequence: c.status(),
	}
	if x.open {
		x.transferTag = (x.transferTag + 1) % iscsi.NoTag
		response.TransferTag = x.transferTag
	}
	response.Encode(&c.out)
	c.mover.send(&c.out, part)
	return nil
}

func (c *conn) answerText(pairs []iscsi.Pair) []byte {
	var text []byte
	listed := false
	for _, pair := range pairs {
		switch {
		case pair.Key == "SendTargets" && !listed:
			text, listed = c.appendTargets(text, pair.Value), true
		case pair.Key == "InitiatorAlias":
		case pair.Key == "MaxRecvDataSegmentLength" && c.redeclare(pair):
		default: // No other key can change after the login.
			answer, _ := negotiate.New(c.params).Receive(pair.Key, pair.Value)
			if answer != iscsi.ValueNotUnderstood {
				answer = iscsi.ValueReject
			}
			text = iscsi.AppendPair(text, pair.Key, answer)
		}
	}
	return text
}

// redeclare takes the initiator's new segment length, and reports whether it is valid.
func (c *conn) redeclare(pair iscsi.Pair) bool {
	var declared negotiate.Params
	if c.overRDMA() || declared.Set(pair.Key, pair.Value) != nil {
		return false
	}
	c.params.MaxXmitDataSegmentLength = min(declared.MaxRecvDataSegmentLength, tcp.MaxWhole)
	c.maxReply = int(c.params.MaxXmitDataSegmentLength)
	return true
}

// appendTargets answers SendTargets (RFC 7143 appendix C). A normal session
// learns only of its own target.
func (c *conn) appendTargets(text []byte, which string) []byte {
	if which == "All" && c.target != "" {
		return iscsi.AppendPair(text, "SendTargets", iscsi.ValueReject)
	}
	name, l := config.Fold(which), c.server.layout.Load()
	for _, target := range l.config.Targets {
		wanted := which == "All" || name == target.Name || which == "" && target.Name == c.target
		if !wanted || c.target != "" && target.Name != c.target {
			continue
		}
		addresses := c.appendAddresses(nil, l, target)
		if len(addresses) > 0 {
			text = append(iscsi.AppendPair(text, "TargetName", target.Name), c.appendOthers(addresses, target)...)
		}
	}
	return text
}

func (c *conn) appendAddresses(text []byte, l *layout, target *config.Target) []byte {
	for _, tpg := range target.TPGs {
		if !tpg.Discoverable(c.Initiator, c.Remote.Addr()) {
			continue
		}
		for _, portal := range tpg.Portals {
			addr := portal.Addr.Addr()
			if addr.IsUnspecified() {
				// A wildcard is reached where this initiator reached us, if it has that family.
				if addr.Is4() && !c.Local.Addr().Is4() {
					continue
				}
				addr = c.Local.Addr()
			}
			if at := netip.AddrPortFrom(addr.WithZone(""), l.boundPort(portal.Addr)); at.Port() != 0 {
				text = iscsi.AppendPair(text, "TargetAddress", fmt.Sprintf("%v,%d", at, tpg.Tag))
			}
		}
	}
	return text
}

// appendOthers adds the portals at which other gateways serve the target. Where a wildcard leads is not known here.
func (c *conn) appendOthers(text []byte, target *config.Target) []byte {
	if c.Host.OthersPortals == nil {
		return text
	}
	for _, portal := range c.Host.OthersPortals() {
		addr := portal.Addr.Addr().WithZone("")
		if portal.Target == target.Name && !addr.IsUnspecified() && (!addr.IsLoopback() || c.Local.Addr().IsLoopback()) {
			text = iscsi.AppendPair(text, "TargetAddress", fmt.Sprintf("%v,%d", netip.AddrPortFrom(addr, portal.Addr.Port()), portal.Tag))
		}
	}
	return text
}
