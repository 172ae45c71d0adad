package lab_test

// LIO and iserd are given the same odd files, and libiscsi says what each host gets.

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"rdmastor/lab"
)

// plainFile gives the host "a" two LUNs. Each file gets its own N, PORT and DIR.
const plainFile = `{"storage_objects": [
	{"plugin": "ramdisk", "name": "rN", "size": 1048576},
	{"plugin": "fileio", "name": "fN", "dev": "DIR/diskN", "size": 2097152}],
"targets": [{"fabric": "iscsi", "wwn": "iqn.2026-01.test.lab:tN", "tpgs": [{
	"attributes": {"authentication": 0},
	"portals": [{"ip_address": "0.0.0.0", "port": PORT}],
	"luns": [{"index": 0, "storage_object": "/backstores/ramdisk/rN"}, {"index": 1, "storage_object": "/backstores/fileio/fN"}],
	"node_acls": [{"node_wwn": "iqn.2026-01.test.lab:a", "mapped_luns": [{"index": 0, "tpg_lun": 0}, {"index": 1, "tpg_lun": 1}]}]}]}]}`

// An oddFile is plainFile with one text replaced.
type oddFile struct {
	name, old, new string
	// ours is what iserd gives where rdmastor-config(5) lists a difference from LIO.
	ours string
}

const (
	ramSize, fileSize = `"size": 1048576`, `"size": 2097152`
	noAuth, secondMap = `"authentication": 0`, `"tpg_lun": 1`
	aclName, lunList  = `"node_wwn": "iqn.2026-01.test.lab:a"`, `"luns": [`
	objectList        = `"storage_objects": [`
)

var oddFiles = []oddFile{
	// This is first, since rtslib stumbles over it once other objects exist.
	{"an object without a name", objectList, objectList + `{"plugin": "ramdisk", "size": 4096},`, ""},
	{name: "plain"},
	{"a ramdisk of size 0", ramSize, `"size": 0`, ""},
	{"a ramdisk's size in a string", ramSize, `"size": "1048576"`, ""},
	{"a ramdisk's size with an exponent", ramSize, `"size": 1e6`, ""},
	{"a ramdisk's size in words", ramSize, `"size": "1M"`, ""},
	{"a stray key on an object", ramSize, ramSize + `, "comment": "x"`, ""},
	{"keys that rtslib drops or takes", ramSize, ramSize + `, "exists": true, "buffered_mode": 1, "index": 9N`, ""},
	{"a block size that there is not", ramSize, ramSize + `, "attributes": {"block_size": 520}`, ""},
	{"an unknown attribute", ramSize, ramSize + `, "attributes": {"emulate_future": 1}`, ""},
	{"a serial that is not ASCII", ramSize, ramSize + `, "wwn": "é15-N"`, ""},
	{"a fileio object without a size", `, ` + fileSize, ``, ""},
	{"write_back as a number", fileSize, fileSize + `, "write_back": 1, "aio": 0`, ""},
	{"an unknown plugin", objectList, objectList + `{"plugin": "tape", "name": "xN"},`, ""},
	{"an absent device", objectList, objectList + `{"plugin": "block", "name": "xN", "dev": "/dev/absent"},`, ""},
	{"an object twice", objectList, objectList + `{"plugin": "ramdisk", "name": "rN", "size": 8192},`, ""},
	{"a target with a bad name", `"targets": [`, `"targets": [{"fabric": "iscsi", "wwn": "no name"},`, ""},
	{"an unknown fabric", `"targets": [`, `"targets": [{"fabric": "token ring", "wwn": "x"},`, ""},
	{"a target's name in capitals", `iqn.2026-01.test.lab:tN`, `IQN.2026-01.TEST.LAB:TN`, ""},
	{"a disabled TPG", lunList, `"enable": false, ` + lunList, ""},
	{"a tag in a string", lunList, `"tag": "7", ` + lunList, ""},
	{"a disabled TPG on the same portal", `"tpgs": [`, `"tpgs": [{"enable": false, "portals": [{"ip_address": "0.0.0.0", "port": PORT}]},`, ""},
	{"a depth out of range", noAuth, noAuth + `, "default_cmdsn_depth": 9999`, ""},
	{"a parameter out of range", lunList, `"parameters": {"MaxBurstLength": "1"}, ` + lunList, ""},
	{"demo mode", noAuth, noAuth + `, "generate_node_acls": 1`, ""},
	{"demo mode for writing", noAuth, noAuth + `, "generate_node_acls": 1, "demo_mode_write_protect": 0`, ""},
	{"a portal without its interface", `"portals": [`, `"portals": [{"ip_address": "[fe80::1]", "port": PORT},`, ""},
	{"a portal by name", `"portals": [`, `"portals": [{"ip_address": "storage", "port": PORT},`, ""},
	{"a portal without a port", `"portals": [`, `"portals": [{"ip_address": "127.0.0.1"},`, ""},
	{"a LUN without an object", lunList, lunList + `{"index": 5, "storage_object": "/backstores/block/absent"},`, ""},
	{"a LUN without an index", lunList, lunList + `{"storage_object": "/backstores/ramdisk/rN"},`, ""},
	{"an ACL with a bad name", `"node_acls": [`, `"node_acls": [{"node_wwn": "iqn.2026-01.test.lab:under_score"},`, ""},
	{"an ACL with a note", aclName, aclName + `, "tag": "group", "comment": "rack 4"`, ""},
	{"an ACL's time-out out of range", aclName, aclName + `, "attributes": {"nopin_timeout": 999}`, ""},
	{"a second secret", aclName, aclName + `, "chap_second_password": "not yet in use"`, ""},
	{"a mapped LUN without a LUN", secondMap, `"tpg_lun": 9`, ""},
	{"a mapped LUN twice", secondMap, secondMap + `}, {"index": 1, "tpg_lun": 0`, ""},
	{"write_protect", secondMap, secondMap + `, "write_protect": true`, ""},
	{"write_protect as a number", secondMap, secondMap + `, "write_protect": 2`, ""},

	{"write_protect in a string", secondMap, secondMap + `, "write_protect": "true"`, "a: 0=1048576 1=2097152(ro) b:"},
	{"read_only for write_protect", secondMap, secondMap + `, "read_only": true`, "a: 0=1048576 1=2097152(ro) b:"},
	{"write_protect on an ACL", aclName, aclName + `, "write_protect": true`, "a: 0=1048576(ro) 1=2097152(ro) b:"},
	{"prod_mode_write_protect", noAuth, noAuth + `, "prod_mode_write_protect": 1`, "a: 0=1048576(ro) 1=2097152(ro) b:"},
	{"a misspelt secret", aclName, aclName + `, "chap_pasword": "x"`, "a: b:"},
	{"enabled for enable", lunList, `"enabled": false, ` + lunList, "a: b:"},
	{"a fileio object of size 0", fileSize, `"size": 0`, "a: 0=1048576 1=2097152 b:"},
	{"one wwn twice", `"size"`, `"wwn": "c10e-15-N", "size"`, "a: 0=1048576 b:"},
	{"a target twice", `"targets": [`, `"targets": [{"fabric": "iscsi", "wwn": "iqn.2026-01.test.lab:tN", "tpgs": [{"tag": 9, "portals": [{"ip_address": "127.0.0.1", "port": 1PORT}]}]},`, "a: b:"},
	{"an ACL twice", `"node_acls": [`, `"node_acls": [{` + aclName + `, "mapped_luns": [{"index": 0, "tpg_lun": 0}]},`, "a: 0=1048576 b:"},
}

const restoreByLIO = `
mkdir -p /etc/target/pr
modprobe -a target_core_file target_core_iblock iscsi_target_mod
mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
/usr/bin/python3 -c '
import json, sys, rtslib_fb
for path in sys.argv[1:]:
    rtslib_fb.RTSRoot().restore(json.load(open(path, encoding="utf-8")))
' "$@"`

// serveBothWays has LIO serve the files in the guest and iserd on the host, and returns the URLs of each one's target.
func serveBothWays(t *testing.T, l *lab.Lab, files []string) (urls [][2]string) {
	lab.Install(t, "libiscsi-bin")
	dir := l.TempDir(t)
	var paths []string
	for i, text := range files {
		port := fmt.Sprint(4000 + i)
		text = strings.NewReplacer("PORT", port, "DIR", dir).Replace(regexp.MustCompile(`([rftTxk9-])N"?`).ReplaceAllStringFunc(text, func(name string) string {
			return strings.Replace(name, "N", fmt.Sprint(i), 1)
		}))
		paths = append(paths, fmt.Sprint(dir, "/", i, ".json"))
		l.Host.WriteFile(t, paths[i], []byte(text))
		l.Host.Run(t, `truncate -s 2M "$1"`, fmt.Sprint(dir, "/disk", i))
		l.Host.StartDaemon(t, "iserd", "--config", paths[i], "--data-dir", dir, "--rdma", "off")
		target := fmt.Sprint(":", port, "/iqn.2026-01.test.lab:t", i)
		urls = append(urls, [2]string{lab.GuestIP + target, lab.HostIP + target})
	}
	t.Cleanup(func() { l.Guest.Run(t, "targetctl clear") })
	l.Guest.Run(t, restoreByLIO, paths...)
	return urls
}

// listAccess prints each host's LUNs with their sizes. $2 is our iscsiadm, for a write.
const listAccess = `
for host in a b; do
	printf '%s:' $host
	for lun in 0 1; do
		size=$(iscsi-readcapacity16 -s -i iqn.2026-01.test.lab:$host "iscsi://$1/$lun" 2>/dev/null) || continue
		((size != 32768)) || continue # LIO's stand-in for a LUN 0 that is missing
		printf ' %s=%s' $lun "$size"
		head -c 512 /dev/zero | "$2" -m io -o write --initiator-name iqn.2026-01.test.lab:$host "iscsi://$1/$lun" 2>/dev/null || printf '(ro)'
	done
	printf ' '
done`

func TestOddFilesGiveWhatTheyGiveWithLIO(t *testing.T) {
	l := rxeLab(t)
	var files []string
	for _, file := range oddFiles {
		if !strings.Contains(plainFile, file.old) {
			t.Fatalf("%s changes nothing", file.name)
		}
		files = append(files, strings.ReplaceAll(plainFile, file.old, file.new))
	}
	for i, urls := range serveBothWays(t, l, files) {
		access := func(url string) string {
			return strings.TrimSpace(l.Host.Run(t, listAccess, url, l.Build(t, "rdmastor/iscsiadm")))
		}
		file, lio, ours := oddFiles[i], access(urls[0]), access(urls[1])
		if ours != cmp.Or(file.ours, lio) || file.ours == lio || file.old == "" && lio != "a: 0=1048576 1=2097152 b:" {
			t.Errorf("%s: LIO gives %q and iserd %q; the expected difference is %q", file.name, lio, ours, file.ours)
		}
	}
}

// tryLogins prints, for each initiator after the URL, the ways in which it can log in.
const tryLogins = `
url=$1; shift
try() { env "${@:3}" iscsi-inq -i "iqn.2026-01.test.lab:$1" "iscsi://$url/0" &>/dev/null && printf ' %s' "$2" || true; }
for name; do
	user=LIBISCSI_CHAP_USERNAME=user right=LIBISCSI_CHAP_PASSWORD=initiator-secret reverse=target-secret
	[[ $name != *same* ]] || reverse=initiator-secret
	try "$name" none
	try "$name" right $user $right
	try "$name" wrong $user LIBISCSI_CHAP_PASSWORD=another-secret
	try "$name" mutual $user $right LIBISCSI_CHAP_TARGET_USERNAME=target LIBISCSI_CHAP_TARGET_PASSWORD=$reverse
	echo
done`

func TestCHAPAdmitsWhomLIOAdmits(t *testing.T) {
	const oneWay = `, "chap_userid": "user", "chap_password": "initiator-secret"`
	names, acls := []string{"demo"}, ""
	for _, own := range []string{"-1", "0", "1"} {
		for _, secrets := range [][2]string{
			{"nosecret", ""}, {"nouser", `, "chap_password": "initiator-secret"`}, {"oneway", oneWay},
			{"spaced", `, "chap_userid": "user ", "chap_password": " initiator-secret", "chap_second_password": "next-secret"`},
			{"mutual", oneWay + `, "chap_mutual_userid": "target", "chap_mutual_password": "target-secret"`},
			{"same", oneWay + `, "chap_mutual_userid": "target", "chap_mutual_password": "initiator-secret"`},
		} {
			names = append(names, "acl"+own+"."+secrets[0])
			acls += fmt.Sprintf(`{"node_wwn": "iqn.2026-01.test.lab:%s", "attributes": {"authentication": %s}, "mapped_luns": [{"index": 0, "tpg_lun": 0}]%s},`,
				names[len(names)-1], own, secrets[1])
		}
	}
	var files, tpgs []string
	for _, required := range []string{"0", "1"} {
		for _, method := range []string{"CHAP,None", "CHAP", "None"} {
			tpgs = append(tpgs, "authentication="+required+" AuthMethod="+method)
			files = append(files, strings.NewReplacer(`"node_acls": [`, `"node_acls": [`+acls, noAuth+"}",
				`"authentication": `+required+`, "generate_node_acls": 1}, "parameters": {"AuthMethod": "`+method+`"}`+oneWay).Replace(plainFile))
		}
	}
	l := rxeLab(t)
	verdicts := map[string]int{}
	for i, urls := range serveBothWays(t, l, files) {
		try := func(url string) []string {
			return strings.Split(l.Host.Run(t, tryLogins, append([]string{url}, names...)...), "\n")
		}
		lio, ours := try(urls[0]), try(urls[1])
		for j, name := range names {
			// rdmastor-config(5) lists these three differences.
			want := lio[j]
			if strings.HasSuffix(tpgs[i], "AuthMethod=CHAP") {
				if want = " right"; strings.Contains(name, ".no") {
					want = ""
				}
			}
			hasMutual := strings.HasSuffix(name, ".mutual") || strings.HasSuffix(name, ".same")
			if tpgs[i] == "authentication=0 AuthMethod=None" && strings.HasPrefix(name, "acl1.") && !strings.Contains(name, ".no") {
				want += " right"
			}
			if hasMutual && !strings.Contains(want, "mutual") && (want == " right" || want != "" && strings.HasSuffix(tpgs[i], "CHAP,None")) {
				want += " mutual"
			}
			if ours[j] != want {
				t.Errorf("%s %s: LIO admits%s, and iserd%s", tpgs[i], name, lio[j], ours[j])
			}
			verdicts[lio[j]]++
		}
	}
	if t.Logf("LIO's verdicts, and how often: %v", verdicts); verdicts[""] == 0 || verdicts[" right mutual"] == 0 {
		t.Error("LIO refuses nobody, or admits nobody by mutual CHAP")
	}
}
