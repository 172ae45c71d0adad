package umad

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"

	"rdmastor/verbs/device"
)

func madClass() fs.FS { return os.DirFS("/sys/class/infiniband_mad") }

// Path returns the device file for a port of an adapter.
func Path(device string, port int) (string, error) { return findPath(madClass(), device, port) }

func findPath(class fs.FS, adapter string, port int) (string, error) {
	names, _ := fs.Glob(class, "umad*") // the pattern is valid
	for _, name := range names {
		if a, p, err := locate(class, name); err == nil && a == adapter && p == port {
			return "/dev/infiniband/" + name, nil
		}
	}
	return "", fmt.Errorf("%s port %d has no umad device (try modprobe ib_umad): %w", adapter, port, fs.ErrNotExist)
}

// locate returns the port behind a name such as umad0.
func locate(class fs.FS, name string) (adapter string, port int, err error) {
	ibdev, ibdevErr := fs.ReadFile(class, path.Join(name, "ibdev"))
	number, numberErr := fs.ReadFile(class, path.Join(name, "port"))
	port, err = strconv.Atoi(strings.TrimSpace(string(number)))
	return strings.TrimSpace(string(ibdev)), port, cmp.Or(ibdevErr, numberErr, err)
}

func readPort(class fs.FS, adapter string, number int) (Port, error) {
	status, err := device.Inspect(class, adapter)
	if err != nil {
		return Port{}, err
	}
	for _, p := range status.Ports {
		if p.Number != number {
			continue
		}
		keys, err := device.PKeys(class, adapter, number)
		for _, name := range []string{"state", "lid", "sm_lid", "cap_mask", "gids/0"} {
			if cause := p.Unreadable[name]; cause != nil {
				err = fmt.Errorf("%s: %w", name, cause)
			}
		}
		if err != nil {
			return Port{}, fmt.Errorf("reading %s port %d: %w", adapter, number, err)
		}
		return Port{
			Device: adapter, Number: number, InfiniBand: p.LinkLayer != "Ethernet", Active: p.State == device.PortActive,
			LID: uint16(p.LID), SMLID: uint16(p.SMLID), SMSL: p.SMSL, GID: p.GID, PKeys: keys, Capabilities: p.CapabilityMask, QP: agentQP,
		}, nil
	}
	return Port{}, fmt.Errorf("%s has no port %d", adapter, number)
}
