package main

import (
	"context"
	"encoding/hex"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"rdmastor/internal/testkit/clitest"
	"rdmastor/internal/testkit/soak"
	"rdmastor/internal/testkit/srpclient"
	"rdmastor/pdu/srp"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

const patience = 30 * time.Second

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"srptd": main, soak.Command: func() { soak.Serve(run) }})
}

// The scripts cover what differs from iserd.
func TestCommandLine(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir:                 "testdata/script",
		RequireExplicitExec: true,
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"await": clitest.Await,
			"exits": clitest.Exits,
			"login": login,
			"serve": serve,
		},
	})
}

// serve waits for a daemon to run in ./run, and sets $PORTAL.
func serve(ts *testscript.TestScript, _ bool, _ []string) {
	clitest.Await(ts, false, []string{"run/state", "^running$"})
	ts.Setenv("PORTAL", strings.TrimSpace(ts.ReadFile("run/portals")))
}

// login INITIATOR GUID opens a channel to $PORTAL that lasts as long as the script.
func login(ts *testscript.TestScript, refused bool, args []string) {
	portID := func(digits string) srp.PortID {
		id, err := hex.DecodeString(digits)
		ts.Check(err)
		return srp.PortID(id)
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	addr := verbs.Addr{IP: netip.MustParseAddrPort(ts.Getenv("PORTAL"))}
	channel, err := srpclient.Dial(ctx, iwarp.Provider{}, addr, srpclient.LinuxLogin(portID(args[0]), portID(args[1]+args[1])))
	if refused {
		if _, ok := errors.AsType[*srpclient.RejectedError](err); !ok {
			ts.Fatalf("want a refusal, got %v", err)
		}
		return
	}
	ts.Check(err)
	ts.Defer(func() { _ = channel.Close() })
}
