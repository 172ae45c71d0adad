package soak

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/testkit/daemontest"
	"rdmastor/internal/testkit/storetest"
)

const (
	pingAfter, pingTimeout = time.Second, 2 * time.Second

	// These LUNs are only there to stall.
	firstOtherLUN, otherLUNs = 2, 24

	// What a daemon may keep: its traces' compressor, last_errors, and the runtime's own.
	heapSlack, residentSlack = 2 << 20, 8 << 20
)

// A rig is for one goroutine.
type rig struct {
	*testing.T
	transport Transport
	// random shapes the faults. How much commands is drawn on depends on timing.
	random, commands *rand.Rand
	dir              string
	ledger           *ledger
	counts           tally

	daemon     *daemontest.Process
	orders     *json.Encoder
	usages     *json.Decoder
	atStart    footprint
	spareLUN   bool
	direct     bool // every other daemon uses the page cache
	storeFails bool

	cable      *cable
	cables     []*cable // all that may be open
	client     client   // nil between sessions
	memory     []byte
	inFlight   [depth]*command
	unanswered []extent
	answers    int
	answeredAt time.Time
	longestGap time.Duration // between the session's answers
}

func newRig(t *testing.T, transport Transport, random *rand.Rand) *rig {
	r := &rig{
		T: t, transport: transport, random: random, commands: rand.New(rand.NewPCG(random.Uint64(), 0)),
		dir: t.TempDir(), ledger: newLedger(), counts: tally{}, memory: make([]byte, depth*slotSize),
	}
	r.must(os.WriteFile(r.disk(), make([]byte, diskBlocks*blockSize), 0o600))
	r.startDaemon()
	t.Cleanup(func() {
		r.disconnect()
		for _, c := range r.cables {
			c.reset()
		}
	})
	return r
}

func (r *rig) must(err error) {
	r.Helper()
	daemontest.Must(r, err)
}

func (r *rig) disk() string   { return filepath.Join(r.dir, "disk") }
func (r *rig) config() string { return filepath.Join(r.dir, "config.json") }

func (r *rig) configure() {
	fabric, target, initiator, attributes := "iscsi", iscsiTarget, iscsiInitiator, `"authentication": 0`
	if r.transport == SRP {
		fabric, target, initiator, attributes = "srpt", srpTarget, srpInitiator, ""
	}
	var store, lun, mapped string
	if r.spareLUN {
		store = `, {"plugin": "ramdisk", "name": "spare", "size": 1048576}`
		lun, mapped = `, {"index": 1, "storage_object": "/backstores/ramdisk/spare"}`, `, {"index": 1, "tpg_lun": 1}`
	}
	for i := firstOtherLUN; i < firstOtherLUN+otherLUNs; i++ {
		store += fmt.Sprintf(`, {"plugin": "ramdisk", "name": "other%d", "size": 1048576, "nullio": true}`, i)
		lun += fmt.Sprintf(`, {"index": %d, "storage_object": "/backstores/ramdisk/other%[1]d"}`, i)
		mapped += fmt.Sprintf(`, {"index": %d, "tpg_lun": %[1]d}`, i)
	}
	r.must(os.WriteFile(r.config(), fmt.Appendf(nil, `{
		"storage_objects": [{"plugin": "fileio", "name": "disk", "dev": %q, "size": %d, "write_back": true, "aio": %t}%s],
		"targets": [{"fabric": %q, "wwn": %q, "tpgs": [{"attributes": {%s},
			"luns": [{"index": 0, "storage_object": "/backstores/fileio/disk"}%s],
			"node_acls": [{"node_wwn": %q, "mapped_luns": [{"index": 0, "tpg_lun": 0}%s]}]}]}]}`,
		r.disk(), diskBlocks*blockSize, r.direct, store, fabric, target, attributes, lun, initiator, mapped), 0o600))
}

func (r *rig) startDaemon() {
	r.direct = !r.direct
	r.configure()
	cmd := exec.Command(Command, "--config", r.config(), "--ping-after", pingAfter.String(), "--ping-timeout", pingTimeout.String())
	if r.transport == SRP {
		cmd.Args = append(cmd.Args, "--guid", srpGUID)
	}
	// A data race must not be hidden by the kill that follows it.
	cmd.Env = append(os.Environ(), "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	in, err := cmd.StdinPipe()
	r.must(err)
	out, err := cmd.StdoutPipe()
	r.must(err)
	r.daemon, r.orders, r.usages = daemontest.Start(r, r.dir, cmd), json.NewEncoder(in), json.NewDecoder(out)
	r.atStart = r.footprint()
	for range 2 { // starting may not be quite over
		again := r.footprint()
		r.atStart.Goroutines, r.atStart.Descriptors = min(r.atStart.Goroutines, again.Goroutines), min(r.atStart.Descriptors, again.Descriptors)
	}
}

func (r *rig) tell(o order) (u usage) {
	r.must(r.orders.Encode(o))
	r.must(r.usages.Decode(&u))
	return u
}

func (r *rig) setMood(m mood) { r.tell(order{Mood: &m}) }

// endDaemon signals the daemon in the midst of the load. The file must then hold
// all that was acknowledged, or after a power cut all that was made durable.
func (r *rig) endDaemon(signal syscall.Signal, powerCut bool) {
	want := -1
	if signal == syscall.SIGTERM {
		want = 0
	}
	status := make(chan int, 1)
	go func() { status <- r.daemon.End(signal) }()
	if r.client != nil {
		r.loadUntilLost()
	}
	if got := <-status; got != want {
		r.Fatalf("exit status %d on %v", got, signal)
	}
	content, err := os.ReadFile(r.disk())
	r.must(err)
	if powerCut {
		for block, v := range r.ledger.snapshot() {
			if version(binary.LittleEndian.Uint32(content[block*blockSize:])) < v {
				r.counts["unflushed blocks that power cuts took"]++
			}
		}
		r.ledger.cutPower()
	}
	r.must(r.ledger.check(0, content))
}

// A footprint is what a daemon holds.
type footprint struct {
	usage
	Descriptors       int
	Resident          int64 // bytes that no file backs
	Sessions, Buffers int64
}

func (r *rig) footprint() footprint {
	return footprint{
		r.tell(order{Collect: true}), r.daemon.Descriptors(), r.daemon.Memory("RssAnon"),
		r.daemon.Metric("sessions"), r.daemon.Metric("buffer_bytes"),
	}
}

// checkLeaks ends the session, and waits for the daemon to be as it started.
func (r *rig) checkLeaks() {
	r.disconnect()
	start, racing := r.atStart, daemontest.BuildSetting("-race") == "true" // whose shadow memory stays
	for givenUp, pause := after(storetest.Patience), turn; ; pause = min(2*pause, time.Second/2) {
		time.Sleep(pause)
		now := r.footprint()
		if now.Goroutines <= start.Goroutines && now.Descriptors <= start.Descriptors && now.Sessions == 0 && now.Buffers == 0 &&
			now.Heap <= start.Heap+heapSlack && (racing || now.Resident <= start.Resident+residentSlack) {
			r.counts["leak checks"]++
			return
		}
		if givenUp() {
			r.Fatalf("the daemon started with\n%+v and is left with\n%+v", start, now)
		}
	}
}

// survive goes through the faults, and returns what happened.
func (r *rig) survive(plan []fault) tally {
	doing := "the start"
	defer func() {
		if r.Failed() {
			r.Logf("that was at %s; the daemon's log ends\n%s", doing, r.daemon.Log())
		}
	}()
	for i, f := range plan {
		if doing = fmt.Sprintf("fault %d (%s)", i, f.name); f.endsDaemon {
			r.checkLeaks()
		}
		r.insist(r.resume)
		r.insist(func() error {
			r.ensureSession()
			return r.load()
		})
		r.excuse(f.inject(r))
		if r.random.IntN(2) == 0 {
			r.insist(r.resume)
		}
		r.insist(r.verify)
		r.counts["FAULTS"]++
		r.counts["FAULTS: "+f.name]++
	}
	doing = "the end"
	r.checkLeaks()
	r.endDaemon(syscall.SIGTERM, false)
	return r.counts
}

// excuse allows a session to end unprovoked only if the machine stalled it for
// as long as the target waits.
func (r *rig) excuse(lost error) {
	r.Helper()
	if lost == nil {
		return
	}
	if r.longestGap < pingTimeout {
		r.Fatalf("the session ended for no reason: %v", lost)
	}
	r.counts["sessions that a stalled machine timed out"]++
}

func (r *rig) insist(step func() error) {
	for err := step(); err != nil; err = step() {
		r.excuse(err)
	}
}
