package saveconfig

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"rdmastor/internal/server/config"
)

func TestDisks(t *testing.T) {
	file := scratchFile(t, strings.Repeat("x", 1024))
	t.Chdir(filepath.Dir(file))
	c := loadWanting(t, config.Options{Disks: []string{"file", "RAM:1MiB", "null:100G", "ram:./file"}})
	got := ""
	for _, s := range c.Stores {
		got += fmt.Sprintln(s.Name, s.Kind, s.Size, s.WriteBack, s.Path == file, s.Image == file)
	}
	wantEqual(t, got, "disk0 file 0 true true false\ndisk1 ram 1048576 false false false\n"+
		"disk2 null 107374182400 false false false\ndisk3 ram 0 false false true\n")

	tpg := c.Targets[0].TPGs[0]
	wantEqual(t, fmt.Sprint(tpg.Portals), "[{127.0.0.1:3260 true}]")
	wantEqual(t, admitted(tpg, stranger, "127.0.0.1"), "0=disk0 1=disk1 2=disk2 3=disk3")
	p := tpg.Params
	wantEqual(t, fmt.Sprint(p.InitialR2T, p.ImmediateData, p.MaxRecvDataSegmentLength, p.FirstBurstLength, p.MaxBurstLength,
		tpg.CommandDepth), "false true 262144 262144 16776192 128")
}

func TestWhichStoresAskForDirectIO(t *testing.T) {
	file := scratchFile(t, strings.Repeat("x", 1024))
	fileio := func(keys string) config.Options {
		return withStores(t, `{"plugin":"fileio","name":"d","dev":"/srv/d","size":512,"wwn":"1"`+keys+`}`, demoOf("fileio/d"))
	}
	got := ""
	for _, opts := range []config.Options{
		{Disks: []string{file}}, {Disks: []string{file}, PageCache: true}, {Disks: []string{"ram:1M"}},
		fileio(""), fileio(`,"aio":true`),
	} {
		got += fmt.Sprint(loadWanting(t, opts).Stores[0].Direct, " ")
	}
	wantEqual(t, got, "true false false false true ")

	problems := loadWanting(t, fileio(`,"aio":true`)).InheritFrom(loadWanting(t, fileio("")).Stores)
	if !problems.Fatal() || !strings.Contains(problems[0].Message, "aio cannot change") {
		t.Errorf("a reload that sets aio has the problems %v", problems)
	}
}

func TestBadArguments(t *testing.T) {
	t.Chdir(t.TempDir())
	for name, size := range map[string]int{"empty": 0, "odd": 1000} {
		must(t, os.WriteFile(name, make([]byte, size), 0o600))
	}
	must(t, os.Symlink("odd", "link"))
	loadWanting(t, config.Options{
		Disks:  []string{"absent", ".", "empty", "odd", "link", "ram:0", "ram:1000", "ram:1.5G", "null:odd", "ram:."},
		File:   "x",
		Name:   "target",
		Listen: []string{"host:1", "[::1]:1", "[::1]:1", "127.0.0.1:65536"},
		Allow:  []string{"any", "192.0.2.0/33", "::1"},
	},
		`error --listen: "host:1" is not`, "error --listen: given twice", "error --listen: 65536",
		"error --config: cannot be combined", "error --name: not an iSCSI name",
		`error DISK 0 ("absent"): no such file`, `error DISK 1 ("."): neither`, `error DISK 2 ("empty"): less than one block`,
		`warning DISK 3 ("odd"): last 488 bytes`, `warning DISK 4 ("link"): last 488 bytes`,
		`error DISK 5 ("ram:0"): positive multiple`, `error DISK 6 ("ram:1000"): positive multiple`,
		`error DISK 7 ("ram:1.5G"): no such image file, and "1.5G" is not a size`,
		`error DISK 8 ("null:odd"): not a size`, `error DISK 9 ("ram:."): not a regular file`,
		"error --allow: 192.0.2.0/33", "error --allow: any contradicts",
		`error DISK 4 ("link"): already served as DISK 3`)
	loadWanting(t, config.Options{File: scratchFile(t, "{}"), Name: kim, Allow: []string{"any"}, PageCache: true},
		"error --name: for DISK arguments", "error --allow: for DISK arguments", "error --page-cache: for DISK arguments")
}

func TestListen(t *testing.T) {
	for text, want := range map[string]string{
		"localhost:0": "127.0.0.1:0", "::1": "[::1]:3260", "[::1]": "[::1]:3260", "[::ffff:127.0.0.2]:9": "127.0.0.2:9",
	} {
		c := loadWanting(t, config.Options{Disks: []string{"null:1M"}, Listen: []string{text}})
		wantEqual(t, c.Targets[0].TPGs[0].Portals[0].Addr.String(), want)
	}
	for _, text := range []string{":3260", "[::]:3260", "192.0.2.1"} {
		loadWanting(t, config.Options{Disks: []string{"null:1M"}, Listen: []string{"::1", text}}, "error --listen: --allow")
	}
}

func TestAllow(t *testing.T) {
	const in, out, ok = "192.0.2.7", "198.51.100.1", "0=disk0"
	for _, test := range []struct{ allow, initiator, from, want string }{
		{"", stranger, "::1", ok},
		{"", stranger, "::ffff:127.0.0.1", ok},
		{"", stranger, in, "add --allow " + in},
		{"", stranger, "", "not authorized"},
		{"192.0.2.0/24", stranger, "", `give --allow only names, such as "` + stranger},
		{"ANY", stranger, out, ok},
		{kim, kim, out, ok},
		{kim, stranger, in, `add --allow "` + stranger + `"`},
		{"192.0.2.9/24", stranger, "::ffff:" + in, ok},
		{"::ffff:192.0.2.0/120", stranger, in, ok},
		{"fe80::/64", stranger, "fe80::1%eth0", ok},
		{in, stranger, "192.0.2.8", "add --allow 192.0.2.8"},
		{"192.0.2.0/24 " + kim, kim, in, ok},
		{"192.0.2.0/24 " + kim, kim, out, "add --allow " + out},
		{"192.0.2.0/24 " + kim, stranger, in, "not listed"},
	} {
		tpg := loadWanting(t, config.Options{Disks: []string{"null:1M"}, Allow: strings.Fields(test.allow)}).Targets[0].TPGs[0]
		from, _ := netip.ParseAddr(test.from)
		got, listed := admitted(tpg, test.initiator, test.from), tpg.Discoverable(test.initiator, from)
		if !strings.Contains(got, test.want) || listed != (test.want == ok) {
			t.Errorf("%+v: got %q, discoverable %v", test, got, listed)
		}
	}
}
