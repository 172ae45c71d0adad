package targetcli

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// A line is [PATH] COMMAND [VALUE...] [NAME=VALUE...].
type line struct {
	path, command string
	values        []string
	named         []pair
}

type pair struct{ name, value string }

var (
	// A word is a run of plain characters and quoted texts. A backslash is plain, as it
	// is for targetcli, so a secret that has one means the same to both.
	wordPattern   = regexp.MustCompile(`(?:[^\s"']+|"[^"]*"|'[^']*')+|["']`)
	quotedPattern = regexp.MustCompile(`"[^"]*"|'[^']*'`)
	namePattern   = regexp.MustCompile(`^[\w-]+=`)
)

func unquote(word string) string {
	return quotedPattern.ReplaceAllStringFunc(word, func(quoted string) string { return quoted[1 : len(quoted)-1] })
}

// quote returns the word that parses as text.
func quote(text string) string {
	if !strings.ContainsAny(text, " \t\n\f\r\"'") {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'"'"'`) + "'"
}

func parseLine(text string) (l line, err error) {
	if text = strings.TrimSpace(strings.TrimPrefix(text, "\ufeff")); strings.HasPrefix(text, "#") {
		return l, nil
	} else if !utf8.ValidString(text) || strings.ContainsRune(text, 0) {
		return l, errors.New("the line is not UTF-8 text")
	}
	for i, word := range wordPattern.FindAllString(text, -1) {
		switch name := namePattern.FindString(word); {
		case word == `"` || word == "'":
			return line{}, fmt.Errorf("a %s is not closed; to use one in a value, put it in the other kind of quotes", word)
		case i == 0 && (strings.Contains(word, "/") || word == "." || word == ".."):
			l.path = unquote(word)
		case l.command == "":
			l.command = word
		case name != "":
			l.named = append(l.named, pair{strings.TrimSuffix(name, "="), unquote(word[len(name):])})
		default:
			l.values = append(l.values, unquote(word))
		}
	}
	return l, nil
}

func (l line) run(c *call) error {
	n, err := c.resolveLine(l)
	if err != nil {
		return err
	}
	if l.command == "" {
		c.nextCWD = n.path()
		return nil
	}
	cmd := findCommand(n.allCommands(), l.command)
	if cmd == nil {
		return unknownCommandError{refusal{"Command not found " + l.command, "The commands of " + n.path() + " are: " + strings.Join(n.commandNames(), " ")}}
	}
	args, err := cmd.bind(l)
	if err != nil {
		return refuse("Usage: "+cmd.usage(), "%v", err)
	}
	c.change.Daemon = n.daemon()
	return cmd.run(c, n, args)
}

// A command belongs to a node.
type command struct {
	// params has the parameters' names, with optional ones in brackets. A last one
	// that ends in dots takes all further values, with names or without.
	name, params, help string
	run                func(c *call, n *node, args arguments) error
}

func findCommand(commands []command, name string) *command {
	if i := slices.IndexFunc(commands, func(c command) bool { return c.name == name }); i >= 0 {
		return &commands[i]
	}
	return nil
}

func (cmd command) usage() string { return strings.TrimSpace(cmd.name + " " + cmd.params) }

func (cmd command) parameters() (names []string, required int, open bool) {
	for _, param := range strings.Fields(cmd.params) {
		if open = strings.HasSuffix(param, "...]"); !open {
			names = append(names, strings.Trim(param, "[]"))
		}
		if param[0] != '[' {
			required++
		}
	}
	return names, required, open
}

// arguments are a line's values, by the names of its command's parameters.
type arguments struct {
	given      map[string]string
	moreValues []string
	moreNamed  []pair
}

const wrongCount = "Got %d positionnal parameters, expected %s %d." //nolint:misspell // as targetcli prints it

func (cmd command) bind(l line) (arguments, error) {
	names, required, open := cmd.parameters()
	args := arguments{given: map[string]string{}}
	for i, text := range l.values {
		if i < len(names) {
			args.given[names[i]] = text
		} else {
			args.moreValues = append(args.moreValues, text)
		}
	}
	var missing, unexpected []string
	var duplicate string
	for _, p := range l.named {
		if _, has := args.given[p.name]; has {
			duplicate = p.name
		} else if slices.Contains(names, p.name) {
			args.given[p.name] = p.value
		} else if args.moreNamed = append(args.moreNamed, p); !open {
			unexpected = append(unexpected, p.name)
		}
	}
	for _, name := range names[:required] {
		if _, has := args.given[name]; !has {
			missing = append(missing, name)
		}
	}
	list := func(names []string) string {
		return "'" + strings.Join(slices.Sorted(slices.Values(names)), "', '") + "'"
	}
	var problem string
	switch count := len(l.values) + len(l.named); {
	case len(missing) == 1:
		problem = "Missing required parameter " + missing[0]
	case len(missing) > 1:
		problem = "Missing required parameters " + list(missing)
	case len(unexpected) == 1:
		problem = "Unexpected keyword parameter " + list(unexpected) + "."
	case len(unexpected) > 1:
		problem = "Unexpected keyword parameters " + list(unexpected) + "."
	case duplicate != "":
		problem = "Duplicate parameter " + duplicate + "."
	case open || count <= len(names):
		return args, nil
	case required == len(names):
		problem = fmt.Sprintf(wrongCount, count, "exactly", required)
	default:
		problem = fmt.Sprintf(wrongCount, count, "at most", len(names))
	}
	return args, errors.New(problem)
}

func (a arguments) text(name string) string { return a.given[name] }

func (a arguments) flag(name string, fallback bool) (bool, error) {
	return parseFlag(cmp.Or(a.given[name], strconv.FormatBool(fallback)))
}

func parseFlag(text string) (bool, error) {
	on := strings.EqualFold(text, "true")
	if !on && !strings.EqualFold(text, "false") {
		return false, refuse("", "Syntax error, '%s' is not true|false.", text)
	}
	return on, nil
}

func parseNumber(text string) (int64, error) {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return 0, refuse("", "Syntax error, '%s' is not a NUMBER.", text)
	}
	return n, nil
}

// titled spells a flag as targetcli prints one.
func titled(flag bool) string { return choose(flag, "True", "False") }

func choose[T any](condition bool, yes, no T) T {
	if condition {
		return yes
	}
	return no
}
