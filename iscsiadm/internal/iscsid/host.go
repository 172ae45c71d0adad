package iscsid

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/netlink"
	"rdmastor/iscsiadm/internal/sysfs"
)

// host is the real [machine]. It reads its files when it needs them, so edits take no restart.
type host struct {
	sysfs.Root
	configFile, nameFile string
	log                  *slog.Logger
	loading              sync.Mutex
}

// transport loads the driver if need be.
func (h *host) transport(name string) (netlink.Transport, error) {
	module, ok := map[string]string{transportTCP: "iscsi_tcp", transportISER: "ib_iser"}[name]
	if !ok {
		return 0, exit.Errorf(exit.NoTransport, "the transport %.32q is not supported, only tcp and iser", name)
	}
	h.loading.Lock()
	defer h.loading.Unlock()
	handle, err := h.TransportHandle(name)
	if errors.Is(err, fs.ErrNotExist) {
		if err := loadModule(module); err != nil {
			return 0, err
		}
		handle, err = h.TransportHandle(name)
	}
	if err != nil {
		return 0, exit.Errorf(exit.NoTransport, "cannot use the kernel module %s: %w", module, err)
	}
	return netlink.Transport(handle), nil
}

func loadModule(name string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	program := "modprobe"
	for _, path := range []string{"/sbin/modprobe", "/usr/sbin/modprobe"} { // There may be no PATH.
		if _, err := os.Stat(path); err == nil {
			program = path
		}
	}
	output, err := exec.CommandContext(ctx, program, name).CombinedOutput()
	if err != nil {
		return exit.Errorf(exit.NoTransport, "the kernel module %s is missing: %s", name, cmp.Or(strings.TrimSpace(string(output)), err.Error()))
	}
	return nil
}

// resetsConnections reports whether the kernel resets a TCP connection that it drops, whoever made the socket.
func (*host) resetsConnections() bool {
	var name unix.Utsname
	return unix.Uname(&name) == nil && isAtLeast(unix.ByteSliceToString(name.Release[:]), 5, 14)
}

func (*host) readDeviceIDs(url initiator.URL, options initiator.Options, luns []uint16) (map[uint16]initiator.DeviceID, error) {
	return initiator.ReadDeviceIDs(url, options, luns)
}

func isAtLeast(release string, major, minor int) bool {
	have := make([]int, 2)
	_, err := fmt.Sscanf(release, "%d.%d", &have[0], &have[1])
	return err == nil && slices.Compare(have, []int{major, minor}) >= 0
}

// identify names the initiator, unless the iface has.
func (h *host) identify(s *settings) error {
	identity, err := db.ReadInitiator(h.nameFile)
	hostname, _ := os.Hostname() // The alias is a courtesy.
	s.initiatorName, s.initiatorAlias = cmp.Or(s.initiatorName, identity.Name), cmp.Or(identity.Alias, hostname)
	if s.initiatorName == "" {
		return exit.Errorf(exit.Login, "this initiator has no name: %w", err)
	}
	return nil
}

// Identity has no name if the host has none, as in open-iscsi: an iface may supply one.
func (h *host) Identity() control.Identity {
	var s settings
	_ = h.identify(&s)
	return control.Identity{Name: s.initiatorName, Alias: s.initiatorAlias, ConfigFile: h.configFile}
}

// storedSettings does its best: a session must be kept alive with or without a record.
func (h *host) storedSettings(live sysfs.Session) settings {
	s, err := nodeSettings(h.recordOf(live))
	if err != nil {
		h.log.Warn("the session's record has a fault", "sid", live.ID, "cause", err)
	}
	s.keepLive(live)
	if err := h.identify(&s); err != nil {
		h.log.Warn("the session will not be able to log in again", "sid", live.ID, "cause", err)
	}
	return s
}

// storedCHAP is empty unless the node has a sound record.
func (*host) storedCHAP(n node, tpgt int) chap.Config {
	record, err := db.Open("/").Node(n.target, n.portal.Host, int(n.portal.Port), tpgt, n.iface)
	var s settings
	if err != nil || s.setCHAP(record, "node.session.auth.") != nil {
		return chap.Config{}
	}
	return s.chap
}

func (h *host) recordOf(live sysfs.Session) *db.Record {
	store, n := db.Open("/"), nodeOf(live)
	record, err := store.Node(n.target, n.portal.Host, int(n.portal.Port), live.TPGT, n.iface)
	if err != nil {
		h.log.Info("using iscsid.conf for a session with no usable record", "sid", live.ID, "cause", err)
		record = db.New(db.Node)
		iface, _ := store.Iface(n.iface) // nil binds to nothing.
		if config, err := db.ReadConfig(h.configFile); err == nil {
			if seeded, err := config.NewNode(n.target, n.portal.Host, int(n.portal.Port), live.TPGT, iface); err == nil {
				record = seeded
			}
		}
	}
	_ = record.Set(db.KeyTransport, n.transport) // It is tcp or iser.
	return record
}

// checkLogout enforces iscsid.safe_logout.
func (h *host) checkLogout(sid int) error {
	config, err := db.ReadConfig(h.configFile)
	if err != nil {
		return exit.Errorf(exit.Failure, "cannot read iscsid.safe_logout: %w", err)
	}
	setting := config.Get("iscsid.safe_logout")
	if strings.EqualFold(setting, "No") {
		return nil
	}
	disks, err := h.Devices(sid)
	if err != nil {
		return exit.Errorf(exit.Sysfs, "cannot list the session's disks for iscsid.safe_logout: %w", err)
	}
	if err := findBlockUsers(os.DirFS("/")).checkDevices(disks, setting != ""); err != nil {
		return exit.Errorf(exit.Busy, "%w; stop using it, or set iscsid.safe_logout = No in %s", err, h.configFile)
	}
	return nil
}
