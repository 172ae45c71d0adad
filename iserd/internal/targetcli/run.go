// Package targetcli is "iserd cli": targetcli's command line, for iserd and srptd.
//
// Each line is one transaction. It takes its turn, reads the running configuration, and
// edits that in memory through a tree of nodes. If it has changed anything, the daemons
// reload from the result. Only then is its output printed. Package running has the protocol.
//
// Messages that targetcli has too are spelled as it spells them, since scripts match them.
package targetcli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/daemon"
	"rdmastor/internal/server/running"
	"rdmastor/internal/server/saveconfig"
	"rdmastor/internal/server/statetree"
)

const iserd, srptd = "iserd", "srptd"

// Flags are those of the command.
type Flags struct {
	JSON          bool        `name:"json" help:"Print one JSON object for each line."`
	SRPTDStateDir daemon.Path `name:"srptd-state-dir" placeholder:"DIR" help:"Where srptd publishes its state. With this or --state-dir, only the daemons named are used."`
	Line          []string    `arg:"" optional:"" passthrough:"partial" sep:"none" help:"[PATH] COMMAND [VALUE...] [NAME=VALUE...]. Without it, lines come from standard input."`
}

// A shell is one run of the command.
type shell struct {
	daemons []running.Daemon
	json    bool
	prefs   *preferences
	cwd     string
	// cwdError is why cwd must not be used, or nil if it is valid.
	cwdError error
	exited   bool
}

// A call is one line on its way.
type call struct {
	*shell
	turn *running.Turn
	doc  *value
	root *node
	// change is what the daemons are asked for. Its text is doc's, unless a command sets it.
	change running.Change
	// newFile has been created for this line, and is removed if the line changes nothing.
	newFile *fileRequest
	// storeTimedOut is set once a listing has waited in vain for a store.
	storeTimedOut bool
	// then follows a change that has succeeded, in a turn of its own.
	then    func(*call) error
	nextCWD string
	index   *storeIndex
	// notices is how many lines of the output hold even if the line fails.
	notices int
	result
}

type value = saveconfig.Value

// A result is what a line has to say. It is also the form of --json.
type result struct {
	Version  int               `json:"version"`
	OK       bool              `json:"ok"`
	Output   []string          `json:"output"`
	Warnings []string          `json:"warnings,omitempty"`
	Advice   []string          `json:"advice,omitempty"`
	Error    string            `json:"error,omitempty"`
	Remedy   string            `json:"remedy,omitempty"`
	Tree     *branch           `json:"tree,omitempty"`
	Values   map[string]string `json:"values,omitempty"`
	Sessions []sessionEntry    `json:"sessions,omitempty"`
}

func (r *result) say(format string, args ...any) {
	r.Output = append(r.Output, cli.Printable(fmt.Sprintf(format, args...)))
}

// A refusal is one of targetcli's errors, with a remedy that it does not have.
type refusal struct{ message, remedy string }

func (r refusal) Error() string { return r.message }

func refuse(remedy, format string, args ...any) error {
	return refusal{fmt.Sprintf(format, args...), remedy}
}

// Run runs the line of flags, or else the shell, and returns the exit status.
func Run(stateDir string, flags Flags) int {
	s := &shell{json: flags.JSON, cwd: "/", daemons: []running.Daemon{
		{Name: iserd, StateDir: stateDir}, {Name: srptd, StateDir: string(flags.SRPTDStateDir)},
	}}
	if stateDir == "" && flags.SRPTDStateDir == "" {
		for i, d := range s.daemons {
			s.daemons[i].StateDir = statetree.DefaultDir(d.Name)
		}
	}
	var err error
	if s.prefs, err = readPreferences(); err != nil {
		s.print(result{}, err, os.Stderr)
		return cli.ExitFailure
	}
	if len(flags.Line) == 0 {
		return s.converse()
	}
	r, err := s.runLine(strings.Join(flags.Line, " "))
	if !s.print(r, err, os.Stderr) || err != nil {
		return cli.ExitFailure
	}
	return 0
}

func (s *shell) runLine(text string) (result, error) {
	l, err := parseLine(text)
	if err != nil {
		s.invalidateWorkingPath() // The line may have been a cd.
		return result{}, err
	} else if l.path == "" && l.command == "" {
		return result{}, nil
	}
	// These need no daemon.
	if l.path == "" && (l.command == "exit" || l.command == "version") && len(l.values)+len(l.named) == 0 {
		c := &call{shell: s}
		err := findCommand(commonCommands(), l.command).run(c, nil, arguments{})
		return c.result, err
	}
	r, err := s.transact(l.run)
	if err != nil && s.mayChangeWorkingPath(l, err) {
		s.invalidateWorkingPath()
	}
	return r, err
}

// transact runs f on the running configuration, and has the daemons serve what it leaves.
func (s *shell) transact(f func(*call) error) (result, error) {
	c := &call{shell: s}
	err := c.attempt(f)
	if request, ok := errors.AsType[*fileRequest](err); ok {
		if err = request.createFile(); err == nil {
			c = &call{shell: s, newFile: request}
			err = c.attempt(f)
		}
	}
	if err != nil {
		if _, inDoubt := errors.AsType[running.InDoubtError](err); c.newFile != nil && !inDoubt {
			_ = os.Remove(c.newFile.path) // No host has seen it.
		}
		return result{Output: c.Output[:c.notices]}, err
	}
	if c.nextCWD != "" {
		s.cwd, s.cwdError = c.nextCWD, nil
	}
	if c.then != nil {
		more, err := s.transact(c.then)
		c.Warnings = append(c.Warnings, more.Warnings...)
		return c.result, err
	}
	return c.result, nil
}

func (c *call) attempt(f func(*call) error) (err error) {
	if c.turn, err = running.Begin(c.daemons); err != nil {
		return unreachable{err}
	}
	defer c.turn.End()
	if c.doc, err = saveconfig.Parse(c.turn.Text); err != nil {
		return fmt.Errorf("the running configuration: %w", err)
	}
	c.root = c.rootNode()
	before := c.doc.Encode()
	if err := f(c); err != nil {
		return err
	}
	if c.change.Text == nil {
		if c.change.Text = c.doc.Encode(); bytes.Equal(before, c.change.Text) {
			return nil
		}
	}
	remarks, err := c.turn.Apply(c.change)
	for _, remark := range remarks {
		if remark.Kind == running.Advice {
			c.Advice = append(c.Advice, remark.Text)
		} else {
			c.Warnings = append(c.Warnings, remark.Text)
		}
	}
	return err
}

// An unreachable error means that no daemon has taken the line.
type unreachable struct{ error }

// print reports whether the output was written. Remedies and advice are for people:
// a program gets targetcli's lines and no others, unless something may be lost.
func (s *shell) print(r result, failure error, errorsTo *os.File) bool {
	if r.Version, r.OK = 1, failure == nil; failure != nil {
		r.Error = failure.Error()
		if refused, ok := errors.AsType[refusal](failure); ok {
			r.Remedy = refused.remedy
		}
	}
	if s.json {
		r.Output = append([]string{}, r.Output...)
		text, _ := json.Marshal(r) // It has only strings, numbers and lists.
		_, err := fmt.Println(cli.PrintableJSON(string(text)))
		return err == nil
	}
	var err error
	if len(r.Output) > 0 {
		_, err = fmt.Println(strings.Join(r.Output, "\n"))
	}
	if !cli.IsTerminal(os.Stderr) {
		r.Advice = nil
	}
	for _, text := range slices.Concat(r.Warnings, r.Advice) {
		fmt.Fprintln(os.Stderr, s.paint(os.Stderr, yellow, "Warning: "+cli.Printable(text)))
	}
	if failure != nil {
		fmt.Fprintln(errorsTo, s.paint(errorsTo, red, cli.Printable(r.Error)))
	}
	if r.Remedy != "" && cli.IsTerminal(errorsTo) {
		fmt.Fprintln(errorsTo, cli.Printable(r.Remedy))
	}
	return err == nil
}

// These are parameters of the terminal's SGR sequence.
const red, green, yellow, blue, magenta, bold = "31", "32", "33", "34", "35", "1"

func (s *shell) paint(to *os.File, color, text string) string {
	if color == "" || s.json || s.prefs == nil || !s.prefs.isOn("color_mode") || !cli.UseColor(to) {
		return text
	}
	return "\x1b[" + color + "m" + text + "\x1b[0m"
}
