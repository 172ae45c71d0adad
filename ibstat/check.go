package main

import (
	"fmt"

	"rdmastor/internal/cli"
	"rdmastor/verbs/device"
)

const noDevices = "no RDMA devices: there is no adapter, or its driver (such as mlx5_ib) is not loaded"

// A problem is one thing that --check finds wrong.
type problem struct {
	Device  string `json:"device,omitempty"`
	Port    *int   `json:"port,omitempty"`
	Code    string `json:"code"`
	Message string `json:"message"`
}

func (p problem) String() string {
	switch {
	case p.Port != nil:
		return fmt.Sprintf("%s port %d: %s", p.Device, *p.Port, p.Message)
	case p.Device != "":
		return p.Device + ": " + p.Message
	}
	return p.Message
}

const codeOK = "ok"

// judge returns the problems in order, and a verdict with codeOK for each port
// that has none. With --check it sets the exit status.
func (c *command) judge(devices []device.Status) (verdicts []problem) {
	add := func(name string, port *int, code string, messages ...string) {
		for _, message := range messages {
			verdicts = append(verdicts, problem{name, port, code, message})
			if code != codeOK && c.check {
				c.status = cli.ExitFailure
			}
		}
	}
	if len(devices) == 0 {
		add("", nil, "no_devices", noDevices)
	}
	for _, d := range devices {
		add(d.Name, nil, "unreadable", describeUnreadable(d.Unreadable)...)
		if len(d.Ports) == 0 && known(d.Unreadable, "ports") {
			add(d.Name, nil, "no_ports", "the device has no ports")
		}
		for _, p := range c.selectPorts(&d) {
			if isManagementPort(p) {
				add(d.Name, &p.Number, codeOK, "ok, for management only")
				continue
			}
			before := len(verdicts)
			if known(p.Unreadable, "state") && p.State != device.PortActive {
				code, message := whyInactive(&p)
				add(d.Name, &p.Number, code, message)
			}
			// A link that is down reports a rate all the same.
			if p.State > device.PortDown && known(p.Unreadable, "rate") && p.Rate.Mbps < c.minMbps {
				add(d.Name, &p.Number, "slow", fmt.Sprintf(
					"the rate is %s, below %s Gb/s: check the cable and the speed set at both ends", rateText(p.Rate), gbpsText(c.minMbps)))
			}
			faults := p.Unreadable
			if p.State == device.PortDown {
				faults = portFaults(p)
			}
			add(d.Name, &p.Number, "unreadable", describeUnreadable(faults)...)
			if len(verdicts) == before {
				add(d.Name, &p.Number, codeOK, "ok, active at "+rateText(p.Rate))
			}
		}
	}
	return verdicts
}

func whyInactive(p *device.PortStatus) (code, message string) {
	switch {
	case p.LinkLayer == "Ethernet": // drivers make up the physical state
		return "no_link", "no link: the network interface is down, or has no cable"
	case p.State == device.PortInitializing:
		return "no_subnet_manager", "no subnet manager has configured the port, though the link is up: run one, such as opensm, on this subnet"
	case p.State == device.PortArmed:
		return "not_activated", "the subnet manager has configured the port but not activated it: see its log"
	}
	switch p.PhysicalState {
	case device.PhysicalPolling:
		return "no_link", "no cable, or the port at its other end is off"
	case device.PhysicalDisabled:
		return "disabled", "the port is disabled, by an administrator or by the adapter for want of a usable cable"
	case device.PhysicalTraining, device.PhysicalErrorRecovery:
		return "training", "the link is training or recovering from errors: if that lasts, suspect the cable"
	}
	physical := unknown
	if known(p.Unreadable, "phys_state") {
		physical = physicalStateName(p.PhysicalState)
	}
	return "inactive", fmt.Sprintf("the port is not active: its state is %s, and its physical state %s", stateName(p.State), physical)
}

func (c *command) printVerdicts(devices []device.Status) {
	for _, verdict := range c.judge(devices) {
		c.line("", "%s", verdict)
	}
}
