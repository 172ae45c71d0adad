package saveconfig

import (
	"fmt"
	"strings"
	"testing"

	"rdmastor/internal/server/config"
)

// describe has a line for each TPG, and for each ACL what a login would get.
func describe(c *config.Config) string {
	var lines []string
	for _, target := range c.Targets {
		for _, tpg := range target.TPGs {
			lines = append(lines, fmt.Sprint(target.Name, " ", tpg.Tag, " ", tpg.Portals))
			for _, acl := range tpg.ACLs {
				outcome, _, _ := strings.Cut(admitted(tpg, acl.Initiator, ""), ",")
				lines = append(lines, fmt.Sprintf("  %s mutual=%v: %s", acl.Initiator, acl.Auth.CHAP.Mutual(), outcome))
			}
		}
	}
	return strings.Join(lines, "\n")
}

const (
	sharedPortal = `"portals":[{"ip_address":"0.0.0.0","port":3260,"iser":false,"offload":false}]`
	secrets      = `"chap_userid":"u","chap_password":"one","chap_mutual_userid":"t","chap_mutual_password":"two"`
	twoLUNs      = `"luns":[{"index":1,"storage_object":"/backstores/block/b"},{"index":0,"storage_object":"/backstores/ramdisk/a"}]`
	twoStores    = `"storage_objects":[{"plugin":"block","name":"b","dev":"/dev/vg/b","wwn":"60aa0102030405ff"},
		{"plugin":"ramdisk","name":"a","size":107374182400,"wwn":"0d1f6a52-1111-4c0e-9d55-0b1f3c6e8a90",
		 "attributes":{"optimal_sectors":4294967288,"fabric_max_sectors":8192}}]`
	twoFabrics = `{` + twoStores + `,"targets":[
		{"fabric":"iscsi","wwn":"iqn.2020-01.com.example","tpgs":[{` + twoLUNs + `,` + sharedPortal + `,
			"attributes":{"authentication":0,"generate_node_acls":1,"demo_mode_write_protect":0}}]},
		{"fabric":"srpt","wwn":"ib.fe800000000000000002c90300000a01","tpgs":[{` + twoLUNs + `,
			"node_acls":[{"node_wwn":"ib.010a000003c902000002c90300000b01","mapped_luns":[{"index":0,"tpg_lun":0}]}]}]}]}`
)

// shapes are those that files saved on real machines have.
var shapes = map[string]struct {
	fabric     config.Fabric
	text, want string
	problems   []string
}{
	"emptied": {text: `{"fabric_modules":[],"storage_objects":[],"targets":[]}`, problems: []string{"warning targets: nothing is served"}},
	"by hand, with another plugin": {
		text:     `{"storage_objects":[{"plugin":"user","name":"u","size":4096,"config":"x/y","alua_tpgs":[{"name":"g","tg_pt_gp_id":1,"alua_access_type":0}]}]}`,
		problems: []string{`warning storage_objects[0].plugin: only the handler rbd`, "warning targets: nothing is served"},
	},
	"only another fabric": {
		text:     `{` + twoStores + `,"targets":[{"fabric":"tcm_fc","wwn":"naa.2000000000000001","tpgs":[{` + twoLUNs + `}]}]}`,
		problems: []string{`warning targets[0].fabric: "tcm_fc"`, "warning targets: nothing is served"},
	},
	"nobody may log in": {
		text:     `{` + twoStores + `,"targets":[{"fabric":"iscsi","wwn":"iqn.a","tpgs":[{` + twoLUNs + `,"attributes":{"authentication":0}}]}]}`,
		problems: []string{"warning " + tpg0 + ": admits nobody"},
		want:     "iqn.a 1 []",
	},
	"two fabrics, for iserd": {
		text: twoFabrics, problems: []string{`warning targets[1].fabric: "srpt"`},
		want: "iqn.2020-01.com.example 1 [{0.0.0.0:3260 false}]",
	},
	"two fabrics, for srptd": {
		fabric: config.SRPT, text: twoFabrics, problems: []string{`warning targets[0].fabric: "iscsi"`},
		want: "ib.fe800000000000000002c90300000a01 1 []\n  ib.010a000003c902000002c90300000b01 mutual=false: 0=a",
	},
	"many targets on one portal": {
		text: `{` + twoStores + `,"targets":[
			{"fabric":"iscsi","wwn":"eui.0123456789abcdef","tpgs":[{"attributes":{"authentication":0},` + sharedPortal + `,"node_acls":[{"node_wwn":"iqn.idle"}]}]},
			{"fabric":"iscsi","wwn":"iqn.b","tpgs":[{"tag":8},{"tag":1,"parameters":{"AuthMethod":"CHAP"},` + secrets + `,` + sharedPortal + `,` + twoLUNs + `,
				"node_acls":[{"node_wwn":"iqn.no-secret"},{"node_wwn":"eui.fedcba9876543210",` + secrets + `,
					"mapped_luns":[{"index":6,"tpg_lun":0},{"index":2,"tpg_lun":1,"write_protect":true}]}]},{"tag":3}]}]}`,
		problems: []string{"warning targets[1].tpgs[1].node_acls[0]: admits nobody"},
		want: `eui.0123456789abcdef 1 [{0.0.0.0:3260 false}]
  iqn.idle mutual=false: ` + `
iqn.b 1 [{0.0.0.0:3260 false}]
  iqn.no-secret mutual=false: authentication is required
  eui.fedcba9876543210 mutual=true: 2=b(ro) 6=a
iqn.b 3 []
iqn.b 8 []`,
	},
}

func TestShapesOfRealFiles(t *testing.T) {
	for name, shape := range shapes {
		t.Run(name, func(t *testing.T) {
			c := loadWanting(t, config.Options{Fabric: shape.fabric, File: scratchFile(t, shape.text)}, shape.problems...)
			wantEqual(t, describe(c), shape.want)
		})
	}
}

func TestASecondFabricEntryCannotOpenDiscovery(t *testing.T) {
	loadWanting(t, config.Options{File: scratchFile(t, `{"fabric_modules":[
		{"name":"iscsi","discovery_enable_auth":true,"discovery_userid":"u","discovery_password":"p"},{"name":"iscsi"}]}`)},
		"error fabric_modules[1].name: already used")
}

func TestEverySettingWithoutEffectIsNamed(t *testing.T) {
	c := loadWanting(t, withStores(t, `{"plugin":"fileio","name":"d","dev":"/srv/d","size":512,"alua_tpgs":[
		{"name":"default_tg_pt_gp","alua_access_state":2},{"name":"g","tg_pt_gp_id":1,"alua_write_metadata":1}]}`,
		demoOf("fileio/d")+`,"node_acls":[{"node_wwn":"iqn.a","parameters":{"MaxBurstLength":"512"}}]`),
		"warning storage_objects[0].alua_tpgs[0].alua_access_state: starts active")
	wantEqual(t, fmt.Sprint(c.Unused),
		"[storage_objects[0].alua_tpgs[1].alua_write_metadata "+tpg0+".node_acls[0].parameters.MaxBurstLength]")
}

func TestTooManyTPGs(t *testing.T) {
	loadWanting(t, withTPG(t, strings.Repeat("},{", maxTPGs)), "error targets[0].tpgs: more than 4096 TPGs")
}
