package session

import (
	"bytes"
	"cmp"
	"fmt"

	"rdmastor/internal/server/lunhistory"
	"rdmastor/internal/server/scsi"
)

// openISCSIPrefix begins every ISID that open-iscsi, or rdmastor's iscsid, gives the kernel.
var openISCSIPrefix = []byte{0x00, 0x02, 0x3d}

// beginHistory registers c's new session with the LUN history.
func (c *Conn) beginHistory(id ID, grant Grant) *lunhistory.Session {
	nexus := lunhistory.Nexus{
		Name: id.Initiator.Name, Target: grant.Port.Target,
		// No SRP initiator but Linux's is known to work.
		IsKernel: grant.Port.Protocol == scsi.SRP || bytes.HasPrefix(id.Initiator.ISID[:], openISCSIPrefix),
		Ports:    fmt.Sprintf("%x %+q", id.Initiator.ISID, id.TargetPort),
	}
	if id.From.IsValid() {
		nexus.Ports += " " + id.From.String()
	}
	route := lunhistory.Route{TPG: grant.TPG.PortName, ACL: cmp.Or(grant.ACLName, id.Initiator.Name)}
	h, peer := c.Host, c.Peer
	return h.LUNHistory.BeginSession(nexus, route, func(r lunhistory.Refusal) {
		cause := fmt.Sprintf("%s: LUN %d of %s is blocked: it has the store %q now, but this host knows it as an earlier disk, with WWID %s; "+
			"delete the device on the host and scan again, or run: unblock %[4]s", route.ACL, r.LUN, grant.Target, r.Store, r.KnownWWID)
		h.Log.Warn("a host still has another disk under a LUN", "peer", peer, "cause", cause)
		h.Note(peer, "lun", cause)
	})
}

// RecordLogout is for a logout that the initiator has requested. Unless the target
// has asked for that logout, the initiator has given up the session's devices.
func (c *Conn) RecordLogout() {
	if c.session != nil && !c.Host.draining.Load() {
		c.session.history.DeleteRecords()
	}
}
