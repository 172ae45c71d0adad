package lab

import (
	_ "embed"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"
)

// The agent has a link of its own, so that tests may break the cable.
const (
	hostControlIP = "198.51.100.1"
	guestAgent    = "198.51.100.2:7000"
)

var (
	//go:embed scripts/initramfs.sh
	initramfsScript string
	//go:embed scripts/init.sh
	guestInit string
)

// Five-level paging and fast string instructions are slow to emulate.
//
// Now and then QEMU lets one CPU run a breakpoint that the other has already
// patched out of the kernel. A boot that dies of that has run no test, and is repeated.
const qemuScript = `
cd "$1"
for try in 1 2 3; do
	qemu-system-x86_64 -accel tcg,thread=multi -cpu max,-la57,-erms,-fsrm -smp 2 -m 4G \
		-nodefaults -display none -no-reboot -serial file:console \
		-kernel "$2/vmlinuz" -initrd initrd -append "$3" \
		-virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap \
		-virtfs "local,path=$1,mount_tag=share,security_model=none" \
		-netdev tap,id=data,ifname=data,script=no,downscript=no -device virtio-net-pci,netdev=data \
		-netdev tap,id=control,ifname=control,script=no,downscript=no -device virtio-net-pci,netdev=control
	[[ ! -e booted ]] && grep -q 'Oops: int3' console || break
done`

func (l *Lab) startGuest(t testing.TB) {
	t.Helper()
	kernel := GuestKernel(t)
	check(t, runSetup(l.Dir, initramfsScript, kernel, guestInit))
	for tap, ip := range map[string]string{"data": HostIP, "control": hostControlIP} {
		l.Host.Run(t, `ip tuntap add "$1" mode tap; ip addr add "$2/24" dev "$1"; ip link set "$1" up`, tap, ip)
	}
	// An Oops ends QEMU, so that tests fail at once and none runs on a damaged kernel.
	// With fixed addresses QEMU translates a library once, not for each process.
	commandLine := fmt.Sprintf("console=ttyS0 loglevel=5 oops=panic panic=-1 mitigations=off norandmaps init_on_alloc=0 "+
		"LAB_KERNEL=%s LAB_SHARE=%s LAB_DATA=%s LAB_CONTROL=%s", kernel, l.Dir, GuestIP, guestAgent)
	qemu := l.Host.launch(t, qemuScript, l.Dir, kernel, commandLine)
	go func() {
		<-qemu.done
		l.ruin(fmt.Errorf("the guest has died: QEMU ended with %v", qemu.snapshot()))
	}()
	l.Guest = &Machine{name: "guest", lab: l, dial: l.dialGuest}
	driver := map[Kind]string{SIW: "siw", RXE: "rdma_rxe"}[l.kind]
	l.Guest.Run(t, `
		modprobe -a rdma_ucm ib_iser iscsi_tcp sd_mod sg crc32_generic "$2"
		rdma link add "${1}0" type "$1" netdev eth0`, string(l.kind), driver)
}

func (l *Lab) dialGuest() (conn net.Conn, err error) {
	err = l.OnHostNetwork(func() error {
		conn, err = net.DialTimeout("tcp", guestAgent, 2*time.Second)
		return err
	})
	return conn, err
}

// RealSegments makes the cable carry packets of at most 1500 bytes until t
// ends. Otherwise offloads pass up to 64 KiB at once, which hides faults at
// segment boundaries. It affects connections made afterwards.
func (l *Lab) RealSegments(t testing.TB) {
	t.Helper()
	set := func(segments, size string) {
		l.Host.Run(t, `ip link set data gso_max_segs "$1"`, segments)
		l.Guest.Run(t, `ip link set eth0 gso_max_segs "$1" gro_max_size "$2"`, segments, size)
	}
	l.cleanup(t, func() { set("65535", "65536") })
	set("1", "1")
}

// JumboFrames makes the cable carry packets of nearly 64 KiB until t ends. siw
// does not use offloads, and emulation pays by the packet. It affects
// connections made afterwards.
func (l *Lab) JumboFrames(t testing.TB) {
	t.Helper()
	set := func(mtu string) {
		l.Host.Run(t, `ip link set data mtu "$1"`, mtu)
		l.Guest.Run(t, `ip link set eth0 mtu "$1"`, mtu)
	}
	l.cleanup(t, func() { set("1500") })
	set("60000")
}

// PullCable drops every packet between the machines until plug is called or t
// ends. The guest's link stays up, as when the break is beyond a switch.
func (l *Lab) PullCable(t testing.TB) (plug func()) {
	t.Helper()
	plug = func() {
		l.Host.Run(t, "ip link set data up")
		l.Guest.Run(t, "ip neighbour flush dev eth0")
	}
	l.cleanup(t, plug)
	l.Host.Run(t, "ip link set data down")
	return plug
}

// StartUdev runs udevd in the guest until t ends. It handles the devices that
// appear from now on.
func (l *Lab) StartUdev(t testing.TB) {
	t.Helper()
	l.cleanup(t, func() { l.Guest.Run(t, "rm -rf /run/udev /dev/disk") })
	l.Guest.Start(t, "exec /lib/systemd/systemd-udevd").Until(t, "udevadm control --ping")
}

// KernelLog returns what the guest's kernel has logged since the test began.
func (l *Lab) KernelLog(t testing.TB) string {
	t.Helper()
	return l.Guest.Run(t, "dmesg")
}

var (
	kernelFault = regexp.MustCompile(`WARNING: CPU|BUG: |blocked for more than`)
	// A busy host causes these: a starved CPU, and LIO's Logout Response flushed by the disconnect.
	harmlessFault = regexp.MustCompile(`(?m)^.*(BUG: soft lockup|BUG: workqueue lockup|WARNING: CPU.* iscsit_release_cmd).*$`)
)

func (l *Lab) watchKernel(t testing.TB) {
	t.Helper()
	l.Guest.Run(t, "dmesg --clear")
	t.Cleanup(func() {
		if l.usable.Err() != nil && t.Failed() {
			return // the console has been shown
		}
		log := harmlessFault.ReplaceAllString(l.KernelLog(t), "")
		if fault := kernelFault.FindStringIndex(log); fault != nil {
			t.Errorf("the guest's kernel reports a fault:\n%s", log[fault[0]:min(len(log), fault[0]+8192)])
		} else if t.Failed() {
			t.Logf("the guest's kernel log:\n%s", lastLines(log, 40))
		}
	})
}

// console returns the end of the guest's console, for a failure message.
func (l *Lab) console() string {
	text, err := os.ReadFile(filepath.Join(l.Dir, "console"))
	if err != nil {
		return ""
	}
	return "\nthe guest's console:\n" + lastLines(strings.ReplaceAll(string(text), "\r", ""), 100)
}
