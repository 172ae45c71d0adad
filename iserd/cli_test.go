package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/promise"
)

const tpgPath = "/iscsi/" + targetName + "/tpg1"

func (s *site) cliCommand(args ...string) *exec.Cmd {
	cmd := exec.Command("iserd", append([]string{"cli", "--state-dir", s.dir + "/run"}, args...)...)
	cmd.Env = append(os.Environ(), "TARGETCLI_HOME="+s.dir+"/home")
	return cmd
}

func (s *site) finish(cmd *exec.Cmd, status int, texts ...string) string {
	s.t.Helper()
	out, _ := cmd.CombinedOutput()
	for _, text := range append(texts, "") {
		if cmd.ProcessState.ExitCode() != status || !strings.Contains(string(out), text) {
			s.t.Fatalf("%q: %v, want status %d and %q:\n%s", cmd.Args[4:], cmd.ProcessState, status, text, out)
		}
	}
	return string(out)
}

// cli runs a line, which must end with a status and say all the texts.
func (s *site) cli(line string, status int, texts ...string) string {
	s.t.Helper()
	return s.finish(s.cliCommand(line), status, texts...)
}

func (s *site) pipe(script string, texts ...string) string {
	s.t.Helper()
	cmd := s.cliCommand()
	cmd.Stdin = strings.NewReader(script)
	return s.finish(cmd, 0, texts...)
}

func (s *site) saved() string {
	text, err := os.ReadFile(s.file())
	must(s.t, err)
	return string(text)
}

func (s *site) addRAMDisk(name string) {
	s.t.Helper()
	s.cli("/backstores/ramdisk create "+name+" 1M", 0)
	s.cli(tpgPath+"/luns create /backstores/ramdisk/"+name, 0)
}

func TestCLISaysHowToStartADaemon(t *testing.T) {
	s := newSite(t)
	s.cli("ls", 1, "iserd is not running", "systemctl start iserd")
	s.finish(s.cliCommand(), 1, "systemctl start iserd")
	s.save().start().cli("/srpt create fe800000000000000002c90300001679", 1, "systemctl start srptd")
	s.End(syscall.SIGKILL)
	s.cli("ls", 1, "systemctl start iserd")
	s.Process = daemontest.Start(t, s.dir, exec.Command("iserd", "ram:1M"))
	s.cli("ls", 1, "DISK arguments")
}

func TestUnsavedChangesOutliveTheDaemon(t *testing.T) {
	s := newSite(t).save().start()
	s.cli("/backstores/fileio create f "+s.dir+"/f 1M", 0, "Created fileio f with size 1048576")
	s.cli(tpgPath+"/luns create /backstores/fileio/f", 0, "Created LUN 0.")
	must(t, s.host("a").write(0, 1))
	expect(t, s.saved() == s.text(), "a line in the arguments has saved")
	for _, disturb := range []func(){
		func() { s.run("reload", 0, "not saved") },
		func() { s.run("check --data-dir "+s.dir+"/data --config "+s.file(), 0, "not saved") },
		func() { s.run("restart", 0) },
		func() { s.End(syscall.SIGKILL); s.start() },
		func() { s.End(syscall.SIGTERM); s.start() },
	} {
		disturb()
		expect(t, s.host("a").holds(0, 1), "the unsaved LUN has lost its data")
	}

	s.hosts = []string{"a", "c"}
	s.save().run("reload", 1, "would discard", "saveconfig", "restoreconfig")
	expect(t, s.host("b").holds(0, 1), "a refused reload has changed something")
	s.cli("restoreconfig clear_existing=true", 0)
	s.host("c")
	expect(t, s.State("stores/f/state") == "" && !strings.Contains(s.run("reload", 0), "not saved"), "the unsaved changes are still there")
}

func TestSavingKeepsWhatItDoesNotKnow(t *testing.T) {
	const foreign = `{"fabric":"vhost","wwn":"naa.5001405000000001","future":[1.50,null,{"a":"é\n"}]},`
	s := newSite(t).save(`{"storage_objects":[`, "\ufeff"+`{"note":"x","storage_objects":[{"plugin":"pscsi","name":"tape","dev":"1:0:0:0"}`, `"targets":[`, "\r\n"+`"targets":[`+foreign).start()
	original := s.saved()
	must(t, os.Chmod(s.file(), 0o644))
	s.pipe("\ufeff# a comment\r\n\r\nset global max_backup_files=3\r\nnonsense\r\n/backstores/ramdisk create r 1M\r\n", "Command not found nonsense", "Configuration saved to "+s.file())
	var compact bytes.Buffer
	must(t, json.Compact(&compact, []byte(s.saved())))
	for _, want := range []string{strings.TrimSuffix(foreign, ","), `"note":"x"`, `"name":"tape"`, `"name":"r"`} {
		expect(t, strings.Contains(compact.String(), want), "the file lacks "+want)
	}
	info, err := os.Stat(s.file())
	expect(t, err == nil && info.Mode() == 0o600, "the file is not private")
	backups := func() []string {
		names, _ := filepath.Glob(s.dir + "/backup/*")
		return names
	}
	expect(t, daemontest.Output(t, "zcat", backups()...) == original, "the backup is not the old file")
	for i := range 4 {
		s.pipe(fmt.Sprint("/backstores/ramdisk create r", i, " 1M"))
	}
	expect(t, len(backups()) == 3, fmt.Sprint("want 3 backups, have ", backups()))
	s.cli("restoreconfig "+backups()[2]+" clear_existing=true", 0)
	s.cli("/backstores/ramdisk/r2 status", 0)
	s.cli("/backstores/ramdisk/r3 status", 1)
}

func TestEditsThatAreNotServedStayApart(t *testing.T) {
	s := newSite(t).save().start()
	s.hosts = []string{"a", "c"}
	s.save().pipe("ls", "left as it is")
	expect(t, s.saved() == s.text(), "a shell that changed nothing has replaced the edits")
	s.addRAMDisk("r")
	_, err := s.tryHost("c")
	expect(t, err != nil, "a command has applied the file's edits")
	s.cli("saveconfig", 0, "had edits that were not served")
}

func TestAFailedLineChangesNothing(t *testing.T) {
	s := newSite(t).save().start()
	s.addRAMDisk("r")
	s.cli("/backstores/fileio create lost "+s.dir+"/lost 1M", 0)
	must(t, os.Remove(s.dir+"/lost"))
	must(t, os.Mkdir(s.dir+"/lost", 0o700))
	s.cli("/backstores/fileio create disk "+s.dir+"/disk 1M", 0)
	state := func() string {
		s.cli("saveconfig "+s.dir+"/copy", 0)
		return daemontest.Output(t, "cat", s.dir+"/copy") + s.State("stores/r/size")
	}
	before := state()
	for line, cause := range map[string]string{
		tpgPath + "/luns create /backstores/fileio/lost":                   "cannot be served",
		tpgPath + "/luns create /backstores/fileio/disk 60000":             "highest",
		tpgPath + " set attribute login_timeout=20 default_cmdsn_depth=0":  "default_cmdsn_depth",
		"/backstores/ramdisk/r set attribute block_size=4096":              "block_size cannot change",
		"/backstores/ramdisk/r resize 1T":                                  "keeps its size",
		"/backstores/ramdisk/r resize 4K":                                  "only grow",
		"/backstores/ramdisk create 'a b' 1M":                              "cannot contain",
		"/backstores/ramdisk create a\x1b[2J 1M":                           `a\x1b[2J`,
		"/backstores/ramdisk create it's 1M":                               "not closed",
		"/backstores/ramdisk create big 99999999999T":                      "Cannot interpret size",
		"/backstores/fileio create .. " + s.dir + "/never 1M":              "is not a name",
		"saveconfig " + s.dir + "/disk":                                    "is a disk",
		tpgPath + "/acls/iqn.2026-01.test:a create 4 0 write_protect=ture": "Syntax error",
	} {
		if out := s.cli(line, 1, cause); strings.Contains(out, "Created") || strings.Contains(out, "is now") || state() != before {
			t.Errorf("%q has changed something, or says so:\n%s", line, out)
		}
	}
	_, err := os.Stat(s.dir + "/never")
	expect(t, os.IsNotExist(err), "a failed line has left its file")
}

func TestTextStaysText(t *testing.T) {
	s := newSite(t).save().start()
	path := s.dir + "/a \"b\" $(c);\x1b[2J\n\\"
	s.cli(`/backstores/fileio create "it's" '`+path+`' 1M`, 0)
	s.cli(tpgPath+`/luns create "/backstores/fileio/it's"`, 0)
	must(t, s.host("a").write(0, 3))
	data, err := os.ReadFile(path)
	expect(t, err == nil && bytes.HasPrefix(data, daemontest.Noise(3, 4096)), "the data is not in the file that was named")
	out := s.cli("ls", 0, `$(c);\x1b[2J\n\`) + s.finish(s.cliCommand("--json", "ls"), 0)
	expect(t, !strings.Contains(out, "\x1b"), "an escape has reached the output")
}

func TestATargetWithoutANameGetsItsOwn(t *testing.T) {
	s := newSite(t).save().start()
	s.pipe("/iscsi create\n/iscsi create")
	expect(t, strings.Count(s.State("targets"), "iqn.2003-01.org.linux-iscsi.") == 2, "want two new targets in\n"+s.State("targets"))
}

func TestLimitsAreAttributes(t *testing.T) {
	s := newSite(t).save().start()
	s.addRAMDisk("r")
	for _, path := range []string{"/backstores/ramdisk/r", tpgPath + "/acls/iqn.2026-01.test:a"} {
		s.pipe(path+" set attribute max_iops=100 max_bytes_per_sec=1048576", "Parameter max_iops is now '100'.")
		expect(t, strings.Contains(s.saved(), `"max_bytes_per_sec": 1048576`), "the limit was not saved")
		s.pipe(path + " set attribute max_iops=0 max_bytes_per_sec=0")
		expect(t, !strings.Contains(s.saved(), "max_"), "a limit of 0 stays in the file")
	}
}

func TestOverlappingAndKilledCallersLoseNothing(t *testing.T) {
	const callers = 20
	s := newSite(t).save().start()
	add := func(name string) *exec.Cmd {
		must(t, os.WriteFile(s.dir+"/"+name, make([]byte, 4096), 0o600))
		return s.cliCommand(tpgPath + "/luns create " + s.dir + "/" + name)
	}
	var all sync.WaitGroup
	for i := range callers {
		kept := add(fmt.Sprint("kept", i))
		all.Go(func() {
			if out, err := kept.CombinedOutput(); err != nil {
				t.Errorf("%v: %s", err, out)
			}
		})
	}
	all.Wait()
	for i := range callers {
		killed := add(fmt.Sprint("killed", i))
		must(t, killed.Start())
		time.Sleep(time.Duration(i) * 2 * time.Millisecond)
		_ = killed.Process.Kill() // It may have ended.
		_ = killed.Wait()
	}
	objects, luns, served := s.cli("/backstores/fileio ls", 0), s.cli(tpgPath+"/luns ls", 0), s.run("status", 0)
	expect(t, strings.Count(served, "-kept") == callers, "a change was lost:\n"+served)
	made := strings.Count(objects, " activated")
	t.Logf("%d of the %d killed callers made their change", made-callers, callers)
	expect(t, !strings.Contains(objects, "deactivated") && strings.Count(luns, "fileio/") == made && strings.Count(served, "\tready\t") == made,
		"a change is half made:\n"+objects+luns+served)
}

func TestPromisedCLIOutput(t *testing.T) {
	s := newSite(t).save().start()
	s.addRAMDisk("r")
	must(t, s.host("a").write(0, 1))
	s.Eventually("the session to show", func() bool { return s.State("sessions/1/stat") != "" })
	var keys [][]string
	for _, line := range []string{"ls / 1", "sessions", "get global color_mode", "nonsense", tpgPath + "/acls/iqn.2026-01.test:b set auth userid=b password=a-secret-of-b", "clearconfig confirm=true"} {
		out, _ := s.cliCommand("--json", line).Output() // One of them fails.
		keys = append(keys, promise.Keys(t, "cli", string(out)))
	}
	for i := range keys {
		// The counters are those of status, and are promised there.
		keys[i] = slices.DeleteFunc(keys[i], func(key string) bool { return strings.Contains(key, "sessions[].stat.") })
	}
	promise.Check(t, "cli", keys...)
}

func TestTheCLICutsNoDiskShort(t *testing.T) {
	path := newFile(t, t.TempDir(), "disk", make([]byte, mib))
	s := newSite(t, fileObject(0, "f", path)).save().start()
	s.cli("/backstores/fileio/f resize 2M", 0)
	s.cli("/backstores/fileio delete f", 0)
	s.cli("saveconfig "+path, 1, "may be a disk")
	if info, err := os.Stat(path); err != nil || info.Size() != 2*mib {
		t.Errorf("the file is %+v, %v", info, err)
	}
}
