package saveconfig

// A file has no way to say "require CHAP of the hosts that have a secret" that the
// kernel's target understands. So iserd cli writes the settings that have that effect,
// and records each one under derivedKey, which rtslib ignores. A setting that still has
// the recorded value counts as not set by the user, and follows the secrets.

import (
	"slices"
	"strings"

	"rdmastor/internal/server/config"
)

const (
	derivedKey        = "derived_authentication"
	authenticationKey = "authentication"
	discoveryPrefix   = "discovery_"
	discoveryAuthKey  = "discovery_enable_auth"
	// followTPG is the default of an ACL's attribute authentication.
	followTPG = -1
)

// getMember follows a path of lower-case keys, which it matches as the loader does.
func getMember(item *Value, keys ...string) *Value {
	for _, key := range keys {
		members := item.Members()
		index := slices.IndexFunc(members, func(member *Value) bool { return config.Fold(strings.TrimSpace(member.key)) == key })
		if index < 0 || members[index].kind == jsonNull {
			return nil
		}
		item = members[index]
	}
	return item
}

// decodeFlag also reads 0.0 as false, as the loader does.
func decodeFlag(setting *Value, fallback bool) bool {
	return setting.IsSet(fallback) && setting.Int() != 0
}

// hasCredential reports whether item has any part of a credential, usable or not.
func hasCredential(item *Value, prefix string) bool {
	return slices.ContainsFunc(credentialKeys, func(key string) bool {
		text := getMember(item, prefix+key).Text()
		return text != "" && text != unsetCredential
	})
}

// isDerived reports whether setting has the value that item records as derived.
func isDerived(item, setting *Value) bool {
	recorded := getMember(item, derivedKey)
	return recorded.IsScalar() && setting.IsScalar() && setting.Text() == recorded.Text()
}

func getAuthentication(item *Value) *Value { return getMember(item, "attributes", authenticationKey) }

// followsTPG reports whether the ACL's attribute authentication is absent or -1.
func followsTPG(acl *Value) bool {
	setting := getAuthentication(acl)
	return setting == nil || setting.Int() == followTPG
}

// A CHAPPolicy says which hosts of an iSCSI TPG must pass CHAP.
type CHAPPolicy struct {
	// Required is the effective value of the TPG's attribute authentication. It applies to hosts without an ACL.
	Required bool
	// Forced says that the TPG's AuthMethod lacks None, which overrides every attribute.
	Forced  bool
	derived bool
	// hasTPGCredential says that the TPG itself has a credential.
	hasTPGCredential bool
}

// GetCHAPPolicy returns the policy of an iSCSI TPG.
func GetCHAPPolicy(tpg *Value) CHAPPolicy {
	setting := getAuthentication(tpg)
	policy := CHAPPolicy{Required: decodeFlag(setting, true), derived: isDerived(tpg, setting), hasTPGCredential: hasCredential(tpg, "chap_")}
	if methods := getMember(tpg, "parameters", "authmethod"); methods != nil {
		policy.Forced = !slices.ContainsFunc(strings.Split(methods.Text(), ","), func(method string) bool {
			return config.Fold(strings.TrimSpace(method)) == "none"
		})
	}
	if policy.derived {
		// The TPG's value is 1 wherever it can be, because older kernels have no such attribute on an ACL.
		demoMode := decodeFlag(getMember(tpg, "attributes", "generate_node_acls"), false)
		policy.Required = policy.hasTPGCredential ||
			!demoMode && slices.ContainsFunc(tpg.Items("node_acls"), func(acl *Value) bool { return hasCredential(acl, "chap_") })
	}
	policy.Required = policy.Required || policy.Forced
	return policy
}

// RequiresCHAP reports whether the host of one of the TPG's ACLs must pass CHAP.
func (p CHAPPolicy) RequiresCHAP(acl *Value) bool {
	switch setting := getAuthentication(acl); {
	case p.Forced:
		return true
	case isDerived(acl, setting), followsTPG(acl) && p.derived:
		return hasCredential(acl, "chap_") || p.derived && p.hasTPGCredential
	case followsTPG(acl):
		return p.Required
	default:
		return decodeFlag(setting, true)
	}
}

// GetACLAuthentication returns the effective value of an ACL's attribute authentication.
func (p CHAPPolicy) GetACLAuthentication(acl *Value) int64 {
	required := p.RequiresCHAP(acl)
	if required == p.Required && (followsTPG(acl) || isDerived(acl, getAuthentication(acl))) {
		return followTPG
	}
	return encodeFlag(required).Int()
}

func encodeFlag(on bool) *Value {
	if on {
		return Number(1)
	}
	return Number(0)
}

// DeriveAuthentication makes the attribute authentication of a TPG or an ACL a derived one.
func DeriveAuthentication(item *Value, required bool) {
	item.Section("attributes").Set(authenticationKey, encodeFlag(required))
	item.Set(derivedKey, encodeFlag(required))
}

// MarkAuthenticationExplicit records that the user has set the attribute authentication of
// a TPG or an ACL, or discovery_enable_auth of a fabric module. A TPG's ACLs then follow it.
func MarkAuthenticationExplicit(item *Value) {
	item.Set(derivedKey, nil)
	for _, acl := range item.Items("node_acls") {
		removeDerivedAuthentication(acl)
	}
}

func removeDerivedAuthentication(acl *Value) {
	if isDerived(acl, getAuthentication(acl)) {
		acl.Section("attributes").Set(authenticationKey, nil)
		acl.Set(derivedKey, nil)
	}
}

// UpdateDerivedAuthentication rewrites the derived attributes of an iSCSI TPG and
// its ACLs, so that the kernel's target would require CHAP of the same hosts.
func UpdateDerivedAuthentication(tpg *Value) {
	policy := GetCHAPPolicy(tpg)
	if policy.derived {
		DeriveAuthentication(tpg, policy.Required)
	}
	for _, acl := range tpg.Items("node_acls") {
		required := policy.RequiresCHAP(acl)
		if removeDerivedAuthentication(acl); followsTPG(acl) && required != policy.Required {
			DeriveAuthentication(acl, required)
		}
	}
}

func isDiscoveryAuthDerived(module *Value) bool {
	setting := getMember(module, discoveryAuthKey)
	return setting == nil || isDerived(module, setting)
}

// DiscoveryRequiresCHAP returns the effective value of a fabric module's discovery_enable_auth.
func DiscoveryRequiresCHAP(module *Value) bool {
	if isDiscoveryAuthDerived(module) {
		return hasCredential(module, discoveryPrefix)
	}
	return decodeFlag(getMember(module, discoveryAuthKey), false)
}

// UpdateDerivedDiscoveryAuth is [UpdateDerivedAuthentication] for a fabric module.
func UpdateDerivedDiscoveryAuth(module *Value) {
	if isDiscoveryAuthDerived(module) {
		required := hasCredential(module, discoveryPrefix)
		module.Set(discoveryAuthKey, Bool(required)).Set(derivedKey, Bool(required))
	}
}
