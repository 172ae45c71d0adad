// Package rules reads srp_daemon.conf, which says which targets to connect and
// with what options.
package rules

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/srpdm/internal/login"
)

// A Set is the rules of one file. The zero Set allows everything.
type Set struct {
	rules []rule
	// ProbeAll asks every port, and Probe these, whatever they advertise.
	ProbeAll bool
	Probe    [][16]byte
	// Warnings name the doubtful values that rdma-core's daemon runs with, and say how they are taken.
	Warnings []string
}

// A Verdict is what the rules say of a target.
type Verdict struct {
	Allow bool
	// Line is that of the rule that matched, or zero.
	Line    int
	Options []login.Item
}

type rule struct {
	Verdict
	// conditions is by key. Of two with one key srp_daemon keeps the last.
	conditions map[string]condition
}

type condition func(login.Login) bool

func (r *rule) matches(l login.Login) bool {
	for _, holds := range r.conditions {
		if !holds(l) {
			return false
		}
	}
	return true
}

// Judge returns the verdict of the first rule that matches. Without one, it allows.
func (s *Set) Judge(l login.Login) Verdict {
	for _, r := range s.rules {
		if r.matches(l) {
			return r.Verdict
		}
	}
	return Verdict{Allow: true}
}

// Read parses a file. The error names the wrong lines.
func Read(name string, r io.Reader) (*Set, error) {
	var s Set
	if err := login.EachLine(name, r, s.add); err != nil {
		return nil, err
	}
	for i, warning := range s.Warnings {
		s.Warnings[i] = name + ": " + warning
	}
	return &s, nil
}

func (s *Set) add(number int, line string) error {
	word := strings.Fields(line)[0]
	if strings.EqualFold(word, "probe") {
		return s.addProbe(line[len(word):])
	}
	// srp_daemon needs no blank after the letter, so "adgid=..." is a rule.
	letter := strings.ToLower(line[:1])
	if letter != "a" && letter != "d" || len(word) > 1 && !strings.Contains(word, "=") {
		return fmt.Errorf("%q starts no rule: want a (allow), d (deny) or probe", cli.Clip(word, 60))
	}
	items, err := login.Split(line[1:])
	if err != nil {
		return err
	}
	r := rule{Verdict: Verdict{Allow: letter == "a", Line: number}, conditions: map[string]condition{}}
	values := map[string]string{}
	for _, item := range items {
		if previous, repeated := values[item.Key]; repeated && !r.Allow && item.Value != "" && !strings.EqualFold(previous, item.Value) {
			return fmt.Errorf("%s has two values, and only the last would be denied: use one d (deny) line for each", item.Key)
		}
		values[item.Key] = item.Value
		if err := r.add(item); err != nil {
			taken := r.addDoubtful(item)
			if taken == "" {
				return err
			}
			s.Warnings = append(s.Warnings, fmt.Sprintf("line %d: %v; %s", number, err, taken))
		}
	}
	s.rules = append(s.rules, r)
	return nil
}

func (s *Set) addProbe(text string) error {
	items, err := login.Split(text)
	if err != nil {
		return err
	}
	s.ProbeAll = s.ProbeAll || len(items) == 0
	for _, item := range items {
		if item.Key != "dgid" {
			return errors.New("probe takes only dgid")
		}
		gid, err := item.GID()
		if err != nil {
			return err
		}
		s.Probe = append(s.Probe, gid)
	}
	return nil
}

func (r *rule) add(item login.Item) error {
	equal := func(digits int, field func(login.Login) uint64) error {
		want, err := item.Hex(digits)
		r.conditions[item.Key] = func(l login.Login) bool { return field(l) == want }
		return err
	}
	switch item.Key {
	case "id_ext":
		return equal(16, login.Login.ID)
	case "ioc_guid":
		return equal(16, func(l login.Login) uint64 { return l.IOCGUID })
	case "service_id":
		return equal(16, func(l login.Login) uint64 { return l.ServiceID })
	case "pkey":
		return equal(4, func(l login.Login) uint64 { return uint64(l.PKey) })
	case "dgid":
		want, err := item.GID()
		r.conditions[item.Key] = func(l login.Login) bool { return l.DGID == want }
		return err
	}
	option, err := item.Tuning()
	if err != nil {
		return err
	}
	if !r.Allow {
		return fmt.Errorf("%s is an option, which only an a (allow) line can have", item.Key)
	}
	r.Options = append(r.Options, option)
	return nil
}

// addDoubtful takes a wrong value as rdma-core's daemon does, and says how. It returns "" if that refuses it too,
// or if the value would allow targets that the line does not name.
func (r *rule) addDoubtful(item login.Item) string {
	within := func(limit int, digits string) bool {
		return len(item.Value) <= limit && strings.Trim(item.Value, digits) == ""
	}
	const decimal, hex = "0123456789", "0123456789abcdefABCDEF"
	_, isCondition := r.conditions[item.Key]
	switch {
	case isCondition && item.Value == "" && r.Allow:
		return ""
	case isCondition && item.Value == "":
		delete(r.conditions, item.Key)
		return "it matches every target"
	case item.Key == "dgid" && !r.Allow && len(item.Value) <= 16: // It has no port GUID, so it would deny nothing.
		return ""
	case item.Key == "dgid" && within(32, hex): // The subnet prefix and the GUID are read as two numbers.
		cut := min(16, len(item.Value))
		pad := func(digits string) string { return strings.Repeat("0", 16-len(digits)) + digits }
		item.Value = pad(item.Value[:cut]) + pad(item.Value[cut:])
	case item.Key == "pkey" && within(9, hex):
		item.Value = item.Value[len(item.Value)-4:]
	case r.Allow && login.IsTuning(item.Key) && within(16, decimal): // ib_srp would refuse the login.
		return "it is left out"
	default:
		return ""
	}
	_ = r.add(item) // It is valid now.
	return "taking it as " + item.Value
}
