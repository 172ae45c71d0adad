package db

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strings"
)

// Version is the open-iscsi release whose records this package writes.
const Version = "2.1.8"

const (
	beginMark = "# BEGIN RECORD"
	endMark   = "# END RECORD"
	emptyMark = "<empty>"
)

// Settings returns the keys in the order that "-o show" prints them, followed
// by those of other versions. An unset key has the value "". Secrets are
// asterisks unless showSecrets is set.
func (r *Record) Settings(showSecrets bool) []Setting {
	var settings []Setting
	for _, f := range schemas[r.kind].shown.fields(r.namedIPv6()) {
		if f.form == formIgnored {
			continue
		}
		value := r.Get(f.key)
		if f.shownBits != 0 {
			n, _ := leadingNumber(value)
			value = lowBits(n, f.shownBits)
		}
		settings = append(settings, Setting{f.key, value})
	}
	settings = append(settings, r.unknown...)
	for i, s := range settings {
		if !showSecrets && s.Value != "" && strings.Contains(s.Key, "password") {
			settings[i].Value = "********"
		}
	}
	return settings
}

// Print writes the record as "-o show" does.
func (r *Record) Print(w io.Writer, showSecrets bool) error {
	settings := r.Settings(showSecrets)
	for i, s := range settings {
		settings[i].Value = cmp.Or(s.Value, emptyMark)
	}
	_, err := w.Write(frame(settings))
	return err
}

// encode returns the contents of the record's file.
func (r *Record) encode() []byte {
	var settings []Setting
	for _, f := range r.storedFields() {
		if value := r.Get(f.key); value != "" {
			settings = append(settings, Setting{f.key, value})
		}
	}
	return frame(append(settings, r.unknown...))
}

func frame(settings []Setting) []byte {
	b := append(make([]byte, 0, 4096), beginMark+" "+Version+"\n"...)
	for _, s := range settings {
		b = append(append(b, s.Key...), " = "...)
		b = append(append(b, s.Value...), '\n')
	}
	return append(b, endMark+"\n"...)
}

// jsonRecord holds values as bytes because a secret need not be UTF-8.
type jsonRecord struct {
	Kind   Kind              `json:"kind"`
	Values map[string][]byte `json:"values"`
}

// MarshalJSON encodes the known keys, secrets included, for the control
// socket. Listings for users come from [Record.Settings].
func (r Record) MarshalJSON() ([]byte, error) {
	out := jsonRecord{Kind: r.kind, Values: map[string][]byte{}}
	for key, value := range r.values {
		out.Values[key] = []byte(value)
	}
	return json.Marshal(out)
}

// UnmarshalJSON reverses MarshalJSON, checking every value.
func (r *Record) UnmarshalJSON(data []byte) error {
	var in jsonRecord
	if err := json.Unmarshal(data, &in); err != nil {
		return err
	}
	if schemas[in.Kind] == nil {
		return fmt.Errorf("unknown kind of record %q", in.Kind)
	}
	decoded := New(in.Kind)
	for key, value := range in.Values {
		if err := decoded.Set(key, string(value)); err != nil {
			return err
		}
	}
	*r = *decoded
	return nil
}
