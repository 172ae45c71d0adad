package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/storetest"
)

// installWrapper installs a program that runs a shell command for the trial or for the hand-over, and then iserd.
func (s *site) installWrapper(atTrial, atHandover string) {
	s.install(fmt.Appendf(nil, "#!/bin/sh\nif [ \"$RDMASTOR_HANDOVER\" = trial ]; then %s; else %s; fi\nexec iserd \"$@\"\n", atTrial, atHandover))
}

func (s *site) startRestart() (wait func() (int, string)) {
	return s.startCommand(exec.Command("iserd", "restart", "--state-dir", s.StateDir))
}

// startBlockedRestart returns once a restart is in its trial, which lasts until release is called.
func (s *site) startBlockedRestart(atHandover string) (release func(), wait func() (int, string)) {
	s.installWrapper(fmt.Sprintf("touch %[1]s/blocked; for _ in $(seq 1000); do [ -e %[1]s/released ] || sleep 0.01; done", s.dir), atHandover)
	wait = s.startRestart()
	s.Eventually("the trial to begin", func() bool {
		_, err := os.Stat(s.dir + "/blocked")
		return err == nil
	})
	return func() { newFile(s.t, s.dir, "released", nil) }, wait
}

// newCachedSite serves a file through the page cache. isDurable reports whether a power cut would keep a write.
func newCachedSite(t *testing.T) (s *site, isDurable func(seed byte) bool) {
	s = newSite(t)
	filesystem := storetest.NewFilesystem(t)
	dir := ownDir(t, filesystem)
	disk := fileObject(0, "f", newFile(t, dir, "disk", make([]byte, mib)))
	disk.more += `,"write_back":true`
	s.objects = []object{disk}
	s.install(ownProgram(t))
	return s.save(), func(seed byte) bool {
		data, _ := os.ReadFile(filepath.Join(filesystem.AfterPowerCut(t), filepath.Base(dir), "disk"))
		return bytes.HasPrefix(data, daemontest.Noise(seed, 4096))
	}
}

func TestRestartFlushesBeforeTheNewProgramCanBeKilled(t *testing.T) {
	s, isDurable := newCachedSite(t)
	must(t, s.start().host("a").write(0, 1))
	expect(t, !isDurable(1), "the write was not cached, so this test shows nothing")
	s.installWrapper(":", "kill -TERM $$")
	s.run("restart", 1, "stopped before it answered")
	expect(t, isDurable(1), "the write was not flushed")
}

func TestASignalAtAnyInstantOfARestartFlushesAndStops(t *testing.T) {
	s, isDurable := newCachedSite(t)
	for run := range 24 {
		seed, signal := byte(1+run), []syscall.Signal{syscall.SIGTERM, syscall.SIGINT}[run%2]
		a := s.start("--debug-level=1").host("a")
		must(t, a.write(0, seed))
		a.Close()
		wait := s.startRestart()
		s.Eventually("the hand-over to begin", func() bool { return strings.Contains(s.Log(), "restarting") })
		time.Sleep(time.Duration(run*run) * 150 * time.Microsecond)
		watchdog := time.AfterFunc(patience, func() { s.End(syscall.SIGKILL) })
		status := s.End(signal)
		expect(t, watchdog.Stop(), fmt.Sprintf("run %d: %v was lost", run, signal))
		expect(t, status <= 0 && isDurable(seed), fmt.Sprintf("run %d: exit status %d, or the write was not flushed:\n%s", run, status, s.Log()))
		wait()
	}
}

func TestRestartExecutesTheCommandsQueuedBehindIt(t *testing.T) {
	for _, execFails := range []bool{false, true} {
		t.Run(fmt.Sprint("exec fails: ", execFails), func(t *testing.T) {
			s := newSite(t)
			s.install(ownProgram(t))
			s.save().start()
			release, waitForRestart := s.startBlockedRestart(":")
			waitForRevocation := s.startCommand(s.cliCommand(revokeB))
			s.Eventually("the revocation to be queued", func() bool {
				locks, _ := filepath.Glob(s.dir + "/data/running/*-lock")
				return len(locks) > 0
			})
			must(t, os.WriteFile(s.StateDir+"/control", []byte("reload token=0\nreload token=1\nreload token=2\n"), 0o600))
			expectedStatus := 0
			if execFails {
				must(t, os.Chmod(s.program, 0o600))
				expectedStatus = 1
			}
			release()
			s.expectExit(waitForRestart, expectedStatus, "")
			s.expectExit(waitForRevocation, 0, "Deleted")
			for token := range 3 {
				reply := fmt.Sprint("replies/", token)
				s.Eventually(reply, func() bool { return s.State(reply) != "" })
				expect(t, s.State(reply) == "ok", reply+" is "+s.State(reply))
			}
			s.expectBRevoked()
		})
	}
}

func TestRestartKeepsAPartlyWrittenCommand(t *testing.T) {
	s := newSite(t).save().start()
	control, err := os.OpenFile(s.StateDir+"/control", os.O_WRONLY, 0)
	must(t, err)
	defer control.Close()
	for _, part := range []struct{ text, token string }{{"restart token=first\nrel", "first"}, {"oad token=second\n", "second"}} {
		_, err = control.WriteString(part.text)
		must(t, err)
		reply := "replies/" + part.token
		s.Eventually(reply, func() bool { return s.State(reply) != "" })
		expect(t, s.State(reply) == "ok", reply+" is "+s.State(reply))
	}
}

func TestRestartKeepsAReloadRequestedBySIGHUP(t *testing.T) {
	s := newSite(t)
	s.install(ownProgram(t))
	s.save().start()
	release, wait := s.startBlockedRestart(":")
	s.hosts = []string{"a"}
	must(t, syscall.Kill(s.save().getPID(), syscall.SIGHUP))
	release()
	s.expectExit(wait, 0, "")
	s.Eventually("the reload", func() bool {
		_, err := s.tryHost("b")
		return err != nil
	})
	s.expectBRevoked()
}

func TestRestartsFailNoLineOfAScript(t *testing.T) {
	const lineCount = 150
	s := newSite(t).save().start()
	script := "cd " + tpgPath + "\n"
	for i := range lineCount {
		script += fmt.Sprintf("acls/ create iqn.2026-01.com.example:h%d\n", i)
	}
	cmd := s.cliCommand()
	cmd.Stdin = strings.NewReader(script)
	wait := s.startCommand(cmd)
	for range 10 {
		s.run("restart", 0)
	}
	status, output := wait()
	expect(t, status == 0 && strings.Count(output, "Created Node ACL") == lineCount && strings.Count(s.saved(), "example:h") == lineCount, "a line failed:\n"+output)
}
