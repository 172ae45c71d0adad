package kernel

import (
	"strings"
	"testing"
)

func TestLock(t *testing.T) {
	dir := t.TempDir()
	first, err := Lock(dir, Port{"mlx5_0", 1})
	if err != nil {
		t.Fatal(err)
	}
	if _, err := Lock(dir, Port{"mlx5_0", 1}); err == nil || !strings.HasSuffix(err.Error(), "/srp_daemon_mlx5_0_1") {
		t.Errorf("second lock: %v", err)
	}
	first.Close()
	for _, port := range []Port{{"mlx5_0", 1}, {"mlx5_0", 2}} {
		lock, err := Lock(dir, port)
		if err != nil {
			t.Fatal(err)
		}
		defer lock.Close()
	}
}
