package lab_test

import (
	"testing"

	"rdmastor/lab"
)

// Within one device rxe hands packets over directly, past any filter. So the
// initiator and the targets get a device each, on the two ends of a veth pair,
// and rules send what is meant for the other end over the pair, not over lo.
// RDMA/CM checks a request's way back past those rules, so the main table has the routes too.
const (
	nearIP, farIP = "203.0.113.1", "203.0.113.2"

	addAdapterPair = `
		modprobe -a veth sch_netem
		ip link add near address 02:00:00:00:00:01 type veth peer far address 02:00:00:00:00:02
		ip rule add pref 20 lookup local
		ip rule add pref 10 iif lo lookup 10
		ip rule delete pref 0
		end() {
			echo 1 >"/proc/sys/net/ipv4/conf/$1/accept_local"
			ip address add "$2/32" dev "$1"
			ip link set "$1" up
			ip route add "$3" dev "$1" src "$2" table 10
			ip route add "$3" dev "$1"
			ip neighbour add "$3" lladdr "$4" dev "$1"
			rdma link add "rxe_$1" type rxe netdev "$1"
		}
		end near "$1" "$2" 02:00:00:00:00:02
		end far "$2" "$1" 02:00:00:00:00:01`

	// The devices go with their links.
	removeAdapterPair = `
		ip rule add pref 0 lookup local protocol kernel
		ip rule flush table 10
		ip rule delete pref 20
		ip link delete near`

	describeNetwork = `ip rule; ls /sys/class/net /sys/class/infiniband`
)

func TestAdapterFaultsUnderFortyReaders(t *testing.T) {
	l := rxeLab(t)
	network := l.Guest.Run(t, describeNetwork)
	l.Guest.Run(t, addAdapterPair, nearIP, farIP)
	t.Cleanup(func() {
		l.Guest.Run(t, removeAdapterPair)
		l.Guest.Until(t, `diff - <(`+describeNetwork+`) <<<"${1%$'\n'}"`, network)
	})
	fault := func(begin, mend string) func() func() {
		return func() func() {
			l.Guest.Run(t, begin)
			return func() { l.Guest.Run(t, mend) }
		}
	}

	r := &outageRig{Lab: l, server: l.Guest, ip: farIP, timeouts: shortPings}
	iser, srpPath := r.serveISCSI(t, "iSER", 3260), r.serveSRP(t)
	r.attachISCSI(t, iser, l.OpenISCSI(t), lab.ISER)
	r.attachSRP(t, srpPath, "rxe_near")
	r.startReaders(t)

	r.survive(t, outage{
		name: "dropping the traffic",
		begin: fault(`for end in near far; do tc qdisc add dev $end root netem loss 100%; done`,
			`for end in near far; do tc qdisc delete dev $end root; done`),
		// The adapter gives up on a reply at about the time that the daemon would on a ping.
		cause: "the peer stopped answering: it or the link is down|" + silentInitiator,
	})
	r.survive(t, outage{
		name:  "deleting the device",
		begin: fault("rdma link delete rxe_far", "rdma link add rxe_far type rxe netdev far"),
		cause: "the RDMA device was removed",
	})
	r.finishReaders(t)
	for _, p := range r.paths {
		t.Logf("%s: the daemon logged\n%s", p.name, p.daemon.Output())
	}
}
