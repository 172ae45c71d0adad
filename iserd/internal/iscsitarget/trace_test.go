package iscsitarget_test

import (
	"bytes"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/net/rdma"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/trace"
	"rdmastor/internal/testkit/tracetest"
	"rdmastor/pdu/iscsi"
)

func tracing(t *testing.T, dir string) func(*session.Host) {
	return func(host *session.Host) {
		host.Tracer = trace.Start("iserd", dir, host.Log)
		t.Cleanup(host.Tracer.Close)
	}
}

func TestATraceHasNoDataAndNoCHAPValues(t *testing.T) {
	for _, scheme := range []string{"iscsi", "iser"} {
		dir := t.TempDir()
		secrets := chap.Config{Initiator: chap.Credential{Name: "PRIVATE", Secret: "the host's secret"}}
		r := newRigOn(t, tracing(t, dir), func(c *config.Config) {
			c.Targets[0].TPGs[0].DemoAuth = config.Auth{Required: true, CHAP: secrets}
		})
		must(t, r.Host.Tracer.Switch(t.Context(), true))
		url, err := initiator.ParseURL(fmt.Sprintf("%s://%v/%s/%d", scheme, r.Addr, targetName, ramLUN))
		must(t, err)
		session, err := initiator.Dial(url, initiator.Options{InitiatorName: hostName, CHAP: secrets, RDMA: rdma.IWARP})
		must(t, err)
		disk, err := session.OpenDisk(ramLUN)
		must(t, err)
		var command initiator.Command
		for _, size := range []int{512, 1 << 20} {
			data := bytes.Repeat([]byte("PRIVATE."), size/8)
			disk.PrepareWrite(&command, data, 0)
			must(t, disk.Do(&command))
			disk.PrepareRead(&command, data, 0)
			must(t, disk.Do(&command))
		}
		session.Close()
		must(t, r.Host.Tracer.Switch(t.Context(), false))

		content, comments := tracetest.Read(t, filepath.Join(dir, trace.FileName))
		for text, want := range map[string]bool{"PRIVATE": false, "CHAP_C=0": false, "CHAP_R=0": false, "CHAP_R=(left out)": true, hostName: true} {
			if bytes.Contains(content, []byte(text)) != want {
				t.Errorf("%s: that the trace has %q is not %t", scheme, text, want)
			}
		}
		if !strings.Contains(comments, "the data segment had 512 bytes") || strings.Contains(comments, "iSER read buffer") != (scheme == "iser") {
			t.Errorf("%s: the comments are\n%s", scheme, comments)
		}
	}
}

func TestTheLastPDUsOfADropAreKept(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		dir := t.TempDir()
		r := newRigOn(t, tracing(t, dir))
		p := r.connect(via).login()
		p.send(&iscsi.R2T{TaskTag: 0x6261_6421}, nil)
		var files []string
		r.Eventually("a file", func() bool {
			files, _ = filepath.Glob(dir + "/drop-*")
			return len(files) == 1
		})
		if content, comments := tracetest.Read(t, files[0]); !bytes.Contains(content, []byte("bad!")) || !strings.Contains(comments, "not allowed") {
			t.Errorf("the PDU or the cause is missing:\n%s", comments)
		}
	})
}
