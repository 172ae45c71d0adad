package lab

import (
	_ "embed"
	"fmt"
	"strconv"
	"strings"
	"testing"
)

//go:embed scripts/fabric-shim.c
var fabricShim string

const fabricPackages = "ibsim-utils opensm srptools libibumad-dev libibverbs-dev gcc libc6-dev"

// FabricAddTarget is a plain file that stands in for ib_srp on a Fabric.
const FabricAddTarget = "/sys/class/infiniband_srp/srp-ibsim0-1/add_target"

// A Node is one InfiniBand port. ibsim attaches clients only to the first port
// of a node, so a dual-port adapter is two nodes.
type Node struct {
	Name     string
	PortGUID uint64
}

// GID returns the 32 hex digits of the port's GID.
func (n Node) GID() string { return fmt.Sprintf("fe80000000000000%016x", n.PortGUID) }

// A Subnet is a switch with its nodes. OpenSM runs on the initiator.
type Subnet struct {
	Initiator Node
	Targets   []Node
}

// Capability says whether a port with a Device Management agent advertises it.
type Capability string

// The choices.
const (
	// Forged sets the bit, as ib_srpt does and no program can.
	Forged Capability = "forge"
	Clear  Capability = "clear"
)

// A Fabric is InfiniBand as simulated by ibsim, with real OpenSM, on the host.
// It carries only management datagrams, and has room for ten clients: each
// OpenSM, each node of srptd and each running tool is one.
//
// The host's /sys/class is meanwhile an empty directory but for scsi_host and
// FabricAddTarget.
type Fabric struct {
	host    *Machine
	dir     string
	subnets []Subnet
}

const fabricSetUp = `
cd "$1"
printf %s "$2" >shim.c
printf %s "$3" >fabric.net
gcc -O1 -shared -fPIC -o shim.so shim.c -libumad
mkfifo console
port=sys/class/infiniband/ibsim0/ports/1
mkdir -p "$port"
echo InfiniBand >"$port/link_layer"
echo 0x1 >"$port/sm_lid"
ln -s /sys/class/infiniband_srp sys/class/
mount -t tmpfs tmpfs /sys/class
mkdir -p /sys/class/scsi_host "$(dirname "$4")"
: >"$4"`

// onNode runs a stock program on the node $2. The library leaves files in the working directory.
const onNode = `
cd "$1"
export SYSFS_PATH=$1/sys SIM_HOST=$2
preload="$1/shim.so:$(echo /usr/lib/*/umad2sim/libumad2sim.so)"
shift 2
LD_PRELOAD=$preload exec "$@"`

// StartFabric runs the subnets, which are not connected to each other, until t
// ends. It returns once they are up.
func (l *Lab) StartFabric(t testing.TB, capability Capability, subnets ...Subnet) *Fabric {
	t.Helper()
	Install(t, strings.Fields(fabricPackages)...)
	f := &Fabric{host: l.Host, dir: l.Host.TempDir(t), subnets: subnets}
	l.Host.Run(t, fabricSetUp, f.dir, fabricShim, topology(subnets), FabricAddTarget)
	l.cleanup(t, func() { l.Host.Run(t, "umount /sys/class") })
	simulator := l.Host.Start(t, `cd "$1"; exec ibsim -s fabric.net <>console`, f.dir)
	simulator.Until(t, `grep -q @sim:out9 /proc/net/unix`)
	for _, subnet := range subnets {
		name := subnet.Initiator.Name
		l.Host.Run(t, `mkdir "$1/$2"`, f.dir, name)
		manager := l.Host.Start(t, `export FABRIC_SM=$1 OSM_TMP_DIR=$3 OSM_CACHE_DIR=$3; shift`+onNode,
			string(capability), f.dir, name, "opensm", "-d2", "-f", name+"/log")
		manager.Until(t, `grep -q "SUBNET UP" "$1/$2/log"`, f.dir, name)
	}
	return f
}

func topology(subnets []Subnet) string {
	var text strings.Builder
	for i, subnet := range subnets {
		nodes, hub := append([]Node{subnet.Initiator}, subnet.Targets...), "switch"+strconv.Itoa(i)
		fmt.Fprintf(&text, "switchguid=%#x\nSwitch\t%d %q\n", 0x0200_0000_00ff_0000+i, len(nodes), hub)
		for port, node := range nodes {
			fmt.Fprintf(&text, "[%d]\t%q[1]\n", port+1, node.Name)
		}
		for port, node := range nodes {
			fmt.Fprintf(&text, "\ncaguid=%#x\nHca\t1 %q\n[1]\t%q[%d]\n", node.PortGUID-1, node.Name, hub, port+1)
		}
		text.WriteString("\n")
	}
	return text.String()
}

// Stock runs one of rdma-core's tools on the first subnet's initiator.
func (f *Fabric) Stock(t testing.TB, command ...string) Result {
	t.Helper()
	return f.host.Try(t, onNode, append([]string{f.dir, f.subnets[0].Initiator.Name}, command...)...)
}

// StartSrptd serves on every target node until t ends.
func (f *Fabric) StartSrptd(t testing.TB, args ...string) *Daemon {
	t.Helper()
	var names []string
	for _, subnet := range f.subnets {
		for _, node := range subnet.Targets {
			names = append(names, node.Name)
		}
	}
	return f.host.StartDaemon(t, "srptd", append([]string{"--sim", strings.Join(names, ",")}, args...)...)
}

// Unlink pulls a node's cable.
func (f *Fabric) Unlink(t testing.TB, node Node) { t.Helper(); f.console(t, "Unlink", node) }

// Relink plugs it in again.
func (f *Fabric) Relink(t testing.TB, node Node) { t.Helper(); f.console(t, "ReLink", node) }

func (f *Fabric) console(t testing.TB, command string, node Node) {
	t.Helper()
	f.host.Run(t, `echo "$2" >"$1/console"`, f.dir, fmt.Sprintf("%s %q", command, node.Name))
}
