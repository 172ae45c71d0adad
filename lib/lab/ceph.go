package lab

import (
	"fmt"
	"strings"
	"testing"
)

// CephIP is the cluster's address. Gateway N has the address 203.0.113.N, and the guest reaches both.
const CephIP = "203.0.113.254"

// routerIP is the host's address for the gateways.
const routerIP = "203.0.113.252"

// A Ceph is a cluster of one monitor and one OSD, in the host's RAM, with the pool rbd.
type Ceph struct {
	// Admin is the host, with the cluster's configuration in CEPH_CONF.
	Admin *Machine
	// Home has ceph.conf and the keyring of two users: admin, and gateway, whose caps are Ceph's profile rbd.
	Home string
	OSD  *Process

	lab *Lab
}

// The monitor decides sooner than by default, which makes the set-up quick. A real one takes about a second for a blocklist entry.
const cephConfig = `[global]
fsid = 00000000-0000-4000-8000-000000000001
mon host = [v2:` + CephIP + `:3300,v1:` + CephIP + `:6789]
keyring = DIR/keyring
admin socket =
[mon]
public addr = ` + CephIP + `
mon data = DIR/mon
mon data avail crit = 1
paxos propose interval = 0.05
paxos min wait = 0.01
osd pool default size = 1
osd crush chooseleaf type = 0
log file = DIR/mon.log
mon cluster log file = DIR/cluster.log
crash dir = DIR
[osd]
public addr = ` + CephIP + `
cluster addr = ` + CephIP + `
osd data = DIR/osd
osd objectstore = memstore
osd class update on start = false
memstore device bytes = 4294967296
log file = DIR/osd.log
crash dir = DIR
`

const makeCephKeys = `
cd "$1"
mkdir mon osd
key() { ceph-authtool keyring --gen-key --name "$@"; }
key mon. --create-keyring --cap mon 'allow *'
key client.admin --cap mon 'allow *' --cap osd 'allow *'
key client.gateway --cap mon 'profile rbd' --cap osd 'profile rbd pool=rbd'
key osd.0 --cap mon 'allow profile osd' --cap osd 'allow *'
ceph-mon --mkfs -i a --keyring keyring
ceph-osd --mkfs -i 0 --no-mon-config`

// StartCeph runs a cluster until t ends. extraConfig is appended to ceph.conf, with DIR replaced by [Ceph.Home].
func (l *Lab) StartCeph(t testing.TB, extraConfig ...string) *Ceph {
	t.Helper()
	Install(t, "ceph-common", "ceph-mon", "ceph-osd")
	c := &Ceph{Home: l.Host.TempDir(t), lab: l}
	c.Admin = c.client(l.Host)
	l.cleanup(t, func() { l.Host.Run(t, `for ip; do ip addr del "$ip/32" dev lo; done`, CephIP, routerIP) })
	l.Host.Run(t, `for ip; do ip addr add "$ip/32" dev lo; done; echo 1 >/proc/sys/net/ipv4/ip_forward`, CephIP, routerIP)
	if l.Guest != nil {
		l.Guest.Run(t, `ip route replace 203.0.113.0/24 via "$1"`, HostIP)
	}
	l.Host.WriteFile(t, c.Home+"/ceph.conf", []byte(strings.ReplaceAll(cephConfig+strings.Join(extraConfig, ""), "DIR", c.Home)))
	c.Admin.Run(t, makeCephKeys, c.Home)
	c.Admin.Start(t, "exec ceph-mon -f -i a")
	c.Admin.Run(t, `printf '%s\n' 'osd create' 'osd pool create rbd 8' | timeout 100 ceph`)
	c.OSD = c.Admin.Start(t, "exec ceph-osd -f -i 0")
	c.Admin.Run(t, "timeout 100 rbd pool init rbd")
	return c
}

func (c *Ceph) client(m *Machine) *Machine {
	client := *m
	client.prelude += "export CEPH_CONF=" + c.Home + "/ceph.conf; "
	return &client
}

// Configure gives the guest the cluster's files, in /etc/ceph.
func (c *Ceph) Configure(t testing.TB) {
	t.Helper()
	c.lab.cleanup(t, func() { c.lab.Guest.Run(t, "rm /etc/ceph/ceph.conf /etc/ceph/keyring") })
	c.lab.Guest.WriteFile(t, "/etc/ceph/ceph.conf", []byte(strings.ReplaceAll(cephConfig, "DIR", "/etc/ceph")))
	c.lab.Guest.WriteFile(t, "/etc/ceph/keyring", c.lab.Host.ReadFile(t, c.Home+"/keyring"))
}

// Create makes an image that gateways can share, and returns it as a DISK for the user gateway.
func (c *Ceph) Create(t testing.TB, name, size string) string {
	t.Helper()
	c.Admin.Run(t, `rbd create --image-feature layering --size "$2" "rbd/$1"`, name, size)
	return "rbd:rbd/" + name + ":id=gateway"
}

// A Gateway is a machine with a network of its own, and a cable to the host.
type Gateway struct {
	*Machine
	IP string
}

// Gateway makes machine number n, until t ends.
func (c *Ceph) Gateway(t testing.TB, n int) Gateway {
	t.Helper()
	g, name := Gateway{Machine: c.client(c.lab.Host), IP: fmt.Sprint("203.0.113.", n)}, fmt.Sprint("gateway", n)
	c.lab.cleanup(t, func() { c.lab.Host.Run(t, `ip link del "$1"; ip netns del "$1"`, name) })
	c.lab.Host.Run(t, `
		ip netns add "$1"
		ip link add "$1" up type veth peer eth0 netns "$1"
		ip route add "$2" dev "$1" src "$3"
		ip -n "$1" -batch - <<-END
			link set lo up
			link set eth0 up
			addr add $2/32 dev eth0
			route add default via $3 dev eth0 onlink
		END`, name, g.IP, routerIP)
	g.prelude += `[[ ${LAB_GATEWAY-} ]] || LAB_GATEWAY=1 exec nsenter --net=/run/netns/` + name + ` bash -euo pipefail -c "$BASH_EXECUTION_STRING" lab "$@"; `
	return g
}

// CutOff drops the gateway's packets to Ceph, and no others, until mend is called.
func (g Gateway) CutOff(t testing.TB) (mend func()) {
	t.Helper()
	g.Run(t, `ip neighbour replace 203.0.113.253 lladdr 02:00:00:00:00:01 dev eth0; ip route add "$1" via 203.0.113.253 dev eth0 onlink`, CephIP)
	return func() { g.Run(t, `ip route del "$1"`, CephIP) }
}

// StartManager runs ceph-mgr until t ends. The monitor enforces quotas only with a manager.
func (c *Ceph) StartManager(t testing.TB) {
	t.Helper()
	Install(t, "ceph-mgr")
	c.Admin.Run(t, `ceph auth get-or-create mgr.a mon 'allow profile mgr' osd 'allow *' >>"$1/keyring"`, c.Home)
	// With no Python modules, the manager starts quickly and creates no pool.
	c.Admin.Start(t, `exec ceph-mgr -f -i a --mgr-data "$1" --mgr-module-path "$1" --log-file "$1/mgr.log" --crash-dir "$1"`, c.lab.Host.TempDir(t))
}
