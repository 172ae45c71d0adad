package saveconfig

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/server/config"
)

func TestAccess(t *testing.T) {
	const (
		open     = `"authentication":0`
		demo     = open + `,"generate_node_acls":1`
		secret   = `,"chap_userid":"u","chap_password":"hunter2"`
		derived  = `,"derived_authentication":0`
		tpgWarns = "warning " + tpg0 + ": admits nobody"
		aclWarns = "warning " + tpg0 + ".node_acls[0]: admits nobody"
	)
	auth, unlisted, down := config.ErrNeedsAuthentication, config.ErrNotAuthorized, config.ErrUnavailable
	for name, test := range map[string]struct {
		attributes, tpg, acl, warning string
		kim, stranger                 error
		listedTo                      string
	}{
		"ACLs":                       {open, "", "", "", nil, unlisted, "ks"},
		"hidden":                     {open + `,"demo_mode_discovery":0`, "", "", "", nil, unlisted, "k"},
		"demo mode is never hidden":  {demo + `,"demo_mode_discovery":0`, "", "", "", nil, nil, "ks"},
		"disabled":                   {demo, `,"enable":false`, "", "", down, down, ""},
		"disabled but listed":        {demo + `,"tpg_enabled_sendtargets":0`, `,"enable":false`, "", "", down, down, "ks"},
		"CHAP is the default":        {`"generate_node_acls":1`, "", secret, tpgWarns, nil, auth, "ks"},
		"CHAP with an exempt ACL":    {"", "", `,"attributes":{"authentication":0}`, "", nil, unlisted, "ks"},
		"exempt from AuthMethod":     {"", `,"parameters":{"AuthMethod":"CHAP,None"}`, `,"attributes":{"authentication":0}`, "", nil, unlisted, "ks"},
		"derived, ACL has a secret":  {demo, derived, secret, "warning " + tpg0 + ": admits any initiator name that has no ACL without CHAP", nil, nil, "ks"},
		"derived, TPG has a secret":  {open, derived + secret, "", aclWarns, auth, unlisted, "ks"},
		"derived, both have secrets": {demo, derived + secret, secret, "", nil, nil, "ks"},
		"derived, then edited to 1":  {`"authentication":1`, derived, "", aclWarns, auth, unlisted, "ks"},
		"derived, only a user name":  {open, derived, `,"chap_userid":"u"`, aclWarns, auth, unlisted, "ks"},
		"derived, only a second":     {open, derived, `," CHAP_second_password ":"hunter2"`, aclWarns, auth, unlisted, "ks"},
		"derived, NULL":              {open, derived, `,"chap_password":"NULL"`, "", nil, unlisted, "ks"},
		"spaces around a key":        {open, "", `,"attributes ":{" authentication":1}`, aclWarns, auth, unlisted, "ks"},
		"misspelt AuthMethod key":    {demo, `,"parameters":{"AuthMetod":"CHAP"}`, "", "warning " + tpg0 + ".parameters.AuthMetod: nobody is admitted", down, down, ""},
		"misspelt AuthMethod value":  {demo, `,"parameters":{"AuthMethod":"CHPA,None"}`, "", "error " + tpg0 + ".parameters.AuthMethod: is not None", down, down, ""},
		"one secret both ways": {
			"", "", secret + `,"chap_mutual_userid":"t","chap_mutual_password":"hunter2"`,
			"warning " + tpg0 + ".node_acls[0].chap_password: RFC 7143", nil, unlisted, "ks",
		},
		"ACL requires CHAP":       {demo, "", `,"attributes":{"authentication":1}`, aclWarns, auth, nil, "ks"},
		"ACL has a secret":        {demo, "", secret, "warning " + tpg0 + ".node_acls[0].chap_password: protects nothing", nil, nil, "ks"},
		"ACL has an empty secret": {demo, "", `,"chap_password":""`, "", nil, nil, "ks"},
		"demo mode has a secret":  {demo, secret, "", "warning " + tpg0 + ".chap_password: protects nothing", nil, nil, "ks"},
	} {
		t.Run(name, func(t *testing.T) {
			var warnings []string
			if test.warning != "" {
				warnings = []string{test.warning}
			}
			tpg := loadWanting(t, withTPG(t, `"attributes":{`+test.attributes+`}`+test.tpg+
				`,"node_acls":[{"node_wwn":"`+kim+`"`+test.acl+`}]`), warnings...).Targets[0].TPGs[0]
			for initial, who := range map[string]struct {
				name string
				want error
			}{"k": {strings.ToUpper(kim), test.kim}, "s": {stranger, test.stranger}} {
				_, err := tpg.Admit(who.name, netip.Addr{})
				if !errors.Is(err, who.want) || err != nil && strings.Contains(err.Error(), "hunter2") {
					t.Errorf("%s: got %v, want %v", who.name, err, who.want)
				}
				wantEqual(t, tpg.Discoverable(who.name, netip.Addr{}), strings.Contains(test.listedTo, initial))
			}
		})
	}
}

func TestAuthMethodWithoutNoneOverridesExplicitZero(t *testing.T) {
	const secret, zero = `"chap_userid":"u","chap_password":"hunter2"`, `"attributes":{"authentication":0`
	const warning = ".attributes.authentication: CHAP is required because AuthMethod lacks None"
	tpg := loadWanting(t, withTPG(t, zero+`,"generate_node_acls":1},"parameters":{"AuthMethod":"CHAP"},`+secret+
		`,"node_acls":[{"node_wwn":"`+kim+`",`+zero+`},`+secret+`}]`),
		"warning "+tpg0+warning, "warning "+tpg0+".node_acls[0]"+warning).Targets[0].TPGs[0]
	for _, initiator := range []string{kim, stranger} {
		if auth := tpg.Auth(initiator); !auth.Required || !auth.CHAP.Enabled() {
			t.Errorf("%s: got %+v, expected CHAP to be required and enabled", initiator, auth)
		}
	}
}

func TestDiscoverySecretRequiresCHAP(t *testing.T) {
	const module, secret = `{"fabric_modules":[{"name":"iscsi","discovery_userid":"u"`, `,"discovery_password":"hunter2"`
	const noTargets = "warning targets: "
	c := loadWanting(t, config.Options{File: scratchFile(t, module+secret+`}]}`)}, noTargets)
	wantEqual(t, c.DiscoveryAuth.Required, true)
	c = loadWanting(t, config.Options{File: scratchFile(t, module+secret+`,"discovery_enable_auth":false}]}`)},
		"warning fabric_modules[0].discovery_password: protects nothing", noTargets)
	wantEqual(t, c.DiscoveryAuth.Required, false)
	c = loadWanting(t, config.Options{File: scratchFile(t, module+`}]}`)}, "warning fabric_modules[0].discovery_enable_auth: nobody can discover", noTargets)
	wantEqual(t, errors.Is(c.AdmitDiscovery(), config.ErrNeedsAuthentication), true)
}

func TestACLOverridesDemoMode(t *testing.T) {
	members := strings.Replace(demoOf("ramdisk/d"), `"authentication":0`, `"authentication":0,"prod_mode_write_protect":1`, 1)
	tpg := loadWanting(t, withTPG(t, members+`,"node_acls":[{"node_wwn":"`+kim+`","mapped_luns":[
		{"index":3,"tpg_lun":0},{"index":4,"tpg_lun":0,"write_protect":false}]}]`)).Targets[0].TPGs[0]
	wantEqual(t, admitted(tpg, kim, ""), "3=d(ro) 4=d")
	wantEqual(t, admitted(tpg, stranger, ""), "0=d")
}

func TestRefusalSaysWhatToAdd(t *testing.T) {
	tpg := loadWanting(t, config.Options{File: fixture}, otherFabric).Targets[0].TPGs[0]
	// The Kelvin sign is a k to Unicode's case folding.
	for name, quoted := range map[string]string{
		"IQN.x\ny": `"iqn.x\ny"`, "iqn.2020-01.com.example:\u212aim": "\"iqn.2020-01.com.example:\u212aim\"",
	} {
		wantEqual(t, admitted(tpg, name, ""),
			"not authorized: the initiator has no ACL; add one with node_wwn "+quoted+" to "+tpg0+".node_acls")
	}
	loadWanting(t, withTPG(t, `"attributes":{"authentication":0},"luns":[{"index":0,"storage_object":"/backstores/ramdisk/d"}]`),
		"warning "+tpg0+": no node_acls and no demo mode")
}

func TestDiscoveryAuthentication(t *testing.T) {
	must(t, loadWanting(t, config.Options{File: fixture}, otherFabric).AdmitDiscovery())
	c := loadWanting(t, config.Options{File: scratchFile(t, `{"fabric_modules":[{"name":"iscsi","discovery_enable_auth":true}]}`)},
		"warning fabric_modules[0].discovery_enable_auth: nobody can discover", "warning targets: ")
	wantEqual(t, errors.Is(c.AdmitDiscovery(), config.ErrNeedsAuthentication), true)
}

func TestARefusalNamesASecretThatCannotBeUsed(t *testing.T) {
	tpg := loadWanting(t, withTPG(t, `"node_acls":[{"node_wwn":"`+kim+`","chap_password":"hunter2"}]`),
		"warning "+tpg0+".node_acls[0].chap_password: cannot be used", "warning "+tpg0+".node_acls[0]: admits nobody").Targets[0].TPGs[0]
	if got := admitted(tpg, kim, ""); !strings.Contains(got, "has a password but no user name") {
		t.Error(got)
	}
}

func TestSecretsThatAnInitiatorMayUse(t *testing.T) {
	auth := loadWanting(t, withTPG(t, `"node_acls":[{"node_wwn":"`+kim+`","chap_userid":"u","chap_password":"old ","chap_second_password":"new"}]`)).
		Targets[0].TPGs[0].Auth(kim).CHAP
	wantEqual(t, auth.Initiator, chap.Credential{Name: "u", Secret: "old"})
	wantEqual(t, [2]chap.Credential(auth.Alternatives), [2]chap.Credential{{Name: "u", Secret: "old "}, {Name: "u", Secret: "new"}})
}

func TestNameSharedByIWARPHostsIsReported(t *testing.T) {
	const shared, unique = "ib.000415b3c00002010000000000000000", "ib.00000000000000010000000000000000"
	disks := func(allow ...string) config.Options {
		return config.Options{Fabric: config.SRPT, Disks: []string{"null:1M"}, Allow: allow}
	}
	loadWanting(t, disks(shared), "error --allow: every iWARP host has the name")
	wantEqual(t, admitted(loadWanting(t, disks(shared, "192.0.2.7")).Targets[0].TPGs[0], shared, "192.0.2.7"), "0=disk0")
	wantEqual(t, admitted(loadWanting(t, disks(unique)).Targets[0].TPGs[0], unique, "192.0.2.7"), "0=disk0")
	loadWanting(t, config.Options{Fabric: config.SRPT, File: scratchFile(t, `{"targets":[{"fabric":"srpt",
		"wwn":"ib.fe800000000000000002c90300001679","tpgs":[{"node_acls":[{"node_wwn":"`+shared+`"}]}]}]}`)},
		"warning "+tpg0+".node_acls[0]: every iWARP host has the name")
}
