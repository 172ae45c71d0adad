package targetcli

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/peterh/liner"

	"rdmastor/internal/cli"
	"rdmastor/internal/sys/durable"
)

// converse runs lines until exit or the end of the input. As for targetcli, a line that
// fails does not end it or change its status. A lost daemon or a failed save does.
func (s *shell) converse() int {
	if _, err := s.transact(func(*call) error { return nil }); err != nil {
		s.print(result{}, err, os.Stderr)
		return cli.ExitFailure
	}
	s.chat(fmt.Sprintf("targetcli shell version %s (rdmastor)\nIt configures iserd and srptd.\nFor help on commands, type 'help'.\n\n", cli.Version()))
	read, status := s.pipeReader(), 0
	if cli.IsTerminal(os.Stdin) && cli.IsTerminal(os.Stdout) && !s.json {
		editor := s.newEditor()
		defer editor.Close()
		read = func() (string, error) { return s.edit(editor) }
	}
	for !s.exited {
		text, err := read()
		if errors.Is(err, io.EOF) {
			s.chat("exit\n")
			break
		} else if err != nil {
			s.print(result{}, err, os.Stderr)
			return cli.ExitFailure
		}
		if l, err := parseLine(text); err == nil && l.path+l.command == "" {
			continue
		}
		r, err := s.runLine(text)
		if _, lost := errors.AsType[unreachable](err); !s.print(r, err, os.Stdout) || lost {
			status = cli.ExitFailure
		}
	}
	if s.prefs.isOn("auto_save_on_exit") {
		r, err := s.transact((*call).saveOnExit)
		if !s.print(r, err, os.Stderr) || err != nil {
			return cli.ExitFailure
		}
	}
	return status
}

// chat prints what is not a line's result.
func (s *shell) chat(text string) {
	if !s.json {
		fmt.Print(text)
	}
}

func (s *shell) prompt() string {
	path := []rune(cli.Printable(s.cwd))
	if limit, _ := strconv.Atoi(s.prefs.get("prompt_length")); limit > 3 && limit < len(path) {
		half := (limit - 3) / 2
		return string(path[:half]) + "..." + string(path[len(path)-half:]) + "> "
	}
	return string(path) + "> "
}

func (s *shell) pipeReader() func() (string, error) {
	lines := bufio.NewScanner(os.Stdin)
	return func() (string, error) {
		if s.chat(s.prompt()); lines.Scan() {
			return lines.Text(), nil
		} else if err := lines.Err(); err != nil {
			return "", fmt.Errorf("reading a line: %w; the configuration has not been saved", err)
		}
		return "", io.EOF
	}
}

func (s *shell) newEditor() *liner.State {
	editor := liner.NewLiner()
	editor.SetTabCompletionStyle(liner.TabPrints)
	editor.SetMultiLineMode(true)
	editor.SetWordCompleter(func(text string, at int) (head string, words []string, tail string) {
		runes := []rune(text)
		head, words = s.complete(string(runes[:at]))
		return head, words, string(runes[at:])
	})
	if history, err := os.ReadFile(homeFile("history.txt")); err == nil {
		_, _ = editor.ReadHistory(bytes.NewReader(history)) // The shell works without it.
	}
	return editor
}

// edit keeps lines with secrets out of the history.
func (s *shell) edit(editor *liner.State) (string, error) {
	text, err := editor.Prompt(s.prompt())
	if path := homeFile("history.txt"); strings.TrimSpace(text) != "" && !strings.Contains(text, "password=") {
		editor.AppendHistory(text)
		var history bytes.Buffer
		if _, err := editor.WriteHistory(&history); err == nil && path != "" {
			_ = durable.WriteFile(path, history.Bytes()) // The shell works without it.
		}
	}
	return text, err
}
