package device

import (
	"errors"
	"fmt"
	"io/fs"
	"strconv"
)

// The values of [Status.NodeType]. Linux has others, for adapters that are
// neither InfiniBand, RoCE nor iWARP.
const (
	NodeCA     = 1 // a channel adapter: InfiniBand or RoCE
	NodeSwitch = 2
	NodeRouter = 3
	NodeRNIC   = 4 // iWARP
)

// The values of [Port.State] that lead up to [PortActive].
const (
	PortDown         = 1
	PortInitializing = 2 // the link is up, and waits for a subnet manager
	PortArmed        = 3
)

// The values of [PortStatus.PhysicalState].
const (
	PhysicalSleep         = 1
	PhysicalPolling       = 2
	PhysicalDisabled      = 3
	PhysicalTraining      = 4
	PhysicalLinkUp        = 5
	PhysicalErrorRecovery = 6
	PhysicalTest          = 7
)

// A Status is a full description of a device.
type Status struct {
	Name     string
	NodeType int
	// Description, Model and the versions are empty if the driver gives none.
	Description, Model               string
	FirmwareVersion, HardwareVersion string
	NodeGUID, SystemImageGUID        uint64
	// Ports is in order of number. A switch has only port 0.
	Ports []PortStatus
	// Unreadable says why values were left zero, by the name of the file in the
	// device's directory, such as "node_guid". Each port has its own.
	Unreadable map[string]error
}

// A PortStatus is a full description of a port.
type PortStatus struct {
	Port
	PhysicalState int
	Rate          Rate
	// LID is the first of the port's 1<<LMC local identifiers. LIDs are wider
	// than 16 bits only on Omni-Path.
	LID uint32
	LMC uint8
	// SMLID and SMSL are the subnet manager's LID and service level.
	SMLID uint32
	SMSL  uint8
	// CapabilityMask is that of InfiniBand's PortInfo attribute.
	CapabilityMask uint32
	// Unreadable says why values were left zero, by the name of the file in the
	// port's directory, such as "rate" or "gids/0".
	Unreadable map[string]error
}

// A Rate is the data rate of a link. It means nothing while the link is down.
type Rate struct {
	Mbps  int // of all lanes together
	Lanes int
	Speed string // of one lane, such as "EDR"
}

// Inspect describes the named device as far as it can be read. It fails only
// if there is no such device, with an error that matches [fs.ErrNotExist], or
// if the device's directory is out of reach.
func Inspect(class fs.FS, name string) (Status, error) {
	if _, err := fs.Stat(class, name); err != nil {
		return Status{}, fmt.Errorf("inspecting an RDMA device: %w", err)
	}
	dir := directory{fs: class, path: name}.strict()
	s := Status{
		Name: name, NodeType: int(dir.number("node_type", 8)),
		Description: dir.text("node_desc"), Model: dir.text("hca_type"),
		FirmwareVersion: dir.text("fw_ver"), HardwareVersion: dir.text("hw_rev"),
		NodeGUID: dir.guid("node_guid"), SystemImageGUID: dir.guid("sys_image_guid"),
		Unreadable: dir.unreadable,
	}
	for _, optional := range []string{"node_desc", "hca_type", "fw_ver", "hw_rev"} {
		if errors.Is(s.Unreadable[optional], fs.ErrNotExist) {
			delete(s.Unreadable, optional)
		}
	}
	for _, number := range dir.portNumbers() {
		port := dir.port(number).strict()
		s.Ports = append(s.Ports, PortStatus{
			Port:          readPort(dir, port, number),
			PhysicalState: int(port.number("phys_state", 8)), Rate: port.rate("rate"),
			LID: uint32(port.number("lid", 32)), LMC: uint8(port.number("lid_mask_count", 8)),
			SMLID: uint32(port.number("sm_lid", 32)), SMSL: uint8(port.number("sm_sl", 8)),
			CapabilityMask: uint32(port.number("cap_mask", 32)),
			Unreadable:     port.unreadable,
		})
	}
	return s, nil
}

// PKeys returns a port's table of partition keys, by index. Unused entries have
// their low 15 bits zero. Each entry may cost a query of the adapter's firmware.
func PKeys(class fs.FS, name string, port int) ([]uint16, error) {
	dir := directory{fs: class, path: name}.port(port).strict()
	keys := make([]uint16, len(dir.list("pkeys")))
	for index := range keys {
		if len(dir.unreadable) == 0 {
			keys[index] = uint16(dir.number("pkeys/"+strconv.Itoa(index), 16))
		}
	}
	for file, err := range dir.unreadable {
		return nil, fmt.Errorf("reading %s/%s: %w", dir.path, file, err)
	}
	return keys, nil
}

// Counters returns those of a port's standard counters that can be read, by
// Linux's names, such as "symbol_error". Software drivers have none. Each may
// cost a query of the adapter's firmware.
func Counters(class fs.FS, name string, port int) map[string]uint64 {
	dir := directory{fs: class, path: name}.port(port).sub("counters").strict()
	counters := map[string]uint64{}
	for _, counter := range dir.list(".") {
		if value := dir.number(counter, 64); dir.unreadable[counter] == nil {
			counters[counter] = value
		}
	}
	return counters
}

// An Interface is one of a port's network interfaces.
type Interface struct {
	Name string
	MTU  int // zero if unknown
	// IPoIBMode is "datagram" or "connected", and empty on other interfaces.
	IPoIBMode string
}

// InspectInterface describes one of the [Port.Interfaces] of the named device.
// Those that are not the hardware's own are found in net, which is /sys/class/net.
func InspectInterface(class, net fs.FS, name, iface string) Interface {
	dir := directory{fs: class, path: name}.sub("device/net/" + iface)
	if dir.text("mtu") == "" {
		dir = directory{fs: net, path: iface}
	}
	return Interface{Name: iface, MTU: int(dir.number("mtu", 31)), IPoIBMode: dir.text("mode")}
}
