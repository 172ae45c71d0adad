package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
	"rdmastor/internal/sys/durable"
)

// A backingMarker is a file in the data directory which says that hosts know a WWID, and describes the backing
// file that they had. Without it, a filesystem that is not mounted, a file that was truncated or an older
// configuration would give them zeros or a smaller disk under that WWID.
type backingMarker struct {
	markerPath string // empty for a store that is not a file
	exists     bool

	backingPath string
	// length is how much of the backing file was served, and size the disk's size, which may be greater.
	length, size int64
	id           store.BackingID
	isOnTmpfs    bool
}

// markerFormat has a line for each field. The lines after the length are optional.
const markerFormat = "rdmastor-served 1\n%q\n%d\n%d\n%q\n%q\n%t\n"

func getMarkerDirectory(dataDir string) string { return filepath.Join(dataDir, "served") }

func readMarker(dataDir string, spec *config.Store) backingMarker {
	if dataDir == "" || spec.Kind != store.File {
		return backingMarker{}
	}
	return readMarkerFile(filepath.Join(getMarkerDirectory(dataDir), spec.Identity.WWID()))
}

func readMarkerFile(path string) backingMarker {
	text, err := os.ReadFile(path)
	m := backingMarker{markerPath: path, exists: err == nil}
	_, _ = fmt.Sscanf(string(text), markerFormat, &m.backingPath, &m.length, &m.size, &m.id.Stable, &m.id.Exact, &m.isOnTmpfs)
	m.size = max(m.size, m.length)
	return m
}

func isMissing(path string) bool {
	_, err := os.Lstat(path)
	return path != "" && errors.Is(err, fs.ErrNotExist)
}

// checkMayCreate returns an error if the missing file of spec must not be created again.
func (m backingMarker) checkMayCreate(spec *config.Store) error {
	if !m.exists || m.isOnTmpfs || spec.Size == 0 {
		return nil
	}
	return fmt.Errorf("%q is missing, but this disk has been served before; mount its filesystem or restore it, "+
		"or remove %q to start afresh with an empty disk, and reload", spec.Path, m.markerPath)
}

// chooseSize returns the size at which a store is served. That exceeds info.Size if the configuration has a smaller size
// than hosts have had, as after a resize that was not saved. It returns an error for a file that has been truncated.
func (m backingMarker) chooseSize(spec *config.Store, info store.Info) (int64, error) {
	isOtherFile := m.id.IsDifferentFrom(info.BackingID)
	switch {
	case info.IsDevice || m.isOnTmpfs && isOtherFile:
		return info.Size, nil
	case spec.Size == 0 && info.Length < m.length && m.id.IsSameAs(info.BackingID):
		return 0, fmt.Errorf("%q has %d bytes, but had %d when it was last served; restore it, "+
			"or remove %q to serve a smaller disk", spec.Path, info.Length, m.length, m.markerPath)
	case spec.Size == 0:
		return info.Size, nil
	}
	size := info.Size
	if isDeliberate := info.Length < m.length && info.Length == spec.Size; !isDeliberate && !isOtherFile {
		size = max(size, m.size-m.size%int64(info.BlockSize))
	}
	if expected := min(m.length, size); info.Length < expected {
		return 0, fmt.Errorf("%q has %d bytes, but had %d when it was last served; restore it, "+
			"or give it that length to accept the loss, and reload", spec.Path, info.Length, expected)
	}
	return size, nil
}

// update records that the store is served as info describes it.
func (m backingMarker) update(spec *config.Store, info store.Info) error {
	next := backingMarker{m.markerPath, true, spec.Path, min(info.Length, info.Size), info.Size, info.BackingID, info.OnTmpfs}
	if m.markerPath == "" || m == next {
		return nil
	}
	return durable.WriteFile(m.markerPath, fmt.Appendf(nil, markerFormat,
		next.backingPath, next.length, next.size, next.id.Stable, next.id.Exact, next.isOnTmpfs))
}

// findMarkers returns those of the regular file at path, under any WWID.
func findMarkers(dataDir, path string, id store.BackingID) (markers []backingMarker) {
	if dataDir == "" {
		return nil
	}
	entries, _ := os.ReadDir(getMarkerDirectory(dataDir)) // The directory appears with the first marker.
	for _, entry := range entries {
		m := readMarkerFile(filepath.Join(getMarkerDirectory(dataDir), entry.Name()))
		if m.id.IsSameAs(id) || m.backingPath == path && !m.id.IsDifferentFrom(id) {
			markers = append(markers, m)
		}
	}
	return markers
}

// FindServedSize returns the size that hosts have had of the regular file at path, or its length if that is greater.
// They differ if the configured size has exceeded the length, and no host has written to the end.
func FindServedSize(dataDir, path string, info store.Info) int64 {
	size := info.Length
	for _, m := range findMarkers(dataDir, path, info.BackingID) {
		if m.length <= info.Length && m.id.IsSameAs(info.BackingID) {
			size = max(size, m.size)
		}
	}
	return size
}
