package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"rdmastor/internal/testkit/daemontest"
	"rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
)

func TestALimitedLUNLeavesTheCreditsToOthers(t *testing.T) {
	const config = `{"storage_objects":[
		{"plugin":"ramdisk","name":"slow","size":1048576,"attributes":{"max_bytes_per_sec":1}},
		{"plugin":"ramdisk","name":"fast","size":1048576}],
	"targets":[{"fabric":"srpt","wwn":"ib.fe800000000000000002c90300000001","tpgs":[{
		"luns":[{"index":0,"storage_object":"/backstores/ramdisk/slow"},{"index":1,"storage_object":"/backstores/ramdisk/fast"}],
		"node_acls":[{"node_wwn":"ib.00000000000000000002c903000000a1","mapped_luns":[{"index":0,"tpg_lun":0},{"index":1,"tpg_lun":1}]}]}]}]}`
	dir := t.TempDir()
	daemontest.Must(t, os.WriteFile(dir+"/config.json", []byte(config), 0o600))
	p := daemontest.Start(t, dir, exec.Command("srptd", "--config", dir+"/config.json", promisedGUID))
	channel, err := loginAs(t, p, 0xa1)
	daemontest.Must(t, err)
	read := func(lun int) {
		if status := hostOn(t, channel)(lun, daemontest.BlockCDB(scsi.Read16, 0, 512), make([]byte, 512), false); status != scsi.Good {
			t.Fatalf("LUN %d answered %v", lun, status)
		}
	}
	read(0)

	window, deadline := int(channel.Login.Credits), time.Now().Add(patience)
	exchange := func() (answered int) {
		responses, err := channel.Exchange(deadline)
		if daemontest.Must(t, err); time.Now().After(deadline) {
			t.Fatal("nothing more came")
		}
		for _, response := range responses {
			if scsi.Status(response.Status) != scsi.Good {
				t.Fatalf("a throttled command got %v", scsi.Status(response.Status))
			}
		}
		return len(responses)
	}
	for i := range 2 * window {
		channel.Command(&srp.Command{Tag: uint64(1 + i), CDB: daemontest.BlockCDB(scsi.SynchronizeCache16, 0, 0)})
		for channel.Credits == 0 {
			if exchange() > 0 {
				t.Fatal("a command got past the limit")
			}
		}
	}
	read(1)
	p.Eventually("top to show the commands that wait", func() bool {
		return strings.Contains(daemontest.Output(t, "srptd", "top", "--count", "1", "--state-dir", p.StateDir), "\t256\t256\t")
	})

	daemontest.Must(t, os.WriteFile(dir+"/config.json", []byte(strings.Replace(config, `sec":1`, `sec":0`, 1)), 0o600))
	daemontest.Output(t, "srptd", "reload", "--state-dir", p.StateDir)
	deadline = time.Now().Add(patience)
	for left := 2 * window; left > 0; {
		left -= exchange()
	}
	if channel.Credits != window {
		t.Errorf("the initiator ends with %d credits of %d", channel.Credits, window)
	}
}
