//go:build rdmacore

package rdmacore

import (
	"os"
	"testing"
)

func TestNearVectors(t *testing.T) {
	for _, c := range []struct {
		mask          string
		vectors, want int
	}{
		{"00000000,ffff0000,0000ffff\n", 63, 32},
		{"ff\n", 4, 4},
		{"", 8, 8},
		{"0\n", 0, 1},
	} {
		dir := t.TempDir()
		if c.mask != "" {
			must(t, os.Mkdir(dir+"/device", 0o700))
			must(t, os.WriteFile(dir+"/device/local_cpus", []byte(c.mask), 0o600))
		}
		if got := nearVectors(dir, c.vectors); got != c.want {
			t.Errorf("%d vectors and the CPUs %q: got %d, want %d", c.vectors, c.mask, got, c.want)
		}
	}
}

func TestOnlyKnownDriversSendInvalidations(t *testing.T) {
	const broadcom = 0x14e4
	if describeDriver(broadcom, false, true).sendsInvalidate || describeDriver(vendorMellanox, false, false).sendsInvalidate {
		t.Error("a device that may refuse Send with Invalidate would be given it")
	}
}
