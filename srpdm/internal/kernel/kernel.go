// Package kernel works with Linux's SRP initiator, ib_srp, through sysfs.
package kernel

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"rdmastor/internal/sys/sysfs"
	"rdmastor/srpdm/internal/login"
)

// A Sysfs is the directory where sysfs is mounted.
type Sysfs string

// A Port is a local one.
type Port struct {
	Device string
	Number int
}

func (p Port) String() string { return fmt.Sprintf("%s port %d", p.Device, p.Number) }

// Devices returns the class directory of RDMA devices.
func (s Sysfs) Devices() fs.FS { return os.DirFS(filepath.Join(string(s), "class/infiniband")) }

// ErrExists means that the port has a connection with the same id_ext, ioc_guid
// and initiator_ext. The kernel does not compare destinations.
var ErrExists = errors.New("the port already has a connection with this id_ext, ioc_guid and initiator_ext")

// AddTarget logs in, and returns when the kernel has an outcome.
func (s Sysfs) AddTarget(port Port, l login.Login) error {
	path := filepath.Join(string(s), fmt.Sprintf("class/infiniband_srp/srp-%s-%d/add_target", port.Device, port.Number))
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w (load the initiator with: modprobe ib_srp)", err)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w (connecting needs root)", err)
	case err != nil:
		return err
	}
	defer file.Close()
	_, err = file.WriteString(l.String())
	return explain(err)
}

func explain(err error) error {
	errno, ok := errors.AsType[syscall.Errno](err)
	if !ok {
		return err
	}
	switch errno {
	case syscall.EEXIST:
		return ErrExists
	case syscall.ECONNRESET, syscall.ECONNREFUSED:
		return fmt.Errorf("%w (nothing listens there, or the target refused the login; dmesg has its reason)", errno)
	case syscall.EINVAL:
		return fmt.Errorf("%w (ib_srp refused an option, or found no path from this port; dmesg says which)", errno)
	default:
		return fmt.Errorf("%w (dmesg may say more)", errno)
	}
}

// ImmediateDataExceeds reports whether ib_srp would send requests longer than
// size unless told not to.
func (s Sysfs) ImmediateDataExceeds(size uint32) bool {
	dir := filepath.Join(string(s), "module/ib_srp/parameters")
	limit, _ := strconv.ParseUint(sysfs.Read(dir, "max_imm_data"), 10, 64)
	return sysfs.Read(dir, "use_imm_data") == "Y" && limit > uint64(size)
}

// A Host is a SCSI host of ib_srp: one connection to a target.
type Host struct {
	Name string
	// Inode tells a host from an earlier one of the same name.
	Inode uint64

	idExt, iocGUID, serviceID, pkey uint64
	dgid                            netip.Addr // none over RDMA/CM
	port                            Port       // zero on old kernels
}

// Hosts lists the connections that exist now.
func (s Sysfs) Hosts() ([]Host, error) {
	class := filepath.Join(string(s), "class/scsi_host")
	entries, err := os.ReadDir(class)
	if errors.Is(err, fs.ErrNotExist) && s != "/sys" {
		return Sysfs("/sys").Hosts() // where srp_daemon looks whatever SYSFS_PATH says
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("looking for existing connections: %w", err)
	}
	var hosts []Host
	for _, entry := range entries {
		dir := filepath.Join(class, entry.Name())
		var stat syscall.Stat_t
		if sysfs.Read(dir, "id_ext") == "" || syscall.Stat(dir, &stat) != nil {
			continue
		}
		h := Host{
			Name: entry.Name(), Inode: stat.Ino,
			idExt: hexAttribute(dir, "id_ext"), iocGUID: hexAttribute(dir, "ioc_guid"),
			serviceID: hexAttribute(dir, "service_id"), pkey: hexAttribute(dir, "pkey"),
		}
		// A target may redirect a login, which changes dgid.
		if h.dgid, err = netip.ParseAddr(sysfs.Read(dir, "orig_dgid")); err != nil {
			h.dgid, _ = netip.ParseAddr(sysfs.Read(dir, "dgid"))
		}
		h.port.Device = sysfs.Read(dir, "local_ib_device")
		h.port.Number, _ = strconv.Atoi(sysfs.Read(dir, "local_ib_port"))
		hosts = append(hosts, h)
	}
	return hosts, nil
}

// Reaches reports whether h connects port to l's target, by any path.
func (h Host) Reaches(port Port, l login.Login) bool {
	return h.Serves(l.ID(), l.IOCGUID) &&
		(h.port.Device == "" || h.port.Device == port.Device) && (h.port.Number == 0 || h.port.Number == port.Number)
}

// Is reports whether h is known to be l from port. It never is for RDMA/CM,
// whose destinations sysfs does not show.
func (h Host) Is(port Port, l login.Login, anyPKey bool) bool {
	return !l.Dest.IsValid() && h.Reaches(port, l) && h.dgid == netip.AddrFrom16(l.DGID) &&
		h.serviceID == l.ServiceID && (anyPKey || h.pkey == uint64(l.PKey))
}

func hexAttribute(dir, name string) uint64 {
	n, _ := strconv.ParseUint(strings.TrimPrefix(sysfs.Read(dir, name), "0x"), 16, 64)
	return n
}
