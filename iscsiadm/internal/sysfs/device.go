package sysfs

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"rdmastor/internal/sys/sysfs"
)

// A Device is a LUN that the kernel has attached.
type Device struct {
	Host, Channel, Target int
	LUN                   uint64
	// State is "running", "blocked", "transport-offline", "offline" and so on.
	State string
	// Disk is a name such as "sdb", or empty if the LUN is no block device.
	Disk string
	// Inode is that of the device's sysfs directory. A device that is deleted and scanned again has another.
	Inode uint64

	dir string
}

// Devices lists a session's LUNs in the order of their names.
func (r Root) Devices(session int) ([]Device, error) {
	sessionDir := filepath.Join(r.sessionDir(session), "device")
	targets, err := names(sessionDir)
	if err != nil {
		return nil, err
	}
	var devices []Device
	for _, target := range targets {
		if !strings.HasPrefix(target, "target") {
			continue
		}
		luns, err := names(filepath.Join(sessionDir, target))
		if err != nil {
			return nil, err
		}
		for _, lun := range luns {
			if device, ok := readDevice(filepath.Join(sessionDir, target, lun)); ok {
				devices = append(devices, device)
			}
		}
	}
	return devices, nil
}

func readDevice(dir string) (Device, bool) {
	d := Device{dir: dir}
	if _, err := fmt.Sscanf(filepath.Base(dir), "%d:%d:%d:%d", &d.Host, &d.Channel, &d.Target, &d.LUN); err != nil {
		return d, false
	}
	if disks, _ := names(filepath.Join(dir, "block")); len(disks) > 0 {
		d.Disk = disks[0]
	}
	var err error
	d.State = read(dir, "state")
	d.Inode, err = readInode(dir)
	return d, d.State != "" && err == nil
}

func readInode(path string) (uint64, error) {
	var stat syscall.Stat_t
	err := syscall.Stat(path, &stat)
	return stat.Ino, err
}

// isDeleted reports whether the device is gone, even if another has its address now.
func (d Device) isDeleted() bool {
	inode, err := readInode(d.dir)
	return errors.Is(err, fs.ErrNotExist) || err == nil && inode != d.Inode
}

// ReadIdentificationPage returns VPD page 83h as the kernel read it at the last scan or rescan, or nil.
func (d Device) ReadIdentificationPage() []byte {
	page, err := os.ReadFile(filepath.Join(d.dir, "vpd_pg83"))
	if err != nil || d.isDeleted() {
		return nil
	}
	return page
}

// RemoveDevice deletes a device, which fails its queued I/O. It succeeds only if the device is gone.
func (Root) RemoveDevice(d Device) error {
	if d.isDeleted() {
		return nil
	}
	// This stops I/O while the deletion waits for a scan. It fails for a blocked device, which sends none.
	_ = sysfs.Write(d.dir, "state", "offline\n")
	err := sysfs.Write(d.dir, "delete", "1")
	if d.isDeleted() {
		return nil
	}
	return cmp.Or(err, fmt.Errorf("%s still exists", d.dir))
}

// Rescan makes the kernel read the device's size again.
func (d Device) Rescan() error { return sysfs.Write(d.dir, "rescan", "1") }

// SetRunning brings back a device that error handling took offline.
func (d Device) SetRunning() error { return sysfs.Write(d.dir, "state", "running\n") }

// SetQueueDepth limits the commands in flight to the device.
func (d Device) SetQueueDepth(depth int) error {
	return sysfs.Write(d.dir, "queue_depth", strconv.Itoa(depth))
}

// Rescan reads the sizes of a session's disks again, then looks for new LUNs.
func (r Root) Rescan(s Session) error {
	devices, err := r.Devices(s.ID)
	for _, device := range devices {
		// The kernel refuses for a device that is not running, which must not hold up the others.
		if failure := device.Rescan(); !errors.Is(failure, fs.ErrNotExist) && !errors.Is(failure, syscall.ENODEV) && device.State == "running" {
			err = cmp.Or(err, failure)
		}
	}
	return cmp.Or(r.Scan(s.Host.Number), err)
}
