package lab_test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"rdmastor/lab"
)

// The payload is iSER, which Wireshark would try to read as one of these.
const tshark = `tshark -n -r "$1" -o tcp.reassemble_out_of_order:TRUE \
	--disable-protocol iscsi --disable-protocol rpcordma --disable-protocol smb_direct `

// capture records port 3260 on an interface of the host while run runs.
func capture(t *testing.T, l *lab.Lab, device string, run func(t *testing.T)) (file string) {
	t.Helper()
	file = l.Host.TempDir(t) + "/capture.pcap"
	// A file would need tcpdump's own user, and AppArmor's leave, to write it.
	tcpdump := l.Host.Start(t, `exec tcpdump -i "$1" --immediate-mode -U -B 262144 -w - port 3260 >"$2"`, device, file)
	tcpdump.WaitOutput(t, "listening on")
	if !t.Run("traffic", run) {
		t.FailNow()
	}
	// Packets are written in order, so this one shows that the rest are in.
	const marker = "end of the capture"
	l.Host.Run(t, `echo "$2" >"/dev/udp/$1/3260"`, map[string]string{"lo": "127.0.0.1", "data": lab.GuestIP}[device], marker)
	tcpdump.Until(t, `grep -qF "$2" "$1"`, file, marker)
	tcpdump.Signal(syscall.SIGINT)
	tcpdump.Wait(t)
	if !strings.Contains(tcpdump.Output(), "\n0 packets dropped") {
		t.Fatalf("the capture is incomplete:\n%s", tcpdump.Output())
	}
	return file
}

// checkFrames wants no fault among the frames that match the filter ours, and
// a frame for each of the filters in kinds.
func checkFrames(t *testing.T, l *lab.Lab, file, ours string, crc bool, kinds ...string) {
	t.Helper()
	matching := func(filter string, flags ...string) string {
		return l.Host.Run(t, tshark+`-Y "$2" "${@:3}"`, append([]string{file, fmt.Sprintf("(%s) && (%s)", ours, filter)}, flags...)...)
	}
	for _, kind := range kinds {
		if matching(kind) == "" {
			t.Errorf("no frame of ours has %s", kind)
		}
	}
	if bad := matching("_ws.malformed || _ws.expert.severity == error || iwarp_rdma.opcode == 7"); bad != "" {
		t.Errorf("malformed frames or Terminates:\n%s", bad)
	}
	details := matching("iwarp_mpa.fpdu", "-O", "iwarp_mpa")
	if good, bad := strings.Count(details, "Good CRC32"), strings.Count(details, "Bad CRC32"); bad > 0 || crc != (good > 0) {
		t.Errorf("%d good and %d bad CRCs, with CRC set to %t", good, bad, crc)
	}
}

const (
	mpaRequest   = "iwarp_mpa.req"
	mpaReply     = "iwarp_mpa.rep"
	rdmaWrite    = "iwarp_rdma.opcode == 0"
	readRequest  = "iwarp_rdma.opcode == 1"
	readResponse = "iwarp_rdma.opcode == 2"
	send         = "iwarp_rdma.opcode in {3..6}"
)

func TestWiresharkDecodesIWARP(t *testing.T) {
	lab.Install(t, "tshark", "tcpdump")
	for _, crc := range []bool{false, true} {
		var flags []string
		if crc {
			flags = []string{"--crc"}
		}
		t.Run(fmt.Sprintf("iserd to Linux,crc=%t", crc), func(t *testing.T) {
			l := siwLab(t)
			route := overIWARP
			route.flags = flags
			file := capture(t, l, "data", func(t *testing.T) { checkRoute(t, route) })
			checkFrames(t, l, file, "ip.src == "+lab.HostIP, crc, mpaReply, send, rdmaWrite, readRequest)
		})
		t.Run(fmt.Sprintf("iscsiadm to iserd,crc=%t", crc), func(t *testing.T) {
			l := hostLab(t)
			content := noise(10, 5*mib)
			target, disk := serveOnLoopback(t, l, content, flags...)
			file := capture(t, l, "lo", func(t *testing.T) {
				checkUserspaceInitiator(t, l, l.Host, l.Host, target.URL(lab.ISER), "iwarp", disk, content)
			})
			checkFrames(t, l, file, "tcp", crc, mpaRequest, mpaReply, send, rdmaWrite, readRequest, readResponse)
		})
	}
}
