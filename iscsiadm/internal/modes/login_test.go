package modes

import (
	"testing"

	"rdmastor/iscsiadm/internal/sysfs"
)

func TestAFirstLoginUnderWayIsNotPresent(t *testing.T) {
	for _, c := range []struct {
		state                  string
		burst, wanted, present int
	}{{"bound", 0, 1, 0}, {"failed", 0, 1, 0}, {"failed", 512, 1, 1}, {"up", 512, 1, 1}, {"bound", 0, 2, 1}} {
		session := sysfs.Session{MaxBurstLength: c.burst, Connection: sysfs.Connection{State: c.state}}
		if got := countPresent([]sysfs.Session{session}, c.wanted); got != c.present {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}
