package main

import (
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"rdmastor/internal/testkit/daemontest"
	"rdmastor/pdu/scsi"
)

func TestStaleHostIsBlockedFromEmptiedRAMDisk(t *testing.T) {
	directory := t.TempDir()
	var (
		p    *daemontest.Process
		host daemontest.Host
	)
	start := func() {
		p = daemontest.Start(t, directory, exec.Command("srptd", "ram:1M", "ram:1M", promisedGUID))
		channel, err := loginAs(t, p, 0xa1)
		daemontest.Must(t, err)
		host = hostOn(t, channel)
	}
	expectWrite := func(lun int, expected scsi.Status) {
		t.Helper()
		if status := host(lun, daemontest.BlockCDB(scsi.Write16, 0, 512), make([]byte, 512), true); status != expected {
			t.Fatalf("a write to LUN %d returned %v, expected %v", lun, status, expected)
		}
	}
	start()
	expectWrite(0, scsi.Good)
	expectWrite(1, scsi.Good)
	p.End(syscall.SIGTERM)

	start()
	expectWrite(0, scsi.CheckCondition)
	p.Eventually("status to show the host", func() bool {
		return strings.Contains(daemontest.Output(t, "srptd", "status", "--state-dir", p.StateDir), "\nblocked\t1\tib.")
	})
	for _, cdb := range daemontest.KernelScan {
		host(0, cdb, make([]byte, 96), false)
	}
	expectWrite(0, scsi.Good)
	expectWrite(1, scsi.CheckCondition)
	daemontest.Output(t, "srptd", "unblock", "disk1", "--state-dir", p.StateDir)
	expectWrite(1, scsi.Good)
}
