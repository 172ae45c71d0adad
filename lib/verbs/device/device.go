// Package device reads what Linux says of its RDMA devices in sysfs. It needs
// neither cgo nor root.
package device

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
)

// Class returns /sys/class/infiniband, which the other functions take.
func Class() fs.FS { return os.DirFS("/sys/class/infiniband") }

// A Device is an adapter, or a driver that stands in for one.
type Device struct {
	Name     string
	NodeGUID uint64
	Ports    []Port
}

// PortActive is the State of a port that carries traffic.
const PortActive = 4

// A Port is one port of a device.
type Port struct {
	Number int
	// State is the logical one, from 1 (down) to [PortActive].
	State int
	// LinkLayer is "InfiniBand" or "Ethernet", or empty on old kernels.
	LinkLayer string
	// GID is the port's first, whose low half is the port's GUID on InfiniBand.
	GID [16]byte
	// PKey is the port's first partition key.
	PKey uint16
	// Interfaces names the network interfaces whose addresses lead to the port.
	Interfaces []string
}

// GUID returns the low half of the port's GID.
func (p *Port) GUID() uint64 { return binary.BigEndian.Uint64(p.GID[8:]) }

// Names returns the name of every device, in byte order. A machine without RDMA
// has no devices, which is no error.
func Names(class fs.FS) ([]string, error) {
	entries, err := fs.ReadDir(class, ".")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("listing RDMA devices: %w", err)
	}
	var names []string
	for _, entry := range entries {
		if !entry.Type().IsRegular() { // a saved tree may have notes in it
			names = append(names, entry.Name())
		}
	}
	return names, nil
}

// List returns the devices that [Names] does. It is cheap enough to poll, and
// leaves zero any value that cannot be read. [Inspect] tells more.
func List(class fs.FS) ([]Device, error) {
	names, err := Names(class)
	var devices []Device
	for _, name := range names {
		dir := directory{fs: class, path: name}
		d := Device{Name: name, NodeGUID: dir.guid("node_guid")}
		for _, number := range dir.portNumbers() {
			d.Ports = append(d.Ports, readPort(dir, dir.port(number), number))
		}
		devices = append(devices, d)
	}
	return devices, err
}

func readPort(device, dir directory, number int) Port {
	p := Port{
		Number: number, State: int(dir.number("state", 8)), LinkLayer: dir.optional().text("link_layer"),
		GID: dir.gid("gids/0"),
	}
	// Linux gives iWARP ports no partition keys, and RoCE has no use for them.
	if p.LinkLayer == "Ethernet" {
		dir = dir.optional()
	}
	p.PKey = uint16(dir.number("pkeys/0", 16))
	device, dir = device.optional(), dir.optional()
	// RoCE's GID table names its interfaces, VLANs included. A removed address
	// leaves a gap; the long unused end is slow to read.
	const longestGap = 16
	for index, last := 0, 0; index-last <= longestGap && p.LinkLayer != "InfiniBand"; index++ {
		if name := dir.text("gid_attrs/ndevs/" + strconv.Itoa(index)); name != "" {
			p.Interfaces, last = append(p.Interfaces, name), index
		}
	}
	// IPoIB and iWARP interfaces belong to the same piece of hardware.
	for _, name := range device.list("device/net") {
		if int(device.number("device/net/"+name+"/dev_port", 16)) == number-1 {
			p.Interfaces = append(p.Interfaces, appendUppers([]string{name}, device.sub("device/net/"+name))...)
		}
	}
	if name := device.text("parent"); name != "" { // software drivers
		p.Interfaces = append(p.Interfaces, name)
	}
	slices.Sort(p.Interfaces)
	p.Interfaces = slices.Compact(p.Interfaces)
	return p
}

// appendUppers adds the bonds, bridges and VLANs on top of an interface. It visits
// each once, since the links of a saved tree may form a loop.
func appendUppers(names []string, link directory) []string {
	for _, entry := range link.list(".") {
		if name, ok := strings.CutPrefix(entry, "upper_"); ok && !slices.Contains(names, name) {
			names = appendUppers(append(names, name), link.sub(entry))
		}
	}
	return names
}
