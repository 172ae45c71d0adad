package saveconfig

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"rdmastor/internal/server/config"
)

// systemPaths are where targetcli saves, on Debian, on Red Hat and long ago.
func systemPaths() []string {
	return []string{"/etc/rtslib-fb-target/saveconfig.json", "/etc/target/saveconfig.json", "/etc/saveconfig.json"}
}

// Locate returns the file that --config means, even if that does not exist yet.
func Locate(flag string) (path string, isSystems bool) {
	paths := systemPaths()
	if flag != "" {
		return flag, slices.Contains(paths, filepath.Clean(flag))
	} else if path := firstPresent(paths); path != "" {
		return path, true
	} else if _, err := os.Stat("/etc/debian_version"); err == nil {
		return paths[0], true
	}
	return paths[1], true
}

// ParseName returns the normal form of a target's or an initiator's name.
func ParseName(fabric config.Fabric, text string) (string, error) {
	return (&loader{fabric: fabric}).parseName(text)
}

// A Value is part of a file that is being edited. It keeps unknown keys, and the order
// of all. A nil one is absent, and can be read.
type Value = value

// Parse reads a whole file, in any encoding that [Load] takes.
func Parse(text []byte) (*Value, error) {
	root, err := parseJSON(text)
	if err == nil && root.kind != jsonObject {
		return nil, errors.New("the file must hold a JSON object")
	}
	return root, err
}

// Object returns an empty object.
func Object() *Value { return &value{kind: jsonObject} }

// List returns an empty list.
func List() *Value { return &value{kind: jsonList} }

// String returns a string.
func String(text string) *Value { return &value{kind: jsonString, text: text} }

// Number returns a number.
func Number(n int64) *Value { return &value{kind: jsonNumber, text: strconv.FormatInt(n, 10)} }

// Bool returns a boolean.
func Bool(b bool) *Value { return &value{kind: jsonBool, text: strconv.FormatBool(b)} }

// Get returns an object's member.
func (v *Value) Get(key string) *Value {
	for _, member := range v.Members() {
		if strings.EqualFold(member.key, key) && member.kind != jsonNull {
			return member
		}
	}
	return nil
}

// Members returns those of an object.
func (v *Value) Members() []*Value {
	if v == nil || v.kind != jsonObject {
		return nil
	}
	return v.children
}

// Key returns a member's.
func (v *Value) Key() string { return v.key }

// IsScalar reports whether v is a string, a number or a boolean.
func (v *Value) IsScalar() bool {
	return v != nil && (v.kind == jsonString || v.kind == jsonNumber || v.kind == jsonBool)
}

// Text returns a scalar's, and otherwise "".
func (v *Value) Text() string {
	if v == nil {
		return ""
	}
	return v.text
}

// Int returns -1 unless v spells an integer.
func (v *Value) Int() int64 {
	n, err := strconv.ParseFloat(strings.TrimSpace(v.Text()), 64)
	if err != nil {
		return -1
	}
	return int64(n)
}

// IsSet reads a flag.
func (v *Value) IsSet(fallback bool) bool {
	if v == nil {
		return fallback
	}
	return !slices.Contains([]string{"", "0", "false", "no", "off"}, config.Fold(strings.TrimSpace(v.text)))
}

// Items returns the objects in the list under a key.
func (v *Value) Items(key string) []*Value {
	list := v.Get(key)
	if list == nil || list.kind != jsonList {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(list.children), func(item *value) bool { return item.kind != jsonObject })
}

// Set replaces a member, or removes it if that is nil. It returns v.
func (v *Value) Set(key string, member *Value) *Value {
	same := func(old *value) bool { return strings.EqualFold(old.key, key) }
	at := slices.IndexFunc(v.children, same)
	if v.children = slices.DeleteFunc(v.children, same); at < 0 {
		at = len(v.children)
	}
	if member != nil {
		member.key = key
		v.children = slices.Insert(v.children, at, member)
	}
	return v
}

// Section returns the object under a key, which it makes if need be.
func (v *Value) Section(key string) *Value { return v.container(key, jsonObject) }

func (v *Value) container(key string, kind jsonType) *Value {
	if old := v.Get(key); old == nil || old.kind != kind {
		v.Set(key, &value{kind: kind})
	}
	return v.Get(key)
}

// Append adds to the list under a key, and returns the item.
func (v *Value) Append(key string, item *Value) *Value {
	list := v.container(key, jsonList)
	list.children = append(list.children, item)
	return item
}

// Remove takes items from the list under a key, and reports whether there were any.
func (v *Value) Remove(key string, unwanted func(*Value) bool) bool {
	list := v.Get(key)
	if list == nil {
		return false
	}
	had := len(list.children)
	list.children = slices.DeleteFunc(list.children, unwanted)
	return len(list.children) < had
}

// Encode returns the text of a file, laid out as targetcli does it.
func (v *Value) Encode() []byte { return append(v.appendTo(nil, "\n"), '\n') }

func (v *Value) appendTo(out []byte, margin string) []byte {
	brackets := "[]"
	switch v.kind {
	case jsonNull:
		return append(out, "null"...)
	case jsonBool, jsonNumber:
		return append(out, v.text...)
	case jsonString:
		return appendString(out, v.text)
	case jsonObject:
		brackets = "{}"
	}
	out = append(out, brackets[0])
	inner := margin + "  "
	for i, child := range v.children {
		if out = append(out, inner...); v.kind == jsonObject {
			out = append(appendString(out, child.key), ": "...)
		}
		if out = child.appendTo(out, inner); i < len(v.children)-1 {
			out = append(out, ',')
		} else {
			out = append(out, margin...)
		}
	}
	return append(out, brackets[1])
}

func appendString(out []byte, text string) []byte {
	if strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r == '"' || r == '\\' }) {
		quoted, _ := json.Marshal(text) // A string always can be.
		return append(out, quoted...)
	}
	return append(append(append(out, '"'), text...), '"')
}
