package iscsid

import (
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/sysfs"
	"rdmastor/verbs/device"
)

func TestBlockUsers(t *testing.T) {
	file := func(text string) *fstest.MapFile { return &fstest.MapFile{Data: []byte(text)} }
	users := findBlockUsers(fstest.MapFS{
		"proc/self/mountinfo":              file("30 1 253:0 / /data rw - ext4 /dev/root rw\n31 1 0:44 / /pool rw - btrfs /dev/mapper/b rw\n"),
		"proc/swaps":                       file("Filename Type\n/dev/sdc    partition 1 0 -2\n"),
		"dev/mapper/b":                     {Mode: fs.ModeSymlink, Data: []byte("../dm-1")},
		"sys/class/block/sda/sda1/dev":     file("8:1\n"),
		"sys/class/block/sda1/holders/dm0": file(""),
		"sys/class/block/dm0/dev":          file("253:0\n"),
		"sys/class/block/sdb/holders/dm-1": file(""),
		"sys/class/block/sdd/holders/dm-2": file(""),
	})
	for disk, want := range map[string]string{
		"sda": "dm0 is mounted on /data", "sdb": "dm-1 is mounted on /pool", "sdc": "sdc is in use as swap", "sdd": "<nil>",
	} {
		if got := fmt.Sprint(users.check(disk)); got != want {
			t.Errorf("%s: %s, want %s", disk, got, want)
		}
	}
}

func TestCheckDevicesSkipsRedundantPath(t *testing.T) {
	for _, c := range []struct {
		uuid, otherState string
		expectedBusy     bool
	}{{"mpath-1", "running", false}, {"mpath-1", "transport-offline", true}, {"LVM-1", "running", true}} {
		users := findBlockUsers(fstest.MapFS{
			"proc/swaps":                       {Data: []byte("/dev/dm-0 partition 1 0 -2\n")},
			"sys/class/block/sda/holders/dm-0": {},
			"sys/class/block/sda/device/state": {Data: []byte("running")},
			"sys/class/block/sdb/device/state": {Data: []byte(c.otherState)},
			"sys/class/block/dm-0/dm/uuid":     {Data: []byte(c.uuid)},
			"sys/class/block/dm-0/slaves/sda":  {},
			"sys/class/block/dm-0/slaves/sdb":  {},
		})
		if err := users.checkDevices([]sysfs.Device{{Disk: "sda", State: "running"}}, false); (err != nil) != c.expectedBusy {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

func TestCheckDevicesSkipsOfflineDevices(t *testing.T) {
	users := findBlockUsers(fstest.MapFS{"proc/swaps": {Data: []byte("/dev/sda partition 1 0 -2\n")}})
	for state, expectedBusy := range map[string]bool{"running": true, "blocked": true, "offline": false, "transport-offline": false} {
		devices := []sysfs.Device{{Disk: "sda", State: state}}
		if err := users.checkDevices(devices, false); (err != nil) != expectedBusy {
			t.Errorf("state %s: got %v", state, err)
		}
		if users.checkDevices(devices, true) == nil {
			t.Errorf("state %s: no error with isStrict", state)
		}
	}
}

func TestDeviceProblem(t *testing.T) {
	devices := []device.Device{{Name: "rxe0", Ports: []device.Port{
		{Number: 1, State: device.PortActive, Interfaces: []string{"eth0"}},
		{Number: 2, State: 1, Interfaces: []string{"eth1"}},
	}}}
	for _, c := range []struct {
		devices []device.Device
		route   outlet
		want    string
	}{
		{nil, outlet{name: "eth0"}, "this host has no RDMA device"},
		{devices, outlet{name: "eth1"}, "port 2 of the RDMA device rxe0"},
		{devices, outlet{name: "eth2"}, "eth2, which has no RDMA device"},
		{devices, outlet{name: "bond0", lower: []string{"eth1", "eth0"}}, ""},
	} {
		if got := deviceProblem(c.devices, c.route); !strings.Contains(got, c.want) || (got == "") != (c.want == "") {
			t.Errorf("by %s: %q, want %q", c.route.name, got, c.want)
		}
	}
}

func TestDiscoveryKeepsItsAlgorithms(t *testing.T) {
	record := db.New(db.Discovery)
	for key, value := range map[string]string{
		"discovery.sendtargets.address": "192.0.2.1", "discovery.sendtargets.port": "3260", db.KeyCHAPAlgorithms: "SHA256",
		"discovery.sendtargets.auth.username": "u", "discovery.sendtargets.auth.password": "secretsecret",
	} {
		if err := record.Set(key, value); err != nil {
			t.Fatal(err)
		}
	}
	s, err := discoverySettings(record, db.New(db.Iface))
	if err != nil || !slices.Equal(s.chap.Algorithms, []chap.Algorithm{chap.SHA256}) {
		t.Errorf("got %v, %v", s.chap.Algorithms, err)
	}
}

func TestOptions(t *testing.T) {
	o, proceed, err := parseOptions([]string{"-fd8", "--init", "/name"}, io.Discard)
	if want := (options{Foreground: true, Debug: 8, InitiatorName: "/name", Config: db.ConfigFile}); o != want || !proceed || err != nil {
		t.Errorf("got %+v, %v", o, err)
	}
	for _, args := range []string{"-x", "-c", "-f -p /pid", "-n -p /pid", "-u 1000", "-d many"} {
		if _, proceed, err := parseOptions(strings.Fields(args), io.Discard); proceed || err == nil {
			t.Errorf("%q was accepted", args)
		}
	}
}
