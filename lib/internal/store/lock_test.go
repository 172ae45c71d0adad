package store

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

const holderWWID, holderPath = "STORE_TEST_WWID", "STORE_TEST_PATH"

// TestMain doubles as the other daemon: it holds a store until its input ends.
func TestMain(m *testing.M) {
	if os.Getenv(holderWWID) == "" {
		os.Exit(m.Run())
	}
	s, _, err := Open(&Spec{
		Kind: File, Path: os.Getenv(holderPath), WWID: os.Getenv(holderWWID),
	})
	fmt.Println(err)
	if err == nil {
		_, _ = io.Copy(io.Discard, os.Stdin)
		_ = s.Close()
	}
}

func TestOneProcessPerObject(t *testing.T) {
	held := named(Spec{Kind: File, Path: scratchFile(t, "disk", make([]byte, 512))})
	holder := exec.Command(os.Args[0])
	holder.Env = append(os.Environ(), holderWWID+"="+held.WWID, holderPath+"="+held.Path)
	input, err := holder.StdinPipe()
	must(t, err)
	defer input.Close()
	output, err := holder.StdoutPipe()
	must(t, err)
	must(t, holder.Start())
	if line, _ := bufio.NewReader(output).ReadString('\n'); line != "<nil>\n" {
		t.Fatalf("the holder says %q", line)
	}

	unborn := filepath.Join(t.TempDir(), "disk")
	sameWWID := &Spec{Kind: File, Path: unborn, Size: 512, WWID: held.WWID}
	for _, spec := range []*Spec{sameWWID, named(*held)} {
		_, _, err := Open(spec)
		if !errors.Is(err, ErrInUse) {
			t.Fatalf("Open returned %v", err)
		}
		// On btrfs and overlayfs, /proc/locks numbers the device differently from stat.
		if spec == sameWWID || onPlainFilesystem(t, spec.Path) {
			wantError(t, err, fmt.Sprintf("process %d (", holder.Process.Pid))
		}
		_, err = Check(spec)
		must(t, err)
	}
	if _, err := os.Stat(unborn); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("a refused store left a file: %v", err)
	}

	must(t, holder.Process.Kill())
	wantError(t, holder.Wait(), "killed")
	open(t, held)
}

func onPlainFilesystem(t *testing.T, path string) bool {
	var stat unix.Statfs_t
	must(t, unix.Statfs(path, &stat))
	return stat.Type == unix.EXT4_SUPER_MAGIC || stat.Type == unix.TMPFS_MAGIC || stat.Type == unix.XFS_SUPER_MAGIC
}

func TestWWIDIsFreedByCloseAndByFailure(t *testing.T) {
	spec := named(Spec{Kind: RAM, Size: 1})
	wantRefusal(t, spec, "less than one block")
	spec.Size = 512
	s, _ := open(t, spec)
	if _, _, err := Open(spec); !errors.Is(err, ErrInUse) {
		t.Fatalf("a second Open returned %v", err)
	}
	must(t, s.Close())
	open(t, spec)
}
