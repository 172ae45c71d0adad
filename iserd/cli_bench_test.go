package main

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"rdmastor/internal/testkit/daemontest"
)

// BenchmarkOneChangeAmong1000LUNs times whole commands, from the program's start to its exit. The goal is 0.3 s.
func BenchmarkOneChangeAmong1000LUNs(b *testing.B) {
	program, s := daemontest.Build(b), &site{dir: b.TempDir(), hosts: []string{"a"}}
	for lun := range 1000 {
		s.objects = append(s.objects, fileObject(lun, fmt.Sprint("disk", lun), fmt.Sprint(s.dir, "/disk", lun)))
		daemontest.Must(b, os.WriteFile(fmt.Sprint(s.dir, "/disk", lun), nil, 0o600))
	}
	daemontest.Must(b, os.WriteFile(s.file(), []byte(s.text()), 0o600))
	p := daemontest.Start(b, s.dir, exec.Command(program, "--config", s.file()))
	b.Setenv("TARGETCLI_HOME", s.dir)
	var seconds []float64
	for range 5 * b.N {
		for _, line := range []string{"/backstores/ramdisk create r 1M", tpgPath + "/luns create /backstores/ramdisk/r", "/backstores/ramdisk delete r"} {
			began := time.Now()
			daemontest.Output(b, program, "cli", "--state-dir", p.StateDir, line)
			seconds = append(seconds, time.Since(began).Seconds())
		}
	}
	slices.Sort(seconds)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(seconds[len(seconds)/2], "median-s")
	b.ReportMetric(seconds[len(seconds)-1], "worst-s")
}
