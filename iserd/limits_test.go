package main

import (
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/net/rdma"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/pdu/iscsi"
	wire "rdmastor/pdu/scsi"
)

const targetName, hostName = "iqn.2026-01.test:disk", "iqn.2026-01.test:host"

var must = daemontest.Must

func dialISER(p *daemontest.Process, depth int) (*initiator.Session, error) {
	return initiator.Dial(
		initiator.URL{ISER: true, Portal: initiator.Portal{Host: p.Addr.Addr().String(), Port: p.Addr.Port()}, Target: targetName},
		initiator.Options{InitiatorName: hostName, Depth: depth, RDMA: rdma.IWARP, Timeout: 4 * patience})
}

// A rudePeer sends over TCP what package initiator never would, and leaves answers unread.
type rudePeer struct {
	t     *testing.T
	tcp   *net.TCPConn
	cmdSN uint32
}

func (r *rudePeer) send(pdu interface{ Encode(*iscsi.Header) }, data []byte) {
	var h iscsi.Header
	pdu.Encode(&h)
	_, err := r.tcp.Write(slices.Concat(h[:], data, make([]byte, iscsi.Padding(len(data)))))
	must(r.t, err)
}

// header leaves the PDU's data unread.
func (r *rudePeer) header() *iscsi.Header {
	var h iscsi.Header
	_, err := io.ReadFull(r.tcp, h[:])
	must(r.t, err)
	return &h
}

func (r *rudePeer) data(h *iscsi.Header) []byte {
	data := make([]byte, h.DataLength()+iscsi.Padding(h.DataLength()))
	_, err := io.ReadFull(r.tcp, data)
	must(r.t, err)
	return data
}

// offer sends a Login Request, which is the last or else to be continued.
func (r *rudePeer) offer(text []byte, last bool, want iscsi.LoginStatus) string {
	r.t.Helper()
	local := r.tcp.LocalAddr().(*net.TCPAddr)
	r.send(&iscsi.LoginRequest{
		Transit: last, Continue: !last, CurrentStage: iscsi.StageOperational, NextStage: iscsi.StageFullFeature,
		DataLength: len(text), ISID: [6]byte{0x80, local.IP.To4()[3], byte(local.Port >> 8), byte(local.Port)},
	}, text)
	h := r.header()
	r.data(h)
	status := iscsi.ParseLoginResponse(h).Status
	if status != want {
		r.t.Fatalf("the login got %v, want %v", status, want)
	}
	return status.String()
}

func names(initiator string) []byte {
	return iscsi.AppendPair(iscsi.AppendPair(nil, "InitiatorName", initiator), "TargetName", targetName)
}

func connect(t *testing.T, p *daemontest.Process, host byte) *rudePeer {
	return &rudePeer{t: t, tcp: p.Connect(host)}
}

func logIn(t *testing.T, p *daemontest.Process, host byte) *rudePeer {
	r := connect(t, p, host)
	r.offer(names(hostName), true, iscsi.LoginSuccess)
	return r
}

func (r *rudePeer) start(opcode wire.Opcode, lun uint16, length int) {
	r.send(&iscsi.SCSICommand{
		Final: true, Read: opcode == wire.Read16, Write: opcode == wire.Write16, LUN: wire.EncodeLUN(lun),
		TaskTag: r.cmdSN, CmdSN: r.cmdSN, ExpectedLength: uint32(length), CDB: daemontest.BlockCDB(opcode, 0, length),
	}, nil)
	r.cmdSN++
}

func TestLimits(t *testing.T) {
	limits := []daemontest.Limit{
		{Name: "connections", Args: []string{"--max-connections=512"}, Cause: "all that --max-connections allows", Approach: fillConnections},
		{Name: "connections of a host", Args: []string{"--max-connections=512"}, Cause: "half of --max-connections", Approach: fillHost},
		{Name: "login text", Cause: "longer than 65536 bytes", Approach: fillLoginText},
		{Name: "name length", Cause: "longer than 223 bytes", Approach: useLongestName},
		{Name: "data in a PDU", Cause: "16777215 bytes of data, more than", Approach: announceHugePDU},
		{Name: "transfer size", Cause: wire.InvalidFieldInCDB.String(), Approach: readTheMost},
		{Name: "buffers of a session", Args: []string{"--buffer-limit=768M"}, Cause: "8 writes have buffers", Approach: withholdData},
		{Name: "buffers in all", Cause: "--buffer-limit", Approach: leaveReadsUntaken},
	}
	for i := range limits {
		limits[i].Args = append(limits[i].Args, "--name", targetName)
	}
	daemontest.CheckLimits(t, limits...)
}

func fillConnections(t *testing.T, p *daemontest.Process) func() string {
	for i := range 512 {
		logIn(t, p, byte(1+i%2))
	}
	return func() string { return connect(t, p, 3).offer(names(hostName), true, iscsi.LoginOutOfResources) }
}

func fillHost(t *testing.T, p *daemontest.Process) func() string {
	for range 255 {
		logIn(t, p, 1)
	}
	last, err := dialISER(p, 1)
	must(t, err)
	t.Cleanup(last.Close)
	return func() string {
		_, err := dialISER(p, 1)
		if err == nil {
			t.Fatal("one more iSER login was admitted")
		}
		return err.Error()
	}
}

func fillLoginText(t *testing.T, p *daemontest.Process) func() string {
	r, text := connect(t, p, 1), []byte(strings.Repeat("x", 8192))
	for range 8 {
		r.offer(text, false, iscsi.LoginSuccess)
	}
	return func() string { return r.offer(text[:1], false, iscsi.LoginInitiatorError) }
}

func useLongestName(t *testing.T, p *daemontest.Process) func() string {
	longest := hostName + strings.Repeat("x", 223-len(hostName))
	connect(t, p, 1).offer(names(longest), true, iscsi.LoginSuccess)
	return func() string { return connect(t, p, 1).offer(names(longest+"x"), true, iscsi.LoginInitiatorError) }
}

func announceHugePDU(t *testing.T, p *daemontest.Process) func() string {
	r := logIn(t, p, 1)
	return func() string {
		r.send(&iscsi.NOPOut{Immediate: true, DataLength: iscsi.MaxDataLength}, nil)
		answer, err := io.ReadAll(r.tcp)
		if len(answer) > 0 || err != nil {
			t.Errorf("the target answered % x, %v", answer, err)
		}
		return ""
	}
}

func readTheMost(t *testing.T, p *daemontest.Process) func() string {
	session, err := dialISER(p, 1)
	must(t, err)
	t.Cleanup(session.Close)
	data := make([]byte, scsi.MaxTransfer+512)
	read := func(length int) error {
		return session.Do(&initiator.Command{CDB: daemontest.BlockCDB(wire.Read16, 0, length), Data: data[:length]})
	}
	must(t, read(scsi.MaxTransfer))
	return func() string { return fmt.Sprint(read(len(data))) }
}

// withholdData starts 2 GiB of writes. Those past the limit wait, and get no R2T.
func withholdData(t *testing.T, p *daemontest.Process) func() string {
	r := logIn(t, p, 1)
	return func() string {
		for i := range uint16(127) {
			r.start(wire.Write16, i%8, scsi.MaxTransfer)
		}
		r.send(&iscsi.NOPOut{Immediate: true, TaskTag: 1000, TransferTag: iscsi.NoTag}, nil)
		asked := 0
		for r.header().Opcode() == iscsi.OpR2T {
			asked++
		}
		return fmt.Sprintf("%d writes have buffers", asked)
	}
}

// leaveReadsUntaken asks for 1.5 GiB, and takes none of it.
func leaveReadsUntaken(t *testing.T, p *daemontest.Process) func() string {
	read := func() *iscsi.Header {
		r := logIn(t, p, 1)
		r.start(wire.Read16, 0, scsi.MaxTransfer)
		return r.header()
	}
	for range 96 {
		read()
	}
	return func() string {
		if h := read(); h.Opcode() != iscsi.OpSCSIResponse || wire.Status(iscsi.ParseSCSIResponse(h).Status) != wire.Busy {
			t.Errorf("one more read got a %v", h.Opcode())
		}
		return ""
	}
}
