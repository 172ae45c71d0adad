package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/server/running"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/testkit/storetest"
)

const revokeB = tpgPath + "/acls delete iqn.2026-01.test:b"

// startCommand starts cmd. The function that it returns waits for cmd's exit status and output.
func (s *site) startCommand(cmd *exec.Cmd) (wait func() (status int, output string)) {
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr = &output, &output
	must(s.t, cmd.Start())
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		_ = cmd.Wait() // wait returns the status.
	}()
	s.t.Cleanup(func() { _ = cmd.Process.Kill() })
	return func() (int, string) {
		s.t.Helper()
		select {
		case <-exited:
		case <-time.After(patience):
			s.t.Fatalf("%q has not exited after %v; the log ends\n%s", cmd.Args, patience, s.Log())
		}
		return cmd.ProcessState.ExitCode(), output.String()
	}
}

func (s *site) expectExit(wait func() (int, string), expectedStatus int, expectedText string) {
	s.t.Helper()
	if status, output := wait(); status != expectedStatus || !strings.Contains(output, expectedText) {
		s.t.Fatalf("exit status %d, expected %d and %q:\n%s", status, expectedStatus, expectedText, output)
	}
}

func (s *site) expectBRevoked() {
	s.t.Helper()
	s.host("a")
	_, err := s.tryHost("b")
	expect(s.t, err != nil, "the revoked initiator can log in")
}

func (s *site) getPID() int {
	pid, err := strconv.Atoi(s.State("pid"))
	must(s.t, err)
	return pid
}

// mountDataDirectory puts the data directory on a filesystem of its own.
func (s *site) mountDataDirectory() *storetest.Filesystem {
	filesystem := storetest.NewFilesystem(s.t)
	must(s.t, os.Symlink(ownDir(s.t, filesystem), s.dir+"/data"))
	return filesystem
}

// fillDirectory uses up the blocks of dir's filesystem, and returns the file that has them.
func fillDirectory(t *testing.T, dir string) (path string) {
	file, err := os.Create(dir + "/filler")
	must(t, err)
	defer file.Close()
	for range 1 << 16 {
		if _, err = file.Write(make([]byte, 1024)); err != nil {
			break
		}
	}
	expect(t, errors.Is(err, syscall.ENOSPC), fmt.Sprint("filling the filesystem: ", err))
	return file.Name()
}

func TestLinesDoNotHoldTheLockOnAnUnresponsiveFilesystem(t *testing.T) {
	const timeout = "does not answer"
	for _, c := range []struct {
		line, text string
		status     int
	}{
		{"saveconfig", "Configuration saved", 0},
		{"/backstores/fileio create new SITE/existing", "Created fileio", 0},
		{"/backstores/fileio ls", "hung", 0},
		{"/backstores/fileio create new HUNG/new 1M", timeout, 1},
		{"/backstores/block create new HUNG/new", timeout, 1},
		{"/backstores/fileio/hung resize 2M", timeout, 1},
		{"saveconfig HUNG/copy", timeout, 1},
		{"restoreconfig HUNG/copy", timeout, 1},
	} {
		t.Run(c.line, func(t *testing.T) {
			s := newSite(t)
			hungDir := storetest.Unanswering(t)
			newFile(t, s.dir, "existing", make([]byte, mib))
			s.save(`"storage_objects":[`, `"storage_objects":[{"plugin":"fileio","name":"hung","dev":"`+hungDir+`/disk"}`).start()
			wait := s.startCommand(s.cliCommand(strings.NewReplacer("SITE", s.dir, "HUNG", hungDir).Replace(c.line)))
			s.expectExit(wait, c.status, c.text)
			s.expectExit(s.startCommand(s.cliCommand(revokeB)), 0, "Deleted")
			s.expectBRevoked()
		})
	}
}

func TestRevocationOvertakesFileCreationOnAFrozenFilesystem(t *testing.T) {
	s := newSite(t).save().start()
	filesystem := storetest.NewFilesystem(t)
	path := ownDir(t, filesystem) + "/disk"
	thaw := filesystem.Freeze(t)
	create := s.cliCommand("/backstores/fileio create new " + path + " 1M sparse=false")
	waitForCreate := s.startCommand(create)
	s.Eventually("the creation to block", func() bool {
		stacks, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/wchan", create.Process.Pid))
		for _, stack := range stacks {
			if function, _ := os.ReadFile(stack); bytes.Contains(function, []byte("rwsem")) {
				return true
			}
		}
		return false
	})
	s.expectExit(s.startCommand(s.cliCommand(revokeB)), 0, "Deleted")
	thaw()
	s.expectExit(waitForCreate, 0, "Writing 1048576 bytes\nCreated fileio new")
	s.expectBRevoked()
}

func TestRevocationSurvivesAFullDataDirectory(t *testing.T) {
	for _, hasUnsavedChanges := range []bool{false, true} {
		t.Run(fmt.Sprint("unsaved changes: ", hasUnsavedChanges), func(t *testing.T) {
			s := newSite(t)
			s.mountDataDirectory()
			if s.save().start(); hasUnsavedChanges {
				s.cli("/backstores/ramdisk create earlier 1M", 0)
			}
			filler := fillDirectory(t, s.dir+"/data")
			s.cli(revokeB, 0)
			s.expectBRevoked()
			s.run("restart", 0)
			s.expectBRevoked()
			for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
				s.End(signal)
				s.start().expectBRevoked()
			}
			must(t, os.Remove(filler))
			s.cli("/backstores/ramdisk create later 1M", 0)
			s.End(syscall.SIGKILL)
			must(t, os.RemoveAll(s.StateDir))
			s.start().expectBRevoked()
		})
	}
}

func TestRevocationSurvivesAFrozenDataDirectory(t *testing.T) {
	s := newSite(t)
	filesystem := s.mountDataDirectory()
	s.save().start()
	thaw := filesystem.Freeze(t)
	s.expectExit(s.startCommand(s.cliCommand(revokeB)), 0, "Deleted")
	s.expectBRevoked()
	thaw()
	s.End(syscall.SIGKILL)
	s.start().expectBRevoked()
}

// relayControl returns a state directory that forwards commands to the daemon. It keeps back
// the answer to a proposal, and so stands for a daemon that is killed between commit and answer.
func (s *site) relayControl(deliverProposal bool) (stateDir string) {
	stateDir = s.t.TempDir()
	must(s.t, errors.Join(os.Mkdir(stateDir+"/replies", 0o700), unix.Mkfifo(stateDir+"/control", 0o600)))
	control, err := os.OpenFile(stateDir+"/control", os.O_RDWR, 0)
	must(s.t, err)
	pid, err := os.Create(stateDir + "/pid")
	must(s.t, errors.Join(err, unix.Flock(int(pid.Fd()), unix.LOCK_EX)))
	s.t.Cleanup(func() { _ = control.Close() })
	go func() {
		defer pid.Close()
		for lines := bufio.NewScanner(control); lines.Scan(); {
			command, token, _ := strings.Cut(lines.Text(), " token=")
			isProposal := strings.HasPrefix(command, running.Verb+" "+running.Apply)
			if isProposal && !deliverProposal {
				return
			}
			remarks, err := statetree.Send(s.StateDir, command, patience)
			if err != nil || isProposal {
				return
			}
			encoded, _ := json.Marshal(remarks)
			_ = os.WriteFile(stateDir+"/replies/"+token+".pipe", fmt.Appendf(nil, "{\"remarks\":%s}\n", encoded), 0o600)
		}
	}()
	return stateDir
}

func TestALineReportsItsOutcomeIfTheDaemonDiesWithoutAnswering(t *testing.T) {
	s := newSite(t).save().start()
	for _, isCommitted := range []bool{false, true} {
		expectedStatus, expectedText := 1, "stopped before it answered"
		if isCommitted {
			expectedStatus, expectedText = 0, "Created fileio"
		}
		cmd := s.cliCommand("/backstores/fileio create f " + s.dir + "/f 1M")
		cmd.Args[3] = s.relayControl(isCommitted)
		s.finish(cmd, expectedStatus, expectedText)
		s.cli("/backstores/fileio/f status", expectedStatus)
		_, err := os.Stat(s.dir + "/f")
		expect(t, isCommitted == (err == nil), fmt.Sprintf("committed: %v, but the file: %v", isCommitted, err))
	}
}
