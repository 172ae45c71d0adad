package main

import (
	"errors"
	"io/fs"
	"maps"
	"slices"
	"syscall"

	"rdmastor/verbs/device"
)

// isManagementPort reports whether a port is no RDMA endpoint: it has no GID, and takes no connections.
func isManagementPort(p device.PortStatus) bool {
	const communicationManagement = 1 << 16
	return errors.Is(p.Unreadable["gids/0"], fs.ErrNotExist) && known(p.Unreadable, "cap_mask") && p.CapabilityMask&communicationManagement == 0
}

func isManagementFunction(d *device.Status) bool {
	return len(d.Ports) > 0 && !slices.ContainsFunc(d.Ports, func(p device.PortStatus) bool { return !isManagementPort(p) })
}

// portFaults returns a port's unreadable files, but for those that a sound port of its kind lacks.
func portFaults(p device.PortStatus) map[string]error {
	if isManagementPort(p) {
		return nil
	}
	faults := maps.Clone(p.Unreadable)
	if errors.Is(faults["rate"], syscall.EINVAL) { // The kernel's answer for a link with no width, as without a cable.
		delete(faults, "rate")
	}
	return faults
}
