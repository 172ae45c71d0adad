package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"time"

	"rdmastor/internal/cli"
	"rdmastor/srpdm/internal/attach"
	"rdmastor/srpdm/internal/kernel"
	"rdmastor/srpdm/internal/subnet"
	"rdmastor/verbs/device"
	"rdmastor/verbs/umad"
)

const straggle = time.Second

// A source is a local port to scan from: a path for umad.Open, or else a port.
type source struct {
	path string
	port kernel.Port
}

func (s source) String() string {
	if s.path != "" {
		return s.path
	}
	return s.port.String()
}

// sources returns the ports to scan from, and the active ones that a default left out.
func (j *job) sources() (chosen []source, skipped []string, err error) {
	// -i beats -d, except that only -d can say which node's ibsim0 is meant.
	if paths := j.flags.Umad; len(paths) > 0 && (j.flags.Device == "" || j.flags.namedPort() == kernel.Port{Device: "ibsim0", Number: 1}) {
		if !j.flags.AllPorts {
			paths = paths[len(paths)-1:]
		}
		for _, path := range paths {
			if !strings.Contains(path, "/") && !strings.HasPrefix(path, umad.SimPrefix) {
				return nil, nil, fmt.Errorf("-d is %q: want a path such as /dev/infiniband/umad0, or sim:NODE", path)
			}
			chosen = append(chosen, source{path: path})
		}
		return chosen, nil, nil
	}
	devices, err := device.List(j.Kernel.Devices())
	if err != nil {
		return nil, nil, err
	}
	named, only := j.flags.namedPort(), j.flags.Device != "" && !j.flags.AllPorts
	for _, d := range devices {
		for _, p := range d.Ports {
			port := kernel.Port{Device: d.Name, Number: p.Number}
			switch {
			case only && port == named:
				return []source{{port: port}}, nil, nil
			case only || p.LinkLayer != "InfiniBand" || named.Device != "" && named.Device != d.Name:
			case j.flags.AllPorts && j.stay, p.State == device.PortActive && (j.flags.AllPorts || len(chosen) == 0):
				chosen = append(chosen, source{port: port})
			case p.State == device.PortActive:
				skipped = append(skipped, port.String())
			}
		}
	}
	switch {
	case only:
		err = fmt.Errorf("there is no %s (ibstat lists the ports)", named)
	case j.flags.AllPorts && j.stay: // it waits for them
	case named.Device != "" && !slices.ContainsFunc(devices, func(d device.Device) bool { return d.Name == named.Device }):
		err = fmt.Errorf("there is no adapter %s (ibstat lists them)", named.Device)
	case len(chosen) == 0:
		err = errors.New("no InfiniBand port is active (ibstat --check says why); RoCE and iWARP have no discovery, and need --dest or login_info lines")
	}
	return chosen, skipped, err
}

func (j *job) open(s source) (*subnet.Client, error) {
	var err error
	if s.path == "" {
		if s.path, err = umad.Path(s.port.Device, s.port.Number); err != nil {
			return nil, err
		}
	}
	conn, err := umad.Open(s.path, umad.Options{Reports: j.stay})
	if errors.Is(err, umad.ErrTaken) {
		j.Console.Debugf("%s: another program takes the traps, so polling only", s)
		conn, err = umad.Open(s.path, umad.Options{})
	}
	if errors.Is(err, fs.ErrPermission) {
		err = fmt.Errorf("%w (discovery needs root)", err)
	}
	if err != nil {
		return nil, err
	}
	return subnet.NewClient(conn, subnet.Patience{Timeout: time.Duration(j.flags.Timeout) * time.Millisecond, Tries: int(j.flags.Tries)}), nil
}

// start opens a source. The caller closes the client.
func (j *job) start(s source) (*attach.Scanner, *subnet.Client, error) {
	client, err := j.open(s)
	if err != nil {
		return nil, nil, err
	}
	local, err := client.Port()
	if err == nil && !local.InfiniBand {
		err = fmt.Errorf("%s is not an InfiniBand port, so it has no discovery: use --dest or login_info lines", s)
	}
	if err != nil {
		return nil, nil, errors.Join(err, client.Close())
	}
	port := kernel.Port{Device: local.Device, Number: local.Number}
	j.Console.Debugf("Using device %s", port)
	if j.announce != nil {
		j.announce(port)
	}
	return &attach.Scanner{Options: &j.Options, Port: port, Label: s.String(), Straggle: straggle, Simulated: strings.HasPrefix(s.path, umad.SimPrefix)}, client, nil
}

func (j *job) discover(ctx context.Context) error {
	sources, skipped, err := j.sources()
	if err != nil {
		return err
	}
	onTerminal := cli.IsTerminal(j.Console.Stderr)
	if len(skipped) > 0 && (onTerminal || j.flags.Explain) {
		j.Console.Notef("scanning from %s only; --all-ports adds %s", sources[0], strings.Join(skipped, ", "))
	}
	if j.stay {
		return j.watch(ctx, sources)
	}
	// With several sources, each one's results are printed together.
	reports := make([][]attach.Report, len(sources))
	streams := len(sources) == 1 && j.Format != attach.JSON
	err = j.forEach(sources, func(i int, s source) error {
		err := j.scan(ctx, s, func(r attach.Report) {
			if reports[i] = append(reports[i], r); streams {
				j.Print(r)
			}
		})
		if !streams && j.Format != attach.JSON {
			j.Print(reports[i]...)
		}
		return err
	})
	all := slices.Concat(reports...)
	if j.Format == attach.JSON {
		j.Print(all...)
	}
	if err != nil {
		return err
	}
	if onTerminal && !slices.ContainsFunc(all, func(r attach.Report) bool { return len(r.Targets) > 0 }) {
		hint := "--probe, which also asks ports that do not advertise device management, or --explain"
		switch {
		case j.Rules.ProbeAll && j.flags.Explain:
			hint = "ibstat --check on the target, and see that it runs"
		case j.Rules.ProbeAll:
			hint = "--explain, and check that the target runs"
		case j.flags.Explain:
			hint = "--probe"
		}
		j.Console.Notef("found no SRP target: try %s", hint)
	}
	return outcome(all)
}

// forEach works on all sources at once. One that fails stops no other.
func (j *job) forEach(sources []source, work func(int, source) error) error {
	failures := make([]error, len(sources))
	var group sync.WaitGroup
	for i, s := range sources {
		group.Go(func() {
			if err := work(i, s); err != nil {
				j.Console.Error(err)
				failures[i] = errReported
			}
		})
	}
	group.Wait()
	return errors.Join(failures...)
}

func (j *job) scan(ctx context.Context, s source, emit func(attach.Report)) error {
	scanner, client, err := j.start(s)
	if err != nil {
		return err
	}
	defer client.Close()
	switch err := scanner.Once(ctx, client, emit); {
	case ctx.Err() != nil:
		return errInterrupted
	case err != nil:
		return fmt.Errorf("%s: %w", s, err)
	}
	return nil
}
