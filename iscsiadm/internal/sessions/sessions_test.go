package sessions

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/exit"
)

type options = admin.Options

func TestWithoutSessions(t *testing.T) {
	f := newFixture(t)
	f.want(options{}, "", "iscsiadm: No active sessions.\n", 21)
	f.want(options{Logout: true}, "", "iscsiadm: No matching sessions found\n", 21)
	f.want(options{Rescan: true}, "", "iscsiadm: No session found.\n", 21)
	f.want(options{Stats: true}, "", "iscsiadm: No session found.\n", 21)
	f.want(options{Mode: "host"}, "", "iscsiadm: No iSCSI hosts.\n", 21)
	f.want(options{Session: "3", Logout: true}, "", "iscsiadm: could not read session targetname: 5\niscsiadm: Could not get session info for sid 3\n", 22)
	f.want(options{Session: "0", Logout: true}, "", "iscsiadm: 0 is an invalid session ID or path\n", 1)
	f.want(options{Mode: "host", Print: 5}, "", "iscsiadm: Invalid info level 5. Try 0 - 4.\n", 7)
}

func TestListSkipsWhatIsHalfThereAndEscapesNames(t *testing.T) {
	f := newFixture(t)
	f.add(2, "tcp", "iqn.a\ntcp:\x1b", "192.0.2.2")
	f.add(10, "iser", "iqn.b", "2001:db8::2")
	f.add(3, "tcp", "(null)", "192.0.2.2")
	f.add(4, "tcp", "iqn.gone", "192.0.2.2")
	f.add(5, "tcp", "iqn.going", "192.0.2.2")
	f.must(os.RemoveAll(f.root + "/devices/platform/host9/session4"))
	f.must(os.Remove(f.root + "/class/iscsi_connection/connection5:0"))
	f.want(options{}, "iser: [10] [2001:db8::2]:3260,1 iqn.b (non-flash)\ntcp: [2] 192.0.2.2:3260,1 iqn.a\\ntcp:\\x1b (non-flash)\n", "", 0)
}

const fullTree = `iSCSI Transport Class version 2.0-870
version 9.9
Target: iqn.a (non-flash)
	Current Portal: 192.0.2.3:99,1
	Persistent Portal: 192.0.2.2:3260,1
		**********
		Interface:
		**********
		Iface Name: default
		Iface Transport: tcp
		Iface Initiatorname: iqn.me
		Iface IPaddress: 192.0.2.1
		Iface HWaddress: default
		Iface Netdev: default
		SID: 1
		iSCSI Connection State: LOGGED IN
		iSCSI Session State: LOGGED_IN
		Internal iscsid Session State: NO CHANGE
		*********
		Timeouts:
		*********
		Recovery Timeout: 120
		Target Reset Timeout: 30
		LUN Reset Timeout: 31
		Abort Timeout: 15
		*****
		CHAP:
		*****
		username: alice
		password: ********
		username_in: <empty>
		password_in: ********
		************************
		Negotiated iSCSI params:
		************************
		HeaderDigest: CRC32C
		DataDigest: None
		MaxRecvDataSegmentLength: 262144
		MaxXmitDataSegmentLength: 8192
		FirstBurstLength: 65536
		MaxBurstLength: 262144
		ImmediateData: Yes
		InitialR2T: No
		MaxOutstandingR2T: 1
		************************
		Attached SCSI devices:
		************************
		Host Number: 6	State: running
		scsi6 Channel 00 Id 0 Lun: 0
		scsi6 Channel 00 Id 0 Lun: 1
			Attached scsi disk sdb		State: running
`

func TestTree(t *testing.T) {
	f := newFixture(t)
	disk := f.add(1, "tcp", "iqn.a", "192.0.2.2")
	f.add(2, "tcp", "iqn.a", "192.0.2.2")
	f.wantWithin(options{Print: 1}, "Current Portal: 192.0.2.2:3260,1\n", "NO CHANGE\n\n\t\t**********\n")
	f.write("class/iscsi_connection/connection1:0", "address=192.0.2.3 port=99")
	for _, session := range []string{"1", disk, f.root + "/class/iscsi_session/session1"} {
		f.want(options{Print: 3, Session: session}, fullTree, "", 0)
	}
	f.wantWithin(options{Print: 2, ShowSecrets: true}, "password: hush\n\t\tusername_in: <empty>\n\t\tpassword: <empty>\n")
	f.failing[1] = exit.DaemonUnreachable
	f.wantWithin(options{Print: 1, Session: "1"}, "Connection State: Unknown\n\t\tiSCSI Session State: LOGGED_IN\n")
	f.want(options{Print: 4}, "", "iscsiadm: Invalid info level 4. Try 0 - 3.\n", 7)
}

func TestHosts(t *testing.T) {
	f := newFixture(t)
	f.add(1, "tcp", "iqn.a", "192.0.2.2")
	f.add(2, "iser", "iqn.b", "192.0.2.2")
	f.want(options{Mode: "host"}, "tcp: [6] 192.0.2.1,[<empty>],<empty> <empty>\niser: [7] 192.0.2.1,[<empty>],<empty> <empty>\n", "", 0)
	f.want(options{Mode: "host", Host: "7", Print: 1}, "Host Number: 7\n\tState: running\n\tTransport: iser\n\tInitiatorname: <empty>\n"+
		"\tIPaddress: 192.0.2.1\n\tHWaddress: <empty>\n\tNetdev: <empty>\n", "", 0)
	f.wantWithin(options{Mode: "host", Print: 4}, "\tSessions:\n\t*********\n\tTarget: iqn.a (non-flash)\n\t\tCurrent Portal",
		"NO CHANGE\n\t\t\t************************\n\t\t\tNegotiated", "*\n\t\t\tscsi7 Channel 00 Id 0 Lun: 0\n")
}

func TestJSON(t *testing.T) {
	f := newFixture(t)
	f.add(1, "tcp", "iqn.a", "192.0.2.2")
	f.wantWithin(options{JSON: true}, `"version": 1`, `"target": "iqn.a"`, `"disk": "sdb"`, `"HeaderDigest": "CRC32C"`)
	f.wantWithin(options{JSON: true, ShowSecrets: true}, `"password": "hush"`)
	f.wantWithin(options{JSON: true, Stats: true}, `"txdata_octets": 1099511627776`)
	f.wantWithin(options{JSON: true, Mode: "host"}, `"number": 6`, `"sids"`)
	if out, _, _ := f.run(options{JSON: true}); strings.Contains(out, "hush") {
		t.Errorf("the password is shown without -S: %s", out)
	}
}

func TestActions(t *testing.T) {
	const one, two = "[sid: 1, target: iqn.a, portal: 192.0.2.2,3260]", "[sid: 2, target: iqn.b, portal: 192.0.2.2,3260]"
	f := newFixture(t)
	disk := f.add(1, "tcp", "iqn.a", "192.0.2.2")
	f.add(2, "tcp", "iqn.b", "192.0.2.2")
	f.want(options{Rescan: true, Session: "1"}, "Rescanning session "+one+"\n", "", 0)
	for path, want := range map[string]string{disk + "/rescan": "1", f.root + "/class/scsi_host/host6/scan": "- - -", f.root + "/class/scsi_host/host7/scan": "\n"} {
		if got, err := os.ReadFile(path); string(got) != want {
			t.Errorf("%s has %q (%v), want %q", path, got, err, want)
		}
	}
	f.failing[2] = exit.Busy
	f.want(options{Stats: true}, "Stats for session "+one+"\niSCSI SNMP:\n\ttxdata_octets: 1099511627776\niSCSI Extended:\n\teh_abort_cnt: 2\n",
		"iscsiadm: the cause\niscsiadm: Could not execute operation on all sessions: device or resource in use\n", 28)
	f.want(options{Logout: true}, "Logging out of session "+one+"\nLogging out of session "+two+"\nLogout of "+one+" successful.\n",
		"iscsiadm: Could not logout of "+two+".\niscsiadm: initiator reported error (28 - device or resource in use)\n"+
			"iscsiadm: the cause\niscsiadm: Could not logout of all requested sessions\n", 28)
}

func TestMatch(t *testing.T) {
	f := newFixture(t)
	f.add(1, "tcp", "iqn.a", "127.0.0.1")
	f.add(2, "iser", "iqn.a", "2001:db8::2")
	f.add(3, "tcp", "iqn.b", "2001:db8::2")
	for _, test := range []struct {
		filter Filter
		want   string
	}{
		{Filter{Port: -1}, "123"},
		{Filter{Target: "iqn.a", Port: 3260}, "12"},
		{Filter{Port: 3261}, ""},
		{Filter{Address: "localhost"}, "1"},
		{Filter{Address: "2001:DB8:0::2"}, "23"},
		{Filter{Ifaces: []string{"default"}, Transport: "iser"}, "13"},
		{Filter{Ifaces: []string{"iser"}}, "2"},
		{Filter{Ifaces: []string{"iser"}, Transport: "tcp"}, ""},
	} {
		list, err := f.manager(admin.Streams{}).Match(test.filter)
		got := ""
		for _, s := range list {
			got += fmt.Sprint(s.ID)
		}
		if got != test.want || err != nil {
			t.Errorf("%+v matched %q (%v), want %q", test.filter, got, err, test.want)
		}
	}
}
