package srptarget_test

import (
	"errors"
	"fmt"
	"testing"

	"rdmastor/internal/server/config"
	"rdmastor/internal/testkit/srpclient"
	wire "rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
)

// onlyFor makes the rig a file's target with one ACL, after one that admits nobody.
func onlyFor(initiator string) func(*config.Config) {
	return func(c *config.Config) {
		tpg := c.Targets[0].TPGs[0]
		c.File, tpg.Origin, tpg.DemoMode = "saveconfig.json", "targets[0].tpgs[0]", false
		closed := *tpg
		tpg.ACLs = []config.ACL{{Initiator: initiator, LUNs: tpg.LUNs}}
		c.Targets = []*config.Target{{Name: "ib.closed", TPGs: []*config.TPG{&closed}}, c.Targets[0]}
	}
}

func TestRefusedLoginsSayWhy(t *testing.T) {
	r := newRig(t, onlyFor("ib."+initiatorID.String()))
	for words, test := range map[string]struct {
		change func(*srp.LoginRequest)
		want   srp.RejectReason
	}{
		"but this is id_ext=" + guid + ",ioc_guid=" + guid: {func(l *srp.LoginRequest) { l.Target[0]++ }, srp.RejectWrongTarget},
		"requests of 1048576 bytes":                        {func(l *srp.LoginRequest) { l.MaxIU = 1 << 20 }, srp.RejectIUTooLarge},
		"buffer formats":                                   {func(l *srp.LoginRequest) { l.Formats = 0x10 }, srp.RejectFormat},
		`node_wwn "ib.01000000000000000002c90300001e79"`:   {func(l *srp.LoginRequest) { l.Initiator[0] = 1 }, srp.RejectUnspecified},
	} {
		_, err := r.dial(test.change)
		if rejected, ok := errors.AsType[*srpclient.RejectedError](err); !ok || rejected.Reason != test.want {
			t.Errorf("%s: got %v, want reason %#x", words, err, test.want)
		}
		r.AwaitReport(words)
	}
	if sessions := r.Host.Sessions(); len(sessions) > 0 {
		t.Errorf("refused logins left %+v", sessions)
	}
}

func TestLoginInfoWorksWithAnACLThatHasNoExtension(t *testing.T) {
	r := newRig(t, onlyFor("ib."+initiatorID.String()))
	ports, port := r.Server.Ports(), r.Addr.Port()
	want := fmt.Sprintf("id_ext=%s,ioc_guid=%[1]s,dest=%v,initiator_ext=0004%04x7f000001", guid, r.Addr, port)
	if len(ports) != 1 || ports[0].LoginInfo != want {
		t.Fatalf("got %+v, want %s", ports, want)
	}
	extended := r.login(func(l *srp.LoginRequest) {
		copy(l.Initiator[:], []byte{0, 4, byte(port >> 8), byte(port), 127, 0, 0, 1})
	})
	bare := r.login()
	if extended.write(ramLUN, 0, immediate(older)) != wire.Good || bare.write(ramLUN, 0, immediate(older)) != wire.Good {
		t.Error("a write failed")
	}
	r.Eventually("two sessions", func() bool { return len(r.Host.Sessions()) == 2 })
}

func TestImmediateDataOnlyIfAgreed(t *testing.T) {
	p := newRig(t).login(func(l *srp.LoginRequest) { l.Immediate = false })
	if p.Login.Immediate || p.Login.MaxInitiatorIU != 8260 {
		t.Errorf("the login gave %+v", p.Login)
	}
	p.startWrite(ramLUN, 0, immediate(older))
	p.awaitDrop("which the login did not agree")
}

func TestReloadRemapsOrEndsASession(t *testing.T) {
	r := newRig(t)
	p := r.login()
	reload := func(acls ...config.ACL) {
		cfg, tpg := *r.Config, *r.Config.Targets[0].TPGs[0]
		tpg.DemoMode, tpg.ACLs = false, acls
		cfg.Targets = []*config.Target{{Name: cfg.Targets[0].Name, TPGs: []*config.TPG{&tpg}}}
		_, err := r.Server.Reload(&cfg)
		must(t, err)
	}
	reload(config.ACL{Initiator: "ib." + initiatorID.String(), LUNs: r.Config.Targets[0].TPGs[0].LUNs[ramLUN:]})
	sense, _ := wire.ParseSense(p.await(p.startWrite(ramLUN, 0, immediate(older))).Sense)
	if sense.Code != wire.LUNsChanged || p.write(ramLUN, 0, immediate(older)) != wire.Good || p.write(slowLUN, 0, immediate(older)) == wire.Good {
		t.Errorf("the attention was %v, or the LUNs are not as reloaded", sense)
	}
	reload()
	p.awaitDrop("after a reload")
}
