package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"image/png"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	"golang.org/x/sys/unix"

	"rdmastor/internal/net/rdma"
	"rdmastor/internal/testkit/clitest"
	"rdmastor/sdpperf/internal/link"
)

func TestMain(m *testing.M) { testscript.Main(m, map[string]func(){"sdpperf": main}) }

func TestCommandLine(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir:                 "testdata/script",
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"await":    clitest.Await,
			"exits":    clitest.Exits,
			"ispng":    isPNG,
			"json":     checkJSON,
			"noise":    noise,
			"port":     awaitPort,
			"terminal": terminal,
		},
	})
}

// awaitPort is "port FILE NAME", which sets $NAME to the port that is announced in the file.
func awaitPort(ts *testscript.TestScript, _ bool, args []string) {
	const announcement = `listening on .*:(\d+)\n`
	clitest.Await(ts, false, []string{args[0], announcement})
	ts.Setenv(args[1], regexp.MustCompile(announcement).FindStringSubmatch(ts.ReadFile(args[0]))[1])
}

// checkJSON is "json PATH=PATTERN...", which matches values in the last output.
func checkJSON(ts *testscript.TestScript, _ bool, args []string) {
	for _, arg := range args {
		path, pattern, _ := strings.Cut(arg, "=")
		value := json.RawMessage(ts.ReadFile("stdout"))
		for key := range strings.SplitSeq(path, ".") {
			if index, err := strconv.Atoi(key); err == nil {
				var array []json.RawMessage
				ts.Check(json.Unmarshal(value, &array))
				value = array[index]
				continue
			}
			var object map[string]json.RawMessage
			ts.Check(json.Unmarshal(value, &object))
			value = object[key]
		}
		if !regexp.MustCompile(`(?s)^"?(` + pattern + `)"?$`).Match(value) {
			ts.Fatalf("%s is %s, want %s", path, value, pattern)
		}
	}
}

func isPNG(ts *testscript.TestScript, _ bool, args []string) {
	_, err := png.Decode(strings.NewReader(ts.ReadFile(args[0])))
	ts.Check(err)
}

// noise is "noise FILE BYTES".
func noise(ts *testscript.TestScript, _ bool, args []string) {
	size, err := strconv.Atoi(args[1])
	ts.Check(err)
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(data)
	ts.Check(os.WriteFile(ts.MkAbs(args[0]), data, 0o666))
}

// terminal is "terminal ARG...", which runs sdpperf with both outputs on a terminal.
func terminal(ts *testscript.TestScript, _ bool, args []string) {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	ts.Check(err)
	defer master.Close()
	ts.Check(unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(master.Fd()), unix.TIOCGPTN)
	ts.Check(err)
	screen, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	ts.Check(err)
	command := exec.Command("sdpperf", args...)
	command.Stdout, command.Stderr = screen, screen
	err = command.Start()
	_ = screen.Close()
	ts.Check(err)
	_, _ = io.Copy(ts.Stdout(), master) // ends with EIO
	ts.Check(command.Wait())
}

func TestKilledRelayResetsItsTCPPeer(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	deadline := time.Now().Add(30 * time.Second)
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.ParseIP(loopback)})
	must(err)
	defer listener.Close()
	relay := exec.CommandContext(t.Context(), "sdpperf", "relay", "sdp:0", "tcp:"+listener.Addr().String())
	log, err := relay.StderrPipe()
	must(errors.Join(err, relay.Start(), listener.SetDeadline(deadline)))
	var addr string
	_, err = fmt.Fscanf(log, listeningPrefix+"%s\n", &addr)
	must(err)
	sender, _, err := link.Target{
		Transport: link.SDP, Host: loopback, Port: netip.MustParseAddrPort(addr).Port(), Options: link.Options{RDMA: rdma.IWARP},
	}.Dial(t.Context())
	must(err)
	defer sender.Abort()
	_, err = sender.Write([]byte{1})
	must(err)
	receiver, err := listener.Accept()
	must(err)
	defer receiver.Close()
	must(receiver.SetDeadline(deadline))
	_, err = receiver.Read(make([]byte, 1))
	must(errors.Join(err, relay.Process.Kill()))
	_ = relay.Wait()
	if _, err := io.ReadAll(receiver); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("got %v, want a reset", err)
	}
}

func TestAddress(t *testing.T) {
	for text, want := range map[string]string{
		"9000": "127.0.0.1:9000", "0\r\n": "127.0.0.1:0", "192.0.2.1": "192.0.2.1:12866", "192.0.2.1:7": "192.0.2.1:7",
		"::": "[::]:12866", "[::1]": "[::1]:12866", "[fe80::1%ib0]:7": "[fe80::1%ib0]:7", "localhost:7": "localhost:7",
		"": "the host is empty", ":7": "has no host", "65536": "not a port", "a:": "not a port", "a:b:c": "not a host",
	} {
		var a address
		err := a.UnmarshalText([]byte(text))
		got := net.JoinHostPort(string(a.host), strconv.Itoa(int(a.port)))
		if err == nil && got != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %s, %v; want %s", text, got, err, want)
		}
	}
}
