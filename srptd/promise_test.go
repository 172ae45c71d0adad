package main

import (
	"context"
	"os/exec"
	"strings"
	"testing"
	"time"

	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/promise"
	"rdmastor/internal/testkit/srpclient"
	"rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

const promisedGUID = "--guid=0002c90300000000"

func TestPromisedFlags(t *testing.T) {
	promise.Check(t, "flags", promise.Flags("srptd", &commandLine{}))
}

// A key that is left out when empty counts only if this test makes it appear.
func TestPromisedOutput(t *testing.T) {
	const config = "testdata/every_key.json"
	p := daemontest.Start(t, t.TempDir(), exec.Command("srptd", "--config", config, promisedGUID))
	channel, err := loginAs(t, p, 0xa1)
	daemontest.Must(t, err)
	hostOn(t, channel)(0, daemontest.BlockCDB(scsi.Read16, 0, 512), make([]byte, 512), false)
	if _, err := loginAs(t, p, 0xff); err == nil {
		t.Fatal("a stranger logged in")
	}
	p.Eventually("the session and the refusal to show", func() bool {
		return strings.Contains(p.State("metrics.prom"), "host_disk_latency_seconds_count") && strings.Contains(p.State("metrics.prom"), "store_disk_latency_seconds_count") &&
			p.Metric("sessions") == 1 && p.State("sessions/1/channels") != "" && p.State("last_errors") != ""
	})
	promise.Check(t, "state", p.StateNames())
	promise.Check(t, "metrics", p.MetricNames())
	keys := func(command string, args ...string) []string {
		return promise.Keys(t, command, daemontest.Output(t, "srptd", append([]string{command, "--json"}, args...)...))
	}
	promise.Check(t, "json", keys("status", "--state-dir", p.StateDir), keys("top", "--count", "1", "--state-dir", p.StateDir),
		promise.Keys(t, "check", daemontest.OutputWithStatus(t, 1, "srptd", "check", "--json", "--config", config)), keys("check", "ram:1M", "--allow", "127.0.0.0/8"))
}

func TestPromisedReservationsOpen(t *testing.T) {
	daemontest.OpenSavedReservations(t, "srptd", []string{promisedGUID}, func(t *testing.T, p *daemontest.Process) (hosts []daemontest.Host) {
		for _, initiator := range []byte{0xa1, 0xa2, 0xa3} {
			channel, err := loginAs(t, p, initiator)
			daemontest.Must(t, err)
			hosts = append(hosts, hostOn(t, channel))
		}
		return hosts
	})
}

// loginAs opens a channel that lasts as long as the test. The initiator's port ID ends in the given byte.
func loginAs(t *testing.T, p *daemontest.Process, initiator byte) (*srpclient.Channel, error) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	channel, err := srpclient.Dial(ctx, iwarp.Provider{}, verbs.Addr{IP: p.Addr}, srpclient.LinuxLogin(
		srp.PortID{9: 0x02, 0xc9, 0x03, 15: initiator}, srp.PortID{1: 0x02, 0xc9, 0x03, 9: 0x02, 0xc9, 0x03}))
	if err == nil {
		t.Cleanup(func() { _ = channel.Close() })
	}
	return channel, err
}

func hostOn(t *testing.T, channel *srpclient.Channel) daemontest.Host {
	return func(lun int, cdb [16]byte, data []byte, write bool) scsi.Status {
		descriptor, err := channel.Expose(data)
		daemontest.Must(t, err)
		buffer := srp.Buffer{Format: srp.FormatDirect, Length: descriptor.Len, Inline: descriptor.Append(nil)}
		command := srp.Command{LUN: uint64(lun) << 48, CDB: cdb, In: buffer}
		if write {
			command.In, command.Out = command.Out, buffer
		}
		channel.Command(&command)
		for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
			responses, err := channel.Exchange(deadline)
			daemontest.Must(t, err)
			for _, response := range responses {
				if sense, _ := scsi.ParseSense(response.Sense); sense.Key != scsi.UnitAttention {
					return scsi.Status(response.Status)
				}
				channel.Command(&command)
			}
		}
		t.Fatalf("no answer to % x", cdb)
		return 0
	}
}
