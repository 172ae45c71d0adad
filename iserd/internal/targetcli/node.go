package targetcli

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/config"
)

// A node is a path's view of the configuration. Its children are made when they are asked for.
type node struct {
	name   string
	parent *node
	// item is its object in the file, if it has one.
	item *value
	// summary returns what ls shows in brackets, and the colour of that.
	summary  func() (text, color string)
	children func() []*node
	commands []command
	groups   []group
	// owner is the daemon that serves this node and all below it.
	owner string
}

func (n *node) path() string {
	if n.parent == nil {
		return "/"
	}
	return strings.TrimSuffix(n.parent.path(), "/") + "/" + n.name
}

func (n *node) daemon() string {
	if n.owner != "" || n.parent == nil {
		return n.owner
	}
	return n.parent.daemon()
}

func (n *node) describe() (text, color string) {
	if n.summary == nil {
		return "", ""
	}
	return n.summary()
}

func (n *node) list() []*node {
	if n.children == nil {
		return nil
	}
	children := n.children()
	for _, child := range children {
		child.parent = n
	}
	return children
}

// sorted puts lun2 before lun10.
func (n *node) sorted() []*node {
	split := func(name string) (string, uint64) {
		stem := strings.TrimRight(name, "0123456789")
		number, _ := strconv.ParseUint(name[len(stem):], 10, 64)
		return stem, number
	}
	return slices.SortedStableFunc(slices.Values(n.list()), func(a, b *node) int {
		aStem, aNumber := split(a.name)
		bStem, bNumber := split(b.name)
		return cmp.Or(cmp.Compare(aStem, bStem), cmp.Compare(aNumber, bNumber))
	})
}

// folder makes a node that has a child for each item, and counts them.
func folder(name, label string, items func() []*value, child func(*value) *node, commands ...command) *node {
	return &node{
		name: name, commands: commands,
		summary: func() (string, string) { return fmt.Sprintf("%s: %d", label, len(items())), "" },
		children: func() (children []*node) {
			for _, item := range items() {
				children = append(children, child(item))
			}
			return children
		},
	}
}

func itemsOf(owner *value, key string) func() []*value {
	return func() []*value { return owner.Items(key) }
}

// find returns the first item whose key has a text.
func find(items []*value, key, text string) *value {
	if i := slices.IndexFunc(items, func(item *value) bool { return item.Get(key).Text() == text }); i >= 0 {
		return items[i]
	}
	return nil
}

func is(item *value) func(*value) bool { return func(other *value) bool { return other == item } }

func (c *call) rootNode() *node {
	return &node{name: "/", commands: rootCommands(), children: func() []*node {
		return []*node{c.backstoresNode(), c.fabricNode(config.ISCSI), c.fabricNode(config.SRPT)}
	}}
}

// resolve takes a path that is absolute, or relative to the shell's.
func (c *call) resolve(path string) (*node, error) {
	if strings.HasPrefix(path, "/") {
		return c.root.walk(path)
	} else if c.cwdError != nil {
		return nil, c.cwdError
	}
	return c.root.walk(c.cwd + "/" + path)
}

// from takes a path that is absolute, or relative to n.
func (c *call) from(n *node, path string) (*node, error) {
	return choose(strings.HasPrefix(path, "/"), c.root, n).walk(path)
}

func (n *node) walk(path string) (*node, error) {
	for name := range strings.SplitSeq(path, "/") {
		if name == ".." {
			n = cmp.Or(n.parent, n)
		} else if name != "" && name != "." {
			children := n.list()
			i := slices.IndexFunc(children, func(child *node) bool { return child.name == name })
			if i < 0 {
				return nil, refuse("See what is there with: "+n.path()+" ls", "No such path %s/%s", strings.TrimSuffix(n.path(), "/"), name)
			}
			n = children[i]
		}
	}
	return n, nil
}

// created ends a command that has made a node.
func (c *call) created(parent *node, name string) error {
	if c.prefs.isOn("auto_cd_after_create") {
		c.nextCWD = parent.path() + "/" + name
		c.say("Entering new node %s", c.nextCWD)
	}
	return nil
}

func (n *node) allCommands() []command { return slices.Concat(n.commands, commonCommands()) }

func (n *node) commandNames() (names []string) {
	for _, cmd := range n.allCommands() {
		names = append(names, cmd.name)
	}
	slices.Sort(names)
	return names
}

func commonCommands() []command {
	return []command{
		{"ls", "[path] [depth]", "Draw the tree from here, or from a path.", (*call).ls},
		{"cd", "[path]", "Go to a path, or to the top.", func(c *call, n *node, args arguments) error {
			to, err := c.from(n, cmp.Or(args.text("path"), "/"))
			if err == nil {
				c.nextCWD = to.path()
			}
			return err
		}},
		{"pwd", "", "Print the path.", func(c *call, n *node, _ arguments) error {
			c.say("%s", n.path())
			return nil
		}},
		{"status", "", "Print what ls shows for this node.", func(c *call, n *node, _ arguments) error {
			text, _ := n.describe()
			c.say("Status for %s: %s", n.path(), text)
			return nil
		}},
		{"info", "", "Print this node's keys in the file.", (*call).info},
		{"get", "[group] [parameter...]", "Print settings, or the groups of them that this node has.", (*call).get},
		{"set", "[group] [parameter=value...]", "Change settings.", (*call).set},
		{"refresh", "", "Do nothing: every line reads the configuration anew.", func(*call, *node, arguments) error { return nil }},
		{"help", "[topic]", "Describe the commands of this node, or one of them.", (*call).help},
		{"version", "", "Print the version.", func(c *call, _ *node, _ arguments) error {
			c.say("targetcli version %s (rdmastor)", cli.Version())
			return nil
		}},
		{"exit", "", "Leave the shell, which saves the configuration.", func(c *call, _ *node, _ arguments) error {
			c.exited = true
			return nil
		}},
	}
}

func (c *call) help(n *node, args arguments) error {
	commands, topic := n.allCommands(), args.text("topic")
	if topic == "" {
		c.say("A line is: [PATH] COMMAND [VALUE...] [NAME=VALUE...]. See iserd-cli(8).")
		c.say("The commands of %s are:", n.path())
	} else if cmd := findCommand(commands, topic); cmd != nil {
		commands = []command{*cmd}
	} else {
		return refuse("The topics here are: "+strings.Join(n.commandNames(), " "), "Cannot find help topic %s.", topic)
	}
	for _, cmd := range commands {
		c.say("  %s", cmd.usage())
		c.say("      %s", cmd.help)
	}
	return nil
}

func (c *call) info(n *node, _ arguments) error {
	c.Values = map[string]string{}
	for _, member := range n.item.Members() {
		if text := member.Text(); member.IsScalar() {
			c.Values[member.Key()] = choose(text == "true" || text == "false", titled(text == "true"), text)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(c.Values)) {
		c.say("%s: %s", key, c.Values[key])
	}
	return nil
}

// A branch is what ls shows of a node.
type branch struct {
	Name     string    `json:"name"`
	Path     string    `json:"path"`
	Summary  string    `json:"summary"`
	Children []*branch `json:"children,omitempty"`
	color    string
}

// grow has no limit if depth is negative.
func grow(n *node, depth int64) *branch {
	b := &branch{Name: n.name, Path: n.path()}
	if b.Summary, b.color = n.describe(); depth != 0 {
		for _, child := range n.sorted() {
			b.Children = append(b.Children, grow(child, depth-1))
		}
	}
	return b
}

func (c *call) ls(n *node, args arguments) error {
	top, err := c.from(n, args.text("path"))
	if err != nil {
		return err
	}
	depth, err := parseNumber(cmp.Or(args.text("depth"), c.prefs.get("tree_max_depth")))
	if err != nil {
		return refuse("", "The tree depth must be a number.")
	}
	width := 132 // targetcli's most, and its width in a pipe
	if size, err := unix.IoctlGetWinsize(unix.Stdout, unix.TIOCGWINSZ); err == nil && size.Col > 0 {
		width = min(width, int(size.Col))
	}
	c.Tree = grow(top, cmp.Or(depth, -1))
	c.draw(c.Tree, "", "  ", width)
	return nil
}

// draw keeps targetcli's spaces and its one run of dots, since Ansible splits rows at them.
func (c *call) draw(b *branch, margin, below string, width int) {
	name, summary := cli.Printable(b.Name), cli.Printable(cmp.Or(b.Summary, choose(b.color == green, "OK", "...")))
	dots := strings.Repeat(".", max(0, width-len([]rune(margin+name+summary))-len("o-  []")-1))
	color := []string{"", blue, magenta}[strings.Count(strings.TrimSuffix(b.Path, "/"), "/")%3]
	paint := func(color, text string) string { return c.paint(os.Stdout, color, text) }
	c.Output = append(c.Output, fmt.Sprintf("%so- %s %s [%s]", margin, paint(bold, paint(color, name)), paint(color, dots), paint(b.color, summary)))
	for i, child := range b.Children {
		c.draw(child, below, below+choose(i < len(b.Children)-1, "| ", "  "), width)
	}
}
