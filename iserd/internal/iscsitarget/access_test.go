package iscsitarget_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/internal/net/rdma"
	"rdmastor/internal/server/config"
	"rdmastor/pdu/iscsi"
	wire "rdmastor/pdu/scsi"
)

const hostName = "iqn.2026-01.test:host"

func TestTheSameVerdictsOnBothTransports(t *testing.T) {
	user, target := chap.Credential{Name: "user", Secret: "the host's secret"}, chap.Credential{Name: "disk", Secret: "the target's secret"}
	oneWay, mutual := chap.Config{Initiator: user}, chap.Config{Initiator: user, Target: target}
	wrong := chap.Config{Initiator: chap.Credential{Name: "user", Secret: "a poor guess at it"}}
	using := func(algorithm chap.Algorithm) chap.Config {
		return chap.Config{Initiator: user, Target: target, Algorithms: []chap.Algorithm{algorithm}}
	}
	for name, test := range map[string]struct {
		auth     config.Auth
		offer    chap.Config
		admitted bool
	}{
		"none":                     {config.Auth{}, chap.Config{}, true},
		"an offer nobody needs":    {config.Auth{}, oneWay, true},
		"required":                 {config.Auth{Required: true, CHAP: oneWay}, oneWay, true},
		"required, not offered":    {config.Auth{Required: true, CHAP: oneWay}, chap.Config{}, false},
		"required, no secret set":  {config.Auth{Required: true}, oneWay, false},
		"wrong secret":             {config.Auth{Required: true, CHAP: oneWay}, wrong, false},
		"wrong name":               {config.Auth{Required: true, CHAP: oneWay}, chap.Config{Initiator: chap.Credential{Name: "other", Secret: user.Secret}}, false},
		"optional, not offered":    {config.Auth{CHAP: oneWay}, chap.Config{}, true},
		"optional, wrong":          {config.Auth{CHAP: oneWay}, wrong, true}, // as by LIO, since it offers None too
		"mutual, not asked for":    {config.Auth{Required: true, CHAP: mutual}, oneWay, true},
		"mutual, no target secret": {config.Auth{Required: true, CHAP: oneWay}, mutual, false},
		"mutual, MD5":              {config.Auth{Required: true, CHAP: mutual}, using(chap.MD5), true},
		"mutual, SHA3-256":         {config.Auth{Required: true, CHAP: mutual}, using(chap.SHA3256), true},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, func(c *config.Config) {
				tpg := c.Targets[0].TPGs[0]
				c.DiscoveryAuth, tpg.ACLs = test.auth, []config.ACL{{Initiator: hostName, LUNs: tpg.LUNs, Auth: test.auth}}
			})
			for _, form := range []string{"iscsi://%v", "iser://%v", "iscsi://%v/" + targetName + "/0", "iser://%v/" + targetName + "/0"} {
				url, err := initiator.ParseURL(fmt.Sprintf(form, r.Addr))
				must(t, err)
				options := initiator.Options{InitiatorName: hostName, CHAP: test.offer, RDMA: rdma.IWARP}
				var session *initiator.Session
				if url.Target == "" {
					_, _, err = initiator.Discover(url, options)
				} else if session, err = initiator.Dial(url, options); err == nil {
					session.Close()
				}
				if test.admitted != (err == nil) || err != nil && !errors.Is(err, initiator.ErrAuthentication) {
					t.Errorf("%s: %v; the reports are %+v", form, err, r.Host.Reports())
				}
			}
		})
	}
}

func TestCHAPCannotBeSkipped(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r := newRig(t, withTPG(func(g *config.TPG) {
			g.DemoAuth = config.Auth{Required: true, CHAP: chap.Config{Initiator: chap.Credential{Name: "user", Secret: "the host's secret"}}}
		}))
		p := r.connect(via)
		if status := p.loginWith(append(p.names(), "AuthMethod=CHAP")...); status != iscsi.LoginAuthenticationFailed {
			t.Errorf("starting in the operational stage: %v", status)
		}
		p = r.connect(via)
		for _, data := range [][]byte{text(append(p.names()[:2], "AuthMethod=CHAP")...), nil, text("CHAP_A=5"), nil} {
			p.send(&iscsi.LoginRequest{Transit: true, NextStage: iscsi.StageFullFeature, DataLength: len(data)}, data)
			if h, _ := p.receive(iscsi.OpLoginResponse); h.Final() {
				t.Fatalf("the login moved on after %q", data)
			}
		}
	})
}

func TestATPGThatInsistsOnDigests(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r := newRig(t, withTPG(func(g *config.TPG) { g.Params.DataDigest = negotiate.DigestCRC32C }))
		p := r.connect(via)
		if status := p.loginWith(p.names()...); status == iscsi.LoginSuccess {
			t.Error("a login with no checksum of any kind succeeded")
		}
		r.AwaitReport("insists on a digest")
	})
}

func TestDigests(t *testing.T) {
	sum := func(b []byte) []byte {
		return binary.LittleEndian.AppendUint32(bytes.Clone(b), crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli)))
	}
	if got := sum(make([]byte, 32))[32:]; !bytes.Equal(got, []byte{0xaa, 0x36, 0x91, 0x8a}) { // RFC 7143 A.4
		t.Fatalf("the test's own digest is % x", got)
	}
	for damaged, words := range map[int]string{20: "a header does not match", 60: "the data of a"} {
		r := newRig(t)
		p := r.connect(overTCP).login("HeaderDigest=CRC32C,None", "DataDigest=CRC32C")
		var h iscsi.Header
		(&iscsi.NOPOut{Immediate: true, DataLength: 13, TransferTag: iscsi.NoTag}).Encode(&h)
		data := sum(append(noise(1, 13), 0, 0, 0))
		ping := slices.Concat(sum(h[:]), data)
		p.sendRaw(ping)
		pong := make([]byte, len(ping))
		_, err := io.ReadFull(p.tcp, pong)
		if must(t, err); !bytes.Equal(pong, slices.Concat(sum(pong[:48]), data)) {
			t.Errorf("the answer is % x", pong)
		}
		ping[damaged] ^= 1
		p.sendRaw(ping)
		r.AwaitReport(words)
	}
}

// reload serves a copy of the rig's configuration with one TPG changed.
func (r *rig) reload(change func(*config.TPG)) error {
	cfg, tpg := *r.Config, *r.Config.Targets[0].TPGs[0]
	change(&tpg)
	cfg.Targets = []*config.Target{{Name: targetName, TPGs: []*config.TPG{&tpg}}}
	_, err := r.Server.Reload(&cfg)
	return err
}

func TestAReloadTellsOnlyThoseItAffects(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r := newRig(t)
		affected, other := r.connect(via).login(), r.connect(via)
		other.loginWith(append(other.names()[1:], "InitiatorName=iqn.2026-01.test:other")...)

		must(t, r.reload(func(g *config.TPG) { g.ACLs = []config.ACL{{Initiator: hostName, LUNs: g.LUNs[ramLUN:]}} }))
		_, data := affected.expect(iscsi.OpAsyncMessage)
		if sense, _ := wire.ParseSense(data[2:]); sense.Code != wire.LUNsChanged || affected.read(ramLUN, 0, 512).sense != sense ||
			affected.read(slowLUN, 0, 512).sense.Code != wire.LUNNotSupported {
			t.Errorf("announced %v, or the LUNs do not agree", sense)
		}

		must(t, r.reload(func(g *config.TPG) { g.ACLs = []config.ACL{{Initiator: hostName, Auth: config.Auth{Required: true}}} }))
		if h, _ := affected.expect(iscsi.OpAsyncMessage); iscsi.ParseAsyncMessage(h).Event != iscsi.AsyncDropSession {
			t.Errorf("announced %v", iscsi.ParseAsyncMessage(h).Event)
		}
		affected.awaitDrop("authentication is required")
		if x := other.read(slowLUN, 0, 512); x.status != wire.Good {
			t.Errorf("the other session got %v, %v", x.status, x.sense)
		}
	})
}

func TestAReloadWhosePortalCannotOpenChangesNothing(t *testing.T) {
	r := newRig(t)
	p := r.connect(overTCP).login()
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer taken.Close()
	if r.reload(func(g *config.TPG) {
		g.Portals = []config.Portal{{Addr: netip.MustParseAddrPort(taken.Addr().String())}}
	}) == nil {
		t.Fatal("a port in use was opened")
	}
	if p.read(ramLUN, 0, 512).status != wire.Good || r.connect(overISER).login().read(ramLUN, 0, 512).status != wire.Good {
		t.Error("the old session or the old portal no longer works")
	}
}

// Whatever was acknowledged as durable is there when the unflushed rest is lost.
func TestPowerCut(t *testing.T) {
	onBoth(t, func(t *testing.T, via transport) {
		r := newRig(t)
		p := r.connect(via).login()
		random, lost := noise(3, 200), 0
		var promised, written []int // blocks of 4 KiB, each written once
		for block, choice := range random {
			data, cdb := noise(byte(block), 4096), blockCDB(wire.Write16, block*4096, 4096)
			if choice%4 == 0 {
				cdb[1], promised = 0x08, append(promised, block) // FUA
			}
			p.await(p.start(p.newCommand(slowLUN, cdb, 4096, true), data))
			if written = append(written, block); choice%16 == 1 {
				p.await(p.start(p.newCommand(slowLUN, [16]byte{byte(wire.SynchronizeCache10)}, 0, false), nil))
				promised = slices.Clone(written)
			}
			for _, b := range written {
				if survives := bytes.Equal(r.Slow.Durable(b*4096, 8), noise(byte(b), 8)); !survives && slices.Contains(promised, b) {
					t.Fatalf("a cut after write %d loses block %d", block, b)
				} else if !survives {
					lost++
				}
			}
		}
		if lost == 0 {
			t.Error("no cut lost anything, so none was simulated")
		}
	})
}
