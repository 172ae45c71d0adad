package iscsid

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"rdmastor/verbs/device"
)

// explainISER guesses why an RDMA connection failed, from the nearest cause to the farthest.
func (*host) explainISER(portal netip.AddrPort) string {
	const probeTimeout = 2 * time.Second
	devices, err := device.List(device.Class())
	if err != nil {
		return fmt.Sprintf("the RDMA devices cannot be listed: %v", err)
	}
	netdev, err := routeTo(portal)
	if err != nil {
		return "there is no route to the portal"
	}
	if cause := deviceProblem(devices, netdev); cause != "" {
		return cause
	}
	conn, err := net.DialTimeout("tcp", portal.String(), probeTimeout)
	switch {
	case err == nil:
		_ = conn.Close()
		return "the portal answers TCP but not RDMA: enable iSER on the target's portal, or use the tcp transport"
	case errors.Is(err, syscall.ECONNREFUSED):
		return "the host is up, but nothing listens on that port by RDMA or by TCP"
	}
	return "the portal answers neither RDMA nor TCP"
}

// An outlet is the interface by which a portal is reached.
type outlet struct {
	name     string
	loopback bool
	// lower names the interfaces beneath a VLAN, bond or bridge.
	lower []string
}

func deviceProblem(devices []device.Device, netdev outlet) string {
	if len(devices) == 0 {
		return "this host has no RDMA device: load the adapter's driver, or add a software one (rdma link add)"
	}
	var down string
	for _, d := range devices {
		for _, port := range d.Ports {
			onRoute := slices.ContainsFunc(port.Interfaces, func(name string) bool {
				return name == netdev.name || slices.Contains(netdev.lower, name)
			})
			switch {
			case !onRoute && !netdev.loopback:
			case port.State == device.PortActive:
				return ""
			default:
				down = fmt.Sprintf("port %d of the RDMA device %s, on the route to the portal, is not active", port.Number, d.Name)
			}
		}
	}
	if down != "" {
		return down
	}
	return fmt.Sprintf("the route to the portal leaves by %s, which has no RDMA device", netdev.name)
}

// routeTo finds the interface that owns the source address for a portal. It sends nothing.
func routeTo(portal netip.AddrPort) (outlet, error) {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(portal))
	if err != nil {
		return outlet{}, err
	}
	defer conn.Close()
	source, err := netip.ParseAddrPort(conn.LocalAddr().String())
	if err != nil {
		return outlet{}, err
	}
	interfaces, err := net.Interfaces()
	for _, netdev := range interfaces {
		addresses, _ := netdev.Addrs() // One that has just vanished is not it.
		for _, address := range addresses {
			if own, ok := address.(*net.IPNet); ok && own.IP.Equal(source.Addr().AsSlice()) {
				return outlet{netdev.Name, netdev.Flags&net.FlagLoopback != 0, lowerInterfaces(netdev.Name)}, nil
			}
		}
	}
	return outlet{}, errors.Join(err, fmt.Errorf("no interface has the address %v", source.Addr()))
}

func lowerInterfaces(name string) []string {
	var names []string
	entries, _ := os.ReadDir("/sys/class/net/" + name) // Without sysfs there are no RDMA devices either.
	for _, entry := range entries {
		if lower, ok := strings.CutPrefix(entry.Name(), "lower_"); ok {
			names = append(append(names, lower), lowerInterfaces(lower)...)
		}
	}
	return names
}
