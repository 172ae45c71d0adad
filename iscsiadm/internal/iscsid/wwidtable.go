package iscsid

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/sys/durable"
	"rdmastor/iscsiadm/internal/sysfs"
)

const (
	// defaultStateDirectory is on a tmpfs, which is writable while every disk is down.
	defaultStateDirectory = "/run/iscsid"
	wwidFileVersion       = 1
)

// A wwidTable records which logical unit each SCSI device of a session was created for.
// sysfs cannot serve for that, since a rescan replaces its copy of VPD page 83h.
type wwidTable struct {
	lock sync.Mutex
	// entries is by [sysfs.Device.Inode], and nil until the file has been read.
	entries map[uint64]wwidEntry
}

type wwidEntry struct {
	ID initiator.DeviceID `json:"id"`
	// Replacement is the ID of another logical unit that has been seen at the device's LUN.
	Replacement initiator.DeviceID `json:"replacement,omitempty"`
}

type wwidFile struct {
	Version int                  `json:"version"`
	Devices map[uint64]wwidEntry `json:"devices"`
}

func (s *session) getWWIDPath() string {
	return filepath.Join(s.stateDirectory, "session"+strconv.Itoa(s.id.SID)+".json")
}

// recordWWIDs adds the session's new devices to the table, drops the deleted ones,
// and returns the devices that have an entry. It sends no SCSI command.
func (s *session) recordWWIDs() []sysfs.Device {
	s.wwids.lock.Lock()
	defer s.wwids.lock.Unlock()
	if s.wwids.entries == nil {
		var err error
		if s.wwids.entries, err = readWWIDFile(s.getWWIDPath()); err != nil {
			s.log.Warn("cannot read the saved WWIDs; using those in sysfs", "sid", s.id.SID, "cause", err)
		}
	}
	devices, err := s.machine.Devices(s.id.SID)
	if err != nil {
		s.log.Warn("cannot list the devices to record their WWIDs", "sid", s.id.SID, "cause", err)
		return nil
	}
	var identified []sysfs.Device
	entries, added := map[uint64]wwidEntry{}, false
	for _, device := range devices {
		entry, known := s.wwids.entries[device.Inode]
		if !known {
			entry.ID = initiator.ParseDeviceID(device.ReadIdentificationPage())
		}
		if len(entry.ID) > 0 {
			entries[device.Inode], identified, added = entry, append(identified, device), added || !known
		}
	}
	modified := added || len(entries) != len(s.wwids.entries)
	s.wwids.entries = entries
	if modified {
		s.saveWWIDsLocked()
	}
	return identified
}

// compareWWID compares current, which may be empty, with the device's entry, and returns the entry.
// A mismatch is permanent, so that a failed removal is repeated even if the next query fails.
func (s *session) compareWWID(device sysfs.Device, current initiator.DeviceID) (entry wwidEntry, replaced bool) {
	s.wwids.lock.Lock()
	defer s.wwids.lock.Unlock()
	entry = s.wwids.entries[device.Inode]
	if len(entry.Replacement) == 0 && entry.ID.Differs(current) {
		entry.Replacement = current
		s.wwids.entries[device.Inode] = entry
		s.saveWWIDsLocked()
	}
	return entry, len(entry.ID) > 0 && len(entry.Replacement) > 0
}

func (s *session) saveWWIDsLocked() {
	if err := writeWWIDFile(s.getWWIDPath(), s.wwids.entries); err != nil {
		s.log.Warn("cannot save the WWIDs; the next iscsid will use those in sysfs", "sid", s.id.SID, "cause", err)
	}
}

// readWWIDFile returns an empty map for a missing file, and with an error.
func readWWIDFile(path string) (map[uint64]wwidEntry, error) {
	empty := map[uint64]wwidEntry{}
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return empty, nil
	} else if err != nil {
		return empty, err
	}
	var file wwidFile
	if err := json.Unmarshal(content, &file); err != nil {
		return empty, fmt.Errorf("%s: %w", path, err)
	}
	if file.Version != wwidFileVersion || file.Devices == nil {
		return empty, fmt.Errorf("%s has version %d; expected version %d with a devices object", path, file.Version, wwidFileVersion)
	}
	return file.Devices, nil
}

// writeWWIDFile removes the file if there are no entries.
func writeWWIDFile(path string, entries map[uint64]wwidEntry) error {
	if len(entries) == 0 {
		return durable.Remove(path)
	}
	content, err := json.Marshal(wwidFile{Version: wwidFileVersion, Devices: entries})
	if err != nil {
		return err
	}
	return durable.WriteFile(path, content)
}
