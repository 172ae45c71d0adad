package config

import (
	"cmp"
	"fmt"
	"net/netip"

	"rdmastor/internal/iscsi/chap"
)

// A Change is one difference between two configurations, in words that show no secret.
type Change struct {
	Text string
	// Removes marks one that takes something away from hosts.
	Removes bool
}

// A fact is one thing that a configuration gives.
type fact struct{ subject, shown, hidden string }

// ChangesFrom lists what serving c in place of old would change.
func (c *Config) ChangesFrom(old *Config) (changes []Change) {
	was, gone := old.facts(), map[string]fact{}
	for _, f := range was {
		gone[f.subject] = f
	}
	for _, f := range c.facts() {
		before, existed := gone[f.subject]
		delete(gone, f.subject)
		switch {
		case !existed:
			changes = append(changes, Change{Text: "add " + f.subject + ": " + f.shown})
		case before.shown != f.shown:
			changes = append(changes, Change{Text: "change " + f.subject + ": " + f.shown + "; was " + before.shown})
		case before.hidden != f.hidden:
			changes = append(changes, Change{Text: "change the settings of " + f.subject})
		}
	}
	for _, f := range was {
		if _, removed := gone[f.subject]; removed {
			changes = append(changes, Change{Text: "remove " + f.subject + ": " + f.shown, Removes: true})
		}
	}
	return changes
}

func when(applies bool, text string) string {
	if applies {
		return text
	}
	return ""
}

func (c *Config) facts() []fact {
	facts := []fact{{"discovery", c.DiscoveryAuth.describe(), c.DiscoveryAuth.secrets()}}
	for _, s := range c.Stores {
		groups := ""
		for _, g := range s.Groups {
			groups += fmt.Sprintln(g.ID, g.State, g.Preferred, g.Implicit, g.Explicit, len(g.TPGs))
		}
		shown := cmp.Or(s.Path, s.Image, string(s.Kind)) + when(s.Size > 0, fmt.Sprintf(", %d bytes", s.Size)) + ", WWID " + s.Identity.WWID()
		shown += describeLimits(s.Limits)
		facts = append(facts, fact{"store " + s.Object, shown, fmt.Sprint(s.NonRotational, s.Features, groups)})
	}
	for _, t := range c.TPGs() {
		tuning := fmt.Sprint(t.DemoDiscovery, t.ListDisabled, t.CommandDepth, t.LoginTimeout, t.Alias, t.SRP, t.Params)
		facts = append(facts, fact{"target port " + t.PortName, cmp.Or(when(!t.Enabled, "disabled"), when(t.ClosedBy != "", "closed"), "enabled"), tuning})
		for _, portal := range t.Portals {
			facts = append(facts, fact{fmt.Sprintf("portal %v of %s", portal.Addr, t.PortName), "TCP" + when(portal.ISER, " and iSER"), ""})
		}
		for _, acl := range t.ACLs {
			facts = t.appendAccess(facts, acl.Initiator)
		}
		facts = t.appendAccess(facts, "any other initiator")
	}
	return facts
}

func (t *TPG) appendAccess(facts []fact, initiator string) []fact {
	luns, err := t.Admit(initiator, t.SomeAddress())
	if err != nil {
		return facts
	}
	who, auth := initiator+" at "+t.PortName, t.Auth(initiator)
	shown := auth.describe()
	if len(luns) > 0 {
		shown += describeLimits(luns[0].Limits)
	}
	facts = append(facts, fact{"access for " + who, shown, fmt.Sprint(auth.secrets(), t.Timeouts(initiator))})
	for _, m := range luns {
		facts = append(facts, fact{fmt.Sprintf("LUN %d for %s", m.LUN, who), m.Store.Object + when(m.ReadOnly, ", read-only"), ""})
	}
	return facts
}

func describeLimits(limits Limits) string {
	return when(limits != Limits{}, ", "+limits.String())
}

// SomeAddress returns one from which the TPG can be reached.
func (t *TPG) SomeAddress() netip.Addr {
	if len(t.Networks) > 0 {
		return t.Networks[0].Addr()
	}
	return netip.Addr{}
}

func (a Auth) describe() string {
	return cmp.Or(when(a.Required, "CHAP required"), when(a.CHAP.Enabled(), "CHAP optional"), "no CHAP")
}

func (a Auth) secrets() (text string) {
	for _, credential := range append([]chap.Credential{a.CHAP.Initiator, a.CHAP.Target}, a.CHAP.Alternatives...) {
		text += fmt.Sprintf("%q %q ", credential.Name, credential.Secret)
	}
	return text
}
