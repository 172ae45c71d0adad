package targetcli

import (
	"cmp"
	"fmt"
	"net"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/statetree"
)

type sessionEntry struct {
	Daemon string `json:"daemon"`
	statetree.Session
}

func (c *call) sessions(_ *node, args arguments) error {
	action, sid := cmp.Or(args.text("action"), "list"), args.text("sid")
	if action != "list" && action != "detail" {
		return refuse("", "action must be one of: list, detail")
	}
	id, err := parseNumber(cmp.Or(sid, "0"))
	if err != nil {
		return refuse("", "sid must be a number, '%s' given", sid)
	}
	for _, d := range c.turn.Daemons {
		status, err := statetree.Read(d.StateDir, d.Name)
		if err != nil {
			return err
		}
		for _, session := range status.Sessions {
			if sid != "" && session.ID != uint64(id) {
				continue
			}
			c.Sessions = append(c.Sessions, sessionEntry{d.Name, session})
			// The daemons do not keep an alias, and the name says more.
			c.Output = append(c.Output, fmt.Sprintf("alias: %s\tsid: %d type: %s session-state: LOGGED_IN",
				cli.Printable(session.Initiator), session.ID, choose(d.Name == srptd, "SRP", "Normal")))
			if action == "detail" {
				c.detail(choose(d.Name == srptd, config.SRPT, config.ISCSI), session)
			}
		}
	}
	if len(c.Sessions) == 0 && sid != "" {
		return refuse("", "no session found with sid %d", id)
	} else if len(c.Sessions) == 0 {
		c.say("(no open sessions)")
	}
	return nil
}

func (c *call) detail(fabric config.Fabric, session statetree.Session) {
	c.say("    name: %s", session.Initiator)
	_, target, _ := lookUp(fabric, c.targets(fabric), "wwn", session.Target)
	var tpg, acl *value
	for _, group := range target.Items("tpgs") {
		if _, found, _ := lookUp(fabric, group.Items("node_acls"), "node_wwn", session.Initiator); found != nil && acl != nil {
			acl = nil // The state tree does not say which of these TPGs has the session.
			break
		} else if found != nil {
			tpg, acl = group, found
		}
	}
	luns := numbersOf(tpg.Items("luns"), "index")
	for _, mapping := range acl.Items("mapped_luns") {
		c.say("    mapped-lun: %d backstore: %s mode: %s", mapping.Get("index").Int(),
			storeName(c.stores().of(luns[mapping.Get("tpg_lun").Int()])), choose(mapping.Get("write_protect").IsSet(false), "r", "rw"))
	}
	host, _, _ := net.SplitHostPort(session.Peer)
	c.say("    address: %s (%s)  cid: 0 connection-state: LOGGED_IN", cmp.Or(host, session.Peer), strings.ToUpper(session.Transport))
}
