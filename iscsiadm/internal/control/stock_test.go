package control

import (
	"bytes"
	"encoding/binary"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
)

// stockLogins returns the requests in testdata, by release. A file has a request's size,
// and then lines of an offset and the quoted bytes there. The other bytes are zero.
func stockLogins(t testing.TB) map[string][]byte {
	t.Helper()
	files, _ := filepath.Glob("testdata/login-*.txt")
	requests := map[string][]byte{}
	for _, file := range files {
		text, err := os.ReadFile(file)
		size, rest, _ := strings.Cut(string(text), "\n")
		n, _ := strconv.Atoi(size)
		request := make([]byte, n)
		for line := range strings.Lines(rest) {
			at, quoted, _ := strings.Cut(strings.TrimSpace(line), " ")
			offset, _ := strconv.Atoi(at)
			content, _ := strconv.Unquote(quoted)
			copy(request[offset:], content)
		}
		if err != nil || n == 0 {
			t.Fatalf("%s: %v", file, err)
		}
		requests[strings.TrimSuffix(strings.TrimPrefix(filepath.Base(file), "login-"), ".txt")] = request
	}
	return requests
}

// Each request was laid out by that release's own headers, with the values of want.
func TestLoginOfEveryRelease(t *testing.T) {
	const want = `node.name=iqn.2026-01.test:disk node.tpgt=7
		S.reopen_max=11 S.cmds_max=64 S.queue_depth=13 S.initial_login_retry_max=14 S.scan=manual
		S.auth.username=me S.auth.password=my-long-secret S.auth.username_in=you S.auth.password_in=your-long-secret S.auth.chap_algs=SHA256,MD5
		S.timeo.replacement_timeout=21 S.err_timeo.abort_timeout=22 S.err_timeo.lu_reset_timeout=23 S.err_timeo.tgt_reset_timeout=24
		S.iscsi.InitialR2T=Yes S.iscsi.ImmediateData=No S.iscsi.FirstBurstLength=4096 S.iscsi.MaxBurstLength=8192
		S.iscsi.DefaultTime2Wait=31 S.iscsi.DefaultTime2Retain=32 S.iscsi.MaxOutstandingR2T=33 S.iscsi.FastAbort=No
		C.address=192.0.2.1 C.port=3261 C.tcp.window_size=65536
		C.timeo.login_timeout=41 C.timeo.logout_timeout=42 C.timeo.noop_out_interval=43 C.timeo.noop_out_timeout=44
		C.iscsi.MaxRecvDataSegmentLength=1024 C.iscsi.MaxXmitDataSegmentLength=2048 C.iscsi.HeaderDigest=CRC32C,None C.iscsi.DataDigest=CRC32C
		iface.iscsi_ifacename=fast iface.net_ifacename=eth1 iface.ipaddress=192.0.2.2 iface.hwaddress=02:aa:bb:cc:dd:ee
		iface.transport_name=iser iface.initiatorname=iqn.2026-01.test:host`
	requests := stockLogins(t)
	if len(requests) != len(stockLayouts)+1 {
		t.Errorf("%d requests for %d layouts and 2.0.875", len(requests), len(stockLayouts))
	}
	for release, request := range requests {
		node, options, err := parseStockLogin(request)
		if err != nil || !options.Multiple {
			t.Fatalf("%s: %+v, %v", release, options, err)
		}
		for setting := range strings.FieldsSeq(strings.NewReplacer("S.", "node.session.", "C.", "node.conn[0].").Replace(want)) {
			key, value, _ := strings.Cut(setting, "=")
			if key == db.KeyCHAPAlgorithms && strings.HasPrefix(release, "2.0.") || key == "node.session.scan" && release == "2.0.874" {
				value = db.New(db.Node).Get(key)
			}
			if node.Get(key) != value {
				t.Errorf("%s: %s is %q, want %q", release, key, node.Get(key), value)
			}
		}
	}
}

func askAsStock(t *testing.T, client *Client, request []byte) exit.Code {
	t.Helper()
	conn, err := client.dial()
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if _, err := conn.Write(request); err != nil {
		t.Fatal(err)
	}
	if len(request) < minStockRequest {
		_ = conn.CloseWrite()
	}
	answer := make([]byte, stockReplySize)
	if _, err := io.ReadFull(conn, answer); err != nil || !bytes.Equal(answer[:4], request[:4]) {
		t.Fatalf("the reply is %.8x, %v", answer, err)
	}
	return exit.Code(int32At(answer, 4))
}

func TestMalformedStockRequestsEndOnlyThemselves(t *testing.T) {
	client, login := serveAs(t, os.Geteuid()), stockLogins(t)["2.1.1"]
	with := func(offset int, value uint32) []byte {
		request := bytes.Clone(login)
		binary.NativeEndian.PutUint32(request[offset:], value)
		return request
	}
	stalled, err := client.dial()
	if err != nil {
		t.Fatal(err)
	}
	defer stalled.Close()
	if _, err := stalled.Write(login[:100]); err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct {
		request []byte
		want    exit.Code
	}{
		"a logout":           {with(0, stockLogout), exit.Busy},
		"a logout cut short": {with(0, stockLogout)[:12], exit.BadRequest},
		"an unknown release": {append(bytes.Clone(login), 0, 0, 0, 0), exit.BadRequest},
		"an unknown command": {with(0, 99), exit.BadRequest},
		"a payload":          {with(4, 1<<31), exit.BadRequest},
		"an unknown digest":  {with(3324, 9), exit.Invalid},
		"a line break":       {with(32, '\n'), exit.Invalid},
		"an endless address": {append(append(bytes.Clone(login[:2252]), bytes.Repeat([]byte("a"), 1028)...), login[3280:]...), exit.Invalid},
	} {
		if got := askAsStock(t, client, c.request); got != c.want {
			t.Errorf("%s: status %d, want %d", name, got, c.want)
		}
		if got := askAsStock(t, client, login); got != exit.OK {
			t.Errorf("after %s, a login has status %d", name, got)
		}
	}
}

func TestStockCallerMustBeRoot(t *testing.T) {
	if got := askAsStock(t, serveAs(t, os.Geteuid()+1), stockLogins(t)["2.1.1"]); got != exit.Access {
		t.Errorf("status %d", got)
	}
}

func FuzzStockRequestIsPerformedOrRefused(f *testing.F) {
	for _, request := range stockLogins(f) {
		f.Add(request)
	}
	f.Fuzz(func(t *testing.T, request []byte) {
		var daemon countingDaemon
		server := Server{Daemon: &daemon, Stop: func() { daemon.calls++ }}
		if union, err := server.performStock(request); (err == nil) != (daemon.calls == 1) || len(union) > stockUnionSize {
			t.Errorf("%d calls, %d bytes, and the error %v", daemon.calls, len(union), err)
		}
	})
}

func TestOldReleasesReconnectForEver(t *testing.T) {
	for release, want := range map[string]string{"2.0.874": "0", "2.1.11": "32"} {
		request := stockLogins(t)[release]
		binary.NativeEndian.PutUint32(request[308:], 32)
		if node, _, err := parseStockLogin(request); err != nil || node.Get("node.session.reopen_max") != want {
			t.Errorf("%s: %v, %v; want a reopen_max of %s", release, node, err, want)
		}
	}
}
