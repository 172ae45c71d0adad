package iscsid

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/netlink"
	"rdmastor/iscsiadm/internal/sysfs"
	"rdmastor/pdu/iscsi"
)

const (
	testSID    = 0x010203
	testTarget = "iqn.2026-01.test:disk"
)

// A fake is a kernel with room for one iSER session, and the target behind it.
// Tests run it in a synctest bubble, where time is exact.
type fake struct {
	*daemon
	exit context.CancelFunc

	mu    sync.Mutex
	calls []string
	live  *sysfs.Session
	isids [][6]byte
	// answers are the statuses of the next logins, which then succeed.
	answers []iscsi.LoginStatus
	// silent is a target that is gone.
	silent    bool
	flushTime time.Duration
	// lingers is a kernel before 5.14.
	lingers     bool
	targetState string
	// record reads the node's CHAP settings, and passwords are those that logins were made with.
	record    func() chap.Config
	passwords []string
	// duringScan runs in the middle of a scan.
	duringScan func()

	// root is a sysfs tree with the session's devices.
	root sysfs.Root
	// targetIDs is the result of a WWID query, unless queryErr is set.
	targetIDs            map[uint16]initiator.DeviceID
	queryErr, removalErr error
	queryDropsConnection bool
	// startErrors are the results of the next calls of Start.
	startErrors []error
}

func inBubble(t *testing.T, test func(*testing.T, *fake)) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		f := &fake{exit: cancel, root: sysfs.Root(t.TempDir())}
		f.daemon = newDaemon(ctx, f, slog.New(slog.DiscardHandler))
		f.kernel, f.stateDirectory = f, t.TempDir()
		defer f.wait()
		defer cancel()
		test(t, f)
	})
}

func testSettings() settings {
	record := db.New(db.Node)
	for key, value := range map[string]string{db.KeyTarget: testTarget, db.KeyAddress: "192.0.2.1", db.KeyPort: "3260", db.KeyTransport: "iser"} {
		if err := record.Set(key, value); err != nil {
			panic(err)
		}
	}
	s, err := nodeSettings(record)
	if err != nil {
		panic(err)
	}
	return s
}

func (f *fake) with(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
}

func (f *fake) note(call string) error {
	f.with(func() { f.calls = append(f.calls, call) })
	return nil
}

// expect checks the calls since the last check, once everything is at rest.
func (f *fake) expect(t *testing.T, want string) {
	t.Helper()
	synctest.Wait()
	f.with(func() {
		if got := strings.Join(slices.Compact(f.calls), " "); got != want {
			t.Errorf("calls:\n got %s\nwant %s", got, want)
		}
		f.calls = nil
	})
}

func (f *fake) raise(event netlink.Event) {
	event.SID = testSID
	f.dispatch(event)
}

func (f *fake) Connect(_ netlink.Transport, to netip.AddrPort, _ int) (netlink.Endpoint, error) {
	return 1, f.note("connect:" + to.Addr().String())
}

func (f *fake) Connected(netlink.Transport, netlink.Endpoint) (up bool, err error) {
	f.with(func() { up = !f.silent })
	return up, nil
}

func (f *fake) CreateSession(netlink.Transport, *netlink.Endpoint, uint16, uint16) (netlink.Session, error) {
	f.with(func() { f.live = &sysfs.Session{ID: testSID} })
	return netlink.Session{SID: testSID}, f.note("create")
}

func (f *fake) DestroySession(netlink.Session) error {
	f.with(func() { f.live = nil })
	return f.note("destroy")
}

func (f *fake) Start(netlink.Session) error {
	var err error
	f.with(func() {
		if len(f.startErrors) > 0 {
			err, f.startErrors = f.startErrors[0], f.startErrors[1:]
		} else {
			f.live.Connection.State = "up"
		}
	})
	return errors.Join(err, f.note("start"))
}

func (f *fake) Stop(_ netlink.Session, mode netlink.StopMode) error {
	return f.note(map[netlink.StopMode]string{netlink.Recover: "hold", netlink.Terminate: "stop"}[mode])
}

func (f *fake) Unbind(netlink.Session) error {
	f.with(func() {
		if !f.silent {
			time.AfterFunc(f.flushTime, func() { f.raise(netlink.Event{Kind: netlink.Unbound}) })
		}
	})
	return f.note("unbind")
}

func (f *fake) Send(_ netlink.Session, request *iscsi.Header, _ []byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.silent {
		return nil
	}
	answer := netlink.Event{Kind: netlink.ReceivedPDU}
	switch request.Opcode() {
	case iscsi.OpLoginRequest:
		f.calls, f.isids = append(f.calls, "login"), append(f.isids, iscsi.ParseLoginRequest(request).ISID)
		response := iscsi.LoginResponse{Transit: true, CurrentStage: iscsi.StageOperational, NextStage: iscsi.StageFullFeature, TaskTag: 7 << 28}
		answer.Data = []byte("RDMAExtensions=Yes\x00")
		if len(f.answers) > 0 {
			response.Status, f.answers, answer.Data = f.answers[0], f.answers[1:], []byte("TargetAddress=192.0.2.9:3260,1\x00")
		}
		response.Encode(&answer.Header)
	case iscsi.OpLogoutRequest:
		f.calls = append(f.calls, "logout")
		(&iscsi.LogoutResponse{}).Encode(&answer.Header)
	default:
		(&iscsi.NOPIn{}).Encode(&answer.Header)
	}
	f.raise(answer)
	return nil
}

func (f *fake) Session(int) (live sysfs.Session, err error) {
	f.with(func() {
		if live = *cmp.Or(f.live, &live); f.live == nil {
			err = fs.ErrNotExist
		}
	})
	return live, err
}

func (f *fake) Scan(int) error {
	if f.duringScan != nil {
		f.duringScan()
	}
	return f.note("scan")
}

func (f *fake) readDeviceIDs(url initiator.URL, _ initiator.Options, _ []uint16) (map[uint16]initiator.DeviceID, error) {
	_ = f.note(map[bool]string{false: "query:tcp", true: "query:iser"}[url.ISER])
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.queryDropsConnection {
		f.raise(netlink.Event{Kind: netlink.ConnectionFailed})
	}
	if f.queryErr != nil {
		return nil, f.queryErr
	}
	return f.targetIDs, nil
}

func (f *fake) RemoveDevice(device sysfs.Device) error {
	_ = f.note(fmt.Sprintf("remove:%d", device.LUN))
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.removalErr != nil {
		return f.removalErr
	}
	return os.RemoveAll(f.getDeviceDirectory())
}

func (f *fake) Sessions() ([]sysfs.Session, error) {
	live, err := f.Session(testSID)
	return []sysfs.Session{live}, err
}

func (f *fake) HasConnection(sid int) bool {
	_, err := f.Session(sid)
	return err == nil
}

func (f *fake) storedSettings(live sysfs.Session) settings {
	s := testSettings()
	s.keepLive(live)
	return s
}

func (f *fake) storedCHAP(node, int) chap.Config {
	if f.record == nil {
		return chap.Config{}
	}
	return f.record()
}

func (f *fake) Set(_ netlink.Session, param netlink.Param, value string) error {
	if param == netlink.Password {
		f.with(func() { f.passwords = append(f.passwords, value) })
	}
	return nil
}

func (f *fake) Disconnect(netlink.Transport, netlink.Endpoint) error     { return f.note("hangup") }
func (f *fake) Bind(netlink.Session, netlink.Endpoint) error             { return f.note("bind") }
func (f *fake) CreateConnection(netlink.Session) error                   { return nil }
func (f *fake) DestroyConnection(netlink.Session) error                  { return nil }
func (f *fake) SetHost(netlink.Session, netlink.HostParam, string) error { return nil }
func (f *fake) RequestStatistics(netlink.Session) error                  { return nil }
func (f *fake) Flush()                                                   {}
func (f *fake) Devices(sid int) ([]sysfs.Device, error)                  { return f.root.Devices(sid) }
func (f *fake) transport(string) (netlink.Transport, error)              { return 1, nil }
func (f *fake) TargetState(int) string                                   { return f.targetState }
func (f *fake) identify(*settings) error                                 { return nil }
func (f *fake) resetsConnections() bool                                  { return !f.lingers }
func (f *fake) Identity() control.Identity                               { return control.Identity{} }
func (f *fake) checkLogout(int) error                                    { return nil }
func (f *fake) explainISER(netip.AddrPort) string                        { return "a likely cause" }
