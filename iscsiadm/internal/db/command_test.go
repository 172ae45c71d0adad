package db

import (
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

const commandVariable = "DB_TEST_ISCSIADM"

// Twenty callers of our iscsiadm, killed at random, and two of open-iscsi's,
// each count upwards in a key of their own in one record.
func TestCommandsBesideStockLoseNoUpdate(t *testing.T) {
	ours := os.Getenv(commandVariable)
	if ours == "" {
		rerunInNamespaces(t)
		return
	}
	const killed, stock, rounds = 20, 2, 12
	s := Open("/")
	node := newNode(testTarget, 1, DefaultIface)
	var keys []string
	for _, f := range nodeTail {
		if f.form == formNumber && !f.identity {
			keys = append(keys, f.key)
			check(t, node.Set(f.key, "0"))
		}
	}
	add(t, s, node, nil)

	acknowledged, kills := make([]int, killed+stock), make([]int, killed+stock)
	var running sync.WaitGroup
	for caller := range killed + stock {
		running.Go(func() {
			random := rand.New(rand.NewPCG(2, uint64(caller)))
			program, key := ours, keys[caller]
			if caller >= killed {
				program = "iscsiadm"
			}
			var took time.Duration // by the last whole run, to spread kills over a run at any speed
			for round := 1; round <= rounds; round++ {
				cmd := exec.Command(program, "-m", "node", "-T", testTarget, "-o", "update", "-n", key, "-v", strconv.Itoa(round))
				cmd.Stderr = os.Stderr
				start := time.Now()
				must(cmd, cmd.Start())
				if caller < killed && took > 0 && random.IntN(2) == 0 {
					time.Sleep(time.Duration(random.Int64N(int64(took))))
					_ = cmd.Process.Kill()
				}
				switch _ = cmd.Wait(); cmd.ProcessState.ExitCode() {
				case 0:
					acknowledged[caller], took = round, time.Since(start)
				case -1:
					kills[caller]++
				default:
					t.Errorf("%s: %v", program, cmd.ProcessState)
				}
				if r, err := s.Node(testTarget, testAddress, 3260, 1, DefaultIface); err != nil {
					t.Error(err)
				} else if r.Int(key) < acknowledged[caller] {
					t.Errorf("%s is %d after %d was acknowledged", key, r.Int(key), acknowledged[caller])
				}
			}
		})
	}
	running.Wait()
	waitUnlocked(t, s)
	final := must(s.Node(testTarget, testAddress, 3260, 1, DefaultIface))
	for caller, want := range acknowledged {
		if got := final.Int(keys[caller]); got < want {
			t.Errorf("%s ends at %d after %d was acknowledged", keys[caller], got, want)
		}
	}
	out := must(exec.Command("iscsiadm", "-m", "node", "-o", "show").CombinedOutput())
	wantText(t, "open-iscsi's view", string(out), shown(final, false))
	t.Logf("kills by caller: %v", kills)
}

// rerunInNamespaces builds iscsiadm and runs the test again where the
// database, the lock and sysfs are private and empty.
func rerunInNamespaces(t *testing.T) {
	t.Helper()
	scratch := stockStore(t).root
	ours := filepath.Join(t.TempDir(), "iscsiadm")
	if out, err := exec.Command("go", "build", "-o", ours, "../..").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	const script = `mount --bind "$0" /etc/iscsi && for d in /run /sys /var/lib; do mount -t tmpfs none $d || exit; done &&
		mkdir /run/lock && exec "$@"`
	cmd := exec.Command("unshare", "-mn", "sh", "-c", script, scratch, must(os.Executable()), "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), commandVariable+"="+ours)
	out, err := cmd.CombinedOutput()
	t.Log(strings.TrimSpace(string(out)))
	check(t, err)
}
