package targetcli

import (
	"errors"
	"strings"
)

// An unknownCommandError is the refusal of a command that a node does not have.
type unknownCommandError struct{ refusal }

func (e unknownCommandError) Unwrap() error { return e.refusal }

// mayChangeWorkingPath reports whether l, which failed with err, may have been meant to change the working path.
func (s *shell) mayChangeWorkingPath(l line, err error) bool {
	autoCD := s.prefs.isOn("auto_cd_after_create")
	if _, unknown := errors.AsType[unknownCommandError](err); unknown {
		// It may be a path without a slash, or a misspelled cd or create. At the root, no target is implied.
		return s.cwd != "/" && (l.path == "" || autoCD)
	}
	return l.command == "cd" || l.command == "" || l.command == "create" && autoCD
}

// dependsOnWorkingPath is false if l means the same in every working path.
func (l line) dependsOnWorkingPath() bool {
	if l.path != "" {
		return !strings.HasPrefix(l.path, "/")
	}
	switch l.command {
	case "cd":
		path := l.getFirstArgument("path")
		return path != "" && !strings.HasPrefix(path, "/")
	case "ls":
		return !strings.HasPrefix(l.getFirstArgument("path"), "/")
	case "get", "set":
		return l.getFirstArgument("group") != globalGroup
	}
	return true
}

// getFirstArgument returns the value of a command's first parameter, which has the given name.
func (l line) getFirstArgument(name string) string {
	if len(l.values) > 0 {
		return l.values[0]
	}
	for _, p := range l.named {
		if p.name == name {
			return p.value
		}
	}
	return ""
}

// resolveLine returns the node on which l runs. A working path that has been deleted
// stays invalid, since a node that is created under its name is another object.
func (c *call) resolveLine(l line) (*node, error) {
	if _, err := c.root.walk(c.cwd); err != nil && c.cwdError == nil {
		c.cwdError = err
	}
	if c.cwdError != nil && l.path == "" && !l.dependsOnWorkingPath() {
		return c.root, nil
	}
	return c.resolve(l.path)
}

// invalidateWorkingPath makes the lines that depend on the working path fail, until an absolute path is entered.
func (s *shell) invalidateWorkingPath() {
	s.cwdError = refuse("To return to the last one: cd "+quote(s.cwd),
		"The working path is undefined, because an earlier line failed; cd to an absolute path")
}
