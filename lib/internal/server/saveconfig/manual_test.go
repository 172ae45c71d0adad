package saveconfig

// Holding rdmastor-config(5) to the reader. No list of keys is kept here. Every word in the
// reader's source is offered to it at every place in a file, and it tells which ones it knows.

import (
	"encoding/json"
	"fmt"
	"go/scanner"
	"go/token"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"rdmastor/internal/server/config"
)

// everyPlace has one object of each kind. Its blanks are for the plugin, the fabric and two names.
const everyPlace = `{
	"fabric_modules": [{"name": "iscsi"}],
	"storage_objects": [
		{"plugin": %q, "name": "data", "attributes": {}, "alua_tpgs": [{"name": "far", "tg_pt_gp_id": 1}]}
	],
	"targets": [{"fabric": %q, "wwn": %q, "tpgs": [{
		"attributes": {}, "parameters": {}, "portals": [{"ip_address": "127.0.0.1", "port": 3260}], "luns": [],
		"node_acls": [{"node_wwn": %[3]q, "attributes": {}, "mapped_luns": []}]
	}]}]
}`

// sectionOfPlace says where the page documents the keys of each object.
var sectionOfPlace = map[string]string{
	"":                                               "THE TOP LEVEL",
	"fabric_modules[0]":                              "DISCOVERY",
	"storage_objects[0]":                             "STORAGE OBJECTS",
	"storage_objects[0].attributes":                  "STORAGE OBJECT ATTRIBUTES",
	"storage_objects[0].alua_tpgs[0]":                "ALUA GROUPS",
	"targets[0]":                                     "TARGETS",
	"targets[0].tpgs[0]":                             "TPGS",
	"targets[0].tpgs[0].attributes":                  "TPG ATTRIBUTES",
	"targets[0].tpgs[0].parameters":                  "TPG PARAMETERS",
	"targets[0].tpgs[0].portals[0]":                  "PORTALS",
	"targets[0].tpgs[0].luns[0]":                     "LUNS",
	"targets[0].tpgs[0].node_acls[0]":                "ACLS",
	"targets[0].tpgs[0].node_acls[0].attributes":     "ACL ATTRIBUTES",
	"targets[0].tpgs[0].node_acls[0].mapped_luns[0]": "MAPPED LUNS",
}

// wordsOfReader returns the words in its string literals, alone and after those that end in an underscore.
func wordsOfReader(t *testing.T) []string {
	t.Helper()
	own, _ := filepath.Glob("*.go")
	parameters, _ := filepath.Glob("../../iscsi/negotiate/*.go")
	word, words := regexp.MustCompile(`[a-z]\w*`), map[string]bool{}
	for _, file := range append(own, parameters...) {
		source, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		var s scanner.Scanner
		s.Init(token.NewFileSet().AddFile(file, -1, len(source)), source, nil, 0)
		for _, kind, text := s.Scan(); kind != token.EOF && !strings.HasSuffix(file, "_test.go"); _, kind, text = s.Scan() {
			if kind == token.STRING {
				for _, found := range word.FindAllString(strings.ToLower(text), -1) {
					words[found] = true
				}
			}
		}
	}
	plain := slices.Sorted(maps.Keys(words))
	for _, prefix := range plain {
		if strings.HasSuffix(prefix, "_") && len(prefix) < 16 {
			for _, rest := range plain {
				words[prefix+rest] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(words))
}

// A trial is a file in which one object is being changed.
type trial struct {
	fabric       config.Fabric
	root, object *Value
}

func newTrial(t *testing.T, fabric config.Fabric, plugin, place string) trial {
	t.Helper()
	name := map[config.Fabric]string{config.ISCSI: kim, config.SRPT: "ib." + strings.Repeat("1", 32)}[fabric]
	text := strings.NewReplacer(
		`"luns": []`, fmt.Sprintf(`"luns": [{"index": 0, "storage_object": "/backstores/%s/data"}]`, plugin),
		`"plugin": "user"`, `"plugin": "user", "config": "rbd/pool/image"`,
		`"mapped_luns": []`, `"mapped_luns": [{"index": 0, "tpg_lun": 0}]`,
	).Replace(fmt.Sprintf(everyPlace, plugin, fabric, name))
	root, err := parseJSON([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	object := root
	for step := range strings.FieldsFuncSeq(place, func(r rune) bool { return r == '.' }) {
		key, isList := strings.CutSuffix(step, "[0]")
		if object = object.Get(key); isList {
			object = object.children[0]
		}
	}
	return trial{fabric, root, object}
}

func (tr trial) read() (unused []string, problems config.Problems) {
	l := &loader{fabric: tr.fabric, machine: testMachine, probes: map[string]probe{}}
	return l.saveconfig(node{value: tr.root, problems: &l.Problems}).Unused, l.Problems
}

var saysUnknown = regexp.MustCompile(`is not a known|is not a key|limits nothing`)

// knownKeys adds the words to the object, and returns those that the reader takes for keys.
func (tr trial) knownKeys(place string, words []string) []string {
	byPath := map[string]string{}
	for _, word := range words {
		byPath[strings.TrimPrefix(place+"."+word, ".")] = word
		if tr.object.Get(word) == nil {
			tr.object.children = append(tr.object.children, &value{key: word, kind: jsonNumber, text: "0"})
		}
	}
	unknown, problems := tr.read()
	for _, p := range problems {
		if saysUnknown.MatchString(p.Message) {
			unknown = append(unknown, p.Path)
		}
	}
	for _, path := range unknown {
		delete(byPath, path)
	}
	return slices.Collect(maps.Values(byPath))
}

func pluginsOfReader(t *testing.T, words []string) []string {
	t.Helper()
	return slices.DeleteFunc(slices.Clone(words), func(word string) bool {
		_, problems := newTrial(t, config.ISCSI, word, "").read()
		return slices.ContainsFunc(problems, func(p config.Problem) bool { return p.Path == "storage_objects[0].plugin" })
	})
}

var (
	definedTerm = regexp.MustCompile(`(?m)^.*\n: `)
	keyInTerm   = regexp.MustCompile(`\*\*"(\w+)"(?:: (.*?))?\*\*`)
)

func TestManualHasEveryKey(t *testing.T) {
	// A link, since the cache of go test does not notice a change outside the module.
	page, err := os.ReadFile("testdata/rdmastor-config.5.md")
	if err != nil {
		t.Fatal(err)
	}
	words := wordsOfReader(t)
	plugins := pluginsOfReader(t, words)
	for _, plugin := range plugins {
		if !strings.Contains(string(page), "**"+plugin+"**") {
			t.Errorf("the page lacks the plugin %s", plugin)
		}
	}
	for place, section := range sectionOfPlace {
		t.Run(section, func(t *testing.T) {
			known := map[string]bool{}
			for _, plugin := range plugins {
				for _, fabric := range []config.Fabric{config.ISCSI, config.SRPT} {
					// The reader does not look into these for SRP, so it would object to no word.
					if fabric == config.SRPT && (section == "DISCOVERY" || section == "TPG PARAMETERS") ||
						plugin != "fileio" && section != "STORAGE OBJECTS" {
						continue
					}
					for _, key := range newTrial(t, fabric, plugin, place).knownKeys(place, words) {
						known[key] = true
					}
				}
			}

			_, text, _ := strings.Cut(string(page), "\n## "+section+"\n")
			text, _, _ = strings.Cut(text, "\n## ")
			documented := map[string]bool{}
			for _, term := range keyInTerm.FindAllStringSubmatch(strings.Join(definedTerm.FindAllString(text, -1), ""), -1) {
				key := strings.ToLower(term[1])
				if documented[key] = true; !known[key] {
					t.Errorf("the page has %s, which the reader does not know here", term[1])
				}
				if json.Valid([]byte(term[2])) {
					checkExampleValue(t, place, key, term[2])
				}
			}
			for key := range known {
				if !documented[key] {
					t.Errorf("the reader knows %s, which this section of the page lacks", key)
				}
			}
		})
	}
}

func checkExampleValue(t *testing.T, place, key, example string) {
	t.Helper()
	for _, fabric := range []config.Fabric{config.ISCSI, config.SRPT} {
		if fabric == config.SRPT && strings.Contains(example, "iqn.") {
			continue
		}
		tr := newTrial(t, fabric, "fileio", place)
		parsed, _ := parseJSON([]byte(example))
		tr.object.Set(key, parsed)
		_, problems := tr.read()
		for _, p := range problems {
			if p.Severity == config.Error && p.Path == place+"."+key {
				t.Errorf("the example %s: %s is wrong: %s", key, example, p.Message)
			}
		}
	}
}
