package daemon

import (
	"errors"
	"net"
	"os"
	"strings"

	"github.com/coreos/go-systemd/v22/activation"
	"golang.org/x/sys/unix"

	"rdmastor/internal/store"
)

// storedRAM begins the name of a RAM disk in systemd's descriptor store, and has the
// name's version. The disk's key and any random serial follow, with commas between.
const storedRAM = "ram1"

func underSystemd() bool { return os.Getenv("NOTIFY_SOCKET") != "" }

// notify is sd_pid_notify_with_fds(3), which go-systemd lacks.
func (s *service) notify(state string, fds ...int) {
	if !underSystemd() {
		return
	}
	socket, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Net: "unixgram"})
	if err == nil {
		var rights []byte
		if len(fds) > 0 {
			rights = unix.UnixRights(fds...)
		}
		_, _, err = socket.WriteMsgUnix([]byte(state), rights, &net.UnixAddr{Net: "unixgram", Name: os.Getenv("NOTIFY_SOCKET")})
		err = errors.Join(err, socket.Close())
	}
	if err != nil {
		s.log.Warn("systemd was not notified", "cause", err)
	}
}

func storedName(key, serial string) string {
	return "FDNAME=" + strings.Join([]string{storedRAM, key, serial}, ",")
}

// storeRAM has systemd hold a RAM disk's memory until the service stops for good.
func (s *service) storeRAM(d *disk) {
	if heritable, ok := d.store.(store.Heritable); ok && d.spec.Kind == store.RAM {
		s.notify("FDSTORE=1\n"+storedName(diskKey(d.spec), d.randomSerial()), heritable.Held().Data)
	}
}

func (s *service) unstoreRAM(key, serial string) {
	if isRAMKey(key) {
		s.notify("FDSTOREREMOVE=1\n" + storedName(key, serial))
	}
}

// receiveStoredRAM adds the RAM disks that systemd has held since the service last ran.
func receiveStoredRAM(disks map[string]*inheritedDisk) {
	for _, file := range activation.Files(true) {
		if fields := strings.Split(file.Name(), ","); len(fields) == 3 && fields[0] == storedRAM && isRAMKey(fields[1]) {
			if fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 3); err == nil {
				disks[fields[1]] = &inheritedDisk{Held: store.Held{Data: fd}, Serial: fields[2]}
			}
		}
		_ = file.Close()
	}
}
