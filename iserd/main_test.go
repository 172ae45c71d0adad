package main

import (
	"bytes"
	"errors"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/net/rdma"
	"rdmastor/internal/testkit/clitest"
	"rdmastor/internal/testkit/soak"
)

const patience = 30 * time.Second

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"iserd": main, soak.Command: func() { soak.Serve(run) }})
}

func TestCommandLine(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir:                 "testdata/script",
		RequireExplicitExec: true,
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"await":        clitest.Await,
			"exits":        clitest.Exits,
			"expand":       expand,
			"login":        login,
			"login-quoted": loginQuoted,
			"serve":        serve,
			"signal":       sendSignal,
		},
	})
}

// expand FILE replaces $WORK in a file.
func expand(ts *testscript.TestScript, _ bool, args []string) {
	content := strings.ReplaceAll(ts.ReadFile(args[0]), "$WORK", ts.Getenv("WORK"))
	ts.Check(os.WriteFile(ts.MkAbs(args[0]), []byte(content), 0o644))
}

// serve waits for the daemon that was last put in the background to run in
// ./run, and sets $PID and $PORTAL.
func serve(ts *testscript.TestScript, _ bool, _ []string) {
	pid := strconv.Itoa(lastStarted(ts).Pid)
	clitest.Await(ts, false, []string{"run/pid", "^" + pid + "$"})
	clitest.Await(ts, false, []string{"run/state", "^running$"})
	ts.Setenv("PID", pid)
	ts.Setenv("PORTAL", strings.TrimSpace(ts.ReadFile("run/portals")))
}

// signal TERM|HUP signals the daemon that was last put in the background.
func sendSignal(ts *testscript.TestScript, _ bool, args []string) {
	ts.Check(lastStarted(ts).Signal(map[string]syscall.Signal{"TERM": syscall.SIGTERM, "HUP": syscall.SIGHUP}[args[0]]))
}

func lastStarted(ts *testscript.TestScript) *os.Process {
	started := ts.BackgroundCmds()
	return started[len(started)-1].Process
}

// login INITIATOR URL [TEXT] opens a session that lasts as long as the script,
// and fills the first block with a text if one is given.
func login(ts *testscript.TestScript, refused bool, args []string) {
	url, err := initiator.ParseURL(args[1])
	ts.Check(err)
	session, err := initiator.Dial(url, initiator.Options{InitiatorName: args[0], Timeout: patience, RDMA: rdma.IWARP})
	if refused {
		if !errors.Is(err, initiator.ErrLogin) {
			ts.Fatalf("want a refusal, got %v", err)
		}
		return
	}
	ts.Check(err)
	ts.Defer(session.Close)
	if len(args) < 3 {
		return
	}
	disk, err := session.OpenDisk(url.LUN)
	ts.Check(err)
	var write initiator.Command
	disk.PrepareWrite(&write, bytes.Repeat([]byte(args[2]), disk.BlockSize)[:disk.BlockSize], 0)
	ts.Check(errors.Join(disk.Do(&write), write.Err))
}

// login-quoted is login with the initiator's name as a Go string.
func loginQuoted(ts *testscript.TestScript, refused bool, args []string) {
	name, err := strconv.Unquote(args[0])
	ts.Check(err)
	login(ts, refused, append([]string{name}, args[1:]...))
}
