package cli

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

// The shells' completion scripts pass a command line as one argument, a word to
// a line. Another program of the same name refuses that, instead of running it.
const completionFlag = "--rdmastor-complete="

// CompletionRequest reports whether args come from a completion script. The
// words follow the program's name, and the last is the one being typed.
func CompletionRequest(args []string) (words []string, ok bool) {
	if len(args) != 1 {
		return nil, false
	}
	line, ok := strings.CutPrefix(args[0], completionFlag)
	return strings.Split(line, "\n"), ok
}

// A Command is what completion knows of a program or one of its commands.
type Command struct {
	Name, Help string
	Flags      []Flag
	Commands   []Command
	// Default holds the flags that are allowed while no command is named.
	Default []Flag
	// Operands are the choices for an argument that is no flag, if they are fixed.
	Operands []string
}

// A Flag is an option of a [Command].
type Flag struct {
	Long, Help string
	Short      rune // zero if it has none
	HasValue   bool
	Values     []string // the choices, if they are fixed
}

// CommandOf describes a node of a kong model.
func CommandOf(node *kong.Node) Command {
	c := Command{Name: node.Name, Help: node.Help}
	for _, f := range node.Flags {
		if !f.Hidden {
			c.Flags = append(c.Flags, Flag{Long: f.Name, Help: f.Help, Short: f.Short, HasValue: !f.IsBool(), Values: choices(f.Value, f.PlaceHolder)})
		}
	}
	for _, operand := range node.Positional {
		c.Operands = append(c.Operands, choices(operand, "")...)
	}
	for _, child := range node.Children {
		if !child.Hidden {
			c.Commands = append(c.Commands, CommandOf(child))
		}
	}
	if node.DefaultCmd != nil {
		c.Default = CommandOf(node.DefaultCmd).Flags
	}
	return c
}

// choices takes a placeholder in lower case, such as "on|off", for a list of them.
func choices(value *kong.Value, placeholder string) []string {
	switch {
	case value.Enum != "":
		return value.EnumSlice()
	case strings.Contains(placeholder, "|") && placeholder == strings.ToLower(placeholder):
		return strings.Split(placeholder, "|")
	}
	return nil
}

// Complete prints what the last of words may become, one to a line, each with
// any help after a tab. It prints nothing where a file name may be meant.
func (c Command) Complete(w io.Writer, words []string) {
	// bash makes a word of the equals sign in --flag=value.
	typed := words[len(words)-1]
	if typed == "=" {
		typed = ""
	}
	current := c
	var inherited []Flag
	var pending *Flag // the flag whose value comes next
	flags := slices.Concat(current.Flags, current.Default)
	for _, word := range words[:len(words)-1] {
		named := slices.IndexFunc(current.Commands, func(sub Command) bool { return sub.Name == word })
		switch {
		case word == "=":
		case pending != nil:
			pending = nil
		case named >= 0:
			inherited = append(inherited, current.Flags...)
			current = current.Commands[named]
			flags = slices.Concat(inherited, current.Flags, current.Default)
		default:
			pending = flagWithValue(flags, word)
		}
	}

	offer := func(word, help string) {
		if strings.HasPrefix(word, typed) {
			fmt.Fprintln(w, strings.TrimSuffix(word+"\t"+help, "\t"))
		}
	}
	name, _, attached := strings.Cut(typed, "=")
	switch assigned := flagWithValue(flags, name); {
	case pending != nil:
		for _, value := range pending.Values {
			offer(value, "")
		}
	case attached && assigned != nil:
		for _, value := range assigned.Values {
			offer(name+"="+value, "")
		}
	case strings.HasPrefix(typed, "-"):
		for _, f := range flags {
			offer("--"+f.Long, f.Help)
		}
	default:
		for _, sub := range current.Commands {
			offer(sub.Name, sub.Help)
		}
		for _, operand := range current.Operands {
			offer(operand, "")
		}
	}
}

// flagWithValue returns the flag that word names, if it takes a value.
func flagWithValue(flags []Flag, word string) *Flag {
	for i, f := range flags {
		if f.HasValue && (word == "--"+f.Long || f.Short != 0 && word == "-"+string(f.Short)) {
			return &flags[i]
		}
	}
	return nil
}
