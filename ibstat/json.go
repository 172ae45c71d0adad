package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"

	"rdmastor/internal/cli"
	"rdmastor/verbs/device"
)

const jsonVersion = 1

type jsonReport struct {
	Version  int          `json:"version"`
	Devices  []jsonDevice `json:"devices"`
	Problems []problem    `json:"problems"`
}

// A null is a value that could not be read. GUIDs are strings, since many
// readers of JSON round numbers above 2^53.
type jsonDevice struct {
	Name            string            `json:"name"`
	NodeType        *string           `json:"node_type"`
	Description     *string           `json:"description"`
	Model           *string           `json:"model"`
	FirmwareVersion *string           `json:"firmware_version"`
	HardwareVersion *string           `json:"hardware_version"`
	NodeGUID        *string           `json:"node_guid"`
	SystemImageGUID *string           `json:"system_image_guid"`
	Ports           []jsonPort        `json:"ports"`
	Unreadable      map[string]string `json:"unreadable"`
}

type jsonPort struct {
	Number         int               `json:"number"`
	State          *string           `json:"state"`
	PhysicalState  *string           `json:"physical_state"`
	RateGbps       *float64          `json:"rate_gbps"`
	Lanes          *int              `json:"lanes"`
	Speed          *string           `json:"speed"`
	LID            *uint32           `json:"lid"`
	LMC            *uint8            `json:"lmc"`
	SMLID          *uint32           `json:"sm_lid"`
	SMSL           *uint8            `json:"sm_sl"`
	CapabilityMask *string           `json:"capability_mask"`
	Capabilities   *[]string         `json:"capabilities"`
	GUID           *string           `json:"guid"`
	GID            *netip.Addr       `json:"gid"`
	LinkLayer      string            `json:"link_layer"`
	Netdevs        []jsonNetdev      `json:"netdevs"`
	ErrorCounters  map[string]uint64 `json:"error_counters"`
	Unreadable     map[string]string `json:"unreadable"`
}

type jsonNetdev struct {
	Name      string `json:"name"`
	MTU       int    `json:"mtu,omitempty"`
	IPoIBMode string `json:"ipoib_mode,omitempty"`
}

func ifKnown[T any](unreadable map[string]error, file string, value T) *T {
	if !known(unreadable, file) {
		return nil
	}
	return &value
}

func causes(unreadable map[string]error) map[string]string {
	texts := map[string]string{}
	for file, err := range unreadable {
		texts[file] = err.Error()
	}
	return texts
}

func (c *command) printJSON(devices []device.Status) error {
	report := jsonReport{Version: jsonVersion, Devices: []jsonDevice{}, Problems: []problem{}}
	for _, d := range devices {
		report.Devices = append(report.Devices, c.deviceJSON(&d))
		if !c.check {
			c.reportUnreadable(&d)
		}
	}
	for _, verdict := range c.judge(devices) {
		if verdict.Code != codeOK {
			report.Problems = append(report.Problems, verdict)
		}
	}
	text, err := json.MarshalIndent(report, "", "  ")
	if err == nil {
		fmt.Fprintln(c.out, cli.PrintableJSON(string(text)))
	}
	return err
}

func (c *command) deviceJSON(d *device.Status) jsonDevice {
	u := d.Unreadable
	j := jsonDevice{
		Name:            d.Name,
		NodeType:        ifKnown(u, "node_type", nodeTypeName(d.NodeType)),
		Description:     ifKnown(u, "node_desc", d.Description),
		Model:           ifKnown(u, "hca_type", d.Model),
		FirmwareVersion: ifKnown(u, "fw_ver", d.FirmwareVersion),
		HardwareVersion: ifKnown(u, "hw_rev", d.HardwareVersion),
		NodeGUID:        ifKnown(u, "node_guid", guidText(d.NodeGUID)),
		SystemImageGUID: ifKnown(u, "sys_image_guid", guidText(d.SystemImageGUID)),
		Ports:           []jsonPort{},
		Unreadable:      causes(u),
	}
	for _, p := range c.selectPorts(d) {
		j.Ports = append(j.Ports, c.portJSON(d, &p))
	}
	return j
}

func (c *command) portJSON(d *device.Status, p *device.PortStatus) jsonPort {
	u := p.Unreadable
	j := jsonPort{
		Number:         p.Number,
		State:          ifKnown(u, "state", stateName(p.State)),
		PhysicalState:  ifKnown(u, "phys_state", physicalStateName(p.PhysicalState)),
		RateGbps:       ifKnown(u, "rate", float64(p.Rate.Mbps)/1000),
		Lanes:          ifKnown(u, "rate", p.Rate.Lanes),
		Speed:          ifKnown(u, "rate", p.Rate.Speed),
		LID:            ifKnown(u, "lid", p.LID),
		LMC:            ifKnown(u, "lid_mask_count", p.LMC),
		SMLID:          ifKnown(u, "sm_lid", p.SMLID),
		SMSL:           ifKnown(u, "sm_sl", p.SMSL),
		CapabilityMask: ifKnown(u, "cap_mask", fmt.Sprintf("0x%08x", p.CapabilityMask)),
		Capabilities:   ifKnown(u, "cap_mask", capabilityNames(p)),
		GUID:           ifKnown(u, "gids/0", guidText(p.GUID())),
		GID:            ifKnown(u, "gids/0", netip.AddrFrom16(p.GID)),
		LinkLayer:      cmp.Or(p.LinkLayer, "InfiniBand"),
		Netdevs:        []jsonNetdev{},
		ErrorCounters:  c.tree.errorCounters(d, p),
		Unreadable:     causes(u),
	}
	for _, netdev := range c.tree.interfaces(d, p) {
		j.Netdevs = append(j.Netdevs, jsonNetdev(netdev))
	}
	return j
}
