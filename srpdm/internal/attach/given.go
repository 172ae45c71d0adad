package attach

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"rdmastor/srpdm/internal/kernel"
	"rdmastor/srpdm/internal/login"
	"rdmastor/verbs/device"
)

// Given is a list of login strings, which need no discovery.
type Given struct {
	*Options
	Logins []login.Login
	// From is the local port. If it is zero, each login finds its own.
	From kernel.Port
}

// Once handles every login and returns the reports, in order.
func (g Given) Once(ctx context.Context) []Report {
	reports := make([]Report, len(g.Logins))
	var group sync.WaitGroup
	for i := range g.Logins {
		group.Go(func() { reports[i] = g.handle(ctx, newConnector(g.Options), i) })
	}
	group.Wait()
	return reports
}

// Keep connects every login, and again whenever it is lost, until ctx ends.
func (g Given) Keep(ctx context.Context) {
	var group sync.WaitGroup
	group.Go(func() { g.followPaths(ctx) })
	for i := range g.Logins {
		group.Go(func() {
			c := newConnector(g.Options)
			var last State
			for pause := g.Poll; ; {
				report := g.handle(ctx, c, i)
				state := report.Targets[0].State
				if ctx.Err() == nil && state != last && (last != Connected || state != Existing) {
					g.Print(report)
				}
				if last = state; state == Failed {
					pause = min(2*pause, max(g.Recheck, g.Poll))
				} else {
					pause = g.Poll
				}
				select {
				case <-ctx.Done():
					return
				case <-time.After(pause):
				}
			}
		})
	}
	group.Wait()
}

func (g Given) handle(ctx context.Context, c *connector, index int) Report {
	l := g.Logins[index]
	report := Report{Address: l.Destination(), Reason: "given"}
	port, err := g.localPort(l)
	if err == nil {
		err = g.conflict(index, port)
	}
	if !g.Rules.Judge(l).Allow || !g.Connect && port.Device == "" {
		err = nil // it needs no port
	}
	g.Console.Trouble(fmt.Sprintf("%s at %s", l.IDExt, l.Destination()), err)
	if err != nil {
		report.Targets = []Target{{Login: l.String(), State: Failed, Reason: err.Error()}}
		return report
	}
	report.Device, report.Port = port.Device, port.Number
	if g.InitiatorExt && !l.Dest.IsValid() && l.Option("initiator_ext") == "" {
		l = l.With(extension(l.DGID))
	}
	report.Targets = []Target{c.handle(ctx, port, l)}
	return report
}

// conflict finds an earlier line that the kernel would take this one for. Its
// refusal would pass for "already connected".
func (g Given) conflict(index int, port localPort) error {
	l := g.Logins[index]
	for _, other := range g.Logins[:index] {
		if !l.Dest.IsValid() || other.ID() != l.ID() || other.IOCGUID != l.IOCGUID ||
			other.InitiatorExt() != l.InitiatorExt() || other.Dest == l.Dest {
			continue
		}
		if otherPort, err := g.localPort(other); err == nil && otherPort == port {
			return fmt.Errorf("from %s, Linux cannot tell it from the line for %s: give each an initiator_ext of its own", port, other.Destination())
		}
	}
	return nil
}

// localPort picks one port, and the same one each time: the kernel refuses a
// duplicate only on the port that has the original.
func (g Given) localPort(l login.Login) (localPort, error) {
	devices, err := device.List(g.Kernel.Devices())
	if err != nil {
		return localPort{}, err
	}
	if len(devices) == 0 {
		return localPort{}, errors.New("this machine has no RDMA device (for one in software: rdma link add siw0 type siw netdev INTERFACE)")
	}
	var (
		fits    func(device.Device, device.Port) bool
		missing error
	)
	switch {
	case g.From.Device != "":
		fits = func(d device.Device, p device.Port) bool { return d.Name == g.From.Device && p.Number == g.From.Number }
		missing = fmt.Errorf("there is no %s (ibstat --all lists the ports)", g.From)
	case l.Dest.IsValid():
		link, err := interfaceTo(l)
		if err != nil {
			return localPort{}, err
		}
		fits = func(_ device.Device, p device.Port) bool { return slices.Contains(p.Interfaces, link) }
		missing = fmt.Errorf("the route leads through %s, which has no RDMA device (-i names one)", link)
	default:
		fits = func(_ device.Device, p device.Port) bool {
			return p.LinkLayer == "InfiniBand" && p.State == device.PortActive && [8]byte(p.GID[:]) == [8]byte(l.DGID[:])
		}
		missing = fmt.Errorf("no active InfiniBand port has the subnet prefix %x (-i names a port)", l.DGID[:8])
	}
	for _, d := range devices {
		for _, p := range d.Ports {
			if fits(d, p) {
				return localPort{kernel.Port{Device: d.Name, Number: p.Number}, p.GUID(), d.NodeGUID}, nil
			}
		}
	}
	return localPort{}, missing
}

// interfaceTo names the interface that has the login's source address.
func interfaceTo(l login.Login) (string, error) {
	source := l.Source()
	if !source.IsValid() || source.IsUnspecified() {
		// Connecting a datagram socket looks up the route and sends nothing.
		conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(l.Dest))
		if err != nil {
			return "", fmt.Errorf("finding the route: %w", err)
		}
		defer conn.Close()
		source = conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr()
	}
	links, err := net.Interfaces()
	if err != nil {
		return "", err
	}
	for _, link := range links {
		addrs, _ := link.Addrs() // it may have gone meanwhile
		for _, addr := range addrs {
			if prefix, err := netip.ParsePrefix(addr.String()); err == nil && prefix.Addr() == source.WithZone("").Unmap() {
				return link.Name, nil
			}
		}
	}
	return "", fmt.Errorf("no interface has the source address %s", source)
}

// extension is the initiator_ext that keeps the paths to a target's ports apart.
func extension(gid [16]byte) login.Item {
	return login.Item{Key: "initiator_ext", Value: fmt.Sprintf("%x", gid[8:])}
}
