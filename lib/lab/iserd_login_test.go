package lab_test

// What stock open-iscsi can ask of iserd at login: CHAP, digests and IPv6.

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"rdmastor/lab"
)

const chapConfig = `{
"fabric_modules": [{"name": "iscsi", "discovery_enable_auth": true,
	"discovery_userid": "alice", "discovery_password": "alice-may-look",
	"discovery_mutual_userid": "disks", "discovery_mutual_password": "disks-may-list"}],
"storage_objects": [{"plugin": "fileio", "name": "disk", "dev": %q, "size": %d}],
"targets": [{"fabric": "iscsi", "wwn": %q, "tpgs": [{
	"portals": [{"ip_address": "0.0.0.0", "port": 3260, "iser": true}],
	"luns": [{"index": 0, "storage_object": "/backstores/fileio/disk"}],
	"node_acls": [{"node_wwn": %q, "mapped_luns": [{"index": 0, "tpg_lun": 0}],
		"chap_userid": "alice", "chap_password": "secret-of-alice",
		"chap_mutual_userid": "disks", "chap_mutual_password": "secret-of-disks"}]}]}]}`

// Where open-iscsi's records keep their secrets.
const (
	sessionAuth   = "node.session.auth."
	discoveryAuth = "discovery.sendtargets.auth."
)

// chapSettings asks for mutual CHAP unless targetSecret is empty.
func chapSettings(prefix, secret, targetSecret string) []string {
	settings := []string{prefix + "authmethod=CHAP", prefix + "username=alice", prefix + "password=" + secret}
	if targetSecret != "" {
		settings = append(settings, prefix+"username_in=disks", prefix+"password_in="+targetSecret)
	}
	return settings
}

// overhear relays TCP connections, one at a time, from the portal that it returns to target.
// finish waits for the last to end, and returns all that the target sent.
func overhear(t *testing.T, l *lab.Lab, target string) (portal string, finish func() []byte) {
	t.Helper()
	var listener net.Listener
	if err := l.OnHostNetwork(func() (err error) {
		listener, err = net.Listen("tcp", lab.HostIP+":0")
		return err
	}); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	var heard bytes.Buffer
	relay := func() error {
		for {
			near, err := listener.Accept()
			if err != nil {
				return err
			}
			if far, err := net.Dial("tcp", target); err == nil { // a failure shows in the login
				go func() { _, _ = io.Copy(far, near); far.Close() }()
				_, _ = io.Copy(near, io.TeeReader(far, &heard))
			}
			near.Close()
		}
	}
	var relaying sync.WaitGroup
	relaying.Go(func() { _ = l.OnHostNetwork(relay) }) // it ends when the listener closes
	return listener.Addr().String(), func() []byte {
		listener.Close()
		relaying.Wait()
		return heard.Bytes()
	}
}

// A login over TCP may take several connections: if an answer comes before the kernel has let
// go of the request, it refuses the next ("Login/Text in progress"), and iscsid starts again.
func TestOpenISCSIWithCHAP(t *testing.T) {
	r := overIWARP.prepare(t)
	content := noise(12, 64*kib)
	disk, config := r.file(t, "disk", content), r.dir+"/saveconfig.json"
	r.Host.WriteFile(t, config, fmt.Appendf(nil, chapConfig, disk.Dev, disk.Size, targetName, lab.GuestInitiator))
	iserd := r.Host.StartDaemon(t, "iserd", "--config", config)
	initiator := r.OpenISCSI(t)
	mutual := chapSettings(sessionAuth, "secret-of-alice", "secret-of-disks")

	// The numbers are IANA's.
	for name, number := range map[string]string{"MD5": "5", "SHA1": "6", "SHA256": "7", "SHA3-256": "8"} {
		t.Run("mutual "+name, func(t *testing.T) {
			portal, finish := overhear(t, r.Lab, r.target.Portal)
			result := initiator.TryLogin(t, lab.TCP, lab.Target{Portal: portal, Name: targetName},
				slices.Concat(mutual, []string{sessionAuth + "chap_algs=" + name, "node.session.scan=manual"})...)
			if result.Status != 0 {
				t.Fatal(result)
			}
			initiator.Guest.Run(t, "iscsiadm -m node -u")
			if text := finish(); !bytes.Contains(text, []byte("CHAP_A="+number+"\x00")) || !bytes.Contains(text, []byte("CHAP_R=")) {
				t.Errorf("want CHAP_A=%s and a response from the target, have %q", number, text)
			}
		})
	}
	for transport, settings := range map[lab.Transport][]string{lab.TCP: chapSettings(sessionAuth, "secret-of-alice", ""), lab.ISER: mutual} {
		t.Run("data over "+string(transport), func(t *testing.T) {
			session := initiator.Login(t, transport, r.target, settings...)
			checkSame(t, "the disk", r.Guest.ReadFile(t, session.Disk(t, 0)), content)
		})
	}

	const authenticationFailed = 24 // iscsiadm's exit status
	for _, c := range []struct {
		name      string
		transport lab.Transport
		settings  []string
		cause     string // as iserd reports it
	}{
		{"no secret", lab.TCP, nil, "CHAP is required"},
		{"wrong secret", lab.TCP, chapSettings(sessionAuth, "secret-guessed", ""), `password for "alice"`},
		{"wrong secret over iser", lab.ISER, chapSettings(sessionAuth, "secret-guessed", "secret-of-disks"), `password for "alice"`},
	} {
		t.Run(c.name, func(t *testing.T) {
			if result := initiator.TryLogin(t, c.transport, r.target, c.settings...); result.Status != authenticationFailed {
				t.Errorf("want a failed authentication, have %v", result)
			}
			iserd.Until(t, `tail -1 "$1/last_errors" | grep -F "$2"`, iserd.StateDir, c.cause)
		})
	}
	t.Run("wrong secret of the target", func(t *testing.T) {
		if initiator.TryLogin(t, lab.TCP, r.target, chapSettings(sessionAuth, "secret-of-alice", "secret-guessed")...).Status == 0 {
			t.Fatal("the login succeeded")
		}
		initiator.Daemon.WaitOutput(t, "incorrect CHAP response from target")
	})

	t.Run("discovery", func(t *testing.T) {
		discover := func(iface string, settings ...string) lab.Result {
			return initiator.Guest.Try(t, `
				record=(iscsiadm -m discoverydb -t sendtargets -p "$1")
				rm -rf /etc/iscsi/{nodes,send_targets}
				"${record[@]}" -o new
				pairs=()
				for setting in "${@:3}"; do pairs+=(-n "${setting%%=*}" -v "${setting#*=}"); done
				(($# == 2)) || "${record[@]}" -o update "${pairs[@]}"
				"${record[@]}" --discover -I "$2"`, append([]string{r.target.Portal, iface}, settings...)...)
		}
		for _, iface := range []string{"default", "iser"} {
			if result := discover(iface, chapSettings(discoveryAuth, "alice-may-look", "disks-may-list")...); result.Status != 0 || !strings.Contains(result.Stdout, targetName) {
				t.Errorf("with the secrets, over %s: %v", iface, result)
			}
		}
		for _, settings := range [][]string{nil, chapSettings(discoveryAuth, "secret-of-alice", "")} {
			if result := discover("default", settings...); result.Status != authenticationFailed || strings.Contains(result.Stdout, targetName) {
				t.Errorf("with %q: %v", settings, result)
			}
		}
	})
}

func TestOpenISCSIWithDigests(t *testing.T) {
	for _, c := range []struct{ header, data string }{{"CRC32C", "CRC32C"}, {"CRC32C", "None"}, {"None", "CRC32C"}} {
		t.Run("header="+c.header+",data="+c.data, func(t *testing.T) {
			if c.header != c.data && !lab.Full() {
				t.Skip("one digest alone is in the long matrix")
			}
			route := overTCP
			route.realSegments = lab.Full() // slow
			guest := route.lab(t).Guest
			guest.Run(t, "modprobe crc32c_generic")
			session := checkRoute(t, route, "node.conn[0].iscsi.HeaderDigest="+c.header, "node.conn[0].iscsi.DataDigest="+c.data)
			flag := map[string]string{"None": "0", "CRC32C": "1"}
			got := strings.Fields(guest.Run(t, `cat "$1"/device/connection*/iscsi_connection/*/{header,data}_digest`, session.Sysfs()))
			if want := []string{flag[c.header], flag[c.data]}; !slices.Equal(got, want) {
				t.Errorf("the kernel's header_digest and data_digest are %q, want %q", got, want)
			}
		})
	}
}

func TestOpenISCSIOverIPv6(t *testing.T) {
	r := overIWARP.prepare(t)
	address := func(verb string) {
		r.Host.Run(t, `ip addr "$1" 2001:db8::1/64 dev data nodad`, verb)
		r.Guest.Run(t, `ip addr "$1" 2001:db8::2/64 dev eth0 nodad`, verb)
	}
	address("add")
	t.Cleanup(func() { address("del") })
	content := noise(13, mib)
	r.target.Portal = "[2001:db8::1]:3260"
	iserd := r.Host.StartDaemon(t, "iserd", "--listen", "[::]:3260", "--name", targetName, "--allow", "2001:db8::/64", r.file(t, "disk", content).Dev)
	initiator := r.OpenISCSI(t)
	for _, route := range []route{overTCP, overIWARP} {
		t.Run(route.name, func(t *testing.T) {
			r.route = route
			if found := initiator.Discover(t, r.transport, r.target.Portal); !slices.Equal(found, []lab.Target{r.target}) {
				t.Fatalf("discovered %v, want %v", found, r.target)
			}
			iserd.Until(t, `[[ -z $(ls "$1/sessions") ]]`, iserd.StateDir)
			checkSame(t, "the disk", r.Guest.ReadFile(t, r.login(t, iserd, initiator).Disk(t, 0)), content)
		})
	}
}
