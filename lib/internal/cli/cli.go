// Package cli holds what every tool's command line shares: parser set-up, the
// version, sizes, terminal detection and safe printing of untrusted text.
package cli

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

// Exit statuses common to the tools.
const (
	ExitFailure = 1
	ExitUsage   = 2
)

// version is set by the linker: -X rdmastor/internal/cli.version=1.2.3.
var version = "devel"

// Version returns the release this program was built from.
func Version() string { return version }

// A Tool describes one program.
type Tool struct {
	Name    string
	Summary string
	// Providers names the RDMA providers built in, if the tool uses any.
	Providers []string
}

// VersionText returns what --version prints, without a final newline.
func (t Tool) VersionText() string {
	text := fmt.Sprintf("%s (rdmastor) %s", t.Name, version)
	if len(t.Providers) > 0 {
		text += "\nRDMA providers: " + strings.Join(t.Providers, ", ")
	}
	return text
}

// Parse fills grammar, a pointer to a kong struct, from args. As in any kong
// program, --help and a [kong.VersionFlag] print and exit, and so does a
// [CompletionRequest]. An error is a mistake on the command line, ready to be
// printed, and calls for [ExitUsage].
func (t Tool) Parse(grammar any, args []string, options ...kong.Option) (*kong.Context, error) {
	parser := kong.Must(grammar, append([]kong.Option{
		kong.Name(t.Name),
		kong.Description(t.Summary),
		kong.Writers(Stdout(), os.Stderr),
		kong.Vars{"version": t.VersionText()},
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, WrapUpperBound: 100}),
	}, options...)...)
	if words, ok := CompletionRequest(args); ok {
		CommandOf(parser.Model.Node).Complete(parser.Stdout, words)
		parser.Exit(0)
	}
	ctx, err := parser.Parse(spellOutHelp(parser.Model.Node, args))
	if err != nil {
		return nil, fmt.Errorf("%w (see %s --help)", err, t.Name)
	}
	return ctx, nil
}

// spellOutHelp turns "help" and "help COMMAND" into --help, for a tool that has commands.
// On any other line, help stays an ordinary argument, such as the name of a file.
func spellOutHelp(tool *kong.Node, args []string) []string {
	for _, command := range tool.Children {
		if slices.Equal(args, []string{"help"}) {
			return []string{"--help"}
		} else if slices.Equal(args, []string{"help", command.Name}) {
			return []string{command.Name, "--help"}
		}
	}
	return args
}
