package targetcli

import (
	"context"
	"os"
	"path"
	"slices"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/internal/sys/threads"
)

// complete returns the text before the last word, and what that word may become.
func (s *shell) complete(text string) (head string, words []string) {
	at := strings.LastIndexAny(text, " \t") + 1
	head, word := text[:at], text[at:]
	l, err := parseLine(head)
	if err != nil {
		return head, nil
	}
	// If that fails, running the line says why.
	_, _ = s.transact(func(c *call) error {
		words = c.candidates(l, word)
		return nil
	})
	words = slices.DeleteFunc(words, func(w string) bool { return !strings.HasPrefix(w, word) || cli.Printable(w) != w })
	slices.Sort(words)
	words = slices.Compact(words)
	for i, w := range words {
		if words[i] = quote(w); !strings.HasSuffix(w, "/") && !strings.HasSuffix(w, "=") {
			words[i] += " "
		}
	}
	return head, words
}

func (c *call) candidates(l line, word string) (words []string) {
	n, err := c.resolve(l.path)
	if err != nil && l.path == "" && strings.HasPrefix(word, "/") {
		n, err = c.root, nil // An absolute path needs no working path.
	}
	switch {
	case err != nil:
		return nil
	case l.command == "" && l.path == "":
		return append(c.pathsFrom(n, word), n.commandNames()...)
	case l.command == "":
		return n.commandNames()
	}
	cmd := findCommand(n.allCommands(), l.command)
	if cmd == nil {
		return nil
	}
	names, _, open := cmd.parameters()
	if name, rest, named := strings.Cut(word, "="); named {
		for _, value := range c.valuesFor(n, l.command, name, rest) {
			words = append(words, name+"="+value)
		}
		return words
	}
	if len(l.values) < len(names) {
		words = c.valuesFor(n, l.command, names[len(l.values)], word)
	} else if open {
		g, _ := c.group(n, l.values[0])
		if g == nil {
			return nil
		}
		for _, name := range g.names() {
			words = append(words, name+choose(l.command == "set", "=", ""))
		}
	}
	// Names are offered only where no value fits, so that one Tab completes a path.
	if !slices.ContainsFunc(words, func(w string) bool { return strings.HasPrefix(w, word) }) {
		for _, name := range names[min(len(l.values), len(names)):] {
			if !slices.ContainsFunc(l.named, func(p pair) bool { return p.name == name }) {
				words = append(words, name+"=")
			}
		}
	}
	return words
}

func (c *call) valuesFor(n *node, command, parameter, word string) (words []string) {
	switch parameter {
	case "path":
		return c.pathsFrom(n, word)
	case "storage_object", "tpg_lun_or_backstore":
		for name := range c.stores().byName {
			words = append(words, strings.Replace("/backstores/"+name, "/backstores/user/", "/backstores/user:rbd/", 1))
		}
	case "dev", "file_or_dev", "savefile":
		dir, _ := path.Split(word)
		entries, _ := threads.Call(dir, readTimeout, func(context.Context) ([]os.DirEntry, error) { return os.ReadDir(dir) })
		for _, entry := range entries {
			words = append(words, dir+entry.Name()+choose(entry.IsDir(), "/", ""))
		}
	case "group":
		for _, g := range c.groupsOf(n) {
			words = append(words, g.name)
		}
	case "topic":
		return n.commandNames()
	case "action":
		return []string{"list", "detail"}
	case "boolean", "confirm", "clear_existing", "readonly", "write_back", "sparse", "nullio", "save", "add_mapped_luns", "write_protect":
		return []string{"true", "false"}
	default:
		for _, child := range choose(command == "delete", n.list(), nil) {
			if words = append(words, child.name); parameter == "ip_address" || parameter == "ip_port" {
				words[len(words)-1] = child.item.Get(choose(parameter == "ip_port", "port", parameter)).Text()
			}
		}
	}
	return words
}

func (c *call) pathsFrom(n *node, word string) (paths []string) {
	dir, _ := path.Split(word)
	if parent, err := c.from(n, dir); err == nil {
		for _, child := range parent.list() {
			paths = append(paths, dir+child.name+"/")
		}
	}
	return paths
}
