package iscsitarget

import (
	"errors"
	"slices"
	"strconv"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/session"
	"rdmastor/pdu/iscsi"
)

// maxName is in bytes (RFC 7143 4.2.7.1).
const maxName = 223

func lookUp(pairs []iscsi.Pair, key string) string {
	if i := slices.IndexFunc(pairs, func(p iscsi.Pair) bool { return p.Key == key }); i >= 0 {
		return pairs[i].Value
	}
	return ""
}

// admit decides, from a login's first request, what the initiator may reach.
func (l *login) admit(pairs []iscsi.Pair) *refusal {
	initiator := config.Fold(lookUp(pairs, "InitiatorName"))
	switch {
	case initiator == "":
		return refuse(iscsi.LoginMissingParameter, "the login has no InitiatorName")
	case len(initiator) > maxName:
		return refuse(iscsi.LoginInitiatorError, "its InitiatorName is longer than %d bytes", maxName)
	}
	l.Initiator = initiator
	if l.userErr != nil {
		return refusalFor(l.userErr)
	}
	switch kind := lookUp(pairs, "SessionType"); kind {
	case "Discovery":
		cfg := l.server.layout.Load().config
		l.auth = cfg.DiscoveryAuth
		return refusalFor(cfg.AdmitDiscovery())
	case "Normal", "":
		return l.admitToTarget(config.Fold(lookUp(pairs, "TargetName")))
	default:
		return refuse(iscsi.LoginUnsupportedSessionType, "there is no SessionType %.64q", kind)
	}
}

func (l *login) admitToTarget(name string) *refusal {
	if name == "" {
		return refuse(iscsi.LoginMissingParameter, "the login has no TargetName")
	}
	l.target = name
	tpg, _, refused := l.findAccess()
	if refused != nil {
		return refused
	}
	l.tpg, l.auth = tpg, tpg.Auth(l.Initiator)
	l.SetLoginTimeout(tpg.LoginTimeout)

	if tsih := l.first.TSIH; tsih != 0 {
		switch live, ok := l.Host.Find(l.sessionID()).(*conn); {
		case !ok || live.tsih != tsih:
			return refuse(iscsi.LoginNoSuchSession, "it wants to join session %d, which does not exist", tsih)
		case live.cid != l.cid:
			return refuse(iscsi.LoginTooManyConnections, "it wants a second connection in one session")
		}
	}
	l.say("TargetPortalGroupTag", strconv.Itoa(int(tpg.Tag)))
	if tpg.Alias != "" {
		l.say("TargetAlias", tpg.Alias)
	}
	return nil
}

// findAccess returns the TPG that the configuration leads the connection to, and
// the initiator's LUNs there.
func (l *login) findAccess() (*config.TPG, []config.Mapping, *refusal) {
	target := l.server.layout.Load().targets[l.target]
	if target == nil {
		return nil, nil, refuse(iscsi.LoginTargetNotFound, "there is no target %.223q", l.target)
	}
	tpg, portal := l.portalGroup(target)
	switch {
	case tpg == nil:
		return nil, nil, refuse(iscsi.LoginTargetNotFound, "%s has no portal at %v", l.target, l.Local)
	case l.overRDMA() && !portal.ISER:
		return nil, nil, refuse(iscsi.LoginTargetNotFound, `the portal %v of %s does not have "iser": true`, portal.Addr, l.target)
	}
	luns, err := tpg.Admit(l.Initiator, l.Remote.Addr())
	return tpg, luns, refusalFor(err)
}

// route uses only what the login has fixed. A secret that has changed since does
// not end the session, as in LIO.
func (l *login) route() (session.Grant, error) {
	tpg, luns, refused := l.findAccess()
	switch {
	case refused != nil:
		return session.Grant{}, refused
	case tpg.Tag != l.tpg.Tag:
		return session.Grant{}, refuse(iscsi.LoginTargetNotFound, "its portal has moved from TPG %d to %d", l.tpg.Tag, tpg.Tag)
	case tpg.Auth(l.Initiator).Required && !l.authenticated:
		return session.Grant{}, refuse(iscsi.LoginAuthenticationFailed, "CHAP is required now")
	}
	port := scsi.Port{Protocol: scsi.ISCSI, RelativeID: l.tpg.PortID, Name: l.tpg.PortName, Target: l.target}
	return session.Grant{Target: l.target, TPG: tpg, Port: port, LUNs: luns}, nil
}

func (l *login) sessionID() session.ID {
	return session.ID{
		Initiator: scsi.Initiator{Name: l.Initiator, ISID: l.first.ISID}, TargetPort: l.tpg.PortName,
	}
}

// portalGroup finds the target's portal that fits the connection most closely.
func (l *login) portalGroup(target *config.Target) (found *config.TPG, closest config.Portal) {
	for _, tpg := range target.TPGs {
		for _, portal := range tpg.Portals {
			if covers(portal.Addr, l.Local) && (found == nil || covers(closest.Addr, portal.Addr)) {
				found, closest = tpg, portal
			}
		}
	}
	return found, closest
}

func refusalFor(err error) *refusal {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, config.ErrNeedsAuthentication):
		return &refusal{iscsi.LoginAuthenticationFailed, err}
	case errors.Is(err, config.ErrUnavailable):
		return &refusal{iscsi.LoginServiceUnavailable, err}
	}
	return &refusal{iscsi.LoginNotAuthorized, err}
}
