package getopt

import (
	"slices"
	"strings"
	"testing"
)

func TestSplit(t *testing.T) {
	options := []Option{
		{Short: 'l', Long: "login"}, {Short: 'L', Long: "loginall", HasValue: true},
		{Short: 'v', Long: "value", HasValue: true}, {Long: "json"},
		{Long: "vary", Addition: true}, {Long: "logs", Addition: true},
	}
	for args, want := range map[string]string{
		"-lv1 stray -v -l":       "login= value=1 value=-l",
		"--login --logina=a=b":   "login= loginall=a=b",
		"--v -- --j - -- -l":     "value=-- json=",
		"--value= -l":            "value= login=",
		"--var --logs":           "vary= logs=",
		"-zl":                    "invalid option -- 'z' login=",
		"-lv":                    "login= option requires an argument -- 'v'",
		"--va":                   "option '--value' requires an argument",
		"--json=1":               "option '--json' doesn't allow an argument",
		"--log":                  "option '--log' is ambiguous; possibilities: '--login' '--loginall'",
		"--values=1 --loginall ": "unrecognized option '--values=1' option '--loginall' requires an argument",
	} {
		var got []string
		tokens, _ := Split(options, strings.Fields(args))
		for _, token := range tokens {
			if token.Mistake != "" {
				got = append(got, token.Mistake)
			} else {
				got = append(got, token.Long+"="+token.Value)
			}
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%s: got %q, want %s", args, got, want)
		}
	}
}

func TestOperandsAndSpelling(t *testing.T) {
	option := Option{Short: 'v', Long: "value", HasValue: true}
	tokens, operands := Split([]Option{option}, strings.Fields("a -v 1 - --val 2 -- -v --"))
	if want := []Token{{Option: option, Value: "1"}, {Option: option, Value: "2", SpelledOut: true}}; !slices.Equal(tokens, want) {
		t.Errorf("got tokens %v, want %v", tokens, want)
	}
	if want := []string{"a", "-", "-v", "--"}; !slices.Equal(operands, want) {
		t.Errorf("got operands %q, want %q", operands, want)
	}
}

// FuzzSplit checks that what was understood reads the same when spelled out.
func FuzzSplit(f *testing.F) {
	f.Add("-lv1 stray --val=2 --j -- -l")
	f.Add("--=x -\xff --vary=1 -v")
	options := []Option{{Short: 'l', Long: "login"}, {Short: 'v', Long: "value", HasValue: true}, {Long: "json"}, {Long: "vary", Addition: true}}
	f.Fuzz(func(t *testing.T, line string) {
		if strings.Contains(line, "\x00") {
			t.Skip("no argument can hold a NUL")
		}
		tokens, operands := Split(options, strings.Split(line, " "))
		tokens = slices.DeleteFunc(tokens, func(token Token) bool { return token.Mistake != "" })
		var args []string
		for i, token := range tokens {
			if args, tokens[i].SpelledOut = append(args, "--"+token.Long), true; token.HasValue {
				args = append(args, token.Value)
			}
		}
		again, rest := Split(options, slices.Concat(args, []string{"--"}, operands))
		if !slices.Equal(again, tokens) || !slices.Equal(rest, operands) {
			t.Errorf("%v %q became %v %q", tokens, operands, again, rest)
		}
	})
}
