package lab

import (
	"crypto/rand"
	_ "embed"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const cacheDir = "/var/cache/rdmastor-lab"

var (
	//go:embed scripts/install.sh
	installScript string
	//go:embed scripts/kernel.sh
	kernelScript string
	//go:embed scripts/debian11.sh
	debian11Script string
	//go:embed scripts/open-iscsi.sh
	oldISCSIAdmScript string
)

// The Debian packages that every lab needs, and those that a guest adds.
const (
	hostPackages  = "iproute2 tgt gcc libc6-dev librbd-dev"
	guestPackages = "qemu-system-x86 busybox-static kmod cpio xz-utils make gcc libc6-dev libelf1 " +
		"libibverbs-dev librdmacm-dev ibverbs-providers ibverbs-utils rdmacm-utils " +
		"udev libvirt-daemon libvirt-clients open-iscsi fio sg3-utils e2fsprogs infiniband-diags " +
		"libiscsi-bin qemu-utils qemu-block-extra multipath-tools targetcli-fb python3-rtslib-fb dbus-daemon jq iperf3 curl tcpdump"
)

// Unavailable skips the test because this machine lacks something. With
// CI=true it fails instead, so that a green run has tested everything.
func Unavailable(t testing.TB, reason string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf("cannot skip with CI=true: %s", reason)
	}
	t.Skip(reason)
}

// Full reports whether the long matrices were asked for (make test-full).
func Full() bool { return os.Getenv("RDMASTOR_TEST_FULL") != "" }

// Install installs those of the Debian packages that are missing, and names
// them on stderr. A guest caches directories, so programs meant for one belong
// in guestPackages, which are installed before it boots.
func Install(t testing.TB, packages ...string) {
	t.Helper()
	if os.Geteuid() != 0 {
		Unavailable(t, "needs root, to create namespaces and install peers")
	}
	if _, err := exec.LookPath("apt-get"); err != nil {
		Unavailable(t, "needs Debian, for the packages "+strings.Join(packages, " "))
	}
	defer lockCache(t).Close()
	var missing []string
	for _, name := range packages {
		// An unknown package makes dpkg-query fail, which also means "missing".
		status, _ := exec.Command("dpkg-query", "-W", "-f", "${db:Status-Status}\n", name).Output()
		if !strings.HasPrefix(string(status), "installed\n") {
			missing = append(missing, name)
		}
	}
	if len(missing) == 0 {
		return
	}
	fmt.Fprintln(os.Stderr, "lab: installing", strings.Join(missing, " "))
	if err := runSetup("/", installScript, missing...); err != nil {
		Unavailable(t, fmt.Sprintf("installing %s: %v", strings.Join(missing, " "), err))
	}
}

// OldKernel reports whether guests boot Debian 11's Linux (make test-lab KERNEL=5.10).
func OldKernel() bool { return os.Getenv("RDMASTOR_TEST_KERNEL") == "5.10" }

// GuestKernel returns the directory with the guest's vmlinuz, its lib/modules, and the file release.
func GuestKernel(t testing.TB) string {
	t.Helper()
	if runtime.GOARCH != "amd64" {
		Unavailable(t, "the guest runs this machine's programs, so it needs amd64")
	}
	Install(t, strings.Fields(guestPackages)...)
	if OldKernel() {
		return prepared(t, "kernel", "Debian 11's Linux and its siw driver", debian11Script+kernelScript, "5.10", "linux-image-amd64")
	}
	if series := os.Getenv("RDMASTOR_TEST_KERNEL"); series != "" && series != "6.12" {
		t.Fatalf("KERNEL is %q; the kernels are 6.12 and 5.10", series)
	}
	return prepared(t, "kernel", "Debian's Linux and its siw driver", kernelScript, "6.12", "linux-image-6.12-amd64")
}

// OldISCSIAdm returns the directory with Debian 11's iscsiadm, 2.1.3. Call it before the guest boots.
func OldISCSIAdm(t testing.TB) string {
	t.Helper()
	Install(t, "open-iscsi")
	return filepath.Join(prepared(t, "open-iscsi", "Debian 11's iscsiadm", debian11Script+oldISCSIAdmScript), "bin")
}

// prepared returns the directory of the cache that a script has filled. It appears
// by a rename, so an interrupted build is never mistaken for a finished one.
func prepared(t testing.TB, name, what, script string, args ...string) string {
	t.Helper()
	defer lockCache(t).Close()
	dir := filepath.Join(cacheDir, fmt.Sprintf("%s-%08x", name, crc32.ChecksumIEEE([]byte(script+strings.Join(args, " ")))))
	if _, err := os.Stat(dir); err == nil {
		return dir
	}
	fmt.Fprintf(os.Stderr, "lab: preparing %s, once, in %s\n", what, dir)
	// A new name each time: a killed run's compiler may still be writing.
	_ = os.RemoveAll(filepath.Join(cacheDir, "partial"))
	partial := filepath.Join(cacheDir, "partial", rand.Text())
	check(t, os.MkdirAll(partial, 0o755))
	if err := runSetup(partial, script, args...); err != nil {
		Unavailable(t, fmt.Sprintf("preparing %s (needs Debian 12): %v", what, err))
	}
	check(t, os.Rename(partial, dir))
	return dir
}

// lockCache keeps other runs out of the set-up until the file is closed.
func lockCache(t testing.TB) *os.File {
	t.Helper()
	check(t, os.MkdirAll(cacheDir, 0o755))
	lock, err := os.Create(filepath.Join(cacheDir, "lock"))
	check(t, err)
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(lock.Fd()), unix.LOCK_EX)
	}
	check(t, err)
	return lock
}

// runSetup runs a script outside any lab. It ends with this process.
func runSetup(dir, script string, args ...string) error {
	cmd := exec.Command("bash", append([]string{"-euo", "pipefail", "-c", script, "lab"}, args...)...)
	cmd.Dir = dir
	cmd.SysProcAttr = &unix.SysProcAttr{Pdeathsig: unix.SIGKILL}
	runtime.LockOSThread() // the signal is sent when the parent thread ends
	defer runtime.UnlockOSThread()
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, lastLines(string(out), 30))
	}
	return nil
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func lastLines(text string, n int) string {
	lines := strings.Split(strings.TrimRight(text, "\r\n"), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}
