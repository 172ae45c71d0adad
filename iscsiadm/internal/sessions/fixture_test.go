package sessions

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/sysfs"
)

// A fixture is a sysfs tree, and a daemon that fails for some sessions.
type fixture struct {
	t       *testing.T
	root    string
	failing map[int]exit.Code
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{t: t, root: t.TempDir(), failing: map[int]exit.Code{}}
	f.write("module/scsi_transport_iscsi", "version=2.0-870")
	return f
}

func (f *fixture) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

// write takes space-separated attributes, as NAME=VALUE.
func (f *fixture) write(dir, attributes string) {
	f.must(os.MkdirAll(filepath.Join(f.root, dir), 0o755))
	for attribute := range strings.SplitSeq(attributes, " ") {
		if name, value, ok := strings.Cut(attribute, "="); ok {
			f.must(os.WriteFile(filepath.Join(f.root, dir, name), []byte(value+"\n"), 0o600))
		}
	}
}

func (f *fixture) object(parent, class, name, attributes string) {
	dir := filepath.Join(parent, class, name)
	f.write(dir, attributes)
	f.write("class/"+class, "")
	f.must(os.Symlink("../../"+dir, filepath.Join(f.root, "class", class, name)))
	f.must(os.Symlink("../..", filepath.Join(f.root, dir, "device")))
}

// add makes a session on host sid+5, with a controller at LUN 0 and a disk at
// LUN 1, whose directory it returns.
func (f *fixture) add(sid int, transport, target, address string) string {
	host, session := fmt.Sprint("host", sid+5), fmt.Sprint("session", sid)
	hostDir := "devices/platform/" + host
	iface, driver := "default", "iscsi_tcp"
	if transport == "iser" {
		iface, driver = "iser", "iscsi_iser"
	}
	f.object(hostDir, "scsi_host", host, "state=running scan= proc_name="+driver)
	f.object(hostDir, "iscsi_host", host, "ipaddress=192.0.2.1 hwaddress=(null) netdev=(null) initiatorname=(null)")
	f.object(hostDir+"/"+session, "iscsi_session", session, "targetname="+target+" ifacename="+iface+
		" tpgt=1 state=LOGGED_IN initiatorname=iqn.me username=alice password=hush username_in=(null) password_in=(null)"+
		" recovery_tmo=120 tgt_reset_tmo=30 lu_reset_tmo=31 abort_tmo=15"+
		" first_burst_len=65536 max_burst_len=262144 max_outstanding_r2t=1 immediate_data=1 initial_r2t=0")
	f.object(hostDir+"/"+session, "iscsi_connection", fmt.Sprintf("connection%d:0", sid), "persistent_address="+address+
		" persistent_port=3260 header_digest=1 data_digest=0 max_recv_dlength=262144 max_xmit_dlength=8192")
	luns := fmt.Sprintf("%s/%s/target%d:0:0/%[3]d:0:0:", hostDir, session, sid+5)
	f.write(luns+"0", "state=running rescan=")
	f.write(luns+"1", "state=running rescan=")
	f.write(luns+"1/block/sdb", "")
	return filepath.Join(f.root, luns+"1")
}

func (f *fixture) Logout(sid int) error {
	if code, ok := f.failing[sid]; ok {
		return exit.Errorf(code, "the cause")
	}
	return nil
}

func (f *fixture) State(sid int) (control.State, error) {
	return control.State{Connection: "LOGGED IN", Session: "NO CHANGE"}, f.Logout(sid)
}

func (f *fixture) Stats(sid int) ([]control.Counter, error) {
	return []control.Counter{{Name: "txdata_octets", Value: 1 << 40}, {Name: "eh_abort_cnt", Value: 2, Custom: true}}, f.Logout(sid)
}

func (f *fixture) manager(streams admin.Streams) *Manager {
	return &Manager{root: sysfs.Root(f.root), daemon: f, streams: streams, version: "9.9"}
}

func (f *fixture) run(o admin.Options) (stdout, stderr string, code exit.Code) {
	var out, err strings.Builder
	streams := admin.Streams{Out: &out, Err: &err}
	mode := f.manager(streams).Session
	if o.Mode == "host" {
		mode = f.manager(streams).Host
	}
	code = streams.Report(mode(&o))
	return out.String(), err.String(), code
}

func (f *fixture) want(o admin.Options, stdout, stderr string, code exit.Code) {
	f.t.Helper()
	if out, err, got := f.run(o); out != stdout || err != stderr || got != code {
		f.t.Errorf("%+v:\ngot %d and\n%s%s\nwant %d and\n%s%s", o, got, out, err, code, stdout, stderr)
	}
}

func (f *fixture) wantWithin(o admin.Options, parts ...string) {
	f.t.Helper()
	out, err, code := f.run(o)
	for _, part := range parts {
		if !strings.Contains(out, part) || err != "" || code != exit.OK {
			f.t.Errorf("%+v: want %q; got %d and\n%s%s", o, part, code, out, err)
		}
	}
}
