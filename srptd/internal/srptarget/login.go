package srptarget

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"rdmastor/internal/net/portal"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/rdmalink"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/server/trace"
	"rdmastor/pdu/srp"
	"rdmastor/verbs"
)

const (
	formats = srp.DirectBuffers | srp.IndirectBuffers
	// minIU holds a command with one descriptor, or a response with sense data.
	// maxIU holds 64 KiB of immediate data, eight times what Linux asks for by default.
	minIU, maxIU = 64, 65 << 10
)

// A refusal is a failed login's reason and cause.
type refusal struct {
	reason srp.RejectReason
	cause  error
}

func (r *refusal) Error() string { return r.cause.Error() }
func (r *refusal) Unwrap() error { return r.cause }

func refuse(reason srp.RejectReason, format string, args ...any) error {
	return &refusal{reason, fmt.Errorf(format, args...)}
}

func (c *channel) Accept(ctx context.Context, caller portal.Caller) error {
	local, remote := caller.Ends()
	c.conn.Recorder = c.conn.Host.Tracer.NewRecorder(trace.SRP, local, remote)
	userErr := c.server.config.Load().AdmitUser(c.conn.Remote.Addr(), caller.LookUpUID)
	_, request, err := caller.Identify(ctx)
	if err != nil {
		return err
	}
	peer, layout := request.Peer(), srp.LayoutRDMACM
	if !c.conn.Remote.IsValid() {
		c.conn.Peer, layout = peer.Remote.String(), srp.LayoutIB
	}
	c.conn.Recorder.SRP(trace.Received, peer.PrivateData)
	login, err := srp.ParseLoginRequest(peer.PrivateData, layout)
	if err != nil {
		return c.reject(request, &login, &refusal{srp.RejectUnspecified, err})
	}
	c.initiator = initiatorName(login.Initiator)
	var joined session.Joined
	if userErr != nil {
		err = &refusal{srp.RejectUnspecified, userErr}
	} else if err = c.vet(&login); err == nil {
		joined, err = c.conn.Join(session.Login{
			ID: c.sessionID(login.Initiator, peer), AddChannel: login.AddChannel, EndAtOnce: true, Channel: c.snapshot,
			Route: func() (session.Grant, error) { return c.route(login.Initiator, peer) },
		})
	}
	if err != nil {
		return c.reject(request, &login, fmt.Errorf("%s: %w", c.initiator, err))
	}
	return c.establish(ctx, request, &login, joined)
}

func (c *channel) establish(ctx context.Context, request verbs.Request, login *srp.LoginRequest, joined session.Joined) error {
	settings, others := joined.TPG.SRP, srp.NoOtherChannels
	if joined.Shared {
		others = srp.OtherChannelsKept
	} else if joined.Replaced {
		others = srp.OtherChannelsClosed
	}
	response := srp.LoginResponse{
		Tag: login.Tag, Credits: credits, MaxInitiatorIU: login.MaxIU, MaxTargetIU: uint32(max(settings.MaxResponse, minIU)),
		Formats: formats, Others: others,
	}
	// The data must come after a command and its four-byte length.
	if offset := int(login.ImmediateOffset); login.Immediate && offset >= 52 && offset < int(login.MaxIU) {
		response.Immediate, c.immediateOffset = true, offset
	}
	c.conn.Recorder.SRP(trace.Sent, response.Append(nil))
	_, err := request.Accept(ctx, verbs.Config{
		PrivateData: response.Append(nil),
		SendDepth:   min(settings.SendDepth, rdmalink.SendDepth), ReceiveDepth: inboxes + rdmalink.SpareInboxes, OutboundReads: rdmalink.OutboundReads,
		Borrow: true,
		Prepare: func(conn verbs.Conn) error {
			c.Link, c.conn.Link = rdmalink.New(conn, c, c.conn.Account()), c
			return c.AddInboxes(inboxes, int(login.MaxIU))
		},
	})
	if err != nil {
		return err
	}
	about := statetree.Session{Initiator: c.initiator, Transport: "srp", Provider: c.Established().Provider}
	c.held = credits
	c.counts.credits.Store(credits)
	queue := c.QueueConfig()
	queue.Window = credits
	c.conn.Start(c, queue, about)
	c.conn.BeginWatch(config.Timeouts{})
	return nil
}

func (c *channel) reject(request verbs.Request, login *srp.LoginRequest, cause error) error {
	answer := srp.LoginReject{Tag: login.Tag, Reason: srp.RejectNoResources, Formats: formats}
	if refused, ok := errors.AsType[*refusal](cause); ok {
		answer.Reason = refused.reason
	} else if errors.Is(cause, session.ErrChannelLimit) {
		answer.Reason = srp.RejectChannelLimit
	}
	c.conn.Recorder.SRP(trace.Sent, answer.Append(nil))
	_ = request.Reject(answer.Append(nil)) // the cause matters more than a peer that has left
	return cause
}

// initiatorName is as saveconfig.json spells it.
func initiatorName(id srp.PortID) string { return "ib." + id.String() }

func (c *channel) vet(login *srp.LoginRequest) error {
	be, guid := binary.BigEndian, c.server.config.Load().GUID
	switch {
	case be.Uint64(login.Target[:]) != guid || be.Uint64(login.Target[8:]) != guid:
		return refuse(srp.RejectWrongTarget, "it asks for id_ext=%x,ioc_guid=%x, but this is id_ext=%016x,ioc_guid=%016[3]x; "+
			"use a line from login_info, or set --guid", login.Target[:8], login.Target[8:], guid)
	case login.MaxIU < minIU || login.MaxIU > maxIU:
		return refuse(srp.RejectIUTooLarge, "it wants requests of %d bytes, outside %d to %d; see ib_srp's max_imm_data",
			login.MaxIU, minIU, maxIU)
	case login.Formats&^formats != 0:
		return refuse(srp.RejectFormat, "it needs the buffer formats %#x; only direct and indirect ones exist", uint16(login.Formats))
	}
	return nil
}

// sessionID names the target port by its address or, on native InfiniBand, its GID.
func (c *channel) sessionID(initiator srp.PortID, peer verbs.Peer) session.ID {
	id := session.ID{Initiator: scsi.Initiator{Name: initiator.String()}, TargetPort: c.conn.Local.String()}
	if binary.BigEndian.Uint64(initiator[8:]) == 0 { // it has no port GUID
		id.From = c.conn.Remote.Addr()
	}
	if !c.conn.Local.IsValid() {
		id.TargetPort = string(peer.GID[:])
	}
	return id
}

func (c *channel) route(initiator srp.PortID, peer verbs.Peer) (session.Grant, error) {
	cfg := c.server.config.Load()
	targets := cfg.Targets
	if peer.Device != "" {
		target := targetOfPort(cfg, peer.GID)
		if target == nil {
			return session.Grant{}, refuse(srp.RejectUnspecified, "it came to port %d of %s, which has no target; add an srpt target with the wwn ib.%x",
				peer.Port, peer.Device, peer.GID)
		}
		targets = []*config.Target{target}
	}
	// Software iWARP has no port to go by, and reaches the first target that admits it.
	var cause error
	for _, target := range targets {
		for _, tpg := range target.TPGs {
			aclName, luns, err := c.admitToTPG(tpg, initiator, peer)
			if err == nil {
				port := scsi.Port{Protocol: scsi.SRP, RelativeID: tpg.PortID, Name: tpg.PortName, Target: fmt.Sprintf("eui.%016X", cfg.GUID)}
				return session.Grant{Target: target.Name, TPG: tpg, Port: port, LUNs: luns, ACLName: aclName}, nil
			}
			cause = cmp.Or(cause, err)
		}
	}
	return session.Grant{}, &refusal{srp.RejectUnspecified, cmp.Or(cause, errors.New("there is no srpt target with a TPG"))}
}

// admitToTPG returns the name that tpg admits, and its LUNs. An ACL without an extension covers the one that login_info
// adds for this way in, so that its lines work with an ACL made for ib_srpt.
func (c *channel) admitToTPG(tpg *config.TPG, initiator srp.PortID, peer verbs.Peer) (string, []config.Mapping, error) {
	suggested := binary.BigEndian.Uint64(peer.GID[8:])
	if c.conn.Local.IsValid() {
		suggested = extensionFor(c.conn.Local)
	}
	luns, err := tpg.Admit(initiatorName(initiator), c.conn.Remote.Addr())
	if err != nil && binary.BigEndian.Uint64(initiator[:]) == suggested {
		clear(initiator[:8])
		if luns, bareErr := tpg.Admit(initiatorName(initiator), c.conn.Remote.Addr()); bareErr == nil {
			return initiatorName(initiator), luns, nil
		}
	}
	return initiatorName(initiator), luns, err
}

// targetOfPort returns the target that an adapter's port leads to, or nil.
func targetOfPort(cfg *config.Config, gid [16]byte) *config.Target {
	name := fmt.Sprintf("ib.%x", gid)
	for _, target := range cfg.Targets {
		if target.Name == name || cfg.File == "" {
			return target
		}
	}
	return nil
}
