// Package getopt splits a command line as glibc's getopt_long does.
package getopt

import (
	"fmt"
	"slices"
	"strings"
)

// An Option is one that a program accepts.
type Option struct {
	// Short is zero if there is only the long form.
	Short    rune
	Long     string
	HasValue bool
	// Addition marks an option that the program being replaced lacks. It never
	// makes the abbreviation of an original option ambiguous.
	Addition bool
}

// A Token is one use of an option, or one mistake.
type Token struct {
	Option
	Value string
	// SpelledOut tells the long form, even if shortened, from the letter.
	SpelledOut bool
	// Mistake is glibc's complaint. With one, only Short may be set: to the
	// letter at fault, if there is one.
	Mistake string
}

// Split returns the options in args, in order. A long option may be shortened to
// any unique prefix, short ones may be clustered, and a value may begin with a
// dash. Words that belong to no option are operands, as is all after "--".
func Split(options []Option, args []string) (tokens []Token, operands []string) {
	s := splitter{options: options, rest: args}
	for {
		arg, ok := s.next()
		switch {
		case !ok || arg == "--":
			return s.tokens, append(operands, s.rest...)
		case strings.HasPrefix(arg, "--"):
			s.tokens = append(s.tokens, s.long(arg))
		case strings.HasPrefix(arg, "-") && arg != "-":
			s.cluster(arg[1:])
		default:
			operands = append(operands, arg)
		}
	}
}

type splitter struct {
	options []Option
	rest    []string
	tokens  []Token
}

func (s *splitter) next() (arg string, ok bool) {
	if len(s.rest) == 0 {
		return "", false
	}
	arg, s.rest = s.rest[0], s.rest[1:]
	return arg, true
}

func mistake(letter rune, format string, args ...any) Token {
	return Token{Option: Option{Short: letter}, Mistake: fmt.Sprintf(format, args...)}
}

// matching returns the options that a long name may stand for.
func (s *splitter) matching(name string) []Option {
	var originals, additions []Option
	for _, option := range s.options {
		switch {
		case option.Long == name:
			return []Option{option}
		case !strings.HasPrefix(option.Long, name):
		case option.Addition:
			additions = append(additions, option)
		default:
			originals = append(originals, option)
		}
	}
	if len(originals) == 0 {
		return additions
	}
	return originals
}

func (s *splitter) long(arg string) Token {
	name, value, attached := strings.Cut(arg[2:], "=")
	matches := s.matching(name)
	if len(matches) == 0 {
		return mistake(0, "unrecognized option '%s'", arg)
	}
	if len(matches) > 1 {
		var names strings.Builder
		for _, option := range matches {
			fmt.Fprintf(&names, " '--%s'", option.Long)
		}
		return mistake(0, "option '%s' is ambiguous; possibilities:%s", arg, &names)
	}
	option := matches[0]
	if attached && !option.HasValue {
		return mistake(option.Short, "option '--%s' doesn't allow an argument", option.Long)
	}
	if option.HasValue && !attached {
		if value, attached = s.next(); !attached {
			return mistake(option.Short, "option '--%s' requires an argument", option.Long)
		}
	}
	return Token{Option: option, Value: value, SpelledOut: true}
}

func (s *splitter) cluster(letters string) {
	for at, letter := range letters {
		i := slices.IndexFunc(s.options, func(option Option) bool { return option.Short == letter })
		if i < 0 {
			s.tokens = append(s.tokens, mistake(letter, "invalid option -- '%c'", letter))
			continue
		}
		token := Token{Option: s.options[i]}
		if !token.HasValue {
			s.tokens = append(s.tokens, token)
			continue
		}
		if token.Value = letters[at+1:]; token.Value == "" {
			var ok bool
			if token.Value, ok = s.next(); !ok {
				token = mistake(letter, "option requires an argument -- '%c'", letter)
			}
		}
		s.tokens = append(s.tokens, token)
		return
	}
}
