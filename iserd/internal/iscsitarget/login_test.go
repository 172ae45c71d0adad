package iscsitarget_test

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"rdmastor/internal/server/config"
	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/iser"
	wire "rdmastor/pdu/scsi"
)

func withTPG(change func(*config.TPG)) func(*config.Config) {
	return func(c *config.Config) { change(c.Targets[0].TPGs[0]) }
}

func TestRefusedLoginsSayWhy(t *testing.T) {
	const host, disk = "InitiatorName=iqn.2026-01.test:host", "TargetName=" + targetName
	for _, test := range []struct {
		words  string
		keys   []string
		change func(*config.TPG)
		want   iscsi.LoginStatus
	}{
		{words: "no InitiatorName", keys: []string{disk}, want: iscsi.LoginMissingParameter},
		{words: "no TargetName", keys: []string{host}, want: iscsi.LoginMissingParameter},
		{words: "longer than 223", keys: []string{host + strings.Repeat("x", 223), disk}, want: iscsi.LoginInitiatorError},
		{words: `no target "iqn.x\n"`, keys: []string{host, "TargetName=iqn.x\n"}, want: iscsi.LoginTargetNotFound},
		{words: "SessionType", keys: []string{host, "SessionType=Boot"}, want: iscsi.LoginUnsupportedSessionType},
		{words: "AuthMethod", keys: []string{host, disk, "AuthMethod=CHAP"}, want: iscsi.LoginAuthenticationFailed},
		{words: "twice", keys: []string{host, disk, "InitialR2T=Yes", "InitialR2T=No"}, want: iscsi.LoginInitiatorError},
		{words: "would pass 8192", keys: append(slices.Repeat([]string{"X-k=1"}, 900), host, disk), want: iscsi.LoginInitiatorError},
		{words: "test:host", change: func(g *config.TPG) { g.DemoMode = false }, want: iscsi.LoginNotAuthorized},
		{words: "no chap_userid", change: func(g *config.TPG) { g.DemoAuth.Required = true }, want: iscsi.LoginAuthenticationFailed},
		{words: "enable is false", change: func(g *config.TPG) { g.Enabled = false }, want: iscsi.LoginServiceUnavailable},
		{words: "127.0.0.1", change: func(g *config.TPG) { g.Networks = []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")} }, want: iscsi.LoginNotAuthorized},
	} {
		t.Run(test.words, func(t *testing.T) {
			onBoth(t, func(t *testing.T, via transport) {
				r := newRig(t, withTPG(func(g *config.TPG) {
					if test.change != nil {
						test.change(g)
					}
				}))
				p, keys := r.connect(via), test.keys
				if keys == nil {
					keys = []string{host, disk}
				}
				if got := p.loginWith(append(keys, "RDMAExtensions=Yes")...); got != test.want {
					t.Errorf("got %v, want %v", got, test.want)
				}
				r.AwaitReport(test.words)
			})
		})
	}
}

func TestLoginInStagesAndPieces(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		p := newRig(t).connect(via)
		exchange := func(request iscsi.LoginRequest, data []byte) (iscsi.LoginResponse, string) {
			request.DataLength, request.CmdSN = len(data), p.cmdSN
			p.send(&request, data)
			h, reply := p.receive(iscsi.OpLoginResponse)
			return iscsi.ParseLoginResponse(h), string(reply)
		}
		names := text("InitiatorName=iqn.2026-01.test:host", "TargetName="+strings.ToUpper(targetName), "AuthMethod=CHAP,None")
		if response, reply := exchange(iscsi.LoginRequest{Continue: true}, names[:20]); response.Status != 0 || response.Transit || reply != "" {
			t.Fatalf("a continued request got %+v, %q", response, reply)
		}
		first, reply := exchange(iscsi.LoginRequest{Transit: true, NextStage: iscsi.StageOperational}, names[20:])
		if want := string(text("TargetPortalGroupTag=1", "AuthMethod=None")); !first.Transit || first.TSIH != 0 || reply != want {
			t.Fatalf("the security stage ended with %+v, %q", first, reply)
		}
		last, reply := exchange(iscsi.LoginRequest{Transit: true, CurrentStage: iscsi.StageOperational, NextStage: iscsi.StageFullFeature},
			text("RDMAExtensions=Yes", "ErrorRecoveryLevel=2", "MaxConnections=8", "X-com.example.k=1"))
		rdma := map[transport]string{overTCP: "No", overISER: "Yes"}[via]
		if want := string(text("RDMAExtensions="+rdma, "ErrorRecoveryLevel=0", "MaxConnections=1", "X-com.example.k=NotUnderstood")); !strings.HasPrefix(reply, want) {
			t.Errorf("the answers are %q, want %q first", reply, want)
		}
		if last.TSIH == 0 || last.StatSN != first.StatSN+1 || last.ExpCmdSN != p.cmdSN {
			t.Errorf("the last response is %+v after %+v", last, first)
		}
	})
}

func TestALoginThatStallsIsDropped(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		p := newRig(t, withTPG(func(g *config.TPG) { g.LoginTimeout = 50 * time.Millisecond })).connect(via)
		data := text(p.names()...)
		p.send(&iscsi.LoginRequest{DataLength: len(data)}, data)
		p.awaitDrop("did not finish in time")
	})
}

func TestACLsRemapAndProtectLUNs(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r := newRig(t, withTPG(func(g *config.TPG) {
			g.ACLs = []config.ACL{{Initiator: "iqn.2026-01.test:host", LUNs: []config.Mapping{{LUN: 300, Store: g.LUNs[ramLUN].Store, ReadOnly: true}}}}
		}))
		must(t, r.RAM.Write(older, 0, false))
		p := r.connect(via).login()
		if x := p.write(300, 0, newer); x.sense.Code != wire.WriteProtected {
			t.Errorf("a write to a read-only LUN: %v, %v", x.status, x.sense)
		}
		if x := p.read(300, 0, len(older)); !bytes.Equal(x.data, older) {
			t.Errorf("a read of the mapped LUN: %v, %v", x.status, x.sense)
		}
		if x := p.read(ramLUN, 0, 512); x.sense.Code != wire.LUNNotSupported {
			t.Errorf("a read of a LUN that is not mapped: %v, %v", x.status, x.sense)
		}
	})
}

func (p *peer) sendTargets(which string) (answer string, pieces int) {
	request, data := iscsi.TextRequest{Final: true, TaskTag: 5, TransferTag: iscsi.NoTag}, text("SendTargets="+which)
	for {
		request.DataLength, request.CmdSN = len(data), p.cmdSN
		p.cmdSN++
		p.send(&request, data)
		h, piece := p.expect(iscsi.OpTextResponse)
		if answer, pieces = answer+string(piece), pieces+1; len(piece) > 8192 {
			p.rig.Errorf("a Text Response has %d bytes", len(piece))
		}
		if h.Final() {
			return answer, pieces
		}
		request.TransferTag, data = iscsi.ParseTextResponse(h).TransferTag, nil
	}
}

func TestDiscoveryOfManyTargets(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		names := []string{targetName}
		r := newRig(t, func(c *config.Config) {
			hidden := *c.Targets[0].TPGs[0]
			hidden.DemoMode, hidden.DemoDiscovery = false, false
			c.Targets = append(c.Targets, &config.Target{Name: "iqn.2026-01.test:hidden", TPGs: []*config.TPG{&hidden}})
			for i := range 500 {
				names = append(names, fmt.Sprintf("iqn.2026-01.test:many-%d", i))
				c.Targets = append(c.Targets, &config.Target{Name: names[i+1], TPGs: c.Targets[0].TPGs})
			}
		})
		entry := func(name string) string {
			return string(text("TargetName="+name, fmt.Sprintf("TargetAddress=%v,1", r.Addr)))
		}
		var want strings.Builder
		for _, name := range names {
			want.WriteString(entry(name))
		}
		p := r.connect(via)
		if status := p.loginWith("InitiatorName=iqn.2026-01.test:host", "SessionType=Discovery"); status != iscsi.LoginSuccess {
			t.Fatal(status)
		}
		if got, pieces := p.sendTargets("All"); got != want.String() || pieces < 4 {
			t.Errorf("got %d bytes in %d pieces, want other %d bytes", len(got), pieces, want.Len())
		}
		p.startRead(ramLUN, 0, 512)
		p.awaitDrop("not allowed in this session")

		p = r.connect(via).login()
		for which, want := range map[string]string{"": entry(targetName), names[1]: "", "All": "SendTargets=Reject\x00"} {
			if got, _ := p.sendTargets(which); got != want {
				t.Errorf("SendTargets=%s in a normal session: %q, want %q", which, got, want)
			}
		}
	})
}

func TestPingEchoFitsTheInitiator(t *testing.T) {
	data := noise(1, 1001)
	r := newRig(t)
	if echo := r.connect(overTCP).login().ping(data); !bytes.Equal(echo, data) {
		t.Errorf("TCP echoed %d bytes of %d", len(echo), len(data))
	}
	if echo := r.connect(overISER).login().ping(data); !bytes.Equal(echo, data[:128]) {
		t.Errorf("iSER echoed %d bytes; Linux has room for 128", len(echo))
	}
}

func TestHelloIsAnswered(t *testing.T) {
	for _, version := range []uint8{1, iser.Version} {
		r := newRig(t)
		p := r.connect(overISER).login()
		if got, want := p.hello(version), (iser.HelloReply{MaxVersion: version, CurrentVersion: version, ORD: 2}); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
		roundTrip(t, r, p)
	}
}
