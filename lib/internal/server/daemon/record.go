package daemon

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"

	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
	"rdmastor/internal/sys/durable"
	"rdmastor/internal/sys/threads"
)

const recordVersion = 1

// A record is what the next start must know of the last configuration from one file.
type record struct {
	Version int            `json:"version"`
	File    string         `json:"file"`
	Ports   config.PortIDs `json:"ports"`
	// WWIDs may have volatile files, which go when their disks leave the configuration.
	WWIDs []string `json:"wwids"`
}

// recordPath is empty for DISK arguments, which have one port.
func (s *service) recordPath(cfg *config.Config) string {
	file, err := filepath.Abs(cfg.File)
	if err != nil || cfg.File == "" || s.options.DataDir == "" {
		return ""
	}
	sum := sha256.Sum256([]byte(file))
	return filepath.Join(s.options.DataDir, "configs", fmt.Sprintf("%s-%x.json", s.options.Fabric, sum[:8]))
}

func readRecord(path string) (r record, err error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return record{}, nil
	} else if err == nil {
		err = json.Unmarshal(text, &r)
	}
	if err == nil && r.Version != recordVersion {
		err = fmt.Errorf("its version is %d, and this release reads %d", r.Version, recordVersion)
	}
	if ids := slices.Sorted(maps.Values(r.Ports)); err == nil && len(slices.Compact(ids)) != len(r.Ports) {
		err = errors.New("two ports have one ID")
	}
	if err != nil {
		return record{}, fmt.Errorf("%q: %w", path, err)
	}
	return r, nil
}

// saveRecord also forgets the reservations of disks that have been removed on purpose.
func (s *service) saveRecord(cfg *config.Config, ports config.PortIDs, unsure bool) error {
	path := s.recordPath(cfg)
	if path == "" {
		return nil
	}
	old, _ := readRecord(path) // The start has warned of it.
	next, listed := record{Version: recordVersion, File: cfg.File, Ports: ports}, map[string]bool{}
	for _, spec := range slices.Concat(cfg.Stores, cfg.Unmapped) {
		if listed[spec.Identity.WWID()] = true; !spec.FreshIdentity {
			next.WWIDs = append(next.WWIDs, spec.Identity.WWID())
		}
	}
	for _, wwid := range old.WWIDs {
		switch {
		case listed[wwid]:
		case unsure:
			next.WWIDs = append(next.WWIDs, wwid)
		case !store.IsServed(wwid): // It may have moved to the other daemon.
			_ = os.Remove(volatilePath(s.options.DataDir, wwid)) // Most disks have none.
		}
	}
	if reflect.DeepEqual(old, next) {
		return nil
	}
	text, err := json.MarshalIndent(next, "", "  ")
	if err != nil {
		return err
	}
	return durable.WriteFile(path, append(text, '\n'))
}

// keepRecord does not wait long for the data directory.
func (s *service) keepRecord() {
	// A store that has not opened may have another WWID than it will, if that derives from its path.
	cfg, ports := s.config, s.ports
	unsure := cfg.Problems.MayOmit() || slices.ContainsFunc(s.disks, func(d *disk) bool { return d.opened == nil })
	var survey threads.Survey
	survey.Go(s.recordPath(cfg), func() {
		if err := s.saveRecord(cfg, ports, unsure); err != nil {
			s.log.Warn("the relative port IDs were not saved, and may differ after the next start", "cause", err)
		}
	})
	survey.Wait(storePatience)
}
