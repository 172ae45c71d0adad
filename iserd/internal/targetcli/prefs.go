package targetcli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"rdmastor/internal/server/saveconfig"
	"rdmastor/internal/sys/durable"
	"rdmastor/internal/sys/threads"
)

const (
	globalGroup    = "global"
	globalDefaults = "auto_add_default_portal=true auto_add_mapped_luns=true auto_cd_after_create=false auto_enable_tpgt=true " +
		"auto_save_on_exit=true color_mode=true export_backstore_name_as_model=true max_backup_files=10 prompt_length=30 tree_max_depth=0"
	prefsVersion = 1
)

// preferences are the user's "set global" settings.
type preferences struct {
	saved   *value
	changed *value // by the line that is running
}

// homeFile is beside targetcli's own files, under a name that it does not use. It is "" without a home.
func homeFile(name string) string {
	if dir := os.Getenv("TARGETCLI_HOME"); dir != "" {
		return filepath.Join(dir, "rdmastor-"+name)
	} else if home, err := os.UserHomeDir(); err == nil {
		return filepath.Join(home, ".targetcli", "rdmastor-"+name)
	}
	return ""
}

func readPreferences() (*preferences, error) {
	path := homeFile("prefs.json")
	p := &preferences{saved: saveconfig.Object().Set("version", saveconfig.Number(prefsVersion))}
	text, err := threads.Call(path, readTimeout, func(context.Context) ([]byte, error) { return os.ReadFile(path) })
	if errors.Is(err, fs.ErrNotExist) {
		return p, nil
	} else if isTimeout(err) {
		return nil, fmt.Errorf("%w; set TARGETCLI_HOME to another directory", err)
	} else if err == nil {
		p.saved, err = saveconfig.Parse(text)
	}
	if err == nil && p.saved.Get("version").Int() != prefsVersion {
		err = fmt.Errorf("its version is %q, and this release reads %d", p.saved.Get("version").Text(), prefsVersion)
	}
	if err != nil {
		return nil, fmt.Errorf("%q: %w; remove it to get the default settings", path, err)
	}
	return p, nil
}

func (p *preferences) get(name string) string {
	return group{defaults: globalDefaults, stored: itself(p.saved)}.get(name)
}

func (p *preferences) isOn(name string) bool { return p.get(name) == "true" }

// group works on a copy, so that a line which fails sets nothing. The copy is read anew,
// during the caller's turn, so that it has what other callers have set.
func (p *preferences) group() group {
	p.changed = nil
	return group{name: globalGroup, defaults: globalDefaults, stored: func(bool) *value {
		if p.changed != nil {
			return p.changed
		} else if latest, err := readPreferences(); err == nil {
			p.changed = latest.saved
		} else {
			p.changed, _ = saveconfig.Parse(p.saved.Encode()) // It has been parsed before.
		}
		return p.changed
	}}
}

func (p *preferences) save() error {
	path := homeFile("prefs.json")
	if path == "" {
		return errors.New("there is nowhere to keep the setting; set HOME or TARGETCLI_HOME")
	}
	text := p.changed.Encode()
	if err := threads.Run(path, writeTimeout, func(ctx context.Context) error { return durable.WriteFileContext(ctx, path, text) }); err != nil {
		return err
	}
	p.saved = p.changed
	return nil
}
