package iscsitarget_test

import (
	"encoding/binary"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/server/config"
	"rdmastor/internal/testkit/storetest"
	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/iser"
	wire "rdmastor/pdu/scsi"
)

func pdu(header encoder, data []byte) []byte {
	var h iscsi.Header
	header.Encode(&h)
	return slices.Concat(h[:], data, make([]byte, iscsi.Padding(len(data))))
}

func loginPDU(from, to iscsi.Stage, pairs ...string) []byte {
	data := text(pairs...)
	return pdu(&iscsi.LoginRequest{Transit: to > from, CurrentStage: from, NextStage: to, DataLength: len(data)}, data)
}

// play sends a stream of PDUs, and returns once the target has hung up.
func (c *cable) play(stream []byte, inTurn bool) {
	if c.tcp != nil {
		c.sendRaw(stream)
		_ = c.tcp.(*net.TCPConn).CloseWrite()
		must(c.rig, c.tcp.SetReadDeadline(time.Now().Add(storetest.Patience)))
		if _, err := io.Copy(io.Discard, c.tcp); err != nil && err.(net.Error).Timeout() { //nolint:errorlint // A socket's errors are all of that type.
			c.rig.Fatal("the target did not hang up")
		}
		return
	}
	for len(stream) >= iscsi.HeaderLength {
		h := (*iscsi.Header)(stream)
		n := min(len(stream), iscsi.HeaderLength+h.DataLength()+iscsi.Padding(h.DataLength()))
		message := append(make([]byte, iser.HeaderLength), stream[:n]...)
		// Bytes that most PDUs leave zero choose the buffers, whose keys are never valid.
		(&iser.Control{ReadValid: h[2]&1 != 0, WriteValid: h[2]&2 != 0, ReadSTag: binary.BigEndian.Uint32(h[16:])}).Encode(message)
		c.sendRaw(message)
		if stream = stream[n:]; inTurn {
			_, _ = c.poll(time.Now().Add(5 * time.Millisecond))
		}
	}
	c.sendRaw([]byte{0})
	for {
		if _, _, err := c.tryReceive(); err != nil {
			return
		}
	}
}

// fuzzRig runs each input on a new connection to one target, which must then hold nothing.
func fuzzRig(f *testing.F, r *rig, run func(p *peer, stream []byte)) {
	f.Fuzz(func(t *testing.T, overRDMA bool, stream []byte) {
		each := *r.Rig
		each.TB = t
		via := overTCP
		if overRDMA {
			via = overISER
		}
		run((&rig{&each}).connect(via), stream[:min(len(stream), 32<<10)])
		each.AwaitNothingHeld()
	})
}

func FuzzLoginAdmitsNobodyWithoutTheSecret(f *testing.F) {
	names := []string{"InitiatorName=" + hostName, "TargetName=" + targetName}
	write := pdu(&iscsi.SCSICommand{
		Final: true, Write: true, LUN: wire.EncodeLUN(ramLUN), DataLength: 512, ExpectedLength: 512, CDB: blockCDB(wire.Write16, 0, 512),
	}, noise(1, 512))
	sendTargets := text("SendTargets=All")
	for _, overRDMA := range []bool{false, true} {
		f.Add(overRDMA, slices.Concat(loginPDU(iscsi.StageOperational, iscsi.StageFullFeature, append(names, "RDMAExtensions=Yes")...), write))
		f.Add(overRDMA, slices.Concat(
			loginPDU(iscsi.StageSecurity, iscsi.StageOperational, append(names, "AuthMethod=CHAP,None")...),
			loginPDU(iscsi.StageSecurity, iscsi.StageSecurity, "CHAP_A=5,7"),
			loginPDU(iscsi.StageSecurity, iscsi.StageFullFeature, "CHAP_N=user", "CHAP_R=0x00112233445566778899aabbccddeeff"), write))
		f.Add(overRDMA, slices.Concat(
			loginPDU(iscsi.StageOperational, iscsi.StageFullFeature, names[0], "SessionType=Discovery", "MaxRecvDataSegmentLength=512"),
			pdu(&iscsi.TextRequest{Final: true, TransferTag: iscsi.NoTag, DataLength: len(sendTargets)}, sendTargets), write))
	}
	r := newRig(f, func(c *config.Config) {
		c.Targets[0].TPGs[0].DemoAuth = config.Auth{Required: true, CHAP: chap.Config{Initiator: chap.Credential{Name: "user", Secret: "the host's secret"}}}
	})
	fuzzRig(f, r, func(p *peer, stream []byte) {
		p.play(stream, true)
		if commands := r.Commands(); commands > 0 {
			p.rig.Fatalf("%d commands have reached the disks", commands)
		}
	})
}

func FuzzSessionAlwaysEnds(f *testing.F) {
	const firstCmdSN = 0xffff_fff0
	command := func(n uint32, lun uint16, opcode wire.Opcode, final bool, immediate int) []byte {
		return pdu(&iscsi.SCSICommand{
			Final: final, Read: opcode == wire.Read16, Write: opcode == wire.Write16, LUN: wire.EncodeLUN(lun), TaskTag: n,
			CmdSN: firstCmdSN + n, DataLength: immediate, ExpectedLength: 1024, CDB: blockCDB(opcode, 0, 1024),
		}, noise(1, immediate))
	}
	for _, overRDMA := range []bool{false, true} {
		f.Add(overRDMA, slices.Concat(command(0, slowLUN, wire.Write16, false, 512),
			pdu(&iscsi.DataOut{Final: true, TransferTag: iscsi.NoTag, Offset: 512, DataLength: 512}, noise(2, 512)),
			command(1, ramLUN, wire.Read16, true, 0), pdu(&iscsi.LogoutRequest{Immediate: true}, nil)))
		f.Add(overRDMA, slices.Concat(command(0, ramLUN, wire.Write16, true, 0),
			pdu(&iscsi.DataOut{TransferTag: 1, DataLength: 512}, noise(2, 512)),
			pdu(&iscsi.TaskRequest{Immediate: true, Function: iscsi.TaskAbort, LUN: wire.EncodeLUN(ramLUN)}, nil),
			pdu(&iscsi.TaskRequest{Immediate: true, Function: iscsi.TaskLUNReset}, nil),
			pdu(&iscsi.NOPOut{Immediate: true, DataLength: 4}, []byte("ping"))))
	}
	fuzzRig(f, newRig(f), func(p *peer, stream []byte) {
		p.login("ImmediateData=Yes", "InitialR2T=No", "TaggedBufferForSolicitedDataOnly=No").play(stream, false)
	})
}
