package modes

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"strings"
	"syscall"
	"time"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
)

const sendTargetsKey = "discovery.sendtargets."

// sendTargets asks a portal through one iface. iSER needs the kernel, and so the daemon.
func (c *command) sendTargets(discovery, iface *db.Record) ([]initiator.Target, error) {
	if iface.Transport() != "tcp" {
		return c.daemon.Discover(discovery, iface)
	}
	options, err := discoveryOptions(discovery, iface)
	if err != nil {
		return nil, err
	}
	address := c.hosts.lookup(discovery.Address())
	if !address.IsValid() {
		return nil, exit.Errorf(exit.Connection, "cannot resolve host name %s", discovery.Address())
	}
	portal := initiator.Portal{Host: discovery.Address(), Port: uint16(discovery.Port())}
	retries := discovery.Int(sendTargetsKey + "reopen_max")
	// Complaints wait for the outcome, since a success must leave stderr empty.
	var complaints []string
	code := exit.PDUTimeout
	for failures := 0; code == exit.PDUTimeout; failures++ {
		if failures > max(retries, 0) {
			complaints = append(complaints, fmt.Sprintf("connection login retries (reopen_max) %d exceeded", retries))
			break
		}
		time.Sleep(retryPause(failures))
		targets, _, err := initiator.Discover(initiator.URL{Portal: portal}, options)
		if err == nil {
			return targets, nil
		}
		var complaint string
		code, complaint = judgeDiscovery(err, address.String())
		if complaints = append(complaints, complaint); c.o.Debug > 0 {
			complaints = append(complaints, err.Error())
		}
	}
	for _, complaint := range complaints {
		c.Errorf("%s", complaint)
	}
	return nil, exit.Silent(code)
}

// retryPause is open-iscsi's wait after so many failures.
func retryPause(failures int) time.Duration {
	for _, step := range []struct{ below, seconds int }{{1, 0}, {10, 1}, {20, 2}, {26, 5}, {34, 15}} {
		if failures < step.below {
			return time.Duration(step.seconds) * time.Second
		}
	}
	return time.Minute
}

// judgeDiscovery words a failed attempt. The status is PDUTimeout if another may succeed.
func judgeDiscovery(err error, host string) (exit.Code, string) {
	refused, isRefusal := errors.AsType[*initiator.LoginError](err)
	errno, hasErrno := errors.AsType[syscall.Errno](err)
	connecting := errors.Is(err, initiator.ErrConnect)
	switch {
	case isRefusal && errors.Is(err, initiator.ErrAuthentication):
		return exit.NotAuthorized, fmt.Sprintf("discovery login to %s rejected: initiator failed authorization", host)
	case isRefusal:
		status := fmt.Sprintf("%02x/%02x", uint16(refused.Status)>>8, uint8(refused.Status))
		if refused.Status.Temporary() {
			return exit.PDUTimeout, fmt.Sprintf("discovery login to %s rejected: target error (%s)", host, status)
		}
		return exit.LoginFatal, fmt.Sprintf("discovery login to %s rejected: initiator error (%s), non-retryable, giving up", host, status)
	case connecting && errors.Is(err, initiator.ErrTimeout):
		return exit.PDUTimeout, fmt.Sprintf("connect to %s timed out", host)
	case connecting && hasErrno:
		reason := errno.Error() // C's strerror, but for the capital.
		return exit.PDUTimeout, fmt.Sprintf("cannot make connection to %s: %s", host, strings.ToUpper(reason[:1])+reason[1:])
	case connecting || errors.Is(err, initiator.ErrTimeout) || errors.Is(err, initiator.ErrLost):
		return exit.PDUTimeout, fmt.Sprintf("retrying discovery login to %s: %v", host, err)
	}
	return exit.LoginFatal, fmt.Sprintf("discovery login to %s failed, giving up: %v", host, err)
}

func discoveryOptions(discovery, iface *db.Record) (options initiator.Options, err error) {
	const auth = sendTargetsKey + "auth."
	options = initiator.Options{
		InitiatorName:  iface.Get(db.KeyInitiatorName),
		ConnectTimeout: max(discovery.Seconds(sendTargetsKey+"timeo.login_timeout"), 0),
		Timeout:        max(discovery.Seconds(sendTargetsKey+"timeo.active_timeout"), 0),
		CHAP: chap.Config{
			Initiator: chap.Credential{Name: discovery.Get(auth + "username"), Secret: discovery.Get(auth + "password")},
			Target:    chap.Credential{Name: discovery.Get(auth + "username_in"), Secret: discovery.Get(auth + "password_in")},
		},
	}
	if list := discovery.Get(db.KeyCHAPAlgorithms); list != "" && options.CHAP.Enabled() {
		options.CHAP.Algorithms, err = chap.ParseAlgorithms(list)
	}
	if err = cmp.Or(err, options.CHAP.Check()); err != nil {
		return options, exit.Errorf(exit.Invalid, "Cannot perform discovery: %w", err)
	}
	if options.InitiatorName == "" {
		host, err := db.ReadInitiator(db.InitiatorNameFile)
		if err != nil {
			return options, exit.Errorf(exit.Invalid, "Cannot perform discovery. Invalid Initiatorname: %w", err)
		}
		options.InitiatorName = host.Name
	}
	options.Device, err = deviceOf(iface)
	return options, err
}

// deviceOf returns the network device that an iface is bound to, if any.
func deviceOf(iface *db.Record) (string, error) {
	mac := binding(iface, db.KeyHWAddress)
	if mac == "" {
		return binding(iface, db.KeyNetdev), nil
	}
	devices, err := net.Interfaces()
	for _, device := range devices {
		if strings.EqualFold(device.HardwareAddr.String(), mac) {
			return device.Name, nil
		}
	}
	return "", exit.Errorf(exit.Connection, "Cannot match %s to net/scsi interface: %w", mac, cmp.Or(err, errors.New("no device has that address")))
}
