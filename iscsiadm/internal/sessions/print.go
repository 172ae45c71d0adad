package sessions

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/sysfs"
)

const (
	empty   = "<empty>"
	unknown = "Unknown"
	hidden  = "********"

	paramsTitle = "Negotiated iSCSI params:"
)

// A printer writes lines at a depth of tabs.
type printer struct {
	streams admin.Streams
	depth   int
}

func (p printer) indented(tabs int) printer { return printer{p.streams, p.depth + tabs} }

// line escapes its strings, so that a name from a peer cannot forge a line.
func (p printer) line(format string, args ...any) {
	for i, arg := range args {
		if text, ok := arg.(string); ok {
			args[i] = cli.Printable(text)
		}
	}
	p.streams.Printf("%s%s\n", strings.Repeat("\t", p.depth), fmt.Sprintf(format, args...))
}

func (p printer) field(name, value string) { p.line("%s: %s", name, cmp.Or(value, empty)) }

func (p printer) heading(title string) { p.framed(title, len(title)) }

func (p printer) framed(title string, width int) {
	stars := strings.Repeat("*", width)
	p.line("%s", stars)
	p.line("%s", title)
	p.line("%s", stars)
}

// bracketed follows open-iscsi in taking whatever has no dot for IPv6.
func bracketed(address string) string {
	if address == "" || strings.Contains(address, ".") {
		return address
	}
	return "[" + address + "]"
}

func portal(address string, port, tpgt int) string {
	return fmt.Sprintf("%s:%d,%d", bracketed(address), port, tpgt)
}

// sections are the optional parts of a session's tree.
type sections struct {
	timeoutsAndCHAP, secrets, params, hostState, devices bool
}

func (m *Manager) printSessions(list []sysfs.Session, level int, secrets bool) {
	p := printer{streams: m.streams}
	if level < 1 {
		for _, s := range list {
			p.line("%s: [%d] %s %s (non-flash)", cmp.Or(s.Host.Transport, empty), s.ID,
				portal(s.Connection.PersistentAddress, s.Connection.PersistentPort, s.TPGT), s.TargetName)
		}
		return
	}
	if level == 3 {
		m.printVersions(p)
	}
	m.printTree(p, list, sections{timeoutsAndCHAP: level >= 2, secrets: secrets, params: level >= 2, hostState: level == 3, devices: level == 3})
}

func (m *Manager) printVersions(p printer) {
	if version := m.root.ClassVersion(); version != "" {
		p.line("iSCSI Transport Class version %s", version)
		p.line("version %s", m.version)
	}
}

// printTree names a target or a portal only where it differs from the session before.
func (m *Manager) printTree(p printer, list []sysfs.Session, show sections) {
	var previous sysfs.Session
	states := m.states(list)
	for i, s := range list {
		c := s.Connection
		sameTarget := s.TargetName == previous.TargetName
		if !sameTarget {
			p.line("Target: %s (non-flash)", s.TargetName)
		}
		if sameTarget && c.Address == previous.Connection.Address && c.Port == previous.Connection.Port {
			m.streams.Printf("\n")
		} else {
			p.indented(1).field("Current Portal", portal(c.Address, c.Port, s.TPGT))
			p.indented(1).field("Persistent Portal", portal(c.PersistentAddress, c.PersistentPort, s.TPGT))
		}
		details := p.indented(2)
		details.iface(s, states[i])
		if show.timeoutsAndCHAP {
			details.timeouts(s)
			details.chap(s, show.secrets)
		}
		if show.params {
			details.params(s)
		}
		if show.devices {
			m.printDevices(details, s, show.hostState)
		}
		previous = s
	}
}

func (p printer) iface(s sysfs.Session, state control.State) {
	p.heading("Interface:")
	p.field("Iface Name", s.Iface)
	p.field("Iface Transport", s.Host.Transport)
	p.field("Iface Initiatorname", s.InitiatorName)
	p.field("Iface IPaddress", bracketed(cmp.Or(s.Host.IPAddress, defaultName)))
	p.field("Iface HWaddress", cmp.Or(s.Host.HWAddress, defaultName))
	p.field("Iface Netdev", cmp.Or(s.Host.Netdev, defaultName))
	p.line("SID: %d", s.ID)
	p.field("iSCSI Connection State", cmp.Or(state.Connection, unknown))
	p.field("iSCSI Session State", cmp.Or(s.State, unknown))
	p.field("Internal iscsid Session State", cmp.Or(state.Session, unknown))
}

// numeral gives "" for a number that is unknown.
func numeral(n int) string {
	if n < 0 {
		return ""
	}
	return strconv.Itoa(n)
}

func (p printer) timeouts(s sysfs.Session) {
	p.heading("Timeouts:")
	p.line("Recovery Timeout: %d", s.RecoveryTimeout)
	p.field("Target Reset Timeout", numeral(s.TargetResetTimeout))
	p.field("LUN Reset Timeout", numeral(s.LUResetTimeout))
	p.field("Abort Timeout", numeral(s.AbortTimeout))
}

func (p printer) chap(s sysfs.Session, secrets bool) {
	password, passwordIn, labelIn := hidden, hidden, "password_in"
	if secrets {
		// open-iscsi calls both "password" when it shows them.
		password, passwordIn, labelIn = s.Password, s.PasswordIn, "password"
	}
	p.heading("CHAP:")
	p.field("username", s.Username)
	p.field("password", password)
	p.field("username_in", s.UsernameIn)
	p.field(labelIn, passwordIn)
}

type param struct{ name, value string }

// negotiated lists the values that the kernel knows.
func negotiated(s sysfs.Session) []param {
	var params []param
	add := func(name string, value int, words ...string) {
		switch {
		case value < 0:
		case words != nil:
			params = append(params, param{name, words[min(value, 1)]})
		default:
			params = append(params, param{name, strconv.Itoa(value)})
		}
	}
	add("HeaderDigest", s.Connection.HeaderDigest, "None", "CRC32C")
	add("DataDigest", s.Connection.DataDigest, "None", "CRC32C")
	add("MaxRecvDataSegmentLength", s.Connection.MaxRecvDataSegmentLength)
	add("MaxXmitDataSegmentLength", s.Connection.MaxXmitDataSegmentLength)
	add("FirstBurstLength", s.FirstBurstLength)
	add("MaxBurstLength", s.MaxBurstLength)
	add("ImmediateData", s.ImmediateData, "No", "Yes")
	add("InitialR2T", s.InitialR2T, "No", "Yes")
	add("MaxOutstandingR2T", s.MaxOutstandingR2T)
	return params
}

func (p printer) params(s sysfs.Session) {
	p.heading(paramsTitle)
	for _, param := range negotiated(s) {
		p.field(param.name, param.value)
	}
}

func (m *Manager) printDevices(p printer, s sysfs.Session, hostState bool) {
	p.framed("Attached SCSI devices:", len(paramsTitle))
	devices, err := m.root.Devices(s.ID)
	if err != nil {
		p.line("Unavailable")
		return
	}
	if hostState {
		p.line("Host Number: %d\tState: %s", s.Host.Number, cmp.Or(s.Host.State, unknown))
	}
	for _, d := range devices {
		p.line("scsi%d Channel %02d Id %d Lun: %d", d.Host, d.Channel, d.Target, d.LUN)
		if d.Disk != "" {
			p.indented(1).line("Attached scsi disk %s\t\tState: %s", d.Disk, d.State)
		}
	}
}
