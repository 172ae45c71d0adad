package reservation

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"rdmastor/internal/sys/durable"
)

// A Store keeps one unit's state between runs. Its caller makes one call at a time.
type Store interface {
	// Load returns the saved state, which is empty if there is none.
	Load() (*State, error)
	// Save returns once s is durable or, if s is not to persist, once no power cut can bring back an older state.
	Save(s *State) error
	// CanPersist reports whether a state may ask to persist.
	CanPersist() bool
}

const (
	fileVersion = 1
	maxFileSize = 4 << 20 // room for every registration, with names that are all escapes
)

type fileContents struct {
	Version int `json:"version"`
	State
}

// A File is a Store in JSON. It exists only while the state is to persist.
type File struct {
	Path string
	// mayExist is also true after a save that failed late.
	mayExist bool
}

// CanPersist implements [Store].
func (*File) CanPersist() bool { return true }

// Load implements [Store].
func (f *File) Load() (*State, error) {
	s, err := f.read()
	if errors.Is(err, fs.ErrNotExist) {
		return &State{}, nil
	}
	if err != nil {
		return nil, fmt.Errorf("the reservations in %q: %w; repair the file, or remove it to drop them", f.Path, err)
	}
	f.mayExist = true
	return s, nil
}

func (f *File) read() (*State, error) {
	file, err := os.Open(f.Path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxFileSize {
		return nil, fmt.Errorf("it is larger than the limit of %d MiB", maxFileSize>>20)
	}
	var saved fileContents
	if err := json.Unmarshal(bytes.TrimPrefix(text, []byte("\ufeff")), &saved); err != nil {
		return nil, err
	}
	if saved.Version != fileVersion {
		return nil, fmt.Errorf("its version is %d, and this release reads %d", saved.Version, fileVersion)
	}
	saved.Persist = true
	return &saved.State, saved.Vet()
}

// Save implements [Store].
func (f *File) Save(s *State) error {
	switch {
	case s.Persist:
		text, err := json.MarshalIndent(fileContents{fileVersion, *s}, "", "  ")
		if err != nil {
			return err
		}
		err = durable.WriteFile(f.Path, append(text, '\n'))
		// On a read-only filesystem even removing a file that is not there would fail.
		_, statErr := os.Lstat(f.Path)
		f.mayExist = f.mayExist || !errors.Is(statErr, fs.ErrNotExist)
		return err
	case f.mayExist:
		err := durable.Remove(f.Path)
		f.mayExist = err != nil
		return err
	}
	return nil
}
