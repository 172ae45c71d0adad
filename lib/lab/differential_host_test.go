package lab_test

import (
	"encoding/binary"
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	"rdmastor/lab"
)

// withoutKernel hides this machine's kernel from both sides. open-iscsi wants a
// transport in sysfs even to edit a record, and would load a module to get one.
const withoutKernel = `
mount -t tmpfs tmpfs /sys/class
if [ -d /lib/modules ]; then mount -t tmpfs tmpfs /lib/modules; fi
for transport in tcp iser; do
	mkdir -p /sys/class/iscsi_transport/$transport
	echo 1 >/sys/class/iscsi_transport/$transport/handle
	echo 0x39 >/sys/class/iscsi_transport/$transport/caps
done
mkdir /sys/class/iscsi_{session,connection,host}
T=iqn.2026-01.test.lab:one U=iqn.2026-01.test.lab:two P=127.0.0.1:3260 Q=127.0.0.2:3261
`

// answerAsStockDaemon stands in for open-iscsi's iscsid, which needs the kernel.
// Its iscsiadm asks that for the initiator's name and the path of iscsid.conf.
func answerAsStockDaemon(t *testing.T, l *lab.Lab) {
	t.Helper()
	answers := map[uint32]string{8: lab.GuestInitiator, 10: "/etc/iscsi/iscsid.conf"}
	var listener net.Listener
	if err := l.OnHostNetwork(func() (err error) {
		listener, err = net.Listen("unix", "@ISCSIADM_ABSTRACT_NAMESPACE")
		return err
	}); err != nil {
		t.Fatal(err)
	}
	var server sync.WaitGroup
	t.Cleanup(func() { listener.Close(); server.Wait() })
	server.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			// The request's number, a status of 0, the text, and more padding than the client reads.
			reply := make([]byte, 16<<10)
			if _, err := io.ReadFull(conn, reply[:4]); err == nil {
				copy(reply[8:], answers[binary.NativeEndian.Uint32(reply)])
				_, _ = conn.Write(reply)
				_, _ = io.Copy(io.Discard, conn)
			}
			conn.Close()
		}
	})
}

var hostScripts = []struct{ name, script string }{
	{"arguments", `
		iscsiadm
		iscsiadm -V
		iscsiadm --version -m nonsense
		iscsiadm -m nonsense
		iscsiadm -m node -z
		iscsiadm -z -m node
		iscsiadm -z
		iscsiadm --nonsense
		iscsiadm -m node --nonsense=1
		iscsiadm -m node --log
		iscsiadm -m node --port $P
		iscsiadm -m node --login=yes
		iscsiadm -m node -T
		iscsiadm -m node --targetname
		iscsiadm -m node -D
		iscsiadm -m discoverydb -T $T
		iscsiadm -m iface -S
		iscsiadm -m node -o nonsense
		iscsiadm -m node -I ''
		iscsiadm -m node -L sometimes
		iscsiadm -m node -U onboot
		iscsiadm -m node -lu
		iscsiadm -m node -l -o show
		iscsiadm -k -1
		iscsiadm --op=new -p$P stray --target $T -mnode
		iscsiadm --mo node --ta=$T -v -secret- -n node.session.auth.password -oupdate
		iscsiadm -m node -T $T -n node.session.auth.username -n node.session.auth.username_in -v a,b -v unpaired -o update
		iscsiadm -Sm node -T $T -- -l
		iscsiadm -m node -P1
		iscsiadm -m node -P 2
		iscsiadm -m node -o apply`},
	{"nodes", `
		iscsiadm -m node
		iscsiadm -m node -T $T -p $P
		iscsiadm -m node -T $T -p $P --login
		iscsiadm -m node -T $T -p $P --op delete
		iscsiadm -m node -T $T -p $P -o update -n node.startup -v automatic
		iscsiadm -m node --loginall=automatic -W
		iscsiadm -m node -T $T -p $P -I missing -o new
		iscsiadm -m node -T $T -p $P --interface default --op new
		iscsiadm -m node -T $T -p $P
		iscsiadm -m node
		iscsiadm -m node -T $T -p $P --op update -n node.session.scan -v manual
		iscsiadm --mode node --portal $P --target $T --op update --name node.startup --value automatic
		iscsiadm -m node -T $T -p $P --op=update --name node.session.timeo.replacement_timeout --value=5
		iscsiadm -m node -T $T -p 127.0.0.1 -o update -n node.session.err_timeo.abort_timeout -v abc
		a=node.session.auth; iscsiadm -m node -T $T -p $P -o update -n $a.authmethod -v CHAP -n $a.username -v u -n $a.password -v secret -n $a.username_in -v t -n $a.password_in -v other
		iscsiadm -m node --op show -p $P
		iscsiadm -m node -T $T -o show -S
		iscsiadm -m node -T $T -p $P -o update
		iscsiadm -m node -T $T -p $P -o update -n node.name -v $U
		iscsiadm -m node -T $T -p $P -o update -n node.startup -v sometimes
		iscsiadm -m node -T $T -p $P -o update -n discovery.sendtargets.auth.username -v u
		iscsiadm -m node -T $T -p $P -o update -n iface.mtu -v 9000
		iscsiadm -m node -T $T -p $P -o update -n iface.transport_name -v iser
		iscsiadm -m node -T $T -p $P -I default
		iscsiadm --mode node --portal $P --targetname $T --op new
		iscsiadm -m node -T $T -p $P -I iser -o new
		iscsiadm -m node -T $U -p $Q,2 -o new
		iscsiadm -m node -T $U -p $Q,2 -I iser -o new
		iscsiadm -m node -T $U -p '[::1]:3260,3' -o new
		iscsiadm --mode node
		iscsiadm -m node -P 1
		iscsiadm -m node -T $U -I iser
		iscsiadm -m node -T $U -p 127.0.0.2
		iscsiadm -m node -T $U -p '[0::1]' -o update -n node.startup -v onboot
		iscsiadm -m node -L automatic
		iscsiadm -m node -T $T -p $P --logout
		iscsiadm -m node -U all
		iscsiadm -m node -T $T -p 127.0.0.1 -R
		iscsiadm --mode node --rescan -T $T
		iscsiadm -m node -T $T -s
		iscsiadm -m node -T $U -p $Q -I iser -o delete
		iscsiadm -m node -T $T -o delete
		iscsiadm -m node -o delete`},
	{"sessions", `
		iscsiadm -m session
		iscsiadm -m session -P 3
		iscsiadm --mode session --rescan
		iscsiadm -m session -u
		iscsiadm --mode session -r 7 -R
		iscsiadm -m session -r 7 -u
		iscsiadm -m session -r 7 -o show
		iscsiadm -m session -o new`},
	{"ifaces", `
		iscsiadm --mode iface
		iscsiadm -m iface -o show
		iscsiadm -m iface -I default
		iscsiadm -m iface -I iser -o show
		iscsiadm -m iface -I missing
		iscsiadm -m iface -I missing -o delete
		iscsiadm -m iface -I missing -o update -n iface.mtu -v 1
		iscsiadm -m iface -I default -o delete
		iscsiadm -m iface -I iser -o new
		iscsiadm -m iface -I iser -o update -n iface.mtu -v 1
		iscsiadm -m iface -o new
		iscsiadm -m iface -o delete
		iscsiadm -m iface -P 1
		iscsiadm -m iface -P 2
		I=$P:volume; iscsiadm -m iface -I $I -o new
		iscsiadm -m iface -I $I -o show
		iscsiadm -m iface -I $I -o update
		iscsiadm -m iface -I default | while read -r key _ value; do [[ $key != iface.* || $key = *.iscsi_ifacename || $value = '<empty>' ]] || iscsiadm -m iface -I $I -o update -n $key -v $value; done
		iscsiadm -m node -T $T -p $P,1 -I $I -o new
		iscsiadm --mode iface --interface $I --op update --name iface.initiatorname --value $U
		iscsiadm -m iface -I $I -n iface.net_ifacename -v lo --op=update
		iscsiadm -m iface -I $I -o update -n iface.hwaddress -v 02:00:00:00:00:01
		iscsiadm -m iface -I $I -o update -n iface.iscsi_ifacename -v other
		iscsiadm -m iface -I $I -o update -n iface.nonsense -v 1
		iscsiadm -m iface -I rdma --op=new -n iface.transport_name -v iser
		iscsiadm -m iface
		iscsiadm -m iface -P 1
		iscsiadm -m node -I $I
		iscsiadm -m iface -I $I --op=delete`},
	{"discovery", `
		iscsiadm -m discovery
		iscsiadm -m discoverydb -o show -P 1
		iscsiadm -m discovery -t st
		iscsiadm -m discovery -p $P
		iscsiadm -m discoverydb -p $P
		iscsiadm -m discoverydb -o delete
		iscsiadm --mode discovery --type sendtargets --portal $P --op nonpersistent --interface default
		iscsiadm -m discovery -t sendtargets -p 127.0.0.1
		iscsiadm -m node -T $T -o update -n node.startup -v automatic
		iscsiadm -m discovery -t st -p $P -o new -P 1
		iscsiadm -m discovery -t sendtargets -I default -p $P
		iscsiadm -m discovery -t st -I missing -p $P
		iscsiadm -m discovery -p $P
		iscsiadm -m discovery -p $P -o update
		iscsiadm -m discovery -p $P -D
		iscsiadm -m node -T $U -p $Q,1 -o new
		iscsiadm -m discoverydb -o show -P 1
		iscsiadm -m discovery -p $P -o delete
		db() { iscsiadm -m discoverydb -t sendtargets -I default -p $P "$@"; }; a=discovery.sendtargets.auth
		db --op update -n $a.authmethod -v CHAP
		db -o delete
		db --op new
		db --op update -n $a.authmethod -v None -n $a.username -v u -n $a.password -v secret
		db -o update -n discovery.sendtargets.port -v 1
		db -o update
		db
		db -o show -S
		db --op new
		db --discover
		iscsiadm -m discoverydb -t st -p $Q -D
		iscsiadm -m discoverydb
		iscsiadm -m node -P 1
		db -o delete
		iscsiadm -m iface -I own -o new -n iface.initiatorname -v $U
		iscsiadm -m discoverydb -t st -p $P -D
		iscsiadm -m discoverydb -t st -p $P -I default -I own -D -P 1
		iscsiadm -m discoverydb -t st -p $P -I default -D -o delete
		echo 'discovery.sendtargets.reopen_max = 1' >/etc/iscsi/iscsid.conf
		iscsiadm -m discovery -t st -p 127.0.0.1:3262`},
}

func TestIscsiadmMatchesStockWithoutKernel(t *testing.T) {
	lab.Install(t, "open-iscsi")
	l := hostLab(t)
	l.Host.StartDaemon(t, "iserd", "ram:1M", "--listen", "127.0.0.1:3260", "--name", "iqn.2026-01.test.lab:one")
	l.Host.StartDaemon(t, "iserd", "ram:1M", "--listen", "127.0.0.2:3261", "--name", "iqn.2026-01.test.lab:two")
	for _, c := range hostScripts {
		t.Run(c.name, func(t *testing.T) { compareOnHost(t, l, c.script) })
	}
}

func TestIscsiadmDiscoversWithCHAPAsStock(t *testing.T) {
	lab.Install(t, "open-iscsi")
	l := hostLab(t)
	disk := l.TempDir(t) + "/disk"
	l.Host.Run(t, `truncate -s 1M "$1"`, disk)
	l.Host.StartTgt(t, lab.TCP, "127.0.0.1", disk)
	l.Host.Run(t, `
		tgtadm --op new --mode account --user guest --password guest-secret
		tgtadm --op bind --mode account --user guest`)
	compareOnHost(t, l, `
		db() { iscsiadm -m discoverydb -t sendtargets -I default -p $P "$@"; }; a=discovery.sendtargets.auth
		db -o new
		db -o update -n $a.authmethod -v CHAP -n $a.username -v guest -n $a.password -v guest-secret
		db --discover
		db -o update -n $a.password -v wrong-secret
		db --discover 2>&1 | tail -n 1
		db -o new
		iscsiadm -m discovery -t st -p $P 2>&1 | tail -n 1`)
}

func compareOnHost(t *testing.T, l *lab.Lab, script string, preludes ...string) {
	t.Helper()
	compareWithStock(t, l, l.Host, differential{script: script, prelude: withoutKernel + strings.Join(preludes, "\n"), prepare: func(t *testing.T, side string) {
		t.Helper()
		if side == "stock" {
			answerAsStockDaemon(t, l)
		}
	}})
}
