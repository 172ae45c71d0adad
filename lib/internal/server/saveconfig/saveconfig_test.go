package saveconfig

import (
	"fmt"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
)

const (
	otherFabric = `warning targets[2].fabric: its fabric is "srpt"`
	tpg0        = "targets[0].tpgs[0]"
)

func TestFixture(t *testing.T) {
	c := loadWanting(t, config.Options{File: fixture}, otherFabric)
	lio := func(product, serial string) config.Identity {
		return config.Identity{Vendor: "LIO-ORG", Product: product, Revision: "4.0", Serial: serial}
	}
	want := []config.Store{
		{
			Name: "scratch", Origin: "storage_objects[0]", Kind: store.RAM, Size: 100 << 30, BlockSize: 512, NonRotational: true,
			Identity: lio("scratch", "afb0ba8d-3a3c-413b-8cc2-cca03e63ef42"),
		},
		{
			Name: "a-rather-long-disk-name", Origin: "storage_objects[1]", Kind: store.File, Path: "/srv/disks/café.img",
			Size: 1 << 20, BlockSize: 4096, WriteBack: true,
			Identity: lio("a-rather-long-d", "1f0c5a52-77d1-4c0e-9d55-0b1f3c6e8a90"),
		},
		{
			Name: "archive", Origin: "storage_objects[2]", Kind: store.Block, Path: "/dev/vg/archive", ReadOnly: true, Direct: true,
			Identity: lio("IBLOCK", "50cfd3766cc33a70"),
		},
	}
	wantEqual(t, len(c.Stores), len(want))
	for i := range want {
		got := *c.Stores[i]
		got.Object, got.Groups, got.Features = "", nil, config.Features{} // see TestSwitchesAndGroups
		wantEqual(t, fmt.Sprintf("%+v", got), fmt.Sprintf("%+v", want[i]))
	}

	tuned, demo := c.Targets[0].TPGs[0], c.Targets[1].TPGs[0]
	wantEqual(t, fmt.Sprint(tuned.Portals), "[{0.0.0.0:3260 true} {[::1]:3261 false}]")
	wantEqual(t, tuned.CommandDepth, 32)
	wantEqual(t, tuned.LoginTimeout, 20*time.Second)
	params := lioParams()
	params.InitialR2T, params.MaxBurstLength = false, 1<<20
	wantEqual(t, tuned.Params, params)
	wantEqual(t, admitted(tuned, kim, ""), "1=archive(ro) 7=a-rather-long-disk-name")
	wantEqual(t, admitted(tuned, "EUI.02004567A425678D", ""), "0=a-rather-long-disk-name(ro)")

	wantEqual(t, fmt.Sprintln(demo.Tag, demo.CommandDepth, demo.LoginTimeout, demo.Alias), "1 64 15s LIO Target\n")
	p := demo.Params
	wantEqual(t, fmt.Sprint(p.InitialR2T, p.FirstBurstLength, p.MaxRecvDataSegmentLength, p.MaxXmitDataSegmentLength),
		"true 65536 8192 262144")
	wantEqual(t, admitted(demo, stranger, ""), "0=scratch(ro)")
}

func TestSRPFabric(t *testing.T) {
	c := loadWanting(t, config.Options{Fabric: config.SRPT, File: fixture}, "warning targets[0].fabric: ", "warning targets[1].fabric: ")
	wantEqual(t, c.Targets[0].Name, "ib.fe800000000000000002c90300000a01")
	wantEqual(t, fmt.Sprintln(len(c.Stores), c.Stores[0].Kind, c.Stores[0].Size), "1 null 999424\n")
	wantEqual(t, admitted(c.Targets[0].TPGs[0], "ib.00000000000000000002c90300000b01", ""), "0=sink")
}

func TestFileAsPeopleSaveIt(t *testing.T) {
	data, err := os.ReadFile(fixture)
	must(t, err)
	clean := string(data)
	utf16 := func(order unicode.Endianness, mark unicode.BOMPolicy) string {
		text, err := unicode.UTF16(order, mark).NewEncoder().String(clean)
		must(t, err)
		return text
	}
	upper := func(pattern string) string {
		return regexp.MustCompile(pattern).ReplaceAllStringFunc(clean, strings.ToUpper)
	}
	want := loadWanting(t, config.Options{File: fixture}, otherFabric)
	for name, text := range map[string]string{
		"CRLF":             strings.ReplaceAll(clean, "\n", "\r\n\r\n"),
		"BOM":              "\ufeff" + clean,
		"UTF-16LE":         utf16(unicode.LittleEndian, unicode.UseBOM),
		"UTF-16BE":         utf16(unicode.BigEndian, unicode.UseBOM),
		"UTF-16, no mark":  utf16(unicode.LittleEndian, unicode.IgnoreBOM),
		"quoted":           regexp.MustCompile(`: (-?\d+|true|false)`).ReplaceAllString(clean, `: "$1"`),
		"unquoted":         strings.ReplaceAll(clean, `"1048576"`, `1048576`),
		"fractions":        regexp.MustCompile(`: (-?\d+)`).ReplaceAllString(clean, `: $1.0`),
		"upper-case names": upper(`"(iqn\.|eui\.|/backstores/)[^"]*"|"(iscsi|fileio|ramdisk|block)"`),
		"upper-case key":   upper(`"(write_protect|readonly|MaxBurstLength)":`),
	} {
		t.Run(name, func(t *testing.T) {
			got := loadWanting(t, config.Options{File: scratchFile(t, text)}, otherFabric)
			if got.File, got.Text, got.Problems = want.File, want.Text, want.Problems; text == clean || !reflect.DeepEqual(got, want) {
				t.Error("the variant is none, or reads differently")
			}
		})
	}
}

func TestUnreadableFiles(t *testing.T) {
	for text, want := range map[string]string{
		" \n":                         "is empty",
		"{\r\n  \"é\": [1,]\r\n}":     "line 2, column 11: invalid character ']'",
		"{\n\"targets\": [":           "line 2, column 12: unexpected end",
		"{}\n{}":                      "line 2, column 1: invalid character '{' after top-level",
		"{\"caf\xe9\": 1}":            "line 1, column 6: byte 0xe9 is not UTF-8",
		"[]":                          "must hold a JSON object, not a list",
		"null":                        "must hold a JSON object, not null",
		strings.Repeat("[", 1<<20):    "exceeded max depth",
		strings.Repeat(" ", 16<<20+1): "larger than 16 MiB",
		strings.Repeat("[", 33) + strings.Repeat("]", 33):                                "column 33: nested more than 32 deep",
		"[" + strings.Repeat("0,", maxItems) + "0]":                                      "a list has more than 16384 items",
		"[" + strings.Repeat("["+strings.Repeat("0,", 999)+"0],", maxValues/1000) + "0]": "more than 500000 values",
	} {
		loadWanting(t, config.Options{File: scratchFile(t, text)}, "error: "+want)
	}
	loadWanting(t, config.Options{File: t.TempDir()}, "error: is a directory")
	loadWanting(t, config.Options{File: t.TempDir() + "/a\nb"}, `error: a\nb": no such file`)
	loadWanting(t, config.Options{File: scratchFile(t, "{}")}, "warning targets: no iscsi target")
}

func TestSearchPaths(t *testing.T) {
	absent := t.TempDir() + "/absent"
	c, _ := load(config.Options{Fabric: config.ISCSI}, testMachine, []string{absent, fixture, scratchFile(t, "{}")})
	wantEqual(t, c.File, fixture)
	_, problems := load(config.Options{Fabric: config.ISCSI}, testMachine, []string{absent})
	wantEqual(t, problems[0].String(), "nothing to serve: give a DISK or --config, since none of these exists: "+absent)
}

func TestEveryErrorOnceInOnePass(t *testing.T) {
	dir := t.TempDir()
	loadWanting(t, config.Options{File: scratchFile(t, `{
	"storage_objects": [
		{"plugin": "fileio", "name": "good", "dev": "`+dir+`/new", "size": 4096},
		{"plugin": "fileio", "name": "a", "dev": "relative", "size": "1.000"},
		{"plugin": "fileio", "name": "a", "dev": "/x", "size": 4096},
		{"plugin": "ramdisk", "name": "../b", "wwn": "é", "attributes": {"block_size": 520}},
		{"name": "c"},
		{"plugin": "fileio", "name": "e", "dev": "`+dir+`/e"},
		7],
	"fabric_modules": {},
	"targets": [
		{"fabric": "iscsi", "wwn": "iqn.under_score", "tpgs": [
			{"tag": 1, "enable": "maybe", "attributes": {"default_cmdsn_depth": 0},
			 "parameters": {"MaxBurstLength": "511", "AuthMethod": "CHAP,Nnoe", "a\nb": []},
			 "luns": [{"index": 0, "storage_object": "/backstores/fileio/good"},
			          {"index": 0, "storage_object": "/backstores/fileio/a"},
			          {"index": 1, "storage_object": "/backstores/block/good"},
			          {"index": 2, "storage_object": "/backstores/block/c"},
			          {"index": 3, "storage_object": "/backstores/fileio/good", "alua_tg_pt_gp_name": "x"}],
			 "node_acls": [{"node_wwn": "iqn.a", "mapped_luns": [{"index": 0, "tpg_lun": 1}, {"index": 0, "tpg_lun": 9}]},
			               {"node_wwn": "IQN.A", "chap_password": ["secret"]}],
			 "portals": [{"ip_address": "::1", "port": 1}, {"ip_address": "host", "port": 65536}]},
			{"tag": 1, "enable": false, "enable": true, "portals": [{"ip_address": "[::1]", "port": 1}]}]},
		{"fabric": "iscsi", "wwn": "iqn.b"}, {"fabric": "iscsi", "wwn": "iqn.B"}, {"wwn": "iqn.c"}]}`)},
		"error storage_objects[1].dev: not an absolute path",
		"error storage_objects[1].size: not a whole number",
		"error storage_objects[2].name: already used by storage_objects[1].name",
		"error storage_objects[3].name: no slash",
		"error storage_objects[3].size: is required",
		"error storage_objects[3].attributes.block_size: 520 is not",
		"warning storage_objects[3].wwn: printable ASCII",
		"error storage_objects[4].plugin: is required",
		"error storage_objects[5].size: is required",
		"error storage_objects[6]: must be an object, not a number",
		"error fabric_modules: must be a list, not an object",
		"error targets[0].wwn: not an iSCSI name",
		"error "+tpg0+".enable: not true, false",
		"error "+tpg0+".attributes.default_cmdsn_depth: from 1 to 512",
		"error "+tpg0+".parameters.MaxBurstLength: from 512 to",
		"error "+tpg0+`.parameters.AuthMethod: "Nnoe" is not None`,
		"error "+tpg0+`.parameters["a\nb"]: must be a string`,
		"error "+tpg0+".luns[1].index: already used",
		"error "+tpg0+".luns[2].storage_object: anything in storage_objects",
		"error "+tpg0+".luns[4].alua_tg_pt_gp_name: not among the alua_tpgs",
		"error "+tpg0+".node_acls[0].mapped_luns[1].index: already used",
		"error "+tpg0+".node_acls[0].mapped_luns[1].tpg_lun: no index 9",
		"error "+tpg0+".node_acls[1].node_wwn: already used",
		"error "+tpg0+".node_acls[1].chap_password: must be a string",
		"error "+tpg0+".portals[1].ip_address: not an IP address",
		"error "+tpg0+".portals[1].port: from 1 to 65535",
		"error targets[0].tpgs[1].enable: given twice",
		"error targets[0].tpgs[1].tag: already used by "+tpg0+".tag",
		"error targets[0].tpgs[1].portals[0]: [::1]:1 is already used",
		"error targets[2].wwn: already used",
		"error targets[3].fabric: is required")
	if entries, _ := os.ReadDir(dir); len(entries) != 0 {
		t.Errorf("loading created %v", entries)
	}
}

func TestWarningsLeaveOutOnlyTheirItem(t *testing.T) {
	members := strings.Replace(demoOf("user/u", "ramdisk/pi", "block/typo", "ramdisk/standby", "rd_mcp/d"),
		`/standby"`, `/standby","alua_tg_pt_gp_name":"g"`, 1)
	c := loadWanting(t, withStores(t, `
		{"plugin":"user","name":"u","size":4096,"config":"glfs/x"},
		{"plugin":"ramdisk","name":"pi","size":4096,"attributes":{"pi_prot_type":1}},
		{"plugin":"block","name":"typo","dev":"/dev/x","read_only":true},
		{"plugin":"ramdisk","name":"standby","size":4096,"alua_tpgs":[{"name":"g","tg_pt_gp_id":1,"alua_access_state":2}]},
		{"plugin":"ramdisk","name":"d","size":4096}`,
		members+`,"parameters":{"MaxConnections":"4","ErrorRecoveryLevel":"2","Novel":"1"},
		"node_acls":[{"node_wwn":"`+kim+`","comment":"p","mapped_luns":[
			{"index":0,"tpg_lun":0},{"index":1,"tpg_lun":4},{"index":16384,"tpg_lun":4}]}]`),
		`warning storage_objects[0].plugin: only the handler rbd`,
		"warning storage_objects[1].attributes.pi_prot_type: left out",
		"warning storage_objects[2].read_only: left out",
		"warning "+tpg0+".parameters.MaxConnections: one connection",
		"warning "+tpg0+".parameters.ErrorRecoveryLevel: level 0",
		"warning "+tpg0+".parameters.Novel: not a known parameter",
		"warning "+tpg0+".node_acls[0].comment: not a known key",
		"warning "+tpg0+".node_acls[0].mapped_luns[2].index: left out")
	tpg := c.Targets[0].TPGs[0]
	wantEqual(t, len(c.Stores), 2)
	wantEqual(t, admitted(tpg, stranger, ""), "3=standby 4=d")
	wantEqual(t, admitted(tpg, kim, ""), "1=d")
	wantEqual(t, tpg.Params, lioParams())
}

func TestSwitchesAndGroups(t *testing.T) {
	c := loadWanting(t, withStores(t, `
		{"plugin":"ramdisk","name":"plain","size":4096},
		{"plugin":"ramdisk","name":"tuned","size":4096,"alua_tpgs":[{"name":"g","tg_pt_gp_id":7,"alua_access_state":2,"alua_access_type":1,"preferred":1}],
		 "attributes":{"emulate_tpu":1,"emulate_tpws":"1","emulate_caw":0,"emulate_3pc":0,"emulate_pr":0,"enforce_pr_isids":0,
		               "force_pr_aptpl":1,"emulate_rest_reord":1,"queue_depth":7}}`,
		strings.Replace(demoOf("ramdisk/plain", "ramdisk/tuned"), `/tuned"`, `/tuned","alua_tg_pt_gp_name":"g"`, 1)),
		"warning storage_objects[1].attributes.emulate_rest_reord: has no effect")
	plain, tuned := c.Stores[0], c.Stores[1]
	wantEqual(t, plain.Features, config.Features{})
	wantEqual(t, tuned.Features, config.Features{
		Unmap: true, WriteSameUnmap: true, NoCompareAndWrite: true, NoCopy: true, NoReservations: true, AlwaysPersist: true,
	})
	wantEqual(t, fmt.Sprint(c.Unused), "[storage_objects[1].attributes.enforce_pr_isids storage_objects[1].attributes.queue_depth]")
	g := tuned.Groups[1]
	wantEqual(t, fmt.Sprint(g.ID, g.State, g.Preferred, g.Implicit, g.Explicit, g.TPGs[0].PortID), "7 2 true true false 1")
	wantEqual(t, fmt.Sprint(len(plain.Groups[0].TPGs), len(tuned.Groups[0].TPGs)), "1 0")
}

func TestStoresStayDistinct(t *testing.T) {
	loadWanting(t, withStores(t, `
		{"plugin":"ramdisk","name":"a","size":1,"wwn":"afb0ba8d-3a3c-413b-8cc2-cca03e63ef42"},
		{"plugin":"ramdisk","name":"b","size":1,"wwn":"AFB0BA8D3A3C413B8CC2CCA03fffffff"},
		{"plugin":"fileio","name":"c","size":512,"dev":"/srv/absent"},
		{"plugin":"fileio","name":"d","size":512,"dev":"/srv//absent"}`,
		demoOf("ramdisk/a", "ramdisk/b", "fileio/c", "fileio/d")),
		"error storage_objects[1]: 36001405afb0ba8d3a3c413b8cc2cca03 is also that of storage_objects[0]",
		"error storage_objects[3]: already served as storage_objects[2]")

	c := loadWanting(t, withStores(t, `{"plugin":"ramdisk","name":"a","size":1},{"plugin":"ramdisk","name":"A","size":1},
		{"plugin":"block","name":"a","dev":"/dev/x"}`, demoOf("ramdisk/a", "ramdisk/A", "block/a")))
	wantEqual(t, admitted(c.Targets[0].TPGs[0], kim, ""), "0=a@ramdisk 1=A 2=a@block")
}

func TestNoCacheMeansWriteThrough(t *testing.T) {
	c := loadWanting(t, withStores(t, `{"plugin":"fileio","name":"d","size":512,"dev":"/srv/d","write_back":true,
		"attributes":{"emulate_write_cache":0}}`, demoOf("fileio/d")))
	wantEqual(t, c.Stores[0].WriteBack, false)
}

func TestListenReplacesPortals(t *testing.T) {
	opts := withTPG(t, `"attributes":{"authentication":0}},
		{"tag":1,"enable":false,"portals":[{"ip_address":"192.0.2.1","port":1}]},
		{"tag":5,"attributes":{"authentication":0},"portals":[{"ip_address":"192.0.2.1","port":2}]},
		{"tag":6,"attributes":{"authentication":0},"portals":[{"ip_address":"192.0.2.1","port":3}]`)
	opts.Listen = []string{"127.0.0.1:4000"}
	c := loadWanting(t, opts, "warning targets[0].tpgs[3]: lead to tag 5")
	got := ""
	for _, tpg := range c.Targets[0].TPGs {
		got += fmt.Sprint(tpg.Tag, tpg.Portals, ";")
	}
	wantEqual(t, got, "1 [];2 [];5 [{127.0.0.1:4000 true}];6 [];")
}
