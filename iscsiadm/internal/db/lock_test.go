package db

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/sys/durable"
)

const (
	roleVariable = "DB_TEST_ROLE"
	keyCounter   = "node.session.initial_cmdsn"
)

// TestMain lets the tests run this binary as a caller that they can kill.
func TestMain(m *testing.M) {
	switch os.Getenv(roleVariable) {
	case "":
		os.Exit(m.Run())
	case "hold":
		must(acquire(Open(os.Args[1]).lockDir))
		fmt.Println("held")
		time.Sleep(time.Minute)
	case "count":
		for range 1000 {
			fmt.Println(must(count(Open(os.Args[1]))))
		}
	}
}

// count adds one to a shared counter, then makes or deletes a discovery record and its node.
func count(s *Store) (n int, err error) {
	err = s.Change(func(tx *Tx) error {
		r := must(tx.Node(testTarget, testAddress, 3260, 1, DefaultIface))
		n = r.Int(keyCounter) + 1
		if err := errors.Join(r.Set(keyCounter, fmt.Sprint(n)), tx.Put(r)); err != nil {
			return err
		}
		from := namedDiscovery(testAddress, 3260)
		if n%2 == 0 {
			return tx.Delete(from)
		}
		return tx.AddNode(newNode("found", 1, DefaultIface), from, true)
	})
	return n, err
}

func startCaller(role, top string) (*exec.Cmd, *bufio.Reader) {
	cmd := exec.Command(must(os.Executable()), top)
	cmd.Env = append(os.Environ(), roleVariable+"="+role)
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	out := must(cmd.StdoutPipe())
	return must(cmd, cmd.Start()), bufio.NewReader(out)
}

func waitUnlocked(t *testing.T, s *Store) {
	t.Helper()
	for start := time.Now(); exists(filepath.Join(s.lockDir, "lock.write")); time.Sleep(pollInterval) {
		if time.Since(start) > time.Minute {
			t.Fatal("lock.write outlived its holder")
		}
	}
}

// stockLock tries once to lock as open-iscsi does.
func stockLock(s *Store) error {
	return os.Link(filepath.Join(s.lockDir, "lock"), filepath.Join(s.lockDir, "lock.write"))
}

func TestParallelCallersKilledAtRandom(t *testing.T) {
	const callers, rounds = 20, 4
	top := t.TempDir()
	s := Open(top)
	add(t, s, newNode(testTarget, 1, DefaultIface), nil)

	acknowledged := make([]string, callers)
	var running sync.WaitGroup
	for caller := range callers {
		running.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(caller)))
			for round := range rounds {
				cmd, out := startCaller("count", top)
				if round%2 == 0 { // so that there is progress however slow the machine
					first, _ := out.ReadString('\n')
					acknowledged[caller] += first
				}
				time.Sleep(time.Duration(random.IntN(200_000)) * time.Microsecond)
				_ = cmd.Process.Kill()
				acknowledged[caller] += string(must(io.ReadAll(out)))
				if _ = cmd.Wait(); cmd.ProcessState.ExitCode() > 0 {
					t.Errorf("caller failed: %v", cmd.ProcessState)
				}
				var l Listing
				if err := s.scanNodes(&l, true); err != nil || len(l.Damaged) > 0 {
					t.Errorf("a reader without the lock met %v, %v", err, l.Damaged)
				}
			}
		})
	}
	running.Wait()
	waitUnlocked(t, s)

	// A lost update would make two callers report the same count.
	final, seen := must(s.Node(testTarget, testAddress, 3260, 1, DefaultIface)).Int(keyCounter), map[string]bool{}
	for word := range strings.FieldsSeq(strings.Join(acknowledged, "")) {
		if n, _ := leadingNumber(word); seen[word] || int(n) > final {
			t.Errorf("update %s was lost; the counter is %d", word, final)
		}
		seen[word] = true
	}
	if len(seen) < callers*rounds/2 {
		t.Errorf("only %d updates were acknowledged", len(seen))
	}
	t.Logf("%d kills, %d updates acknowledged, %d cut short after writing", callers*rounds, len(seen), final-len(seen))

	check(t, s.Change(func(*Tx) error { return nil }))
	for _, file := range files(t, s) {
		path, _, _ := strings.Cut(file, " -> ")
		if strings.Contains(path, durable.StagingPrefix) || !isDir(filepath.Join(s.root, path)) && !strings.HasSuffix(contents(s.root, path), endMark+"\n") {
			t.Errorf("left behind: %s", file)
		}
	}
}

func TestLockExcludesStockAndDiesWithItsHolder(t *testing.T) {
	top := t.TempDir()
	s := Open(top)
	cmd, out := startCaller("hold", top)
	must(out.ReadString('\n'))
	if err := stockLock(s); !errors.Is(err, fs.ErrExist) {
		t.Errorf("open-iscsi's lock while ours is held: %v", err)
	}
	if _, err := flock(filepath.Join(s.lockDir, "lock"), time.Millisecond); err == nil || !strings.Contains(err.Error(), "have held") {
		t.Errorf("our lock while it is held: %v", err)
	}
	check(t, syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL))
	_ = cmd.Wait()
	waitUnlocked(t, s)
	check(t, stockLock(s))
}

func TestStockLockIsHonouredUntilStale(t *testing.T) {
	t.Parallel()
	s := Open(t.TempDir())
	plant(t, filepath.Join(s.lockDir, "lock"), "")
	start := time.Now()
	check(t, stockLock(s))
	check(t, s.Change(func(*Tx) error { return nil }))
	// File times lag the clock by up to a tick.
	if waited := time.Since(start); waited < staleAfter-100*time.Millisecond {
		t.Errorf("broke open-iscsi's lock after %v", waited)
	}
	check(t, stockLock(s))
}

func TestLeftoversOfOursAreAdopted(t *testing.T) {
	s := Open(t.TempDir())
	plant(t, filepath.Join(s.lockDir, "lock"), "")
	check(t, os.Symlink("lock", filepath.Join(s.lockDir, "lock.write")))
	plant(t, durable.StagingPath(s.root), "half")
	plant(t, filepath.Join(durable.StagingPath(filepath.Join(s.root, discoveryDir)), discoveryFile), "half")
	check(t, s.Change(func(*Tx) error { return nil }))
	wantFiles(t, s)
	check(t, stockLock(s))
}

func TestReaderWaitsOutStockRewritingInPlace(t *testing.T) {
	s := Open(t.TempDir())
	path := plant(t, filepath.Join(s.root, testNode), "")
	l := must(s.settled(func(l *Listing) error {
		defer plant(t, path, contents("testdata/stock/node"))
		return s.scanNodes(l, true)
	}))
	if len(l.Records) != 1 || len(l.Damaged) != 0 {
		t.Errorf("%d records, damage %v", len(l.Records), l.Damaged)
	}
}
