package saveconfig

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"rdmastor/internal/server/config"
)

// soundFile has a mark wherever a case adds members. Kim has an ACL, and anyone else comes by demo mode.
const soundFile = `{"storage_objects": [
	{"plugin": "ramdisk", "name": "a", "size": 4096, "wwn": "a"},
	{"plugin": "ramdisk", "name": "b", "size": 4096, "wwn": "b", "attributes": {"is_nonrot": 1 STOREATTRIBUTE} STORE} OBJECT],
"targets": [{"fabric": "iscsi", "wwn": "iqn.2020-01.a.b", "tpgs": [{
	"attributes": {"authentication": 0, "generate_node_acls": 1, "demo_mode_write_protect": 0 TPGATTRIBUTE},
	"portals": [{"ip_address": "192.0.2.1", "port": 1} PORTAL],
	"luns": [{"index": 0, "storage_object": "/backstores/ramdisk/a"}, {"index": 1, "storage_object": "/backstores/ramdisk/b" LUN} MORELUNS],
	"node_acls": [{"node_wwn": "` + kim + `", "mapped_luns": [{"index": 0, "tpg_lun": 0}, {"index": 1, "tpg_lun": 1 MAPPED}] ACL} MOREACLS]
	TPG} SIBLING] INTARGET} TARGET] TOP}`

func soundFileWith(t *testing.T, additions ...string) config.Options {
	var pairs []string
	for i := 0; i < len(additions); i += 2 {
		pairs = append(pairs, " "+additions[i]+"}", ","+additions[i+1]+"}", " "+additions[i]+"]", ","+additions[i+1]+"]")
	}
	text := strings.NewReplacer(pairs...).Replace(strings.ReplaceAll(soundFile, "\n\t", " "))
	return config.Options{Fabric: config.ISCSI, File: scratchFile(t, regexp.MustCompile(` [A-Z]+([]}])`).ReplaceAllString(text, "$1"))}
}

func TestAMistakeCostsOnlyItsItemAndOpensNothing(t *testing.T) {
	const all, readOnlyB, readOnly, onlyA, closed = "0=a 1=b", "0=a 1=b(ro)", "0=a(ro) 1=b(ro)", "0=a", "closed"
	const warning, failure = config.Warning, config.Error
	for _, c := range []struct {
		at, text      string
		severity      config.Severity
		kim, stranger string
	}{
		{"OBJECT", `7`, failure, all, all},
		{"OBJECT", `{"plugin": "fileio", "name": "c"}`, failure, all, all},
		{"OBJECT", `{"plugin": "ramdisk", "name": "b", "size": 1}`, failure, all, all},
		{"STORE", `"nullio": "perhaps"`, failure, onlyA, onlyA},
		{"STORE", `"read_only": true`, warning, onlyA, onlyA},
		{"STORE", `"index": 3`, "", all, all},
		{"STORE", `"alua_tpgs": [{"name": "g"}]`, failure, all, all},
		{"STOREATTRIBUTE", `"block_size": 520`, failure, all, all},
		{"STOREATTRIBUTE", `"readonly": 1`, warning, readOnlyB, readOnlyB},
		{"STOREATTRIBUTE", `"emulate_fua_write": 1, "hw_pi_prot_type": 0, "max_write_same_len": 1, "pi_prot_verify": 0`, "", all, all},
		{"TARGET", `{"fabric": "iscsi", "wwn": "no name"}`, failure, all, all},
		{"TOP", `"read_only": true`, warning, readOnly, readOnly},
		{"INTARGET", `"read_only": true`, warning, readOnly, readOnly},
		{"INTARGET", `"enable": false`, warning, closed, closed},
		{"MOREACLS", `{"node_wnn": "iqn.2020-01.a:c"}`, failure, all, closed},
		{"MOREACLS", `{"node_wwn": "` + kim + `"}`, failure, all, all},
		{"SIBLING", `{"tag": -1}`, failure, all, all},
		{"SIBLING", `{"enable": false, "portals": [{"ip_address": "192.0.2.1", "port": 1}]}`, failure, all, all},
		{"PORTAL", `{"ip_address": "host", "port": 1}`, failure, all, all},
		{"PORTAL", `{"ip_address": "[fe80::1]", "port": 1}`, warning, all, all},
		{"TPG", `"enable": "maybe"`, failure, closed, closed},
		{"TPG", `"enabled": false`, warning, closed, closed},
		{"TPG", `"authentication": 1`, warning, closed, closed},
		{"TPG", `"node_acl": []`, warning, closed, closed},
		{"TPG", `"read_only": true`, warning, readOnly, readOnly},
		{"TPG", `"colour": "red"`, warning, all, all},
		{"TPG", `"parameters": {"MaxBurstLength": "1"}`, failure, all, all},
		{"TPGATTRIBUTE", `"default_cmdsn_depth": 0`, failure, all, all},
		{"TPGATTRIBUTE", `"authentication": 1`, failure, closed, closed},
		{"TPGATTRIBUTE", `"autentication": 1`, warning, closed, closed},
		{"TPGATTRIBUTE", `"prod_mode_write_protct": 1`, warning, readOnly, readOnly},
		{"TPGATTRIBUTE", `"cache_dynamic_acls": 0, "fabric_prot_type": 0, "login_keys_workaround": 1, "netif_timeout": 2`, "", all, all},
		{"LUN", `"write_protect": true`, warning, readOnlyB, readOnlyB},
		{"LUN", `"alua_tg_pt_gp_name": "absent"`, failure, onlyA, onlyA},
		{"MORELUNS", `{"index": 2, "storage_object": "/backstores/block/absent"}`, failure, all, all},
		{"ACL", `"write_protect": true`, warning, readOnly, all},
		{"ACL", `"access": "read"`, warning, readOnly, all},
		{"ACL", `"chap_pasword": "p"`, warning, closed, all},
		{"ACL", `"password": "p"`, warning, closed, all},
		{"ACL", `"attributez": {"authentication": 1}`, warning, closed, all},
		{"ACL", `"attributes": {"authentification": 1}`, warning, closed, all},
		{"ACL", `"attributes": {"authentication": "yes"}`, failure, closed, all},
		{"ACL", `"attributes": {"nopin_timeout": 99}`, failure, all, all},
		{"ACL", `"chap_password": ["p"]`, failure, closed, all},
		{"ACL", `"_comment": "rack 4", "description": "db"`, warning, all, all},
		{"ACL", `"tcq_depth": 8`, "", all, all},
		{"MAPPED", `"read_only": true`, warning, readOnlyB, all},
		{"MAPPED", `"writable": false`, warning, readOnlyB, all},
		{"MAPPED", `"mode": "r"`, warning, readOnlyB, all},
		{"MAPPED", `"write_protect": "on"`, failure, readOnlyB, all},
		{"MAPPED", `"write_protect": false, "write_protect": true`, failure, onlyA, all},
		{"MAPPED", `"comment": "logs", "tag": "t"`, warning, all, all},
	} {
		cfg, problems := load(soundFileWith(t, c.at, c.text), testMachine, nil)
		if cfg == nil {
			t.Fatalf("%s: nothing is served: %v", c.text, problems)
		}
		var severity config.Severity
		if problems.HasErrors() {
			severity = failure
		} else if len(problems) > 0 {
			severity = warning
		}
		gets := func(initiator string) string {
			if got := admitted(cfg.Targets[0].TPGs[0], initiator, ""); !strings.Contains(got, "is closed until targets[0]") {
				return got
			}
			return closed
		}
		if got, want := fmt.Sprintln(severity, gets(kim), "/", gets(stranger)), fmt.Sprintln(c.severity, c.kim, "/", c.stranger); got != want {
			t.Errorf("%s with %s:\ngot  %swant %s%v", c.at, c.text, got, want, problems)
		}
	}
}

func TestAMistakeInDiscoveryAuthenticationClosesIt(t *testing.T) {
	for _, modules := range []string{`{}`, `[{"name": "iscsi", "discovery_enable_auth": "on"}]`, `[{"name": "iscsi", "enable_auth": 1}]`, `[{"name": "iscs"}]`, `[], "fabric_module": []`} {
		cfg, _ := load(config.Options{Fabric: config.ISCSI, File: scratchFile(t, `{"fabric_modules": `+modules+`}`)}, testMachine, nil)
		if err := cfg.AdmitDiscovery(); err == nil || !strings.Contains(err.Error(), "fabric_module") {
			t.Errorf("%s: %v", modules, err)
		}
	}
}

func TestOfTwoObjectsWithOneWWIDTheFirstIsServed(t *testing.T) {
	cfg := loadWanting(t, soundFileWith(t, "OBJECT", `{"plugin": "ramdisk", "name": "clone", "size": 1, "wwn": "b"}`,
		"MORELUNS", `{"index": 2, "storage_object": "/backstores/ramdisk/clone"}`), "error storage_objects[2]: is also that of storage_objects[1]")
	wantEqual(t, admitted(cfg.Targets[0].TPGs[0], stranger, ""), "0=a 1=b")
}

func TestValuesThatRtslibTakes(t *testing.T) {
	file := scratchFile(t, strings.Repeat("x", 1024))
	opts := withStores(t, `{"plugin": "fileio", "name": "f", "dev": "`+file+`", "size": 0, "write_back": 2},
		{"plugin": "ramdisk", "name": "none", "size": 0}, {"plugin": "ramdisk", "name": "float", "size": 8.192e3}`,
		demoOf("fileio/f", "ramdisk/none", "ramdisk/float")+`,"node_acls": [{"node_wwn": "50:01:40:50:00:00:00:01"}, {"node_wwn": "0x0200000000000001"}]`)
	cfg := loadWanting(t, opts, "warning storage_objects[0].size: as long as its file")
	acls := cfg.Targets[0].TPGs[0].ACLs
	wantEqual(t, fmt.Sprintln(cfg.Stores[0].Size, cfg.Stores[0].WriteBack, cfg.Stores[1].Size, cfg.Stores[2].Size, acls[0].Initiator, acls[1].Initiator),
		"0 true 4096 8192 naa.5001405000000001 eui.0200000000000001\n")
}

func TestAProblemIsKnownAgainAfterAnEditElsewhere(t *testing.T) {
	const wrong, other = `{"plugin": "ramdisk", "name": "c"}`, `{"plugin": "ramdisk", "name": "d", "size": 1}`
	problems := func(objects string) config.Problems {
		_, problems := load(soundFileWith(t, "OBJECT", objects), testMachine, nil)
		return problems
	}
	wantEqual(t, len(problems(other+","+wrong).Beyond(problems(wrong))), 0)
	wantEqual(t, len(problems(strings.Replace(wrong, `"c"`, `"e"`, 1)).Beyond(problems(wrong))), 1)
}
