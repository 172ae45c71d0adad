package targetcli

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"rdmastor/internal/server/saveconfig"
	"rdmastor/internal/sys/durable"
	"rdmastor/internal/sys/threads"
)

func rootCommands() []command {
	return []command{
		{"saveconfig", "[savefile]", "Write the running configuration to the daemons' file, or to another.", (*call).saveconfig},
		{"restoreconfig", "[savefile] [clear_existing]", "Add what a file has. With clear_existing=true, serve only that.", (*call).restoreconfig},
		{"clearconfig", "[confirm]", "Delete every target and storage object. It needs confirm=true.", (*call).clearconfig},
		{"sessions", "[action] [sid]", "List the hosts that are logged in. The action is list or detail.", (*call).sessions},
	}
}

func (c *call) savefile(args arguments) (string, error) {
	return absolute(cmp.Or(args.text("savefile"), c.turn.Saved))
}

func (c *call) saveconfig(_ *node, args arguments) error {
	path, err := c.savefile(args)
	if err != nil {
		return err
	}
	return c.save(path)
}

// followed is the file that a path leads to, so that replacing it keeps a link.
func followed(path string) (string, error) {
	real, err := threads.Call(path, readTimeout, func(context.Context) (string, error) { return filepath.EvalSymlinks(path) })
	return cmp.Or(real, filepath.Clean(path)), choose(isTimeout(err), err, nil)
}

func (c *call) save(path string) error {
	real, err := followed(path)
	if err != nil {
		return fmt.Errorf("nothing was saved: %w", err)
	}
	daemonsFile, _ := followed(c.turn.Saved) // If that times out, it is on another filesystem than path.
	isDaemons := real == daemonsFile
	if info, err := statPath(real); isTimeout(err) {
		return fmt.Errorf("nothing was saved: %w", err)
	} else if err == nil && (!info.Mode().IsRegular() || c.userOf(info) != nil) {
		return fmt.Errorf("%q is a disk or not a file, so nothing was saved", path)
	} else if err == nil && !isDaemons && info.Size() > 0 && !beginsAsJSON(real) {
		return fmt.Errorf("%q is not a configuration and may be a disk, so nothing was saved", path)
	}
	if isDaemons {
		edited, dir := c.turn.WasEdited(), filepath.Join(filepath.Dir(path), "backup")
		keep, _ := strconv.Atoi(c.prefs.get("max_backup_files"))
		keep = max(keep, 1)
		copied, err := threads.Call(dir, writeTimeout, func(ctx context.Context) (bool, error) { return backUp(ctx, real, dir, keep) })
		if copied {
			c.say("Last %d configs saved in %s/.", keep, dir)
		}
		if err != nil && edited {
			return fmt.Errorf("nothing was saved: %q has edits that are not served, and no backup could be made: %w", path, err)
		} else if err != nil {
			c.Warnings = append(c.Warnings, "no backup was made: "+err.Error())
		} else if edited {
			c.Warnings = append(c.Warnings, fmt.Sprintf("%q had edits that were not served; they are in the latest file in %q", path, dir))
		}
	}
	text := c.turn.Text
	if err := threads.Run(real, writeTimeout, func(ctx context.Context) error { return durable.WriteFileContext(ctx, real, text) }); err != nil {
		return fmt.Errorf("nothing was saved: %w", err)
	}
	c.say("Configuration saved to %s", path)
	if isDaemons {
		return c.turn.MarkSaved()
	}
	return nil
}

func beginsAsJSON(path string) bool {
	head, _ := threads.Call(path, readTimeout, func(context.Context) ([]byte, error) {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		return io.ReadAll(io.LimitReader(file, 512))
	})
	return bytes.HasPrefix(bytes.TrimLeft(head, "\ufeff \t\r\n"), []byte("{"))
}

// saveOnExit does not replace someone's edits for a shell that has only looked.
func (c *call) saveOnExit() error {
	if !c.turn.Unsaved && c.turn.WasEdited() {
		c.Warnings = append(c.Warnings, fmt.Sprintf("%q has been edited, and is left as it is; the daemons' reload command applies it", c.turn.Saved))
		return nil
	}
	c.say("Global pref auto_save_on_exit=true")
	return c.save(c.turn.Saved)
}

// backUp copies the file into dir under targetcli's kind of name, unless the latest copy is the same.
func backUp(ctx context.Context, path, dir string, keep int) (copied bool, err error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	entries, _ := os.ReadDir(dir) // Writing there tells what is wrong with it.
	var older []string
	for _, entry := range entries {
		if ok, _ := filepath.Match("saveconfig-*json*", entry.Name()); ok {
			older = append(older, filepath.Join(dir, entry.Name()))
		}
	}
	if len(older) > 0 && bytes.Equal(unzip(older[len(older)-1]), text) {
		return false, nil
	}
	now := time.Now()
	name := filepath.Join(dir, now.Format("saveconfig-20060102-15:04:05"))
	if len(older) > 0 && strings.HasPrefix(older[len(older)-1], name) {
		name += now.Format(".000000")
	}
	var zipped bytes.Buffer
	writer := gzip.NewWriter(&zipped)
	_, err = writer.Write(text)
	if err = cmp.Or(err, writer.Close(), durable.WriteFileContext(ctx, name+"-json.gz", zipped.Bytes())); err != nil {
		return false, err
	}
	for _, old := range older[:max(0, len(older)+1-keep)] {
		_ = os.Remove(old) // One too many does no harm.
	}
	return true, nil
}

// unzip returns nil for a file that cannot be read.
func unzip(path string) []byte {
	zipped, _ := os.ReadFile(path)
	reader, err := gzip.NewReader(bytes.NewReader(zipped))
	if err != nil {
		return nil
	}
	text, err := io.ReadAll(io.LimitReader(reader, 64<<20))
	return choose(err == nil, text, nil)
}

func (c *call) restoreconfig(_ *node, args arguments) error {
	replace, flagErr := args.flag("clear_existing", false)
	path, err := c.savefile(args)
	if err = cmp.Or(flagErr, err); err != nil {
		return err
	}
	if info, err := statPath(path); errors.Is(err, fs.ErrNotExist) || err == nil && !info.Mode().IsRegular() {
		c.say("Restore file %s not found", path)
		return nil
	} else if err == nil && info.Size() > 64<<20 {
		return fmt.Errorf("%q is too large to be a configuration", path)
	}
	text, err := threads.Call(path, readTimeout, func(context.Context) ([]byte, error) {
		text, err := os.ReadFile(path)
		if err == nil && strings.HasSuffix(path, ".gz") {
			text = unzip(path)
		}
		return text, err
	})
	if err != nil {
		return err
	}
	file, err := saveconfig.Parse(text)
	if err != nil {
		return fmt.Errorf("%q: %w", path, err)
	}
	c.change.Lenient = true
	c.say("Configuration restored from %s", path)
	if replace || len(c.doc.Items(storesKey))+len(c.doc.Items("targets")) == 0 {
		c.change.Text = text
		return nil
	}
	return c.merge(file)
}

func (c *call) merge(file *value) error {
	const remedy = "To serve only what the file has, add clear_existing=true."
	for _, store := range file.Items(storesKey) {
		if c.stores().byName[storeName(store)] != nil {
			return refuse(remedy, "storageobject '%s:%s' exist not restoring", pluginOf(store), store.Get("name").Text())
		}
		c.doc.Append(storesKey, store)
	}
	for _, target := range file.Items("targets") {
		fabric := fabricOf(target)
		if name, old, _ := lookUp(fabric, c.targets(fabric), "wwn", target.Get("wwn").Text()); old != nil {
			return refuse(remedy, "target with wwn %s exist, not restoring", name)
		}
		c.doc.Append("targets", target)
	}
	for _, module := range file.Items("fabric_modules") {
		c.doc.Remove("fabric_modules", is(find(c.doc.Items("fabric_modules"), "name", module.Get("name").Text())))
		c.doc.Append("fabric_modules", module)
	}
	for _, member := range slices.Clone(file.Members()) {
		if c.doc.Get(member.Key()) == nil {
			c.doc.Set(member.Key(), member)
		}
	}
	return nil
}

func (c *call) clearconfig(_ *node, args arguments) error {
	if confirmed, err := args.flag("confirm", false); !confirmed {
		return cmp.Or(err, refuse("", "As a precaution, confirm=True needs to be set"))
	}
	for _, key := range []string{"fabric_modules", storesKey, "targets"} {
		c.doc.Set(key, saveconfig.List())
	}
	c.say("All configuration cleared")
	return nil
}
