package daemon

import (
	"context"
	"time"

	"rdmastor/internal/server/statetree"
	"rdmastor/internal/store"
)

// watchStores follows devices that grow, and names stores that stall or fail.
func (s *service) watchStores(ctx context.Context) {
	tick := time.NewTicker(time.Second) // as scsi.Unit.Stalled asks
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		s.mu.Lock()
		disks := s.disks
		s.mu.Unlock()
		for _, d := range disks {
			if d.opened != nil {
				s.look(d)
			}
		}
		if s.options.Gateway != 0 {
			s.host.EndSessionsWithoutCluster()
		}
	}
}

func (s *service) look(d *disk) {
	if backed, ok := d.store.(store.Backed); ok && backed.FollowDevice() {
		d.unit.Resize()
		s.log.Info("a device has grown", "store", d.spec.Name, "size", backed.Size())
		s.host.Changed()
	}
	if d.notePerishables() {
		go d.keeper.saveNote()
	}
	d.stalled.Store(d.unit.Stalled())
	state, cause := d.state()
	if state == d.reported {
		return
	}
	d.reported = state
	if state == statetree.StoreReady {
		cause = "it is working again"
	}
	s.log.Warn("a store is "+state, "store", d.spec.Name, "cause", cause)
	s.host.Note(d.spec.Name, "store", cause)
}

// state is that of a disk that has opened. Its cause is empty if it is ready.
func (d *disk) state() (state, cause string) {
	if err := d.lost(); err != nil {
		return statetree.StoreFailed, err.Error()
	}
	if err := d.unit.Unreachable(); err != nil {
		return statetree.StoreStalled, "hosts are sent to other gateways: " + err.Error()
	}
	if d.stalled.Load() && d.spec.Kind == store.RBD {
		return statetree.StoreStalled, "Ceph has left a command unanswered for more than 4 seconds; see ceph status"
	}
	if d.stalled.Load() {
		return statetree.StoreStalled, "it has left a command unanswered for more than 4 seconds; its disk is hung, or its filesystem frozen"
	}
	return statetree.StoreReady, ""
}

func (d *disk) lost() error {
	if backed, ok := d.store.(store.Backed); ok {
		return backed.Lost()
	}
	return nil
}
