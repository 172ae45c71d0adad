package lab

import (
	"cmp"
	"encoding/json"
	"errors"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// SRPStatus is what "srptd status --json" has beyond Status.
type SRPStatus struct {
	Ports []struct {
		Name      string `json:"name"`
		LoginInfo string `json:"login_info"`
	} `json:"ports"`
	Stores   []StoreStatus `json:"stores"`
	Sessions []SRPSession  `json:"sessions"`
}

// StoreStatus is a storage object as its target sees it.
type StoreStatus struct {
	Name  string     `json:"name"`
	State string     `json:"state"`
	Error string     `json:"error"`
	Stat  StoreCount `json:"stat"`
}

// StoreCount is a store's totals.
type StoreCount struct {
	Reads      int `json:"reads"`
	Writes     int `json:"writes"`
	ReadBytes  int `json:"read_bytes"`
	WriteBytes int `json:"write_bytes"`
}

// SRPSession is a session as srptd sees it.
type SRPSession struct {
	SessionStatus
	ID       int `json:"id"`
	Channels []struct {
		Credits   int `json:"credits"`
		Commands  int `json:"commands"`
		Immediate int `json:"immediate"`
		Tables    int `json:"tables"`
		Aborts    int `json:"aborts"`
	} `json:"channels"`
}

// SRPStatus asks a running srptd for its status.
func (d *Daemon) SRPStatus(t testing.TB) SRPStatus {
	t.Helper()
	var status SRPStatus
	text := d.machine.Run(t, `"$1" status --json --state-dir "$2"`, d.program, d.StateDir)
	if err := json.Unmarshal([]byte(text), &status); err != nil {
		t.Fatalf("status --json: %v in\n%s", err, text)
	}
	return status
}

// LoginInfo waits for srptd's port of that name, and returns its login_info as it is.
func (d *Daemon) LoginInfo(t testing.TB, port string) string {
	t.Helper()
	return d.Until(t, `cat "$1/ports/$2/login_info"`, d.StateDir, port)
}

// PortGID returns the 32 hex digits of the first GID of the guest's adapter.
func (l *Lab) PortGID(t testing.TB) string {
	t.Helper()
	return strings.TrimSpace(l.Guest.Run(t, `tr -d : <"/sys/class/infiniband/${1}0/ports/1/gids/0"`, string(l.kind)))
}

// An SRPLogin is what the guest's ib_srp is asked to do.
type SRPLogin struct {
	// Line is for add_target. Options, such as "ch_count=1", are added to it.
	Line, Options   string
	NoImmediateData bool
	// Adapter is the one to log in from, if not the lab's own.
	Adapter string
}

// An SRPHost is the SCSI host that ib_srp makes for a login.
type SRPHost struct {
	lab    *Lab
	number string
}

// add_target takes a line in one write, which cat gives and the shell does not promise.
const addTarget = `
shopt -s nullglob
modprobe ib_srp
echo "$3" >/sys/module/ib_srp/parameters/use_imm_data
printf %s "$2" >/run/login_info
cd /sys/class/srp_remote_ports
before=" $(echo *) "
cat /run/login_info >"/sys/class/infiniband_srp/srp-$1-1/add_target"
for port in *; do [[ $before == *" $port "* ]] || echo "$port"; done`

// Deleting a port on siw while it reconnects can crash the kernel.
const deleteSRPPort = `
port=/sys/class/srp_remote_ports/port-$1:1
echo 1 >"$port/fast_io_fail_tmo"
echo off >"$port/reconnect_delay"
echo 1 >"$port/delete"`

// TrySRP is LoginSRP for a target that may refuse, in which case the host is nil.
func (l *Lab) TrySRP(t testing.TB, login SRPLogin) (*SRPHost, Result) {
	t.Helper()
	line := login.Line
	if login.Options != "" {
		line = strings.TrimSpace(line) + "," + login.Options
	}
	immediate := "Y"
	if login.NoImmediateData {
		immediate = "N"
	}
	result := l.Guest.Try(t, addTarget, cmp.Or(login.Adapter, string(l.kind)+"0"), line, immediate)
	if result.Status != 0 {
		return nil, result
	}
	return l.adoptSRPHost(t, result.Stdout), result
}

// AdoptSRPHosts returns the hosts that another program has logged in, and logs them out when t ends.
func (l *Lab) AdoptSRPHosts(t testing.TB) (hosts []*SRPHost) {
	t.Helper()
	for port := range strings.Lines(l.Guest.Run(t, "ls /sys/class/srp_remote_ports")) {
		hosts = append(hosts, l.adoptSRPHost(t, port))
	}
	return hosts
}

// adoptSRPHost takes a line that names a remote port.
func (l *Lab) adoptSRPHost(t testing.TB, port string) *SRPHost {
	h := &SRPHost{lab: l, number: strings.TrimSuffix(strings.TrimPrefix(port, "port-"), ":1\n")}
	l.cleanup(t, func() {
		if logout := l.Guest.Try(t, deleteSRPPort, h.number); logout.Status != 0 {
			l.ruin(errors.New("an SRP port was left behind"))
			t.Fatalf("deleting SRP host %q: %v", h.number, logout)
		}
		// ib_srp refuses the same login until it has freed the host, well after the
		// host has left sysfs. Its error handler's thread ends last.
		l.Guest.Until(t, `[[ ! -e /sys/class/scsi_host/host$1 && -z $(pgrep -x "scsi_eh_$1") ]]`, h.number)
	})
	return h
}

// LoginSRP logs in with the guest's ib_srp until t ends.
func (l *Lab) LoginSRP(t testing.TB, login SRPLogin) *SRPHost {
	t.Helper()
	h, result := l.TrySRP(t, login)
	if h == nil {
		t.Fatalf("logging in with %+v: %v", login, result)
	}
	return h
}

// Disks waits for the block devices of LUNs 0 to count-1, and returns their paths.
func (h *SRPHost) Disks(t testing.TB, count int) []string {
	t.Helper()
	// No udev runs, and a node appears before the kernel lets it be opened.
	return strings.Fields(h.lab.Guest.Until(t, `
		for ((lun = 0; lun < $2; lun++)); do
			cd "/sys/class/scsi_device/$1:0:0:$lun/device"
			names=(block/*)
			disk=/dev/${names#block/}
			: <"$disk"
			echo 120 >timeout
			echo "$disk"
		done`, h.number, strconv.Itoa(count)))
}

// Attribute returns a file of the host's directory in /sys/class/scsi_host.
func (h *SRPHost) Attribute(t testing.TB, name string) string {
	t.Helper()
	return strings.TrimSpace(h.lab.Guest.Run(t, `cat "/sys/class/scsi_host/host$1/$2"`, h.number, name))
}

var srpError = regexp.MustCompile(`(?im)^.*(SRP abort|SRP reset|ib_srp: (failed|reconnect|unhandled|received)|Null scmnd|I/O error|\bsiw: ).*$`)

// CheckSRPHealthy fails the test if ib_srp has logged an error or a recovery.
// Linux reconnects and retries, so I/O that succeeds proves less.
func (l *Lab) CheckSRPHealthy(t testing.TB) {
	t.Helper()
	if lines := srpError.FindAllString(l.KernelLog(t), 10); lines != nil {
		t.Errorf("the guest's kernel logged errors:\n%s", strings.Join(lines, "\n"))
	}
}

const srptPaths = `
store=/sys/kernel/config/target/core/fileio_0/srp
fabric=/sys/kernel/config/target/srpt
tpg=$fabric/0x$1/tpgt_1
acl=$tpg/acls/0x0000000000000000${1:16}
`

// StartSRPT serves file to the guest with its kernel's own SRP target, on port
// 5555, until t ends. It returns the line for add_target, and needs RXE.
func (l *Lab) StartSRPT(t testing.TB, file string) string {
	t.Helper()
	gid := l.PortGID(t)
	line := l.Guest.Run(t, srptPaths+`
		mkdir -p /etc/target/pr
		modprobe -a target_core_file ib_srpt
		mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
		mkdir -p "$store" "$tpg/lun/lun_0" "$acl/lun_0"
		echo "fd_dev_name=$2,fd_dev_size=$(stat -c %s "$2"),fd_buffered_io=1" >"$store/control"
		echo 1 >"$store/enable"
		echo 5555 >"$fabric/discovery_auth/rdma_cm_port"
		ln -s "$store" "$tpg/lun/lun_0/disk"
		ln -s "$tpg/lun/lun_0" "$acl/lun_0/disk"
		echo 1 >"$tpg/enable"
		guid=$(tr -d : </sys/class/infiniband/rxe0/node_guid)
		echo "id_ext=$guid,ioc_guid=$guid,dest=$3:5555"`, gid, file, GuestIP)
	l.cleanup(t, func() {
		l.Guest.Run(t, srptPaths+`
			echo 0 >"$tpg/enable"
			echo 0 >"$fabric/discovery_auth/rdma_cm_port"
			rm "$acl/lun_0/disk" "$tpg/lun/lun_0/disk"
			rmdir "$acl/lun_0" "$acl" "$tpg/lun/lun_0" "$tpg" "$fabric/0x$1" "$store"`, gid)
	})
	return line
}
