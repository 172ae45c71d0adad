// Package promise holds a tool to the names that scripts rely on: commands,
// flags, JSON keys, state files and metrics. Each kind has a list in
// testdata/promised, with one name on a line. A list may only grow.
package promise

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
)

// Check fails unless the names are exactly those in testdata/promised/LIST.txt.
func Check(t testing.TB, list string, names ...[]string) {
	t.Helper()
	file := "testdata/promised/" + list + ".txt"
	text, err := os.ReadFile(file)
	if err != nil {
		t.Error(err)
	}
	listed := strings.FieldsFunc(string(text), func(c rune) bool { return c == '\n' })
	offered := slices.Concat(names...)
	if gone := without(listed, offered); gone != "" {
		t.Errorf("%s promises these, and they are gone. Scripts use them, so bring them back:\n%s", file, gone)
	}
	if added := without(offered, listed); added != "" {
		t.Errorf("these are new. Add them to %s:\n%s", file, added)
	}
}

func without(all, others []string) string {
	rest := slices.DeleteFunc(slices.Clone(all), func(name string) bool { return slices.Contains(others, name) })
	slices.Sort(rest)
	return strings.Join(slices.Compact(rest), "\n")
}

// Flags lists the commands, operands and flags of a kong grammar, hidden ones too.
// A flag that takes a value ends in "=", and has a further line for each fixed choice.
func Flags(program string, grammar any, options ...kong.Option) []string {
	return commandNames(program, kong.Must(grammar, options...).Model.Node)
}

func commandNames(command string, node *kong.Node) []string {
	names := []string{command}
	if node.DefaultCmd != nil {
		names = append(names, command+" is "+node.DefaultCmd.Name+" by default")
	}
	for i := range node.Positional {
		names = append(names, fmt.Sprintf("%s OPERAND%d", command, i+1))
	}
	for _, flag := range slices.Concat(node.AllFlags(false)...) {
		for _, long := range append([]string{flag.Name}, flag.Aliases...) {
			names = append(names, Flag(command, long, flag.Short, !flag.IsBool())...)
		}
		if flag.Enum != "" {
			for _, choice := range flag.EnumSlice() {
				names = append(names, command+" --"+flag.Name+"="+choice)
			}
		}
	}
	for _, child := range node.Children {
		for _, name := range append([]string{child.Name}, child.Aliases...) {
			names = append(names, commandNames(command+" "+name, child)...)
		}
	}
	return names
}

// Flag lists one flag, and its letter unless that is zero.
func Flag(command, long string, short rune, hasValue bool) []string {
	if long = "--" + long; hasValue {
		long += "="
	}
	if short == 0 {
		return []string{command + " " + long}
	}
	return []string{command + " " + long, fmt.Sprintf("%s %s is -%c", command, long, short)}
}

// Keys lists the keys in a command's JSON output, as paths in jq's notation after a prefix.
func Keys(t testing.TB, prefix, output string) []string {
	t.Helper()
	var document any
	if err := json.Unmarshal([]byte(output), &document); err != nil {
		t.Fatalf("%s: %v in %q", prefix, err, output)
	}
	return keys(prefix+" ", document)
}

func keys(path string, value any) (names []string) {
	switch value := value.(type) {
	case []any:
		for _, element := range value {
			names = append(names, keys(path+"[]", element)...)
		}
	case map[string]any:
		for key, element := range value {
			names = append(append(names, path+"."+key), keys(path+"."+key, element)...)
		}
	}
	return names
}

// Fields is like [Keys] for the type that is printed, so it also finds keys that are left out when empty.
func Fields[T any](prefix string) []string { return fields(prefix+" ", reflect.TypeFor[T]()) }

func fields(path string, t reflect.Type) (names []string) {
	switch t.Kind() {
	case reflect.Pointer:
		return fields(path, t.Elem())
	case reflect.Slice, reflect.Array:
		return fields(path+"[]", t.Elem())
	case reflect.Struct:
		for field := range t.Fields() {
			key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			if field.Anonymous && key == "" {
				names = append(names, fields(path, field.Type)...)
			} else if field.IsExported() && key != "-" {
				key = path + "." + cmp.Or(key, field.Name)
				names = append(append(names, key), fields(key, field.Type)...)
			}
		}
	}
	return names
}
