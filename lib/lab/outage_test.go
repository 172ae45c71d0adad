package lab_test

// What the targets must do when a fault cuts them off from busy initiators.

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"rdmastor/lab"
)

// outageSlack is how long a session may outlast its time-outs.
const outageSlack = 5 * time.Second

// pingTimeouts are a daemon's flags, and the silence that they add up to.
type pingTimeouts struct {
	flags   []string
	silence time.Duration
}

var (
	shortPings   = pingTimeouts{[]string{"--ping-after", "2s", "--ping-timeout", "4s"}, 6 * time.Second}
	defaultPings = pingTimeouts{nil, 45 * time.Second}
)

// A readPath is a daemon with one session, and the guest's disk on it.
type readPath struct {
	name    string
	daemon  *lab.Daemon
	content []byte
	disk    string
	target  lab.Target // of iserd
	line    string     // srptd's login_info
}

// An outageRig has a daemon for each path, so that each has figures of its own.
type outageRig struct {
	*lab.Lab
	server   *lab.Machine
	ip       string
	timeouts pingTimeouts
	paths    []*readPath
	fio      *lab.Process
}

// serve uses a file, since reads from a RAM disk would need no buffers.
func (r *outageRig) serve(t *testing.T, name, tool string, flags ...string) *readPath {
	t.Helper()
	p := &readPath{name: name, content: noise(byte(40+len(r.paths)), mib)}
	file := r.server.TempDir(t) + "/disk"
	r.server.WriteFile(t, file, p.content)
	p.daemon = r.server.StartDaemon(t, tool, slices.Concat(flags, r.timeouts.flags, []string{"--allow", "any", file})...)
	r.paths = append(r.paths, p)
	return p
}

func (r *outageRig) serveISCSI(t *testing.T, name string, port int) *readPath {
	t.Helper()
	target := lab.Target{Portal: fmt.Sprint(r.ip, ":", port), Name: fmt.Sprint(targetName, "-", port)}
	p := r.serve(t, name, "iserd", "--listen", target.Portal, "--name", target.Name)
	p.target = target
	return p
}

func (r *outageRig) serveSRP(t *testing.T) *readPath {
	t.Helper()
	p := r.serve(t, "SRP", "srptd", "--listen", r.ip+":5555")
	p.line = p.daemon.LoginInfo(t, r.ip+":5555")
	return p
}

func (r *outageRig) attachISCSI(t *testing.T, p *readPath, initiator *lab.Initiator, transport lab.Transport) {
	t.Helper()
	p.disk = initiator.Login(t, transport, p.target, slices.Concat(pingSettings, recoverySettings)...).Disk(t, 0)
}

// attachSRP has the kernel hold I/O, and retry soon.
func (r *outageRig) attachSRP(t *testing.T, p *readPath, adapter string) {
	t.Helper()
	p.disk = r.LoginSRP(t, lab.SRPLogin{Line: p.line, Adapter: adapter}).Disks(t, 1)[0]
	r.Guest.Run(t, `cd /sys/class/srp_remote_ports/*; echo off >fast_io_fail_tmo; echo 1 >reconnect_delay`)
}

// startReaders runs 40 on each disk. They are in one fio, which gives up if it
// has to start its jobs beside another's. Direct, or the page cache would serve them.
func (r *outageRig) startReaders(t *testing.T) {
	t.Helper()
	var jobs []string
	for _, p := range r.paths {
		jobs = append(jobs, "--name="+p.name, "--new_group", "--filename="+p.disk)
	}
	r.fio = r.Guest.Start(t, `exec nice -n 19 fio --rw=read --bs=4K --numjobs=40 --direct=1 --thread \
		--time_based --runtime=1h --group_reporting --output-format=json "$@"`, jobs...)
	r.awaitReads(t, "the start")
}

// awaitEach waits until every path is as described, and returns when each first was.
func (r *outageRig) awaitEach(t *testing.T, since time.Time, ready func(*readPath) error) map[*readPath]time.Duration {
	t.Helper()
	took := map[*readPath]time.Duration{}
	r.Eventually(t, func() (last error) {
		if !r.fio.Running() {
			t.Fatalf("fio has ended with %v", r.fio.Result(t))
		}
		for _, p := range r.paths {
			if _, done := took[p]; done {
				continue
			}
			if err := ready(p); err != nil {
				last = fmt.Errorf("%s: %w", p.name, err)
			} else {
				took[p] = time.Since(since)
			}
		}
		return last
	})
	return took
}

// awaitReads waits for ten more reads for each reader, in a session that holds buffers.
func (r *outageRig) awaitReads(t *testing.T, after string) {
	t.Helper()
	began, before := time.Now(), map[*readPath]int{}
	reads := func(p *readPath) int {
		return number(t, r.Guest.Run(t, `read -r reads _ <"/sys/block/${1#/dev/}/stat"; echo "$reads"`, p.disk))
	}
	for _, p := range r.paths {
		before[p] = reads(p)
	}
	took := r.awaitEach(t, began, func(p *readPath) error {
		if done := reads(p) - before[p]; done < 400 {
			return fmt.Errorf("%d reads since %s", done, after)
		}
		if m := r.metrics(t, p); m.sessions != 1 || m.buffers == 0 {
			return fmt.Errorf("under load the metrics are %+v", m)
		}
		return nil
	})
	for _, p := range r.paths {
		t.Logf("%s: reads flow %.1f s after %s", p.name, took[p].Seconds(), after)
	}
}

func number(t *testing.T, text string) int {
	t.Helper()
	n, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil {
		t.Fatal(err)
	}
	return n
}

type daemonMetrics struct{ sessions, buffers, drops int }

func (r *outageRig) metrics(t *testing.T, p *readPath) daemonMetrics {
	t.Helper()
	text := r.server.Run(t, `echo "$(<"$1/metrics.prom")"`, p.daemon.StateDir)
	value := func(name string) int {
		found := regexp.MustCompile(`(?m)^[a-z]+_` + name + ` (\d+)$`).FindStringSubmatch(text)
		if found == nil {
			t.Fatalf("no %s in\n%s", name, text)
		}
		return number(t, found[1])
	}
	return daemonMetrics{value("sessions"), value("buffer_bytes"), value("refusals_and_drops_total")}
}

// An outage is a fault that lasts until it is mended.
type outage struct {
	name  string
	begin func() (mend func())
	// cause matches what the daemons may report.
	cause string
	// meanwhile, if set, runs while the daemons still have the lost sessions.
	meanwhile func()
}

// survive checks that the sessions are freed in time and with a cause, and that the readers resume.
func (r *outageRig) survive(t *testing.T, o outage) {
	t.Helper()
	before := map[*readPath]daemonMetrics{}
	for _, p := range r.paths {
		before[p] = r.metrics(t, p)
	}
	asked := time.Now()
	mend := sync.OnceFunc(o.begin())
	defer mend() // or a failed test could neither end its readers nor log out
	began := time.Now()
	t.Logf("%s took %.1f s", o.name, began.Sub(asked).Seconds())
	r.probeSRP(t)
	if o.meanwhile != nil {
		o.meanwhile()
	}
	took := r.awaitEach(t, began, func(p *readPath) error {
		if m := r.metrics(t, p); m.sessions != 0 || m.buffers != 0 || m.drops == before[p].drops {
			return fmt.Errorf("the metrics are %+v, and were %+v", m, before[p])
		}
		return nil
	})
	for _, p := range r.paths {
		reports := r.server.Run(t, `cat "$1/last_errors"`, p.daemon.StateDir)
		t.Logf("%s: the session and %d bytes of buffers were freed %.1f s after %s; last_errors has\n%s",
			p.name, before[p].buffers, took[p].Seconds(), o.name, reports)
		if limit := r.timeouts.silence + outageSlack; took[p] > limit {
			t.Errorf("%s: that is more than %v", p.name, limit)
		}
		if !regexp.MustCompile(`(` + o.cause + `).*\n$`).MatchString(reports) {
			t.Errorf("%s: want the cause %q last", p.name, o.cause)
		}
	}
	mend()
	r.awaitReads(t, "the end of the outage")
}

// probeSRP stands in for multipathd's checker. ib_srp has no ping, so once all
// its commands have been acknowledged only a new one shows that the path is dead.
func (r *outageRig) probeSRP(t *testing.T) {
	t.Helper()
	for _, p := range r.paths {
		if p.line != "" {
			r.Guest.Start(t, `exec dd if="$1" iflag=direct of=/dev/null count=1`, p.disk)
		}
	}
}

// finishReaders stops fio, which must have seen no error, and checks what the disks hold.
func (r *outageRig) finishReaders(t *testing.T) {
	t.Helper()
	var names []string
	for _, p := range r.paths {
		names = append(names, p.name)
	}
	finishFio(t, r.fio, names)
	for _, p := range r.paths {
		checkSame(t, "the disk over "+p.name, r.Guest.ReadFile(t, p.disk), p.content)
	}
	checkNoFailedIO(t, r.Lab)
}
