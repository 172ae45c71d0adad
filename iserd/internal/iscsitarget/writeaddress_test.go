package iscsitarget_test

import (
	"bytes"
	"fmt"
	"slices"
	"testing"
	"time"

	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/iser"
	wire "rdmastor/pdu/scsi"
	"rdmastor/verbs"
)

// linuxKeys are among those that open-iscsi offers.
var linuxKeys = []string{"ImmediateData=Yes", "InitialR2T=No", "FirstBurstLength=262144", "TargetRecvDataSegmentLength=8192"}

// A bufferLayout places a write's data in the initiator's registered memory.
type bufferLayout struct {
	// padding is how many registered zero bytes are on each side of the data.
	padding int
	// immediateLength, unless 0, is sent in place of all that the login allows.
	immediateLength int
}

// writeWithLayout returns an error if the connection ends before the response.
func (p *peer) writeWithLayout(data []byte, layout bufferLayout) error {
	memory := slices.Concat(make([]byte, layout.padding), data, make([]byte, layout.padding))
	region, err := p.rdma.Register(memory, verbs.RemoteRead|verbs.RemoteInvalidate)
	must(p.rig, err)
	command := p.newCommand(ramLUN, blockCDB(wire.Write16, 0, len(data)), len(data), true)
	if p.keys["ImmediateData"] == "Yes" {
		command.DataLength = min(len(data), p.segment(), p.number("FirstBurstLength", 65536))
		if layout.immediateLength > 0 {
			command.DataLength = layout.immediateLength
		}
	}
	control := iser.Control{WriteValid: true, WriteSTag: region.RemoteKey, WriteAddr: region.Addr + uint64(layout.padding)}
	if p.linuxRule {
		control.WriteAddr += uint64(command.DataLength)
	}
	p.sendWith(control, &command, data[:command.DataLength])
	header, _, err := p.tryReceive()
	if status := wire.Status(iscsi.ParseSCSIResponse(&header).Status); err == nil && status != wire.Good {
		p.rig.Fatalf("the write ended with status %v", status)
	}
	return err
}

func TestWriteAddressIsNeverMisread(t *testing.T) {
	const length = 64 << 10
	patterns := map[string][]byte{
		"noise":         noise(1, length),
		"leading zeros": slices.Concat(make([]byte, length/2), noise(2, length/2)),
	}
	layouts := map[string]struct {
		bufferLayout
		mayDisconnect bool
	}{
		"exact registration":    {bufferLayout{}, false},
		"pooled registration":   {bufferLayout{padding: length}, false},
		"even immediate length": {bufferLayout{padding: length, immediateLength: 4096}, true},
		"even length, exact":    {bufferLayout{immediateLength: 4096}, true},
		"two-byte alignment":    {bufferLayout{padding: length + 2}, true},
		"odd address, 1 mod 4":  {bufferLayout{padding: length + 1}, true},
		"odd address, 3 mod 4":  {bufferLayout{padding: length + 3}, true},
		"malloc alignment":      {bufferLayout{padding: length + 16}, false},
	}
	for _, linuxRule := range []bool{true, false} {
		for _, claim := range []string{"nothing", "Hello", "TaggedBufferForSolicitedDataOnly=Yes", "TaggedBufferForSolicitedDataOnly=No"} {
			for patternName, data := range patterns {
				for layoutName, layout := range layouts {
					t.Run(fmt.Sprintf("linuxRule=%v/%s/%s/%s", linuxRule, claim, patternName, layoutName), func(t *testing.T) {
						r := newRig(t)
						logIn := func() *peer {
							keys := []string{"ImmediateData=Yes", "InitialR2T=Yes", "FirstBurstLength=262144"}
							if claim != "nothing" && claim != "Hello" {
								keys = append(keys, claim)
							}
							p := r.connectWith(fromLinux).login(keys...)
							if p.linuxRule = linuxRule; claim == "Hello" {
								p.hello(1)
							}
							return p
						}
						if err := logIn().writeWithLayout(data, layout.bufferLayout); err != nil {
							isLikeLinux := linuxRule && (claim == "nothing" || claim == "TaggedBufferForSolicitedDataOnly=Yes")
							if !layout.mayDisconnect && (patternName == "noise" || isLikeLinux) {
								t.Fatalf("the connection ended: %v; the reports are %+v", err, r.Host.Reports())
							}
							checkRetryWithoutImmediateData(t, r, logIn, data)
						}
						if !bytes.Equal(r.Stored(ramLUN, 0, length), data) {
							t.Error("the store differs from the data written")
						}
					})
				}
			}
		}
	}
}

func checkRetryWithoutImmediateData(t *testing.T, r *rig, logIn func() *peer, data []byte) {
	t.Helper()
	r.AwaitReport("iSER address could not be verified")
	if !bytes.Equal(r.Stored(ramLUN, 0, len(data)), make([]byte, len(data))) {
		t.Fatal("a write that ended the connection has changed the store")
	}
	p := logIn()
	if p.keys["ImmediateData"] != "No" {
		t.Fatalf("the next login has ImmediateData=%s, expected No", p.keys["ImmediateData"])
	}
	must(t, p.writeWithLayout(data, bufferLayout{}))
}

// A buffer at an odd address makes alignment select the wrong convention.
func TestProbeRejectsWrongConvention(t *testing.T) {
	for name, test := range map[string]struct {
		linuxRule bool
		padding   int
	}{
		"RFC, probe within the registration":  {false, 16<<10 + 3},
		"RFC, probe outside the registration": {false, 3},
		"Linux":                               {true, 16<<10 + 1},
	} {
		t.Run(name, func(t *testing.T) {
			r, data := newRig(t), noise(3, 64<<10)
			logIn := func() *peer {
				p := r.connectWith(fromLinux).login(linuxKeys...)
				p.linuxRule = test.linuxRule
				return p
			}
			if logIn().writeWithLayout(data, bufferLayout{padding: test.padding}) == nil {
				t.Fatal("the write succeeded, expected the connection to end")
			}
			checkRetryWithoutImmediateData(t, r, logIn, data)
		})
	}
}

func TestLinuxWriteOf4KiBAdvertisesNoBuffer(t *testing.T) {
	r, data := newRig(t), noise(4, 4096)
	p := r.connectWith(fromLinux).login(linuxKeys...)
	if x := p.write(ramLUN, 0, data); x.status != wire.Good || len(p.advertised) > 0 || !bytes.Equal(r.Stored(ramLUN, 0, len(data)), data) {
		t.Errorf("got status %v and STags %x, expected GOOD, none and the data stored", x.status, p.advertised)
	}
}

func TestConcurrentProbesAndAbort(t *testing.T) {
	const length, count = 32 << 10, 16
	r := newRig(t)
	p := r.connectWith(fromLinux).login(linuxKeys...)
	p.linuxRule = true
	aborted := p.startWrite(ramLUN, 0, noise(0, length))
	p.manage(iscsi.TaskAbort, ramLUN, aborted.tag)
	p.awaitManaged(iscsi.TaskComplete)
	if !aborted.done && !bytes.Equal(r.Stored(ramLUN, 0, length), make([]byte, length)) {
		t.Error("the aborted write has changed the store")
	}
	var writes []*exchange
	for i := range count {
		writes = append(writes, p.startWrite(ramLUN, i*length, noise(byte(i+1), length)))
	}
	for i, x := range writes {
		if p.await(x).status != wire.Good || !bytes.Equal(r.Stored(ramLUN, i*length, length), x.data) {
			t.Errorf("write %d: got status %v, expected GOOD and the data stored", i, x.status)
		}
	}
}

func TestUniformDataDoesNotSetConvention(t *testing.T) {
	const length = 64 << 10
	r := newRig(t)
	logIn := func() *peer { return r.connectWith(fromLinux).login(linuxKeys...) }
	p := logIn()
	// Under the RFC's convention, this address is indistinguishable from that of an aligned Linux buffer.
	layout := bufferLayout{padding: length + 15}
	must(t, p.writeWithLayout(make([]byte, length), layout))
	data := noise(5, length)
	if p.writeWithLayout(data, layout) == nil {
		t.Fatal("the second write succeeded, expected its probe to end the connection")
	}
	checkRetryWithoutImmediateData(t, r, logIn, data)
}

func TestUniformDataIsRefusedAfterRFCClaim(t *testing.T) {
	const length = 64 << 10
	for _, claim := range []string{"Hello", "TaggedBufferForSolicitedDataOnly=No"} {
		t.Run(claim, func(t *testing.T) {
			r, data := newRig(t), slices.Concat(make([]byte, length/2), noise(6, length/2))
			logIn := func() *peer {
				if claim != "Hello" {
					return r.connectWith(fromLinux).login("ImmediateData=Yes", "InitialR2T=Yes", "FirstBurstLength=262144", claim)
				}
				p := r.connectWith(fromLinux).login(linuxKeys...)
				p.hello(1)
				return p
			}
			if logIn().writeWithLayout(data, bufferLayout{padding: length + 511}) == nil {
				t.Fatal("the write succeeded, expected the connection to end")
			}
			checkRetryWithoutImmediateData(t, r, logIn, data)
		})
	}
}

func TestInterruptedProbeKeepsImmediateData(t *testing.T) {
	// The peer answers an RDMA Read only while it polls, so the probe is still running after this delay.
	const processingDelay = 100 * time.Millisecond
	for name, interrupt := range map[string]func(r *rig, p *peer, write *exchange){
		"abort and disconnect": func(_ *rig, p *peer, write *exchange) {
			p.manage(iscsi.TaskAbort, ramLUN, write.tag)
			time.Sleep(processingDelay)
			p.close()
		},
		"protocol error":        func(_ *rig, p *peer, _ *exchange) { p.sendRaw([]byte{0xff}) },
		"session reinstatement": func(r *rig, _ *peer, _ *exchange) { r.connectWith(fromLinux).login(linuxKeys...) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			p := r.connectWith(fromLinux).login(linuxKeys...)
			p.linuxRule = true
			write := p.startWrite(ramLUN, 0, noise(7, 64<<10))
			time.Sleep(processingDelay)
			interrupt(r, p, write)
			r.Eventually("a report of the connection's end", func() bool { return len(r.Host.Reports()) > 0 })
			if got := r.connectWith(fromLinux).login(linuxKeys...).keys["ImmediateData"]; got != "Yes" {
				t.Errorf("the next login has ImmediateData=%s, expected Yes; the reports are %+v", got, r.Host.Reports())
			}
		})
	}
}
