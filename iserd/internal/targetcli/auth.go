package targetcli

import (
	"slices"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/saveconfig"
)

func (g portalGroup) getCHAPPolicy() saveconfig.CHAPPolicy { return saveconfig.GetCHAPPolicy(g.tpg) }

func (g portalGroup) anyHostRequiresCHAP() bool {
	policy := g.getCHAPPolicy()
	return policy.Required || slices.ContainsFunc(g.tpg.Items("node_acls"), policy.RequiresCHAP)
}

// updateAuthentication must follow every edit that can change which hosts need CHAP.
func (g portalGroup) updateAuthentication() {
	if g.fabric == config.ISCSI {
		saveconfig.UpdateDerivedAuthentication(g.tpg)
	}
}

// newCHAPGroup returns the group auth of the TPG or of one of its ACLs.
func (g portalGroup) newCHAPGroup(item *value) group {
	auth := authGroup("auth", "chap_", authDefaults, itself(item))
	auth.afterSet = g.updateAuthentication
	return auth
}

func (g portalGroup) newACLAttributeGroup(acl *value) group {
	attributes := attributeGroup(acl, aclDefaults)
	attributes.effective = map[string]func() int64{"authentication": func() int64 { return g.getCHAPPolicy().GetACLAuthentication(acl) }}
	attributes.afterSet = g.updateAuthentication
	put := attributes.put
	attributes.put = func(name string, setting *value) error {
		if name == "authentication" {
			saveconfig.MarkAuthenticationExplicit(acl)
		}
		return put(name, setting)
	}
	return attributes
}

func newDiscoveryAuthGroup(getModule func(create bool) *value) group {
	auth := authGroup("discovery_auth", "discovery_", authDefaults+" enable=0", getModule)
	auth.effective = map[string]func() int64{"enable": func() int64 { return choose[int64](saveconfig.DiscoveryRequiresCHAP(getModule(false)), 1, 0) }}
	auth.afterSet = func() { saveconfig.UpdateDerivedDiscoveryAuth(getModule(true)) }
	put := auth.put
	auth.put = func(name string, setting *value) error {
		if name == "enable" {
			saveconfig.MarkAuthenticationExplicit(getModule(true))
		}
		return put(name, setting)
	}
	return auth
}
