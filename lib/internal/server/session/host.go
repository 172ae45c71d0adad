package session

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"rdmastor/internal/cli"
	"rdmastor/internal/net/portal"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/gate"
	"rdmastor/internal/server/load"
	"rdmastor/internal/server/lunhistory"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/server/trace"
	"rdmastor/internal/store/gateway"
)

// maxReports bounds last_errors.
const maxReports = 64

// A Host is what a daemon gives its server: the disks, the sessions, and somewhere
// to tell of failures. Its methods are safe for concurrent use and do no I/O but
// logging. Text from peers may be passed as it came.
type Host struct {
	Log *slog.Logger
	// These are set before a server starts.
	Gate      *gate.Gate
	Tracer    *trace.Tracer
	Timeouts  config.Timeouts // where an ACL has none
	Listeners portal.Listeners
	// LUNHistory is kept in memory until the daemon loads it.
	LUNHistory *lunhistory.History
	// OthersPortals, if set, lists those of the other gateways.
	OthersPortals func() []gateway.Portal
	// Inherited says that the process has disks from an earlier program, which a failed start would lose.
	Inherited bool

	units    atomic.Pointer[Units]
	changed  chan struct{}
	ctx      context.Context //nolint:containedctx // It is the server's life.
	stop     context.CancelCauseFunc
	running  sync.WaitGroup
	joined   atomic.Int32 // connections, until their commands have left the stores
	draining atomic.Bool

	mu         sync.Mutex // the session lock; it guards every session too
	sessions   map[ID]*session
	lastNumber uint64
	loads      loads

	reportsMu   sync.Mutex
	reports     []statetree.Report
	reportCount atomic.Uint64
}

// Units are the disks that have opened or are opening.
type Units map[*config.Store]Unit

// A Unit is a logical unit, with the identity of its contents.
type Unit struct {
	// Unit is nil while the store is opening, which began at OpenStartTime.
	*scsi.Unit
	OpenStartTime time.Time
	Disk          lunhistory.Disk
}

var errShutdown = errors.New("the target is shutting down")

// NewHost returns a Host that has no disks and writes no traces.
func NewHost(log *slog.Logger, limits gate.Limits) *Host {
	h := &Host{
		Log: log, Gate: gate.New(limits), Tracer: &trace.Tracer{}, Timeouts: config.DefaultTimeouts(),
		LUNHistory: lunhistory.New(),
		changed:    make(chan struct{}, 1), sessions: map[ID]*session{},
		loads: loads{limiters: map[aclID]*load.Limiter{}},
	}
	h.ctx, h.stop = context.WithCancelCause(context.Background())
	h.Offer(nil)
	return h
}

// Offer makes the units, and only those, available to logins and to Readmit.
func (h *Host) Offer(units Units) { h.units.Store(&units) }

// lunsLocked returns the disks that a session is granted, leaving out stores that failed to open.
func (h *Host) lunsLocked(s *session, grant Grant) (luns []scsi.LUN) {
	var mappings []lunhistory.Mapping
	var opening []scsi.LUN
	units := *h.units.Load()
	s.mappings = grant.LUNs
	for _, m := range grant.LUNs {
		s.acl = aclID{s.grant.TPG.PortName, m.ACL}
		if unit, isOffered := units[m.Store]; isOffered && unit.Unit == nil {
			opening = append(opening, scsi.LUN{Number: m.LUN, OpenStartTime: unit.OpenStartTime})
		} else if isOffered {
			luns = append(luns, scsi.LUN{Number: m.LUN, Unit: unit.Unit, ReadOnly: m.ReadOnly, Limiter: h.loads.limiter(s.acl, m.Limits)})
			mappings = append(mappings, lunhistory.Mapping{LUN: m.LUN, Store: m.Store.Name, Disk: unit.Disk})
		}
	}
	for i, binding := range s.history.BindLUNs(mappings) {
		luns[i].Binding = binding
	}
	return append(luns, opening...)
}

// Context ends when Close begins.
func (h *Host) Context() context.Context { return h.ctx }

// Go runs f, which must return when Context ends. Close waits for it.
func (h *Host) Go(f func()) { h.running.Go(f) }

// Close ends every connection. It does not wait for stores, but once it has
// returned nothing new reaches them.
func (h *Host) Close() {
	h.stop(errShutdown)
	h.running.Wait()
}

// Changes receives after a call of Changed.
func (h *Host) Changes() <-chan struct{} { return h.changed }

// Changed asks for the state tree to be refreshed soon.
func (h *Host) Changed() {
	select {
	case h.changed <- struct{}{}:
	default:
	}
}

// Report logs a refusal or a drop as a warning and keeps it in last_errors.
func (h *Host) Report(peer, stage string, cause error) {
	text := cli.Clip(fmt.Sprint(cause), statetree.MaxValue)
	h.Log.Warn("refused or dropped", "peer", peer, "stage", stage, "cause", text)
	h.reportCount.Add(1)
	h.Note(peer, stage, text)
}

// Note keeps something in last_errors.
func (h *Host) Note(peer, stage, cause string) {
	h.keep(statetree.Report{Time: time.Now(), Peer: peer, Stage: stage, Count: 1, Cause: cli.Clip(cause, statetree.MaxValue)})
	h.Changed()
}

// keep folds repeats into one entry, so that an initiator that keeps retrying
// does not push out every other.
func (h *Host) keep(report statetree.Report) {
	h.reportsMu.Lock()
	defer h.reportsMu.Unlock()
	repeated := slices.IndexFunc(h.reports, func(old statetree.Report) bool {
		return old.Cause == report.Cause && old.Stage == report.Stage && withoutPort(old.Peer) == withoutPort(report.Peer)
	})
	if repeated >= 0 {
		report.Count += h.reports[repeated].Count
		h.reports = slices.Delete(h.reports, repeated, repeated+1)
	} else if len(h.reports) == maxReports {
		h.reports = slices.Delete(h.reports, 0, 1)
	}
	h.reports = append(h.reports, report)
}

func withoutPort(peer string) string {
	if host, _, err := net.SplitHostPort(peer); err == nil {
		return host
	}
	return peer
}

// Reports returns the latest refusals and drops, oldest first. Those with the
// same peer host, stage and cause are one entry with a count.
func (h *Host) Reports() []statetree.Report {
	h.reportsMu.Lock()
	defer h.reportsMu.Unlock()
	return slices.Clone(h.reports)
}

// Snapshot returns the Host's part of the state tree.
func (h *Host) Snapshot() statetree.Snapshot {
	sessions, hosts := h.Sessions(), h.Loads()
	h.reportsMu.Lock()
	defer h.reportsMu.Unlock()
	return statetree.Snapshot{
		Sessions: sessions, HostLoads: hosts,
		Reports: slices.Clone(h.reports), ReportCount: h.reportCount.Load(), BufferBytes: uint64(h.Gate.Buffers()),
	}
}
