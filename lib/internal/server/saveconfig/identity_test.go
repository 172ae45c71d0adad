package saveconfig

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"rdmastor/internal/server/config"
)

func probed(machine machineID, path string) *loader {
	return &loader{machine: machine, probes: map[string]probe{path: probePath(path)}}
}

func serialOn(machine machineID, path string) string {
	return probed(machine, path).serial(&config.Store{Path: path})
}

// Hosts remember these, so they must be the same in every release.
func TestDerivedNamesAreFixed(t *testing.T) {
	wantEqual(t, serialOn(testMachine, "/srv/absent/disk.img"), "18bb2688-40c0-a941-7274-65df4537ccf1")
	name := loadWanting(t, config.Options{Disks: []string{"null:1M"}}).Targets[0].Name
	wantEqual(t, name, "iqn.2026-12.invalid.rdmastor:9323580e0b11")
	wantEqual(t, isISCSIName(name), true)
}

func TestIdentityFollowsTheDisk(t *testing.T) {
	wwid := func(disk string) string {
		return loadWanting(t, config.Options{Disks: []string{disk}}).Stores[0].Identity.WWID()
	}
	content := strings.Repeat("x", 512)
	file, link := scratchFile(t, content), t.TempDir()+"/link"
	dir := filepath.Dir(file)
	must(t, os.Mkdir(dir+"/sub", 0o700))
	must(t, os.Symlink(dir+"/sub", link))
	wantEqual(t, wwid(link+"/../file"), wwid(file))
	wantEqual(t, wwid(file) == wwid(scratchFile(t, content)), false)
	for _, disk := range []string{"ram:1M", "ram:" + file} {
		if first := wwid(disk); wwid(disk) == first {
			t.Errorf("%s keeps its WWID across starts", disk)
		}
	}
	wantEqual(t, serialOn("other", file) == serialOn(testMachine, file), false)

	unborn := link + "/new"
	before := serialOn(testMachine, unborn)
	must(t, os.WriteFile(unborn, nil, 0o600))
	wantEqual(t, serialOn(testMachine, unborn), before)

	must(t, os.Symlink(os.DevNull, dir+"/by-id"))
	wantEqual(t, probed(testMachine, dir+"/by-id").lastingPath(dir+"/by-id"), dir+"/by-id")
}
