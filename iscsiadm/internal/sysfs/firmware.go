package sysfs

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"
)

// A BootTarget is one target of the iSCSI Boot Firmware Table, with the initiator and the network card that reach it.
type BootTarget struct {
	InitiatorName, ISID string

	Name, Address, LUN                         string
	Port                                       int
	Username, Password, UsernameIn, PasswordIn string

	NIC BootNIC
}

// A BootNIC is a network card as the firmware set it up.
type BootNIC struct {
	MAC, Address, Mask, Gateway, PrimaryDNS, SecondaryDNS, VLAN string
	PrefixLength                                                int
	DHCP                                                        bool
	// Netdev is empty until the card's driver is loaded.
	Netdev string
}

// BootTargets reads the table, which the module iscsi_ibft shows. Entries that are not valid are left out.
func (r Root) BootTargets() ([]BootTarget, error) {
	table := filepath.Join(string(r), "firmware", "ibft")
	entries, err := names(table)
	valid := func(kind string) (dirs []string) {
		for _, name := range entries {
			if dir := filepath.Join(table, name); strings.HasPrefix(name, kind) && readInt(dir, "flags") > 0 {
				dirs = append(dirs, dir)
			}
		}
		return dirs
	}
	initiator, cards := filepath.Join(table, "initiator"), valid("ethernet")
	var targets []BootTarget
	for _, dir := range valid("target") {
		t := BootTarget{
			InitiatorName: read(initiator, "initiator-name"), ISID: read(initiator, "isid"),
			Name: read(dir, "target-name"), Address: read(dir, "ip-addr"), Port: readInt(dir, "port"), LUN: read(dir, "lun"),
			Username: read(dir, "chap-name"), Password: read(dir, "chap-secret"),
			UsernameIn: read(dir, "rev-chap-name"), PasswordIn: read(dir, "rev-chap-name-secret"),
		}
		card := slices.IndexFunc(cards, func(card string) bool { return readInt(card, "index") == readInt(dir, "nic-assoc") })
		if t.Name != "" && t.Address != "" && card >= 0 {
			t.NIC = r.readBootNIC(cards[card])
			targets = append(targets, t)
		}
	}
	return targets, err
}

func (r Root) readBootNIC(dir string) BootNIC {
	const originDHCP = 3
	nic := BootNIC{
		MAC: read(dir, "mac"), Address: read(dir, "ip-addr"), Mask: read(dir, "subnet-mask"), Gateway: read(dir, "gateway"),
		PrimaryDNS: read(dir, "primary-dns"), SecondaryDNS: read(dir, "secondary-dns"), VLAN: read(dir, "vlan"),
		PrefixLength: max(0, readInt(dir, "prefix-len")),
		DHCP:         readInt(dir, "origin") == originDHCP || cmp.Or(read(dir, "dhcp"), "0.0.0.0") != "0.0.0.0",
	}
	if own, _ := names(filepath.Join(dir, "device", "net")); len(own) > 0 {
		nic.Netdev = own[0]
		return nic
	}
	all, _ := names(r.class("net", "")) // Some cards, such as virtio's, have theirs further down.
	if i := slices.IndexFunc(all, func(name string) bool { return strings.EqualFold(read(r.class("net", name), "address"), nic.MAC) }); i >= 0 {
		nic.Netdev = all[i]
	}
	return nic
}
