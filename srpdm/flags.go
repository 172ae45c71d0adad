package main

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/alecthomas/kong"

	"rdmastor/srpdm/internal/kernel"
	"rdmastor/srpdm/internal/login"
)

const defaultRules = "/etc/srp_daemon.conf"

// commonFlags are those that the program has under every name.
type commonFlags struct {
	Logins   bool     `short:"c" help:"Print login strings, as add_target takes them."`
	Umad     []string `short:"d" sep:"none" placeholder:"PATH" help:"Use this umad device, or ibsim's node sim:NODE. Repeatable with --all-ports."`
	Device   word     `short:"i" placeholder:"DEVICE" help:"Use this adapter."`
	Port     positive `short:"p" default:"1" placeholder:"N" help:"Use this port of the adapter that -i names (default 1)."`
	Timeout  positive `short:"t" default:"5000" placeholder:"MS" help:"Wait this long for each answer (default 5000)."`
	Tries    positive `short:"r" default:"3" placeholder:"N" help:"Try each query this often (default 3)."`
	Extend   bool     `short:"n" name:"per-port-ext" help:"Add the target port's GUID as initiator_ext, which several paths to one target need."`
	AllPorts bool     `xor:"dest" help:"Scan from every local InfiniBand port."`
	Probe    bool     `help:"Also ask ports that do not advertise device management."`
	Explain  bool     `xor:"format" help:"Say why each port is listed or skipped, and which name a target's ACL needs."`
	JSON     bool     `xor:"format" name:"json" help:"Print JSON."`

	Dest         *string `xor:"dest" placeholder:"ADDR:PORT" help:"Connect to this RoCE or iWARP target, without discovery."`
	IDExt        *string `name:"id-ext" aliases:"id_ext" placeholder:"HEX" help:"That target's id_ext."`
	IOCGUID      *string `name:"ioc-guid" aliases:"ioc_guid" placeholder:"HEX" help:"That target's ioc_guid."`
	InitiatorExt *string `aliases:"initiator_ext" placeholder:"HEX" help:"The initiator_ext to log in to it with (default 0)."`
	Stdin        string  `arg:"" optional:"" name:"-" help:"Connect to the login_info lines on standard input, without discovery."`
	Targets      word    `xor:"dest" placeholder:"FILE" help:"Connect to the login_info lines in this file, without discovery."`

	ReconnectDelay kernel.Timeout `placeholder:"SECONDS|off" help:"Have the kernel reconnect this often (its default is 10)."`
	FastIOFailTmo  kernel.Timeout `name:"fast-io-fail-tmo" placeholder:"SECONDS|off" help:"Hold I/O this long when a connection is lost, then fail it (15)."`
	DevLossTmo     kernel.Timeout `placeholder:"SECONDS|off" help:"Remove the disks this long after a connection is lost (600)."`

	Version kong.VersionFlag `help:"Print the version."`
}

// listFlags are those of srpdm and ibsrpdm.
type listFlags struct {
	Common commonFlags `embed:""`
	Debug  bool        `short:"v" help:"Print debug text."`
	Keep   bool        `help:"With --dest or login_info lines, stay, log losses and recoveries, and connect again."`
}

// daemonFlags are those of srp_daemon and run_srp_daemon.
type daemonFlags struct {
	Common     commonFlags `embed:""`
	Execute    bool        `short:"e" help:"Connect to the targets."`
	All        bool        `short:"a" help:"Also print targets that are connected already."`
	Once       bool        `short:"o" help:"Scan once and exit."`
	DevicePort word        `short:"j" placeholder:"DEVICE:N" help:"Use this adapter and port."`
	Rescan     positive    `short:"R" placeholder:"SECONDS" help:"Scan the whole subnet this often (default: only when it changes)."`
	Recheck    decimal     `short:"T" default:"20" placeholder:"SECONDS" help:"Look this often for targets that have lost their connection (default 20; 0 is never)."`
	RetryCount positive    `short:"l" placeholder:"N" help:"Connect with this tl_retry_count, from 2 to 7."`
	Rules      string      `short:"f" default:"/etc/srp_daemon.conf" placeholder:"FILE" help:"Read the rules from this file (default /etc/srp_daemon.conf)."`
	Verbose    bool        `short:"v" help:"Print the configuration, and every controller slot."`
	Debug      bool        `short:"V" help:"Print debug text."`
	Systemd    bool        `help:"Log only to standard error, which the journal has."`
}

// A positive is a decimal number above zero.
type positive int

func (p *positive) UnmarshalText(text []byte) error {
	n, err := strconv.ParseInt(string(text), 10, 32)
	if err != nil || n <= 0 {
		return fmt.Errorf("%q is not a number from 1 to %d", text, math.MaxInt32)
	}
	*p = positive(n)
	return nil
}

// A word is not empty, so that a script's unset variable does not select the default.
type word string

func (w *word) UnmarshalText(text []byte) error {
	if *w = word(text); *w == "" {
		return errors.New("the value is empty")
	}
	return nil
}

// A decimal may be zero, and unlike kong's integers is never read as octal.
type decimal int

func (d *decimal) UnmarshalText(text []byte) error {
	n, err := strconv.ParseUint(string(text), 10, 31)
	if err != nil {
		return fmt.Errorf("%q is not a number from 0 to %d", text, math.MaxInt32)
	}
	*d = decimal(n)
	return nil
}

func (f *daemonFlags) check() error {
	if f.RetryCount == 1 || f.RetryCount > 7 {
		return fmt.Errorf("-l is %d: want 2 to 7", f.RetryCount)
	}
	if f.DevicePort != "" {
		name, number, _ := strings.Cut(string(f.DevicePort), ":")
		if name == "" || f.Common.Port.UnmarshalText([]byte(number)) != nil {
			return fmt.Errorf("-j is %q: want an adapter and a port, such as mlx5_0:1", f.DevicePort)
		}
		f.Common.Device = word(name)
	}
	return f.Common.check()
}

func (f *commonFlags) check() error {
	switch {
	case f.Stdin != "" && f.Stdin != "-":
		return fmt.Errorf("unexpected argument %q (to connect to the lines of a file: - < FILE)", f.Stdin)
	case f.Stdin != "" && (f.Dest != nil || f.Targets != ""):
		return errors.New("give only one of --dest, --targets and lines on standard input")
	case f.namesTargets() && (f.AllPorts || f.Probe || len(f.Umad) > 0):
		return errors.New("--all-ports, --probe and -d are for discovery, which --dest and login_info lines do without")
	case f.Dest != nil && (f.IDExt == nil || f.IOCGUID == nil):
		return errors.New("--dest needs --id-ext and --ioc-guid (the target's login_info has them)")
	case f.Dest == nil && (f.IDExt != nil || f.IOCGUID != nil || f.InitiatorExt != nil):
		return errors.New("--id-ext, --ioc-guid and --initiator-ext need --dest")
	case strings.Contains(string(f.Device), "/"):
		return fmt.Errorf("%q is not an adapter's name (-d takes a path)", f.Device)
	}
	return f.timeouts().Check()
}

func (f *commonFlags) namesTargets() bool { return f.Stdin != "" || f.Dest != nil || f.Targets != "" }

func (f *commonFlags) timeouts() kernel.Timeouts {
	return kernel.Timeouts{ReconnectDelay: f.ReconnectDelay, FastIOFail: f.FastIOFailTmo, DevLoss: f.DevLossTmo}
}

// namedPort returns the port of -i and -p, or zero.
func (f *commonFlags) namedPort() kernel.Port {
	if f.Device == "" {
		return kernel.Port{}
	}
	return kernel.Port{Device: string(f.Device), Number: int(f.Port)}
}

func (f *commonFlags) destLogin() (login.Login, error) {
	// These are as often copied from sysfs, with 0x or colons, as from login_info.
	digits := func(text string) string {
		return strings.ReplaceAll(strings.TrimPrefix(strings.ToLower(text), "0x"), ":", "")
	}
	items := []login.Item{{Key: "id_ext", Value: digits(*f.IDExt)}, {Key: "ioc_guid", Value: digits(*f.IOCGUID)}, {Key: "dest", Value: *f.Dest}}
	if f.InitiatorExt != nil {
		items = append(items, login.Item{Key: "initiator_ext", Value: digits(*f.InitiatorExt)})
	}
	return login.FromItems(items)
}
