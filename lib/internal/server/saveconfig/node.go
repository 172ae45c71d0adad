package saveconfig

import (
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"

	"rdmastor/internal/server/config"
)

// A node is a place in the file. Reading one as the wrong type reports that and
// gives a default, so that one pass finds every problem.
type node struct {
	value    *value // nil if absent
	path     string
	subject  string // see [config.Problem]
	problems *config.Problems
}

func (n node) present() bool { return n.value != nil && n.value.kind != jsonNull }

func (n node) report(problem config.Problem, format string, args []any) {
	problem.Path, problem.Subject, problem.Message = n.path, n.subject, fmt.Sprintf(format, args...)
	*n.problems = append(*n.problems, problem)
}

func (n node) errorf(format string, args ...any) {
	n.report(config.Problem{Severity: config.Error}, format, args)
}
func (n node) warnf(format string, args ...any) {
	n.report(config.Problem{Severity: config.Warning}, format, args)
}

// omitf warns of something that is left out or closed, perhaps by mistake.
func (n node) omitf(format string, args ...any) {
	n.report(config.Problem{Severity: config.Warning, Omits: true}, format, args)
}

// omitDiskf is omitf for a storage object or a LUN.
func (n node) omitDiskf(format string, args ...any) {
	n.report(config.Problem{Severity: config.Warning, Omits: true, OmitsDisk: true}, format, args)
}

// quiet is n for a first look, whose problems a later reading will report.
func (n node) quiet() node {
	n.problems = new(config.Problems)
	return n
}

// confine gives an effect to the errors from index first on that have none yet, and
// returns the path of one of them. Inner items confine theirs first, so an error costs
// the smallest item that can be left out. One that nothing confines is fatal.
func confine(problems config.Problems, first int, effect string) (path string) {
	for i := len(problems) - 1; i >= first; i-- {
		if p := &problems[i]; p.Severity == config.Error && p.Effect == "" {
			p.Effect, path = effect, p.Path
		}
	}
	return path
}

// confining confines the errors of read.
func (n node) confining(effect string, read func()) (failed bool) {
	first := len(*n.problems)
	read()
	return confine(*n.problems, first, effect) != ""
}

// tuning is for settings that guard nothing. rtslib also goes on past a wrong one.
func (n node) tuning(read func()) { n.confining("the default is used", read) }

// required reports an absent node.
func (n node) required() node {
	if !n.present() {
		n.errorf("is required")
	}
	return n
}

// is reports whether the node is present and has one of the types. The first
// is the one that a message asks for.
func (n node) is(kinds ...jsonType) bool {
	if n.present() && !slices.Contains(kinds, n.value.kind) {
		n.errorf("must be %s, not %s", kinds[0], n.value.kind)
		return false
	}
	return n.present()
}

// text returns a string exactly as written.
func (n node) text() (string, bool) {
	if !n.is(jsonString, jsonNumber) {
		return "", false
	}
	return n.value.text, true
}

// word returns a string whose case and outer spaces mean nothing.
func (n node) word() (string, bool) {
	text, ok := n.text()
	return config.Fold(strings.TrimSpace(text)), ok
}

// integer also takes a quoted number, an exponent, and a fraction of zeros.
func (n node) integer(low, high int64) (int64, bool) {
	if !n.is(jsonNumber, jsonString) {
		return 0, false
	}
	text := strings.TrimSpace(n.value.text)
	if float, err := strconv.ParseFloat(text, 64); err == nil && n.value.kind == jsonNumber && strings.ContainsAny(text, "eE") {
		text = strconv.FormatFloat(float, 'f', -1, 64)
	}
	digits, fraction, _ := strings.Cut(text, ".")
	// In a string, 1.000 may as well mean a thousand.
	whole := fraction == "" || fraction == "0" || n.value.kind == jsonNumber && strings.Trim(fraction, "0") == ""
	number, err := strconv.ParseInt(digits, 10, 64)
	if err != nil || !whole || number < low || number > high {
		n.errorf("%s is not a whole number from %d to %d", config.Quote(n.value.text), low, high)
		return 0, false
	}
	return number, true
}

func (n node) integerOr(fallback, low, high int64) int64 {
	if number, ok := n.integer(low, high); ok {
		return number
	}
	return fallback
}

// flag reads a switch that guards something, so it takes only what is clearly on or off.
func (n node) flag(fallback bool) bool {
	if !n.is(jsonBool, jsonNumber, jsonString) {
		return fallback
	}
	switch config.Fold(strings.TrimSpace(n.value.text)) {
	case "true", "yes", "1", "1.0":
		return true
	case "false", "no", "0", "0.0":
		return false
	}
	n.errorf("%s is not true, false, 1 or 0", config.Quote(n.value.text))
	return fallback
}

// looseFlag takes any number but 0 for on, as the kernel shows and Python reads them.
func (n node) looseFlag(fallback bool) bool {
	if n.present() {
		digits := strings.TrimSuffix(strings.TrimSpace(n.value.text), ".0")
		if number, err := strconv.ParseInt(digits, 10, 64); err == nil {
			return number != 0
		}
	}
	return n.flag(fallback)
}

// objects yields those items of a list that are objects.
func (n node) objects() iter.Seq[object] {
	return func(yield func(object) bool) {
		if !n.is(jsonList) {
			return
		}
		for i, child := range n.value.children {
			item := node{child, fmt.Sprintf("%s[%d]", n.path, i), n.subject + nameOf(child), n.problems}
			if child.kind != jsonObject {
				item.confining("it is left out", func() { item.errorf("must be %s, not %s", jsonObject, child.kind) })
			} else if !yield(item.object()) {
				return
			}
		}
	}
}

// nameOf tells an item of a list from the others.
func nameOf(item *value) (name string) {
	for _, member := range item.children {
		if slices.Contains([]string{"plugin", "name", "wwn", "tag", "node_wwn", "index", "ip_address", "port"}, member.key) {
			name += "[" + config.Quote(member.text) + "]"
		}
	}
	return name
}

// An object is a node whose keys match in any case. An absent one is empty.
type object struct {
	node
	members []node
	byKey   map[string]node
	first   int // the index of its first problem
}

func (n node) object() object {
	o := object{node: n, first: len(*n.problems)}
	if !n.is(jsonObject) {
		return o
	}
	o.byKey = make(map[string]node, len(n.value.children))
	for _, child := range n.value.children {
		member := o.member(child, child.key)
		if _, repeated := o.byKey[member.key()]; repeated {
			member.errorf("is given twice")
			continue
		}
		o.byKey[member.key()] = member
		o.members = append(o.members, member)
	}
	return o
}

func (o object) member(v *value, key string) node {
	return node{v, o.pathOf(key), o.subject + "." + key, o.problems}
}

// fault confines the errors that have come while o was read.
func (o object) fault(effect string) (path string) { return confine(*o.problems, o.first, effect) }

// isLeftOut is fault for an item that an error takes out of its list.
func (o object) isLeftOut(noun string) bool { return o.fault("the "+noun+" is left out") != "" }

// key returns the normal form of a member's key.
func (n node) key() string { return config.Fold(strings.TrimSpace(n.value.key)) }

func (o object) get(key string) node {
	if member, ok := o.byKey[key]; ok {
		return member
	}
	return o.member(nil, key)
}

func (o object) pathOf(key string) string {
	switch {
	case key == "" || len(key) > 64 || strings.Trim(config.Fold(key), "abcdefghijklmnopqrstuvwxyz0123456789_") != "":
		return o.path + "[" + config.Quote(key) + "]"
	case o.path == "":
		return key
	}
	return o.path + "." + key
}

// strays returns the members whose keys are not in the space-separated list.
func (o object) strays(known string) []node {
	keys := strings.Fields(known)
	return slices.DeleteFunc(slices.Clone(o.members), func(n node) bool { return slices.Contains(keys, n.key()) })
}

// warnOfStrays is for an object that has nothing to close.
func (o object) warnOfStrays(known string) {
	for _, stray := range o.strays(known) {
		stray.warnUnknown(known)
	}
}

// warnUnknown counts as an omission, since the key may be a misspelt list.
func (n node) warnUnknown(known string) {
	n.omitf("is not a known key and has no effect; the keys here are %s", strings.ReplaceAll(known, " ", ", "))
}

// A uniqueSet remembers where each name or number was first used.
type uniqueSet[K comparable] map[K]string

// add reports a key that is there already, and returns whether it was new.
func (s uniqueSet[K]) add(key K, at node) bool {
	if first, repeated := s[key]; repeated {
		at.errorf("%v is already used by %s", key, first)
		return false
	}
	s[key] = at.path
	return true
}
