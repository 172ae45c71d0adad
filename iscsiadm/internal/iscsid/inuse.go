package iscsid

import (
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"rdmastor/iscsiadm/internal/sysfs"
)

// blockUsers finds what is built on a disk, in a file system rooted at "/".
// It opens no device, which would block if the target were gone.
type blockUsers struct {
	root fs.FS
	// uses maps "MAJOR:MINOR", or a kernel name such as "sdb1", to what holds it.
	uses map[string]string
}

func findBlockUsers(root fs.FS) blockUsers {
	u := blockUsers{root, map[string]string{}}
	// The daemon may have been started in a container, so init's mounts count too.
	for line := range strings.Lines(u.read("proc/1/mountinfo") + "\n" + u.read("proc/self/mountinfo")) {
		mount, filesystem, _ := strings.Cut(line, " - ")
		if m, f := strings.Fields(mount), strings.Fields(filesystem); len(m) > 4 && len(f) > 1 {
			u.uses[m[2]] = "mounted on " + m[4]
			u.addPath(f[1], "mounted on "+m[4]) // btrfs shows a device number of its own.
		}
	}
	for line := range strings.Lines(u.read("proc/swaps")) {
		device, _, _ := strings.Cut(line, " ")
		u.addPath(device, "in use as swap")
	}
	return u
}

func (u blockUsers) read(name string) string {
	text, _ := fs.ReadFile(u.root, name) // What is absent holds nothing.
	return strings.TrimSpace(string(text))
}

func (u blockUsers) addPath(device, use string) {
	if !strings.HasPrefix(device, "/dev/") {
		return
	}
	if target, err := fs.ReadLink(u.root, device[1:]); err == nil {
		device = target
	}
	u.uses[path.Base(device)] = use
}

// checkDevices fails if one of a session's devices is in use. Unless isStrict is set, it skips a device
// whose I/O already fails, and one path of a multipath device that has a running path in another session.
func (u blockUsers) checkDevices(devices []sysfs.Device, isStrict bool) error {
	for _, device := range devices {
		isOffline := device.State == "offline" || device.State == "transport-offline"
		if device.Disk == "" || !isStrict && (isOffline || u.hasOtherPath(device.Disk, devices)) {
			continue
		}
		if err := u.check(device.Disk); err != nil {
			return err
		}
	}
	return nil
}

// hasOtherPath reports whether disk belongs to a multipath device with a running path that is not among devices.
func (u blockUsers) hasOtherPath(disk string, devices []sysfs.Device) bool {
	holders, _ := fs.Glob(u.root, "sys/class/block/"+disk+"/holders/*")
	if len(holders) != 1 {
		return false
	}
	holder := "sys/class/block/" + path.Base(holders[0])
	paths, _ := fs.Glob(u.root, holder+"/slaves/*")
	return strings.HasPrefix(u.read(holder+"/dm/uuid"), "mpath-") && slices.ContainsFunc(paths, func(link string) bool {
		name := path.Base(link)
		return u.read("sys/class/block/"+name+"/device/state") == "running" &&
			!slices.ContainsFunc(devices, func(d sysfs.Device) bool { return d.Disk == name })
	})
}

// check fails if a disk, a partition of it, or a device stacked on either is in use.
func (u blockUsers) check(disk string) error {
	dir := "sys/class/block/" + disk
	for _, key := range []string{disk, u.read(dir + "/dev")} {
		if use, ok := u.uses[key]; ok {
			return fmt.Errorf("%s is %s", disk, use)
		}
	}
	for _, pattern := range []string{"/holders/*", "/" + disk + "*"} {
		children, _ := fs.Glob(u.root, dir+pattern) // Device names hold no pattern syntax.
		for _, child := range children {
			if err := u.check(path.Base(child)); err != nil {
				return err
			}
		}
	}
	return nil
}
