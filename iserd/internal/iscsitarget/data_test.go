package iscsitarget_test

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/scsi"
	wire "rdmastor/pdu/scsi"
)

// roundTrip writes sizes either side of every boundary, and checks the stores
// themselves, since a symmetric offset bug would pass a read-back.
func roundTrip(t *testing.T, r *rig, p *peer) {
	t.Helper()
	for i, size := range []int{512, 3584, 4096, 4608, 7680, 8192, 8704, 32768, 33280, 65536, 66048, 262656, 3 << 20} {
		for _, lun := range []uint16{slowLUN, ramLUN} {
			offset, data := 512*(i+1), noise(byte(i), size)
			if x := p.write(lun, offset, data); x.status != wire.Good || x.residual != 0 {
				t.Fatalf("writing %d bytes: %v, %v, residual %d", size, x.status, x.sense, x.residual)
			}
			if !bytes.Equal(r.Stored(lun, offset, size), data) {
				t.Fatalf("LUN %d holds other bytes than the %d written", lun, size)
			}
			if x := p.read(lun, offset, size); x.status != wire.Good || x.residual != 0 || !bytes.Equal(x.data, data) {
				t.Fatalf("reading %d bytes of LUN %d: %v, residual %d, or other bytes", size, lun, x.status, x.residual)
			}
		}
	}
}

var dataModes = [][]string{
	{"ImmediateData=Yes", "InitialR2T=Yes"}, {"ImmediateData=Yes", "InitialR2T=No"},
	{"ImmediateData=No", "InitialR2T=Yes"}, {"ImmediateData=No", "InitialR2T=No"},
}

func agreed(p *peer) []string {
	return []string{"ImmediateData=" + p.keys["ImmediateData"], "InitialR2T=" + p.keys["InitialR2T"]}
}

func TestEveryWayOfSendingDataOverTCP(t *testing.T) {
	for _, mode := range dataModes {
		t.Run(strings.Join(mode, ","), func(t *testing.T) {
			r := newRig(t, func(c *config.Config) { c.Targets[0].TPGs[0].Params.MaxRecvDataSegmentLength = 20_001 })
			p := r.connect(overTCP).login(append(mode, "MaxBurstLength=100000", "FirstBurstLength=65536", "MaxRecvDataSegmentLength=30001")...)
			if got := agreed(p); fmt.Sprint(got) != fmt.Sprint(mode) {
				t.Fatalf("agreed on %v", got)
			}
			roundTrip(t, r, p)
			p.r2ts, p.dataIns = 0, 0
			if p.read(ramLUN, 0, 204_800); p.dataIns != 9 { // 4 for each full burst, and 1
				t.Errorf("a read took %d Data-In PDUs, want 9", p.dataIns)
			}
		})
	}
}

func TestWriteAddressUnderEitherRule(t *testing.T) {
	for _, test := range []struct {
		name, declaration string
		linuxRule         bool
	}{
		{"silent, as Linux", "", true},
		{"silent, as the RFC", "", false},
		{"declared, as Linux", "TaggedBufferForSolicitedDataOnly=Yes", true},
		{"declared, as the RFC", "TaggedBufferForSolicitedDataOnly=No", false},
	} {
		for _, mode := range dataModes {
			t.Run(test.name+"/"+strings.Join(mode, ","), func(t *testing.T) {
				r := newRig(t)
				keys, want := append([]string{"FirstBurstLength=65536"}, mode...), []string{"ImmediateData=No", "InitialR2T=Yes"}
				if test.declaration != "" {
					keys, want = append(keys, test.declaration), mode
				}
				p := r.connect(overISER).login(keys...)
				if p.linuxRule = test.linuxRule; fmt.Sprint(agreed(p)) != fmt.Sprint(want) {
					t.Fatalf("agreed on %v, want %v", agreed(p), want)
				}
				roundTrip(t, r, p)
			})
		}
	}
}

func TestSilenceOnImmediateDataIsNotLeftAtYesOverISER(t *testing.T) {
	r := newRig(t)
	p := r.connect(overISER).login()
	if p.keys["ImmediateData"] != "No" {
		t.Fatalf("the target said %v", p.keys)
	}
	p.keys["ImmediateData"] = "Yes"
	p.startWrite(ramLUN, 0, noise(1, 16384))
	p.awaitDrop("immediate data although ImmediateData=No")
}

func TestResiduals(t *testing.T) {
	badLength := wire.Sense{Key: wire.IllegalRequest, Code: wire.InvalidFieldInCommand}
	onBoth(t, func(t *testing.T, via transport) {
		r := newRig(t)
		p := r.connect(via).login()
		for i, test := range []struct {
			opcode                          wire.Opcode
			asks, expected, residual, moved int
			sense                           wire.Sense
		}{
			{opcode: wire.Read16, asks: 512, expected: 10_000, residual: -9488, moved: 512},
			{opcode: wire.Read16, asks: 1024, expected: 200, residual: 824, moved: 200},
			{opcode: wire.Read16, asks: 512, residual: 512},
			{opcode: wire.Read16, expected: 512, residual: -512},
			{opcode: wire.Read16, asks: 2 * diskSize, expected: 512, residual: -512, sense: wire.Sense{Key: wire.IllegalRequest, Code: wire.LBAOutOfRange}},
			{opcode: wire.Write16, asks: 512, expected: 10_000, residual: -9488, moved: 512},
			{opcode: wire.Write16, asks: 1024, expected: 512, residual: 512, moved: 512},
			{opcode: wire.Write16, asks: 512, expected: 200, residual: 312, sense: badLength},
			{opcode: wire.Write16, asks: 512, residual: 512},
		} {
			old, buffer, write := noise(byte(i), 16384), noise(99, test.expected), test.opcode == wire.Write16
			must(t, r.RAM.Write(old, 0, false))
			wantBuffer, wantDisk := bytes.Clone(buffer), bytes.Clone(old)
			if write {
				copy(wantDisk, buffer[:test.moved])
			} else {
				copy(wantBuffer, old[:test.moved])
			}
			x := p.await(p.start(p.newCommand(ramLUN, blockCDB(test.opcode, 0, test.asks), test.expected, write), buffer))
			if x.residual != test.residual || x.sense != test.sense {
				t.Errorf("%+v: residual %d, %v", test, x.residual, x.sense)
			}
			if !bytes.Equal(buffer, wantBuffer) || !bytes.Equal(r.Stored(ramLUN, 0, len(old)), wantDisk) {
				t.Errorf("%+v: other bytes moved", test)
			}
		}
		if x := p.await(p.start(p.newCommand(ramLUN, [16]byte{byte(wire.Inquiry), 4: 255}, 255, false), make([]byte, 255))); x.residual != 96-255 {
			t.Errorf("INQUIRY: residual %d, want %d", x.residual, 96-255)
		}
	})
}

// More is asked for at once than the connection has buffers or the socket room.
func TestAFullWindowOfLargeTransfers(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r := newRig(t)
		p := r.connect(via).login("InitialR2T=No", "ImmediateData=Yes", "TaggedBufferForSolicitedDataOnly=No", "FirstBurstLength=65536")
		const size = scsi.MaxTransfer/2 + 512 // takes a buffer of MaxTransfer
		data := noise(7, size)
		for _, lun := range []uint16{slowLUN, ramLUN} {
			var writes, reads []*exchange
			for i := range 6 {
				writes = append(writes, p.startWrite(lun, i%3*size, data))
			}
			for _, x := range writes {
				if p.await(x).status != wire.Good {
					t.Fatalf("write: %v, %v", x.status, x.sense)
				}
			}
			for i := range 6 {
				reads = append(reads, p.startRead(lun, i%3*size, size))
			}
			for _, x := range reads {
				if !bytes.Equal(p.await(x).data, data) {
					t.Fatalf("a read of LUN %d returned other bytes: %v", lun, x.status)
				}
			}
		}
	})
}

func TestCommandWindow(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r := newRig(t, func(c *config.Config) { c.Targets[0].TPGs[0].CommandDepth = 2 })
		p := r.connect(via).login()
		if p.maxCmdSN != p.cmdSN+1 {
			t.Fatalf("the window is %d wide, want 2", p.maxCmdSN-p.cmdSN+1)
		}
		hold := r.Slow.HoldWrite(t)
		first, second := p.startWrite(slowLUN, 0, noise(1, 512)), p.startWrite(slowLUN, 0, noise(2, 512))
		p.deliver()
		if p.maxCmdSN != p.cmdSN-1 {
			t.Errorf("the window is not shut: MaxCmdSN %d, next CmdSN %d", p.maxCmdSN, p.cmdSN)
		}
		beyond := p.startWrite(ramLUN, 0, noise(3, 512))
		p.cmdSN--
		p.ping(nil)
		hold.Release()
		p.await(first)
		p.await(second)
		if beyond.done || !bytes.Equal(r.Stored(ramLUN, 0, 512), make([]byte, 512)) {
			t.Error("a command beyond the window was run")
		}
		for range 40 { // CmdSN wraps meanwhile
			p.read(ramLUN, 0, 512)
		}
	})
}
