package lab_test

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"rdmastor/lab"
)

func TestScriptResult(t *testing.T) {
	got := hostLab(t).Host.Try(t, `printf %s "$1"; echo warning >&2; false | cat; echo unreached`, "a $b; 'c'")
	if want := (lab.Result{Stdout: "a $b; 'c'", Stderr: "warning\n", Status: 1}); got != want {
		t.Errorf("got %#v, want %#v", got, want)
	}
}

func TestLabEndsWithAKilledTest(t *testing.T) {
	if os.Getenv("LAB_VICTIM") != "" {
		l := lab.New(t, lab.HostOnly)
		sleeper := l.Host.Start(t, `exec setsid --fork --wait flock "$1" sh -c 'echo locked; sleep 600'`, os.Getenv("LAB_VICTIM"))
		sleeper.WaitOutput(t, "locked")
		fmt.Println(l.Dir)
		sleeper.Wait(t)
		return
	}
	l := hostLab(t)
	lock := filepath.Join(l.TempDir(t), "lock")
	victim := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	victim.Env = append(os.Environ(), "LAB_VICTIM="+lock)
	stdout, err := victim.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := victim.Start(); err != nil {
		t.Fatal(err)
	}
	dir, _ := bufio.NewReader(stdout).ReadString('\n')
	dir = strings.TrimSpace(dir)
	const gone = `flock --nonblock "$1" true && [[ ! -e $2 ]]`
	before := l.Host.Try(t, `flock --nonblock "$1" true || [[ ! -d $2 ]]`, lock, dir)
	_ = victim.Process.Kill()
	_ = victim.Wait()
	if before.Status == 0 {
		t.Fatalf("the second lab did not start: %q", dir)
	}
	l.Host.Until(t, gone, lock, dir)
}

// With stock parts at both ends, a failure here is the lab's and not the tools'.
func TestStockPeers(t *testing.T) {
	if !lab.Full() {
		t.Skip("checks only the lab itself; make test-full runs it")
	}
	tgt := func(t *testing.T, l *lab.Lab, file string) lab.Target {
		target, _ := l.Guest.StartTgt(t, lab.ISER, lab.GuestIP, file)
		return target
	}
	lio := func(t *testing.T, l *lab.Lab, file string) lab.Target { return l.StartLIO(t, file) }
	for _, c := range []struct {
		name      string
		lab       func(*testing.T) *lab.Lab
		start     func(*testing.T, *lab.Lab, string) lab.Target
		transport lab.Transport
	}{
		{"tgt on siw", siwLab, tgt, lab.ISER},
		{"tgt on rxe", rxeLab, tgt, lab.ISER},
		{"LIO on rxe", rxeLab, lio, lab.ISER},
		{"LIO on TCP", rxeLab, lio, lab.TCP},
	} {
		t.Run(c.name, func(t *testing.T) {
			l := c.lab(t)
			file := filepath.Join(l.Guest.TempDir(t), "disk")
			content := noise(1, 4*mib)
			l.Guest.WriteFile(t, file, content)
			target := c.start(t, l, file)
			session := l.OpenISCSI(t).Login(t, c.transport, target)
			checkSame(t, "the disk", l.Guest.ReadFile(t, session.Disk(t, target.LUN)), content)
			session.CheckHealthy(t)
		})
	}
}
