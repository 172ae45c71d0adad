package lab_test

import (
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"testing"
	"time"

	"rdmastor/internal/testkit/srpclient"
	"rdmastor/lab"
	"rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

const silentInitiator = "nothing has come from the initiator for "

func TestCablePullUnderFortyReaders(t *testing.T) {
	lab.Install(t, "tshark", "zstd")
	t.Run("short time-outs", func(t *testing.T) { checkCablePull(t, shortPings) })
	if lab.Full() {
		t.Run("default time-outs", func(t *testing.T) { checkCablePull(t, defaultPings) })
	}
}

func checkCablePull(t *testing.T, timeouts pingTimeouts) {
	t.Helper()
	l := siwLab(t)
	r := &outageRig{Lab: l, server: l.Host, ip: lab.HostIP, timeouts: timeouts}
	iser, tcp, srpPath := r.serveISCSI(t, "iSER", 3260), r.serveISCSI(t, "TCP", 3261), r.serveSRP(t)
	iscsiadm := l.Build(t, "rdmastor/iscsiadm")
	for _, p := range r.paths {
		p.daemon.Trace(t, "on")
	}
	initiator := l.OpenISCSI(t)
	r.attachISCSI(t, iser, initiator, lab.ISER)
	r.attachISCSI(t, tcp, initiator, lab.TCP)
	r.attachSRP(t, srpPath, "")
	r.startReaders(t)

	r.survive(t, outage{
		name:  "pulling the cable",
		begin: func() func() { return l.PullCable(t) },
		cause: silentInitiator + timeouts.silence.String(),
		meanwhile: func() {
			began := time.Now()
			for p, transport := range map[*readPath]lab.Transport{iser: lab.ISER, tcp: lab.TCP} {
				read := l.Host.Run(t, `"$1" -m io --initiator-name "$2" -o read "$3"`, iscsiadm, ioInitiator, p.target.URL(transport))
				checkSame(t, "what another initiator read over "+p.name, []byte(read), p.content)
			}
			checkSame(t, "what another initiator read over SRP", readOverSRP(t, l, srpPath.line, len(srpPath.content)), srpPath.content)
			t.Logf("three other initiators logged in and read their disks in %.1f s", time.Since(began).Seconds())
		},
	})
	r.finishReaders(t)

	t.Run("iSER trace", func(t *testing.T) { checkISCSITraces(t, l, iser.daemon, "iSER read buffer: key 0x") })
	t.Run("TCP trace", func(t *testing.T) { checkISCSITraces(t, l, tcp.daemon, "the data segment had 4096 bytes") })
	t.Run("SRP trace", func(t *testing.T) { checkSRPTraces(t, l, srpPath.daemon) })
}

// readOverSRP logs in from the host with a line of login_info, and reads the start of LUN 0.
func readOverSRP(t *testing.T, l *lab.Lab, line string, size int) []byte {
	t.Helper()
	fields := regexp.MustCompile(`ioc_guid=(\w+),dest=([^,]+)`).FindStringSubmatch(line)
	target, err := hex.DecodeString(fields[1] + fields[1])
	if err != nil {
		t.Fatal(err)
	}
	data := make([]byte, size)
	err = l.OnHostNetwork(func() error {
		channel, err := srpclient.Dial(t.Context(), iwarp.Provider{}, verbs.Addr{IP: netip.MustParseAddrPort(fields[2])},
			srpclient.LinuxLogin(srp.PortID{15: 1}, srp.PortID(target)))
		if err != nil {
			return err
		}
		return errors.Join(readFromChannel(channel, data), channel.Close())
	})
	if err != nil {
		t.Fatalf("reading over SRP: %v", err)
	}
	return data
}

func readFromChannel(channel *srpclient.Channel, data []byte) error {
	descriptor, err := channel.Expose(data)
	if err != nil {
		return err
	}
	blocks := len(data) / 512
	command := srp.Command{
		CDB: [16]byte{byte(scsi.Read10), 7: byte(blocks >> 8), byte(blocks)},
		In:  srp.Buffer{Format: srp.FormatDirect, Length: descriptor.Len, Inline: descriptor.Append(nil)},
	}
	channel.Command(&command)
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); {
		responses, err := channel.Exchange(deadline)
		switch {
		case err != nil:
			return err
		case len(responses) == 0:
		case scsi.Status(responses[0].Status) == scsi.Good:
			return nil
		case command.Tag == 0: // a new session begins with a unit attention
			command.Tag++
			channel.Command(&command)
		default:
			return fmt.Errorf("the response is %+v", responses[0])
		}
	}
	return errors.New("no response")
}
