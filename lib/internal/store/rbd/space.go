package rbd

import (
	"errors"
	"sync/atomic"
	"syscall"
	"time"

	"rdmastor/internal/sys/ceph"
)

const (
	// spaceProbeObject exists in a data pool only during a probe.
	spaceProbeObject   = "rdmastor.probe"
	spaceProbeInterval = time.Second
)

// A spaceMonitor detects that a data pool is full, so that writes to it can be rejected.
//
// With FULL_TRY, an OSD rejects only a write that creates or extends an object. It accepts a write into a hole
// of a sparse object, even past osd_failsafe_full_ratio, and such writes could exhaust its device.
type spaceMonitor struct {
	connection *ceph.Pool
	poolID     int64
	probing    atomic.Bool
	fullError  atomic.Pointer[error] // nil unless the last probe found the pool full
}

func (l *link) getSpaceMonitor(poolID int64) *spaceMonitor {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.spaceMonitors == nil {
		l.spaceMonitors = map[int64]*spaceMonitor{}
	}
	if l.spaceMonitors[poolID] == nil {
		l.spaceMonitors[poolID] = &spaceMonitor{connection: l.ceph, poolID: poolID}
	}
	return l.spaceMonitors[poolID]
}

// checkSpace does not block. It returns the error of the last probe if the pool was full, and starts a probe if one is due.
func (m *spaceMonitor) checkSpace() error {
	if !m.probing.Load() && m.probing.CompareAndSwap(false, true) {
		go m.runProbes()
	}
	if err := m.fullError.Load(); err != nil {
		return *err
	}
	return nil
}

// runProbes repeats the probe for as long as the pool is full and the connection is open.
func (m *spaceMonitor) runProbes() {
	defer m.probing.Store(false)
	for isFull := true; isFull; time.Sleep(spaceProbeInterval) {
		err := m.connection.ProbeSpace(m.poolID, spaceProbeObject)
		if isFull = errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT); isFull {
			m.fullError.Store(&err)
		} else {
			m.fullError.Store(nil) // Any other failure is left for the writes themselves to report.
		}
	}
}
