// Ibstat shows the state of RDMA devices and their ports, and stands in for
// rdma-core's program of that name. See ibstat(8).
package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"

	"rdmastor/internal/cli"
	"rdmastor/verbs/device"
)

// exitPanic is rdma-core's status for every failure but a usage error.
const exitPanic = 255

// stockVersion is the release of rdma-core whose output this program has.
const stockVersion = "44.0"

func main() { os.Exit(run(os.Args[1:], cli.Stdout(), os.Stderr)) }

func run(args []string, stdout, stderr io.Writer) int {
	if words, ok := cli.CompletionRequest(args); ok {
		completion().Complete(stdout, words)
		return 0
	}
	o, err := parseOptions(args)
	switch {
	case err != nil:
		fmt.Fprintf(stderr, "ibstat: %s\n%s", cli.Printable(err.Error()), usage(false))
		return cli.ExitUsage
	case o.help:
		fmt.Fprint(stderr, usage(o.spelledOut))
		return cli.ExitUsage
	case o.version:
		fmt.Fprintln(stderr, "ibstat BUILD VERSION:", stockVersion)
		if o.spelledOut {
			fmt.Fprintln(stderr, cli.Tool{Name: "ibstat"}.VersionText())
		}
		return 0
	}
	c := command{options: o, out: bufio.NewWriter(stdout), stderr: stderr}
	if c.tree, err = openTree(c.sysfs); err == nil {
		err = c.run()
	}
	if err == nil {
		err = c.out.Flush()
	}
	if err != nil {
		c.complain("ibstat: %v", err)
		return exitPanic
	}
	return c.status
}

// A command is one run of the program.
type command struct {
	options
	tree   tree
	out    *bufio.Writer
	stderr io.Writer
	status int
}

func (c *command) run() error {
	devices, err := c.selectDevices()
	if err != nil || c.status != 0 {
		return err
	}
	switch {
	case c.json:
		err = c.printJSON(devices)
	case c.check:
		c.printVerdicts(devices)
	default:
		for i := range devices {
			c.printDevice(&devices[i])
		}
	}
	return err
}

// selectDevices returns the devices that the command line asks for.
func (c *command) selectDevices() (devices []device.Status, err error) {
	names, err := device.Names(c.tree.class)
	if err != nil {
		return nil, err
	}
	if len(names) == 0 && !c.check {
		c.hint(noDevices)
	}
	if c.device != nil {
		names = slices.DeleteFunc(names, func(name string) bool { return name != *c.device })
	}
	for _, name := range names {
		d, err := device.Inspect(c.tree.class, name)
		if pathError, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathError.Err
		}
		if err != nil { // removed just now, or a saved link that leads nowhere
			d = device.Status{Name: name, Unreadable: map[string]error{wholeDevice: err}}
		}
		if d.NodeType > device.NodeRouter && !c.all && !c.json && !c.check {
			c.hint(name + " is neither InfiniBand nor RoCE; --all shows it")
			continue
		}
		devices = append(devices, d)
	}
	switch {
	case c.device == nil:
	case len(devices) == 0:
		c.fail(nil, "'%s' IB device can't be found", *c.device)
	case c.port >= 0 && len(c.selectPorts(&devices[0])) == 0:
		d := &devices[0]
		c.warn("%s: '%s' has no port number %d - max (%d)", nodeLabel(d), d.Name, c.port, lastPort(d))
		if !c.reportUnreadable(d) {
			c.fail(leftoverErrno(d), "stat of IB device '%s' failed", d.Name)
		}
	}
	return devices, nil
}

// leftoverErrno is the cause that rdma-core gives for a wrong port number: that
// of the last optional file that it found missing, as on Soft-RoCE.
func leftoverErrno(d *device.Status) error {
	if d.Model == "" || d.HardwareVersion == "" {
		return syscall.ENOENT
	}
	return nil
}

func (c *command) selectPorts(d *device.Status) []device.PortStatus {
	return slices.DeleteFunc(slices.Clone(d.Ports), func(p device.PortStatus) bool { return c.port >= 0 && p.Number != c.port })
}

// reportUnreadable fails if any value of d is unreadable, and names them all.
func (c *command) reportUnreadable(d *device.Status) bool {
	faults := describeUnreadable(d.Unreadable)
	cause := firstCause(d.Unreadable)
	for _, p := range d.Ports {
		for _, fault := range describeUnreadable(portFaults(p)) {
			faults = append(faults, fmt.Sprintf("port %d: %s", p.Number, fault))
		}
		if cause == nil {
			cause = firstCause(portFaults(p))
		}
	}
	for _, fault := range faults {
		c.warn("'%s': %s", d.Name, fault)
	}
	if cause != nil {
		c.fail(cause, "stat of IB device '%s' failed", d.Name)
	}
	return cause != nil
}

// complain prints a line on stderr, in its place among those of stdout.
func (c *command) complain(format string, args ...any) {
	_ = c.out.Flush() // the writer keeps its error for the last flush
	fmt.Fprintln(c.stderr, cli.Printable(fmt.Sprintf(format, args...)))
}

// hint is for people; scripts get only the lines that rdma-core prints.
func (c *command) hint(text string) {
	if cli.IsTerminal(c.stderr) {
		c.complain("ibstat: %s", text)
	}
}

func (c *command) warn(format string, args ...any) {
	c.complain("ibwarn: [%d] ca_stat: %s", os.Getpid(), fmt.Sprintf(format, args...))
}

// fail prints rdma-core's fatal line, which monitoring programs match. It ends
// in C's text for errno, even when that is zero.
func (c *command) fail(cause error, format string, args ...any) {
	text := "Success"
	if cause != nil {
		errno := syscall.EINVAL
		errors.As(cause, &errno)
		text = strings.ToUpper(errno.Error()[:1]) + errno.Error()[1:]
	}
	c.complain("ibpanic: [%d] main: %s: %s", os.Getpid(), fmt.Sprintf(format, args...), text)
	c.status = exitPanic
}
