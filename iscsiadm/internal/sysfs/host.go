package sysfs

import (
	"os"
	"strconv"
	"strings"

	"rdmastor/internal/sys/sysfs"
)

// A Host is a SCSI host that speaks iSCSI. A software transport makes one for each session.
type Host struct {
	Number int
	// Transport is "tcp", "iser" or the name of an offload driver.
	Transport string
	State     string

	InitiatorName, IPAddress, HWAddress, Netdev string
}

func hostName(number int) string { return "host" + strconv.Itoa(number) }

// Hosts lists the iSCSI hosts.
func (r Root) Hosts() ([]Host, error) { return numbered(r.class("iscsi_host", ""), "host", r.Host) }

// Host reads one host. The error is [fs.ErrNotExist] if there is none.
func (r Root) Host(number int) (Host, error) {
	iscsi, scsi := r.class("iscsi_host", hostName(number)), r.class("scsi_host", hostName(number))
	host := Host{
		Number:        number,
		Transport:     strings.TrimPrefix(read(scsi, "proc_name"), "iscsi_"),
		State:         read(scsi, "state"),
		InitiatorName: read(iscsi, "initiatorname"),
		IPAddress:     read(iscsi, "ipaddress"),
		HWAddress:     read(iscsi, "hwaddress"),
		Netdev:        read(iscsi, "netdev"),
	}
	_, err := os.Stat(iscsi)
	return host, err
}

// Scan looks for new LUNs on a host, and returns when the kernel has done so.
func (r Root) Scan(host int) error {
	return sysfs.Write(r.class("scsi_host", hostName(host)), "scan", "- - -")
}
