package kernel

import (
	"os"
	"path/filepath"
	"sync"
	"testing"

	"rdmastor/internal/sys/sysfs"
)

// Two login lines can match one host, and each line has its own goroutine.
func TestConcurrentSetTimeoutsKeepsOtherTimeouts(t *testing.T) {
	root, host := Sysfs(t.TempDir()), Host{Name: "host1"}
	directory := root.remotePort(host)
	if err := os.MkdirAll(directory, 0o755); err != nil {
		t.Fatal(err)
	}
	for name, value := range map[string]string{"reconnect_delay": "10", "fast_io_fail_tmo": "15", "dev_loss_tmo": "600"} {
		if err := os.WriteFile(filepath.Join(directory, name), []byte(value), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	var group sync.WaitGroup
	for _, delay := range []Timeout{"5", "6", "7", "8"} {
		group.Go(func() {
			for range 50 {
				if err := root.SetTimeouts(host, Timeouts{ReconnectDelay: delay}); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	group.Wait()
	for name, expected := range map[string]string{"fast_io_fail_tmo": "15", "dev_loss_tmo": "600"} {
		if actual := sysfs.Read(directory, name); actual != expected {
			t.Errorf("%s is %q, expected %q", name, actual, expected)
		}
	}
}
