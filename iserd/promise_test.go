package main

import (
	"errors"
	"os/exec"
	"strings"
	"testing"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/net/rdma"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/promise"
	"rdmastor/pdu/scsi"
)

func TestPromisedFlags(t *testing.T) {
	promise.Check(t, "flags", promise.Flags("iserd", &commandLine{}))
}

// A key that is left out when empty counts only if this test makes it appear.
func TestPromisedOutput(t *testing.T) {
	const config = "testdata/every_key.json"
	p := daemontest.Start(t, t.TempDir(), exec.Command("iserd", "--config", config))
	session, err := loginAs(t, p, "iscsi", "a", 1)
	daemontest.Must(t, err)
	daemontest.Must(t, session.Do(flush()))
	if _, err := loginAs(t, p, "iscsi", "stranger", 1); err == nil {
		t.Fatal("a stranger logged in")
	}
	p.Eventually("the session and the refusal to show", func() bool {
		return strings.Contains(p.State("metrics.prom"), "host_disk_latency_seconds_count") && strings.Contains(p.State("metrics.prom"), "store_disk_latency_seconds_count") &&
			p.Metric("sessions") == 1 && p.State("sessions/1/stat") != "" && p.State("last_errors") != ""
	})
	promise.Check(t, "state", p.StateNames())
	promise.Check(t, "metrics", p.MetricNames())
	keys := func(command string, args ...string) []string {
		return promise.Keys(t, command, daemontest.Output(t, "iserd", append([]string{command, "--json"}, args...)...))
	}
	promise.Check(t, "json", keys("status", "--state-dir", p.StateDir), keys("top", "--count", "1", "--state-dir", p.StateDir),
		promise.Keys(t, "check", daemontest.OutputWithStatus(t, 1, "iserd", "check", "--json", "--config", config)), keys("check", "ram:1M", "--allow", "127.0.0.0/8"))
}

func TestPromisedReservationsOpen(t *testing.T) {
	daemontest.OpenSavedReservations(t, "iserd", nil, func(t *testing.T, p *daemontest.Process) []daemontest.Host {
		host := func(scheme, name string, isid byte) daemontest.Host {
			session, err := loginAs(t, p, scheme, name, isid)
			daemontest.Must(t, err)
			return func(lun int, cdb [16]byte, data []byte, write bool) scsi.Status {
				err := session.Do(&initiator.Command{LUN: uint16(lun), CDB: cdb, Data: data, Write: write, AllowShort: !write})
				if failed, ok := errors.AsType[*initiator.StatusError](err); ok {
					return failed.Status
				}
				daemontest.Must(t, err)
				return scsi.Good
			}
		}
		// The last has the holder's name, but another ISID.
		return []daemontest.Host{host("iscsi", "a", 1), host("iser", "b", 2), host("iscsi", "c", 2), host("iscsi", "b", 3)}
	})
}

// loginAs opens a session that lasts as long as the test.
func loginAs(t *testing.T, p *daemontest.Process, scheme, name string, isid byte) (*initiator.Session, error) {
	url, err := initiator.ParseURL(scheme + "://" + p.Addr.String() + "/iqn.2026-01.example:t/0")
	daemontest.Must(t, err)
	session, err := initiator.Dial(url, initiator.Options{
		InitiatorName: "iqn.2026-01.example:" + name, ISID: [6]byte{0, 0x02, 0x3d, 0, 0, isid}, Timeout: patience, RDMA: rdma.IWARP,
	})
	if err == nil {
		t.Cleanup(session.Close)
	}
	return session, err
}
