package sessions

import (
	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/sysfs"
)

// JSON listings hold everything, whatever -P says. What is unknown is left out, or -1.

type sessionJSON struct {
	SID             int               `json:"sid"`
	Transport       string            `json:"transport"`
	Target          string            `json:"target"`
	Address         string            `json:"address"`
	Port            int               `json:"port"`
	TPGT            int               `json:"tpgt"`
	CurrentAddress  string            `json:"current_address"`
	CurrentPort     int               `json:"current_port"`
	Iface           string            `json:"iface"`
	InitiatorName   string            `json:"initiator_name,omitempty"`
	State           string            `json:"state,omitempty"`
	ConnectionState string            `json:"connection_state,omitempty"`
	DaemonState     string            `json:"daemon_state,omitempty"`
	Timeouts        timeoutsJSON      `json:"timeouts"`
	CHAP            chapJSON          `json:"chap"`
	Params          map[string]string `json:"params"`
	Host            hostJSON          `json:"host"`
	Devices         []deviceJSON      `json:"devices"`
}

type timeoutsJSON struct {
	Recovery    int `json:"recovery"`
	TargetReset int `json:"target_reset"`
	LUReset     int `json:"lu_reset"`
	Abort       int `json:"abort"`
}

type chapJSON struct {
	Username   string `json:"username,omitempty"`
	Password   string `json:"password,omitempty"`
	UsernameIn string `json:"username_in,omitempty"`
	PasswordIn string `json:"password_in,omitempty"`
}

type deviceJSON struct {
	LUN   uint64 `json:"lun"`
	Disk  string `json:"disk,omitempty"`
	State string `json:"state"`
}

type hostJSON struct {
	Number        int    `json:"number"`
	Transport     string `json:"transport"`
	State         string `json:"state,omitempty"`
	InitiatorName string `json:"initiator_name,omitempty"`
	IPAddress     string `json:"ip_address,omitempty"`
	HWAddress     string `json:"hw_address,omitempty"`
	Netdev        string `json:"netdev,omitempty"`
}

func (m *Manager) describe(s sysfs.Session, state control.State, secrets bool) (sessionJSON, error) {
	c := s.Connection
	out := sessionJSON{
		SID: s.ID, Transport: s.Host.Transport, Target: s.TargetName,
		Address: c.PersistentAddress, Port: c.PersistentPort, TPGT: s.TPGT,
		CurrentAddress: c.Address, CurrentPort: c.Port,
		Iface: s.Iface, InitiatorName: s.InitiatorName,
		State: s.State, ConnectionState: state.Connection, DaemonState: state.Session,
		Timeouts: timeoutsJSON{s.RecoveryTimeout, s.TargetResetTimeout, s.LUResetTimeout, s.AbortTimeout},
		CHAP:     chapJSON{Username: s.Username, UsernameIn: s.UsernameIn},
		Params:   map[string]string{},
		Host:     hostJSON(s.Host),
		Devices:  []deviceJSON{},
	}
	if secrets {
		out.CHAP.Password, out.CHAP.PasswordIn = s.Password, s.PasswordIn
	}
	for _, param := range negotiated(s) {
		out.Params[param.name] = param.value
	}
	devices, err := m.root.Devices(s.ID)
	for _, d := range devices {
		out.Devices = append(out.Devices, deviceJSON{d.LUN, d.Disk, d.State})
	}
	return out, err
}

func (m *Manager) printSessionsJSON(list []sysfs.Session, secrets bool) error {
	var sessions []sessionJSON
	for i, state := range m.states(list) {
		session, err := m.describe(list[i], state, secrets)
		if err != nil {
			return exit.Errorf(exit.Sysfs, "Could not list the devices of session %d: %w", list[i].ID, err)
		}
		sessions = append(sessions, session)
	}
	return m.streams.JSON(struct {
		Version  int           `json:"version"`
		Sessions []sessionJSON `json:"sessions"`
	}{admin.JSONVersion, sessions})
}

func (m *Manager) printHostsJSON(hosts []sysfs.Host, list []sysfs.Session) error {
	type entry struct {
		hostJSON
		SIDs []int `json:"sids"`
	}
	var entries []entry
	for _, host := range hosts {
		sids := []int{}
		for _, s := range onHost(list, host) {
			sids = append(sids, s.ID)
		}
		entries = append(entries, entry{hostJSON(host), sids})
	}
	return m.streams.JSON(struct {
		Version int     `json:"version"`
		Hosts   []entry `json:"hosts"`
	}{admin.JSONVersion, entries})
}
