package daemon

import (
	"context"
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"slices"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/lunhistory"
)

func (d *disk) identifyContents() lunhistory.Disk {
	_, wwid := identityOf(d.spec, d.info)
	return lunhistory.Disk{WWID: wwid, BackingID: d.info.BackingID}
}

// loadLUNHistory names the file after the state directory, which no other daemon can have at the same time.
func (s *service) loadLUNHistory(inherited []lunhistory.Record) {
	var path string
	if stateDirectory, err := filepath.Abs(s.dir); err == nil && s.options.DataDir != "" {
		sum := sha256.Sum256([]byte(stateDirectory))
		path = filepath.Join(s.options.DataDir, "hosts", fmt.Sprintf("%s-%x.jsonl", s.options.Fabric, sum[:8]))
	}
	s.host.LUNHistory.Load(path, inherited, func(err error) {
		const effect = "the record of which host has which disk may be incomplete after a stop"
		s.log.Warn(effect, "cause", err)
		s.host.Note("-", "lun", effect+": "+err.Error())
	})
}

// findServedDisk waits for the start, and returns the open disk with a name and the configuration that it is part of.
func (s *service) findServedDisk(ctx context.Context, name string) (*disk, *config.Config, error) {
	select {
	case <-s.started:
	case <-ctx.Done():
		return nil, nil, errStopping
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.disks, func(d *disk) bool { return d.spec.Name == name && d.opened != nil })
	if i < 0 {
		return nil, nil, fmt.Errorf("no store named %q is served", name)
	}
	return s.disks[i], s.config, nil
}

// unblockStore lets the initiators that know a LUN of the named store as another disk use it.
func (s *service) unblockStore(ctx context.Context, name string) error {
	d, cfg, err := s.findServedDisk(ctx, name)
	if err != nil {
		return err
	}
	tpgs := map[string]*config.TPG{}
	for _, tpg := range cfg.TPGs() {
		tpgs[tpg.PortName] = tpg
	}
	s.host.LUNHistory.Unblock(d.identifyContents(), func(route lunhistory.Route, lun uint16) bool {
		return tpgs[route.TPG] != nil && tpgs[route.TPG].FindStore(route.ACL, lun) == d.spec
	})
	s.log.Warn("the operator has unblocked a store for hosts that knew its LUN as another disk", "store", name)
	s.host.Changed()
	return nil
}
