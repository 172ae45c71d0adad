package saveconfig

import (
	"strings"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/server/config"
)

// A policy is what a file says of one initiator's authentication, apart from its secrets.
type policy struct {
	required bool
	noCHAP   bool // AuthMethod lacks CHAP
}

// unsetCredential is how the kernel shows a user name or password that is not set.
const unsetCredential = "NULL"

// credentialKeys include second_password, which is ours. rtslib's restore sets any key as
// an attribute of a Python object, so it passes over that one.
var credentialKeys = []string{"userid", "password", "second_password", "mutual_userid", "mutual_password"}

// authKeys lists the authentication keys of an object whose credentials begin with prefix.
func authKeys(prefix string) string {
	return derivedKey + " " + prefix + strings.Join(credentialKeys, " "+prefix)
}

// readAuth reads the keys that begin with prefix. As in LIO, a secret that is
// not required is checked only of an initiator that offers CHAP.
func readAuth(o object, prefix string, p policy) config.Auth {
	exact := func(key string) string {
		if value, _ := o.get(prefix + key).text(); value != unsetCredential {
			return value
		}
		return ""
	}
	if prefix == discoveryPrefix {
		p.required = DiscoveryRequiresCHAP(o.value)
	}
	name, secret := exact("userid"), exact("password")
	credential := func(name, secret string) chap.Credential { // as rtslib strips them
		return chap.Credential{Name: strings.TrimSpace(name), Secret: strings.TrimSpace(secret)}
	}
	auth := config.Auth{Required: p.required, CHAP: chap.Config{
		Initiator: credential(name, secret), Target: credential(exact("mutual_userid"), exact("mutual_password")),
	}}
	for _, other := range []chap.Credential{{Name: name, Secret: secret}, credential(name, exact("second_password"))} {
		if other.Secret != "" && other != auth.CHAP.Initiator {
			auth.CHAP.Alternatives = append(auth.CHAP.Alternatives, other)
		}
	}
	at := o.get(prefix + "password")
	switch err := auth.CHAP.CheckTarget(); {
	case !auth.CHAP.Enabled():
	case err != nil:
		at.warnf("cannot be used: %v", err)
		return config.Auth{Required: p.required, Unusable: at.path + " cannot be used: " + err.Error()}
	case auth.Required && auth.CHAP.Check() != nil:
		at.warnf("is also the target's own secret; RFC 7143 forbids that, and some initiators refuse mutual CHAP then")
	case auth.Required:
	case p.noCHAP:
		at.warnf("protects nothing: AuthMethod leaves out CHAP")
		return config.Auth{}
	default:
		at.warnf("protects nothing: authentication is off, so an initiator that does not offer CHAP is admitted without it")
	}
	return auth
}
