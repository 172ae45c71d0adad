package main

import (
	"fmt"
	"strconv"

	"rdmastor/verbs/device"
)

// unknown is printed for a value that has no name or could not be read.
const unknown = "???"

func nameOf(value int, names ...string) string {
	if value < len(names) {
		return names[value]
	}
	return unknown
}

func nodeTypeName(nodeType int) string {
	return nameOf(nodeType, unknown, "CA", "Switch", "Router", "iWARP RNIC", "usNIC", "usNIC UDP", "Unspecified")
}

// nodeLabel calls a device of unreadable type a CA: that is the word by which
// scripts find where a device begins.
func nodeLabel(d *device.Status) string { return nodeTypeName(max(d.NodeType, device.NodeCA)) }

func stateName(state int) string {
	return nameOf(state, unknown, "Down", "Initializing", "Armed", "Active")
}

func physicalStateName(state int) string {
	return nameOf(state, "No state change", "Sleep", "Polling", "Disabled",
		"PortConfigurationTraining", "LinkUp", "LinkErrorRecovery", "PhyTest")
}

func guidText(guid uint64) string { return fmt.Sprintf("0x%016x", guid) }

func gbpsText(mbps int) string { return strconv.FormatFloat(float64(mbps)/1000, 'f', -1, 64) }

// rateText gives a rate with its lanes, such as "100 Gb/s (4X EDR)".
func rateText(rate device.Rate) string {
	text := gbpsText(rate.Mbps) + " Gb/s"
	if rate.Lanes > 0 && rate.Speed != "" {
		text += fmt.Sprintf(" (%dX %s)", rate.Lanes, rate.Speed)
	}
	return text
}

// capabilityNames decodes PortInfo's CapabilityMask.
func capabilityNames(p *device.PortStatus) []string {
	bits := [32]string{
		"Bit0", "SM", "Notice", "Trap", "OptionalIPD", "AutomaticMigration", "SLMapping", "MKeyNVRAM",
		"PKeyNVRAM", "LEDInfo", "SMDisabled", "SystemImageGUID", "PKeySwitchExternalPortTrap", "CableInfo", "ExtendedSpeeds", "CapabilityMask2",
		"CommunicationManagement", "SNMPTunneling", "Reinit", "DeviceManagement", "VendorClass", "DRNotice", "CapabilityMaskNotice", "BootManagement",
		"LinkRoundTripLatency", "ClientReregistration", "OtherLocalChangesNotice", "LinkSpeedWidthPairsTable",
		"VendorSpecificMADsTable", "MulticastPKeyTrapSuppression", "MulticastFDBTop", "HierarchyInfo",
	}
	if p.LinkLayer == "Ethernet" {
		bits[26] = "IPBasedGIDs" // Linux's use of the bit on RoCE
	}
	names := []string{}
	for bit, name := range bits {
		if p.CapabilityMask&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	return names
}
