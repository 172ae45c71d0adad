package lab_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"rdmastor/lab"
)

// ibstatTree writes a /sys/class whose devices differ in every way that ibstat shows.
func ibstatTree(t *testing.T, class string) {
	t.Helper()
	write := func(dir string, files map[string]string) {
		for name, value := range files {
			if value == "" {
				continue
			}
			path := filepath.Join(class, dir, name)
			if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
				t.Fatal(err)
			}
			if err := os.WriteFile(path, []byte(value+"\n"), 0o644); err != nil {
				t.Fatal(err)
			}
		}
	}
	write("infiniband_mad", map[string]string{"abi_version": "5"})
	for i, p := range []struct{ device, nodeType, model, port, state, physical, rate, layer, guid string }{
		{"hca_2", "1: CA", "MT4099", "1", "4: ACTIVE", "5: LinkUp", "40 Gb/sec (4X FDR10)", "InfiniBand", "f200:0000:0000:0001"},
		{"hca_2", "1: CA", "MT4099", "2", "1: DOWN", "2: Polling", "2.5 Gb/sec (1X SDR)", "InfiniBand", "f200:0000:0000:0002"},
		{"hca_1", "1: CA", "MT4129", "1", "3: ARMED", "6: LinkErrorRecovery", "400 Gb/sec (4X NDR)", "InfiniBand", "0200:0000:0000:0003"},
		{"hca_10", "1: CA", "MT4131", "1", "2: INIT", "4: PortConfigurationTraining", "800 Gb/sec (4X XDR)", "InfiniBand", "0200:0000:0000:0004"},
		{"roce0", "1: CA", "", "1", "1: DOWN", "3: Disabled", "25 Gb/sec (1X EDR)", "Ethernet", "0000:0000:0000:0000"},
		{"old0", "1: CA", "MT25208", "1", "5: ACTIVE_DEFER", "9: <unknown>", "10 Gb/sec (4X)", "", "0200:0000:0000:0005"},
		{"switch0", "2: switch", "MT54000", "0", "4: ACTIVE", "7: Phy Test", "56 Gb/sec (4X FDR)", "InfiniBand", "0200:0000:0000:0006"},
		{"router0", "3: router", "R1", "1", "0: NOP", "1: Sleep", "7.5 Gb/sec (3X SDR)", "InfiniBand", "0200:0000:0000:0007"},
		{"iw0", "4: RNIC", "", "1", "4: ACTIVE", "5: LinkUp", "10 Gb/sec (1X QDR)", "Ethernet", "0200:0000:0000:0008"},
	} {
		write("infiniband/"+p.device, map[string]string{
			"node_type": p.nodeType, "hca_type": p.model, "fw_ver": strings.Replace(p.model, "MT", "2.", 1), "hw_rev": strings.Replace(p.model, "MT", "0x", 1),
			"node_guid": fmt.Sprintf("a200:0000:0000:01%02x", i), "sys_image_guid": fmt.Sprintf("0200:0000:0000:02%02x", i),
		})
		write("infiniband/"+p.device+"/ports/"+p.port, map[string]string{
			"state": p.state, "phys_state": p.physical, "rate": p.rate, "link_layer": p.layer,
			"lid": fmt.Sprintf("%#x", 0xffff>>i), "lid_mask_count": fmt.Sprint(i % 8), "sm_lid": fmt.Sprintf("%#x", 10+i), "sm_sl": "0",
			"cap_mask": fmt.Sprintf("0x%08x", uint32(0xa751e848)>>i), "gids/0": "fe80:0000:0000:0000:" + p.guid, "pkeys/0": "0xffff",
		})
	}
}

// ibstatOn runs a program named ibstat with class in place of /sys/class, if one is given.
func ibstatOn(t *testing.T, m *lab.Machine, class, program, args string) lab.Result {
	t.Helper()
	script, words := `exec -a ibstat "$@"`, append([]string{program}, strings.Fields(args)...)
	if class != "" {
		script = `exec unshare --mount bash -ec 'mount --bind "$0" /sys/class; ` + script + `' "$@"`
		words = append([]string{class}, words...)
	}
	result := m.Try(t, script, words...)
	result.Stderr = regexp.MustCompile(`\[\d+\]`).ReplaceAllString(result.Stderr, "[PID]")
	return result
}

const stockIbstat = "/usr/sbin/ibstat"

func compareIbstat(t *testing.T, m *lab.Machine, class, ours string, status int, commands ...string) {
	t.Helper()
	for _, args := range commands {
		got, want := ibstatOn(t, m, class, ours, args), ibstatOn(t, m, class, stockIbstat, args)
		if got != want || want.Status != status {
			t.Errorf("ibstat %s should exit %d\nours: %v\nstock: %v", args, status, got, want)
		}
	}
}

func TestIbstatEqualsStock(t *testing.T) {
	l := hostLab(t)
	lab.Install(t, "infiniband-diags")
	ours, class := l.Build(t, "rdmastor/ibstat"), l.TempDir(t)
	compareIbstat(t, l.Host, class, ours, 0, "", "-l", "-p")
	compareIbstat(t, l.Host, class, ours, 255, "hca_2")

	ibstatTree(t, class)
	compareIbstat(t, l.Host, class, ours, 0,
		"", "-l", "-s", "-p", "hca_2", "hca_2 2", "-s hca_2 2", "-p hca_2 2", "-l hca_2", "-l -p", "-V", "-v -l", "-d -l",
		"--list_of_cas", "-z x -l", "hca_1", "hca_10", "switch0 0", "hca_2 0x2", "hca_2 2x", "hca_2 1 extra", "-s hca_2 3",
		"hca_2 -s", "-sl", "-lzx", "-z -x -l", "--s", "--c=x --port", "-- hca_2 -1", "-Vx")
	compareIbstat(t, l.Host, class, ours, 255, "hca_2 3", "hca_2 0", "hca_2 x", "switch0 1", "roce0 2", "nosuch", "iw0", "hca", "hca_2x", "-l nosuch", "-")
	compareIbstat(t, l.Host, class, ours, 2, "-h", "-x", "-C hca_2", "-z", "--config", "--nosuch", "--short=1", "--ver")

	// Stock stops at an unreadable device. Ours has the same beginning and verdict, and goes on.
	whole := ibstatOn(t, l.Host, class, stockIbstat, "-s")
	if err := os.Remove(filepath.Join(class, "infiniband/hca_10/ports/1/rate")); err != nil {
		t.Fatal(err)
	}
	got, stock := ibstatOn(t, l.Host, class, ours, "-s"), ibstatOn(t, l.Host, class, stockIbstat, "-s")
	if got.Stdout != whole.Stdout || !strings.HasPrefix(got.Stdout, stock.Stdout) ||
		!strings.HasSuffix(got.Stderr, stock.Stderr) || got.Status != 255 || stock.Status != 255 {
		t.Errorf("without a rate\nours: %v\nstock: %v", got, stock)
	}
}

func TestIbstatOnSoftRoCE(t *testing.T) {
	lab.Install(t, "infiniband-diags")
	l := rxeLab(t)
	ours := l.Build(t, "rdmastor/ibstat")
	compareIbstat(t, l.Guest, "", ours, 0, "", "-p", "rxe0 1")
	compareIbstat(t, l.Guest, "", ours, 255, "rxe0 2")
	out := l.Guest.Run(t, `"$1" --all; "$1" --check`, ours)
	for _, want := range []string{"CA 'rxe0'\n", "\tNetdev: eth0, MTU ", "\tCapabilities: CommunicationManagement", "\nrxe0 port 1: ok, active at "} {
		if !strings.Contains(out, want) {
			t.Errorf("no %q in:\n%s", want, out)
		}
	}
}
