package srptarget

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"rdmastor/pdu/mad"
	"rdmastor/verbs/device"
	"rdmastor/verbs/umad"
)

// discovery answers Device Management on the InfiniBand ports that are served.
// Only the goroutine that watches the ports uses it.
type discovery struct {
	server *Server
	// open opens an adapter's port for Device Management.
	open func(device string, port int) (umad.Conn, error)
	// nodes of ibsim, if there are any, stand in for the machine's adapters.
	nodes  []*simNode
	agents map[string]*agent // by port name
	// said has the ports that each warning has named, by cause.
	said map[portProblem]bool
	// taken has the time at which a port was last found to have another agent.
	taken map[string]time.Time
}

// takenPause is long because the kernel may log each attempt on such a port.
const takenPause = time.Minute

type portProblem struct{ port, cause string }

// A simNode stays attached while its link is down, to see it come back.
type simNode struct {
	name string
	conn umad.Conn
}

// An agent answers on one port.
type agent struct {
	conn umad.Conn
	done chan struct{}
}

const bitClear = "the ports do not advertise device management, and Linux lets no program set that capability bit; " +
	"run srpdm --probe on the initiators, or give them the lines in login_info"

func openAdapter(device string, port int) (umad.Conn, error) {
	path, err := umad.Path(device, port)
	if err != nil {
		return nil, err
	}
	return umad.Open(path, umad.Options{ServeDM: true})
}

func (s *Server) newDiscovery() *discovery {
	return &discovery{
		server: s, open: openAdapter,
		agents: map[string]*agent{}, said: map[portProblem]bool{}, taken: map[string]time.Time{},
	}
}

// attach joins ibsim. It fails where adapters are waited for, since a wrong
// name never comes right.
func (d *discovery) attach(nodes []string) error {
	for _, name := range nodes {
		for _, node := range d.nodes {
			if node.name == name {
				return fmt.Errorf("--sim names %q twice", name)
			}
		}
		conn, err := umad.Open(umad.SimPrefix+name, umad.Options{ServeDM: true})
		if err != nil {
			return fmt.Errorf("--sim: %w", err)
		}
		d.nodes = append(d.nodes, &simNode{name, conn})
	}
	return nil
}

// update starts and stops agents to match the adapters, and returns the devices
// whose ports are ways in.
func (d *discovery) update(devices []device.Device) []device.Device {
	if len(d.nodes) > 0 {
		return d.updateSim()
	}
	wanted := map[string]bool{}
	var unadvertised []string
	for _, dev := range devices {
		for _, port := range dev.Ports {
			if port.LinkLayer != "InfiniBand" || port.State != device.PortActive || d.server.serviceID == 0 ||
				targetOfPort(d.server.config.Load(), port.GID) == nil {
				continue
			}
			name := fmt.Sprintf("%s-%d", dev.Name, port.Number)
			wanted[name] = true
			if a := d.agents[name]; a != nil && !a.ended() || time.Since(d.taken[name]) < takenPause {
				continue
			}
			d.stop(name)
			if state, err := d.startAdapter(name, dev.Name, port); err != nil {
				d.warnUnanswered(name, err)
			} else if state.Capabilities&mad.PortIsDM == 0 {
				unadvertised = append(unadvertised, name)
			}
		}
	}
	for name := range d.agents {
		if !wanted[name] {
			d.stop(name)
		}
	}
	d.warnUnadvertised(unadvertised)
	return devices
}

func (d *discovery) startAdapter(name, adapter string, port device.Port) (umad.Port, error) {
	conn, err := d.open(adapter, port.Number)
	if err != nil {
		return umad.Port{}, err
	}
	state, err := conn.Port()
	if err != nil {
		return umad.Port{}, errors.Join(err, conn.Close())
	}
	d.start(name, conn, port.GID)
	return state, nil
}

func (d *discovery) updateSim() (devices []device.Device) {
	var unadvertised []string
	for _, node := range d.nodes {
		name := node.name + "-1"
		state, err := node.conn.Port()
		if err != nil {
			d.warnUnanswered(name, err)
			continue
		}
		if !state.Active {
			continue
		}
		if targetOfPort(d.server.config.Load(), state.GID) == nil {
			d.warnUnanswered(name, fmt.Errorf("there is no srpt target with the wwn ib.%x", state.GID))
			continue
		}
		if d.agents[name] == nil {
			d.start(name, node.conn, state.GID)
		}
		if state.Capabilities&mad.PortIsDM == 0 {
			unadvertised = append(unadvertised, name)
		}
		devices = append(devices, device.Device{Name: node.name, Ports: []device.Port{
			{Number: 1, State: device.PortActive, LinkLayer: "InfiniBand", GID: state.GID, PKey: widestPartition(state.PKeys)},
		}})
	}
	d.warnUnadvertised(unadvertised)
	return devices
}

func (d *discovery) start(name string, conn umad.Conn, gid [16]byte) {
	a := &agent{conn: conn, done: make(chan struct{})}
	d.agents[name] = a
	log := d.server.host.Log.With("port", name)
	log.Info("answering discovery")
	go func() {
		defer close(a.done)
		for {
			packet, from, err := conn.Receive(time.Time{})
			if err != nil {
				if !errors.Is(err, net.ErrClosed) {
					log.Warn("discovery was interrupted", "cause", err)
				}
				return
			}
			target := targetOfPort(d.server.config.Load(), gid)
			if target == nil { // a reload has removed it
				continue
			}
			if response := d.server.controllerOf(target).answer(packet); response != nil {
				if err := conn.Send(response, from, 0); err != nil && !errors.Is(err, net.ErrClosed) {
					log.Warn("a discovery query went unanswered", "lid", from.LID, "cause", err)
				}
			}
		}
	}()
}

func (a *agent) ended() bool {
	select {
	case <-a.done:
		return true
	default:
		return false
	}
}

func (d *discovery) stop(name string) {
	if a := d.agents[name]; a != nil {
		_ = a.conn.Close() // nothing is buffered
		<-a.done
		delete(d.agents, name)
	}
}

func (d *discovery) close() {
	for name := range d.agents {
		d.stop(name)
	}
	for _, node := range d.nodes {
		_ = node.conn.Close()
	}
}

func (d *discovery) isNew(port, cause string) bool {
	problem := portProblem{port, cause}
	said := d.said[problem]
	d.said[problem] = true
	return !said
}

func (d *discovery) warnUnanswered(port string, err error) {
	cause := err.Error()
	if errors.Is(err, umad.ErrTaken) {
		d.taken[port] = time.Now()
		cause = "the kernel's target, ib_srpt, or another srptd answers on this port, and initiators will find that one; " +
			"stop it (modprobe -r ib_srpt), or give them the lines in login_info"
	}
	if d.isNew(port, cause) {
		d.server.host.Log.Warn("discovery is not answered", "port", port, "cause", cause)
	}
}

func (d *discovery) warnUnadvertised(ports []string) {
	var fresh []string
	for _, port := range ports {
		if d.isNew(port, bitClear) {
			fresh = append(fresh, port)
		}
	}
	if len(fresh) > 0 {
		d.server.host.Log.Warn("ibsrpdm and srp_daemon will not find this target", "ports", strings.Join(fresh, ","), "cause", bitClear)
	}
}
