package daemontest

import (
	"encoding/binary"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/testkit/storetest"
	"rdmastor/pdu/scsi"
)

// Output runs a program that must succeed, and returns its standard output.
func Output(t testing.TB, program string, args ...string) string {
	t.Helper()
	return OutputWithStatus(t, 0, program, args...)
}

// OutputWithStatus is Output for a program that must exit with expectedStatus.
func OutputWithStatus(t testing.TB, expectedStatus int, program string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command(program, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if cmd.ProcessState.ExitCode() != expectedStatus {
		t.Fatalf("%v: %v, expected status %d\n%s", cmd, err, expectedStatus, &stderr)
	}
	return string(out)
}

// StateNames lists the files of the state tree, and the counters in its stat files.
// A star stands for the name of a store, a session or a port.
func (p *Process) StateNames() (names []string) {
	entry := regexp.MustCompile(`/[^/]+/`)
	Must(p.t, fs.WalkDir(os.DirFS(p.StateDir), ".", func(path string, file fs.DirEntry, err error) error {
		switch name := entry.ReplaceAllString(path, "/*/"); {
		case strings.HasPrefix(path, "."), strings.HasPrefix(path, "traces/"): // These come and go.
		case err != nil || file.IsDir():
			return err
		case file.Name() == "stat":
			for line := range strings.Lines(p.State(path)) {
				names = append(names, name+" "+strings.Fields(line)[0])
			}
		default:
			names = append(names, name)
		}
		return nil
	}))
	return append(names, "format "+p.State("format"))
}

// MetricNames lists each metric's type and labels.
func (p *Process) MetricNames() (names []string) {
	label := regexp.MustCompile(`(\w+)="`)
	for line := range strings.Lines(p.State("metrics.prom")) {
		if nameAndType, ok := strings.CutPrefix(line, "# TYPE "); ok {
			names = append(names, strings.TrimSpace(nameAndType))
		} else if name, labels, ok := strings.Cut(line, "{"); ok && line[0] != '#' {
			for _, found := range label.FindAllStringSubmatch(labels, -1) {
				names = append(names, name+"{"+found[1]+"}")
			}
		}
	}
	return names
}

// A Host runs a SCSI command, past any unit attention. It sends data if write is set, and otherwise fills it.
type Host func(lun int, cdb [16]byte, data []byte, write bool) scsi.Status

// reservationTypes has the type for each LUN of testdata/reservations/config.json. LUN 0 has only registrations.
var reservationTypes = []byte{0, 1, 3, 5, 6, 7, 8}

// OpenSavedReservations starts the daemon on the reservations that each release saved, in testdata/reservations.
// Hosts must get the answers that they got from that release after a restart.
// Of those that login returns, the first two are registered and the second made the reservations.
//
// To add a release, set RDMASTOR_TEST_RECORD to a directory that has its name and holds its programs.
func OpenSavedReservations(t *testing.T, daemon string, flags []string, login func(*testing.T, *Process) []Host) {
	const fixtures = "testdata/reservations"
	config, err := filepath.Abs(fixtures + "/config.json")
	Must(t, err)
	awaitTurn(t)
	start := func(t *testing.T, program, dir string) *Process {
		return Start(t, dir, exec.Command(program, append([]string{"--config", config}, flags...)...))
	}
	if bin := os.Getenv("RDMASTOR_TEST_RECORD"); bin != "" {
		dir, release := t.TempDir(), filepath.Join(fixtures, filepath.Base(bin))
		p := start(t, filepath.Join(bin, daemon), dir)
		reserve(t, login(t, p))
		p.End(syscall.SIGKILL)
		Must(t, os.CopyFS(release+"/data", os.DirFS(dir+"/data")))
		p = start(t, filepath.Join(bin, daemon), dir)
		Must(t, os.WriteFile(release+"/answers.txt", []byte(answers(login(t, p))), 0o644))
		p.End(syscall.SIGKILL)
	}
	releases, _ := filepath.Glob(fixtures + "/*/data")
	if len(releases) == 0 {
		t.Fatal("there are no saved reservations in", fixtures)
	}
	for _, data := range releases {
		t.Run(filepath.Base(filepath.Dir(data)), func(t *testing.T) {
			dir := t.TempDir()
			Must(t, os.CopyFS(dir+"/data", os.DirFS(data)))
			want, err := os.ReadFile(filepath.Dir(data) + "/answers.txt")
			Must(t, err)
			got := strings.Split(answers(login(t, start(t, daemon, dir))), "\n")
			lines := strings.Split(string(want), "\n")
			if len(lines) != len(got) {
				t.Fatalf("answers.txt has %d lines, want %d", len(lines), len(got))
			}
			for i, line := range lines {
				if got[i] != line {
					t.Fatalf("the release answered\n%s\nand this daemon answers\n%s", line, got[i])
				}
			}
		})
	}
}

// awaitTurn keeps other test processes from the fixtures' WWIDs until t ends.
// Only one daemon in a network namespace may serve a WWID, and an abstract socket has the same scope.
func awaitTurn(t *testing.T) {
	for deadline := time.Now().Add(storetest.Patience); ; time.Sleep(10 * time.Millisecond) {
		turn, err := net.Listen("unix", "@rdmastor/test/saved-reservations")
		if err == nil {
			t.Cleanup(func() { _ = turn.Close() })
			return
		}
		if time.Now().After(deadline) {
			t.Fatal("waiting for another run of this test:", err)
		}
	}
}

func reserve(t *testing.T, hosts []Host) {
	const register, reserve, aptpl = 0, 1, 1
	out := func(host Host, lun int, action, kind byte, key, newKey uint64) {
		list := append(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, key), newKey), 0, 0, 0, 0, aptpl, 0, 0, 0)
		if status := host(lun, [16]byte{byte(scsi.PersistentReserveOut), action, kind, 8: 24}, list, true); status != scsi.Good {
			t.Fatalf("LUN %d, service action %d: %v", lun, action, status)
		}
	}
	const bigKey = 0xfedcba9876543211 // A float64 would round it.
	for lun, kind := range reservationTypes {
		out(hosts[0], lun, register, 0, 0, uint64(0xa0+lun))
		out(hosts[1], lun, register, 0, 0, bigKey)
		if kind != 0 {
			out(hosts[1], lun, reserve, kind, bigKey, 0)
		}
	}
}

// answers says what each LUN reports of its reservations, and which hosts it lets read and write.
func answers(hosts []Host) string {
	var text strings.Builder
	for lun := range reservationTypes {
		for action, name := range []string{"keys", "reservation", "APTPL", "full status"} {
			data := make([]byte, 1024)
			status := hosts[0](lun, [16]byte{byte(scsi.PersistentReserveIn), byte(action), 7: 4}, data, false)
			if name == "APTPL" { // The other capabilities may grow.
				data = []byte{data[3] & 1}
			} else {
				data = data[:8+binary.BigEndian.Uint32(data[4:])]
			}
			fmt.Fprintf(&text, "LUN %d %s: status %02x, %x\n", lun, name, uint8(status), data)
		}
		for i, host := range hosts {
			read := host(lun, [16]byte{byte(scsi.Read10), 8: 1}, make([]byte, 512), false)
			write := host(lun, [16]byte{byte(scsi.Write10), 8: 1}, make([]byte, 512), true)
			fmt.Fprintf(&text, "LUN %d host %d: read status %02x, write status %02x\n", lun, i, uint8(read), uint8(write))
		}
	}
	return text.String()
}
