package iscsitarget_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"rdmastor/internal/net/rdma"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/daemon"
	"rdmastor/internal/server/session"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/storetest"
	"rdmastor/iserd/internal/iscsitarget"
	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/iser"
	wire "rdmastor/pdu/scsi"
)

// Private data, as initiators send it. InfiniBand pads it with zeros.
var (
	fromLinux    = []byte{0x80, 0, 0, 0}
	fromLibiscsi = []byte{0xc0, 0, 0, 0}
	fromIllumos  = make([]byte, 56)
)

var hostAndDisk = []string{"InitiatorName=iqn.2026-01.test:host", "TargetName=" + targetName}

func (r *rig) connectWith(privateData []byte) *peer {
	return &peer{cable: r.plugWith(overISER, privateData), open: map[uint32]*exchange{}}
}

func (p *peer) hello(version uint8) iser.HelloReply {
	p.rig.Helper()
	hello := make([]byte, iser.HeaderLength)
	(&iser.Hello{MaxVersion: version, MinVersion: version, IRD: 2}).Encode(hello)
	p.sendRaw(hello)
	message, err := p.poll(time.Now().Add(storetest.Patience))
	must(p.rig, err)
	reply, err := iser.ParseHelloReply(message)
	must(p.rig, err)
	return reply
}

func TestEveryKindOfInitiatorWritesTheRightBytes(t *testing.T) {
	const extensions = "RDMAExtensions=Yes"
	for _, kind := range []struct {
		name             string
		privateData      []byte
		keys             []string
		linuxRule, hello bool
		withholds        withholding
		immediate        bool // is agreed on
		invalidates      bool
	}{
		{name: "Linux", privateData: fromLinux, keys: []string{extensions}, linuxRule: true, immediate: true, invalidates: true},
		{
			name: "Linux on InfiniBand", privateData: slices.Concat(fromLinux, make([]byte, 52)), keys: []string{extensions},
			linuxRule: true, immediate: true, invalidates: true,
		},
		{
			name: "Linux with short segments", privateData: fromLinux, keys: []string{extensions, "TargetRecvDataSegmentLength=4096"},
			linuxRule: true, immediate: true, invalidates: true,
		},
		{name: "libiscsi 1.20", privateData: fromLibiscsi, keys: []string{extensions}, linuxRule: true, immediate: true},
		{name: "libiscsi 1.19", privateData: fromLibiscsi, keys: []string{extensions}, withholds: declaresOnly, immediate: true},
		{name: "FreeBSD", privateData: fromLibiscsi, keys: []string{extensions}, withholds: sendsNone, immediate: true},
		{name: "illumos", privateData: fromIllumos, keys: []string{"MaxRecvDataSegmentLength=8192"}, hello: true},
		{name: "illumos with Linux's private data", privateData: fromLibiscsi, hello: true},
		{name: "the RFC, with a Hello", privateData: fromLibiscsi, keys: []string{extensions}, hello: true, immediate: true},
		{
			name: "the RFC, declared", privateData: fromLibiscsi, keys: []string{extensions, "TaggedBufferForSolicitedDataOnly=No"},
			immediate: true,
		},
		{
			name: "Linux's rule, declared, with a Hello", keys: []string{extensions, "TaggedBufferForSolicitedDataOnly=Yes"},
			linuxRule: true, hello: true, immediate: true,
		},
		{name: "the RFC, calling the declaration irrelevant", privateData: fromIllumos, keys: []string{extensions, "TaggedBufferForSolicitedDataOnly=Irrelevant"}},
		{name: "the RFC, with an unreadable declaration", privateData: fromIllumos, keys: []string{extensions, "TaggedBufferForSolicitedDataOnly=Maybe"}},
		{name: "unknown, with reserved bits", privateData: []byte{0x80, 0, 0, 1}, keys: []string{extensions}},
		{name: "unknown, with zero-based addresses", privateData: []byte{0x40, 0, 0, 0}, keys: []string{extensions}},
		{name: "unknown, with one byte", privateData: []byte{0x80}, keys: []string{extensions}},
	} {
		t.Run(kind.name, func(t *testing.T) {
			r := newRig(t)
			p := r.connectWith(kind.privateData)
			p.linuxRule, p.withholds = kind.linuxRule, kind.withholds
			if status := p.loginWith(slices.Concat(hostAndDisk, kind.keys, []string{"ImmediateData=Yes", "InitialR2T=Yes", "FirstBurstLength=65536"})...); status != iscsi.LoginSuccess {
				t.Fatalf("login: %v; the reports are %+v", status, r.Host.Reports())
			}
			if got := p.keys["ImmediateData"] == "Yes"; got != kind.immediate {
				t.Errorf("agreed on %v", agreed(p))
			}
			if got := !iser.ParsePrivateData(p.rdma.Info().PrivateData).NoSendInvalidate; got != kind.invalidates {
				t.Errorf("the target's private data is %x", p.rdma.Info().PrivateData)
			}
			if kind.hello {
				p.hello(1)
			}
			roundTrip(t, r, p)
			// A command that fails must give its STag back too, and one without any must revoke none.
			p.read(ramLUN, diskSize, 512)
			p.await(p.start(p.newCommand(ramLUN, [16]byte{byte(wire.TestUnitReady)}, 0, false), nil))
			var want []uint32
			if kind.invalidates {
				want = p.advertised
			}
			if !slices.Equal(p.invalidated, want) {
				t.Errorf("the target invalidated %x, want %x", p.invalidated, want)
			}
		})
	}
}

func TestLinuxSendsNoUnsolicitedDataOut(t *testing.T) {
	p := newRig(t).connectWith(fromLinux).login("ImmediateData=Yes", "InitialR2T=No")
	if got := fmt.Sprint(agreed(p)); got != "[ImmediateData=Yes InitialR2T=Yes]" {
		t.Errorf("agreed on %s", got)
	}
}

func TestImmediateDataCanBeTurnedOff(t *testing.T) {
	for name, newRig := range map[string]func(*testing.T) *rig{
		"in the TPG": func(t *testing.T) *rig {
			return newRig(t, withTPG(func(g *config.TPG) { g.Params.ImmediateData = false }))
		},
		"by the flag": func(t *testing.T) *rig {
			return &rig{daemontest.New(t, config.Options{Fabric: config.ISCSI, Name: targetName},
				func(cfg *config.Config, host *session.Host) (daemon.Server, error) {
					return iscsitarget.Start(cfg, host, iscsitarget.Options{RDMA: rdma.Auto, NoImmediateData: true})
				})}
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			for _, keys := range [][]string{nil, {"ImmediateData=Yes"}, {"TaggedBufferForSolicitedDataOnly=No"}} {
				if p := r.connectWith(fromLinux).login(keys...); p.keys["ImmediateData"] != "No" {
					t.Errorf("to %v the target said %v", keys, p.keys)
				}
			}
		})
	}
}

func TestUnusableISERKeysAreRefused(t *testing.T) {
	for words, keys := range map[string][]string{
		"RDMAExtensions is not Yes":           {"RDMAExtensions=No"},
		"ImmediateData is neither Yes nor No": {"ImmediateData=Maybe"},
	} {
		r := newRig(t)
		if status := r.connect(overISER).loginWith(slices.Concat(hostAndDisk, keys)...); status != iscsi.LoginInitiatorError {
			t.Errorf("%v: %v", keys, status)
		}
		r.AwaitReport(words)
	}
}

// Only a Send that ends at the header is taken for libiscsi's.
func TestPartOfTheImmediateDataIsAnError(t *testing.T) {
	p := newRig(t).connectWith(fromLibiscsi).login("ImmediateData=Yes")
	command := p.newCommand(ramLUN, blockCDB(wire.Write16, 0, 4096), 4096, true)
	command.DataLength = 4096
	p.sendWith(iser.Control{WriteValid: true}, &command, make([]byte, 512))
	p.awaitDrop("588 bytes where")
}
