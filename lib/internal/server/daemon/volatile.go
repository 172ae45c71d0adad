package daemon

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"sync"
	"sync/atomic"

	"rdmastor/internal/server/reservation"
	"rdmastor/internal/sys/durable"
	"rdmastor/internal/sys/sysfs"
)

const volatileVersion = 1

// A volatileState is what a disk has that a kernel's target would keep until a reboot.
type volatileState struct {
	Version int    `json:"version"`
	BootID  string `json:"boot_id"`
	// State is empty while it has APTPL, and so a file of its own.
	reservation.State
	Generation uint32 `json:"generation"`
	perishables
}

// perishables end with the process. The next one can only tell hosts that they have.
type perishables struct {
	Settings bool `json:"had_settings,omitempty"` // see [scsi.Unit.HasVolatileSettings]
	Data     bool `json:"had_data,omitempty"`     // in a RAM disk
	// Announcing says that there has been a loss already, of which only Told know.
	Announcing bool                `json:"announcing,omitempty"`
	Told       []reservation.Nexus `json:"told,omitempty"`
}

// summary can be compared. Told only grows while Announcing holds.
func (p *perishables) summary() string {
	if p == nil {
		return ""
	}
	return fmt.Sprint(p.Settings, p.Data, p.Announcing, len(p.Told))
}

var bootID = sync.OnceValue(func() string { return sysfs.Read("/proc/sys/kernel/random/boot_id") })

func volatilePath(dataDir, wwid string) string {
	return filepath.Join(dataDir, "volatile", filepath.Base(wwid)+".json")
}

// A keeper is a disk's [reservation.Store]. It keeps what has no APTPL until a reboot.
type keeper struct {
	aptpl *reservation.File // nil for a disk that is never seen again
	path  string            // of the volatile state, or empty likewise
	warn  func(error)
	// inherited, if set, is newer than any file.
	inherited *inheritedState
	// lost is set by Load.
	lost perishables

	noted atomic.Pointer[perishables]
	mu    sync.Mutex // held to write
	state volatileState
}

func (k *keeper) CanPersist() bool { return k.aptpl != nil }

func (k *keeper) Load() (state *reservation.State, err error) {
	boot := bootID()
	if state = (&reservation.State{}); k.aptpl != nil {
		state, err = k.aptpl.Load()
	}
	if readErr := k.read(boot); readErr != nil && err == nil {
		err = fmt.Errorf("the reservations in %q: %w; repair the file, or remove it to drop them", k.path, readErr)
	}
	switch k.lost = k.state.perishables; {
	case k.inherited != nil:
		state, k.lost = k.inherited.state(), k.inherited.perishables
	case err != nil:
		return nil, err
	case k.state.BootID != boot:
		k.lost.Settings, k.lost.Announcing = k.lost.Settings || len(k.state.Registrations) > 0, false
	case state.Persist:
		state.Generation = k.state.Generation
	default:
		state = new(k.state.State)
		state.Generation = k.state.Generation
	}
	k.update(func(v *volatileState) {
		*v = volatileState{Version: volatileVersion, BootID: boot, perishables: k.lost}
		v.take(state)
	})
	return state, nil
}

func (k *keeper) read(boot string) error {
	text, err := os.ReadFile(k.path)
	if errors.Is(err, fs.ErrNotExist) {
		k.state = volatileState{Version: volatileVersion, BootID: boot}
		return nil
	} else if err == nil {
		err = json.Unmarshal(text, &k.state)
	}
	if err == nil && k.state.Version != volatileVersion {
		return fmt.Errorf("its version is %d, and this release reads %d", k.state.Version, volatileVersion)
	}
	return cmp.Or(err, k.state.Vet())
}

func (v *volatileState) take(s *reservation.State) {
	if v.State, v.Generation = (reservation.State{}), 0; len(s.Registrations) == 0 {
		return
	}
	if v.Generation = s.Generation; !s.Persist {
		v.Registrations, v.Type = s.Registrations, s.Type
	}
}

// Save writes the file that gains the state before the one that loses it, so that a crash
// leaves the old state or the new. Fencing must work even if the volatile file cannot be written.
func (k *keeper) Save(s *reservation.State) (err error) {
	if !s.Persist {
		k.update(func(v *volatileState) { v.take(s) })
	}
	if k.aptpl != nil {
		err = k.aptpl.Save(s)
	}
	if s.Persist && err == nil {
		k.update(func(v *volatileState) { v.take(s) })
	}
	return err
}

// note reports whether p is news, which [keeper.saveNote] should then write.
func (k *keeper) note(p perishables) bool {
	return k.noted.Swap(&p).summary() != p.summary()
}

func (k *keeper) saveNote() { k.update(func(v *volatileState) { v.perishables = *k.noted.Load() }) }

// forget is for a disk that has been removed from the configuration.
func (k *keeper) forget() {
	k.update(func(v *volatileState) { *v = volatileState{Version: v.Version, BootID: v.BootID} })
	k.mu.Lock()
	defer k.mu.Unlock()
	k.path = ""
}

func (k *keeper) update(edit func(*volatileState)) {
	k.mu.Lock()
	defer k.mu.Unlock()
	old := k.state
	if edit(&k.state); k.path == "" || reflect.DeepEqual(old, k.state) {
		return
	}
	var err error
	if len(k.state.Registrations) == 0 && k.state.Generation == 0 && !k.state.Settings && !k.state.Data && !k.state.Announcing {
		err = durable.Remove(k.path)
	} else {
		text, _ := json.MarshalIndent(k.state, "", "  ") // It has only strings and numbers.
		if err = durable.WriteFile(k.path, append(text, '\n')); err != nil {
			_ = os.Remove(k.path) // An older state could fence the wrong host.
		}
	}
	if err != nil {
		k.warn(err)
	}
}
