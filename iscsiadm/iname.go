package main

import (
	"crypto/rand"
	"fmt"

	"rdmastor/internal/cli"
	"rdmastor/internal/cli/getopt"
)

const (
	defaultNamePrefix = "iqn.2026-12.invalid.rdmastor"
	// maxNamePrefix leaves room for the rest in the 223 bytes of an iSCSI name (RFC 7143 section 4.2.7.1).
	maxNamePrefix = 210

	inameUsage = `Usage: iscsi-iname [-g] [-p PREFIX]
Print a new, random iSCSI name.

  -p, --prefix PREFIX            Start it with this (` + defaultNamePrefix + `).
  -g, --generate-iname-prefix    Print it as a line of initiatorname.iscsi.
`
)

// runIname is the program when it is run as iscsi-iname.
func runIname(args []string, std stdio) int {
	if _, completing := cli.CompletionRequest(args); completing {
		return 0
	}
	fail := func(cause string) int {
		fmt.Fprintf(std.err, "iscsi-iname: %s\n%s", cli.Printable(cause), inameUsage)
		return cli.ExitFailure
	}
	tokens, operands := getopt.Split([]getopt.Option{
		{Short: 'h', Long: "help"}, {Short: 'p', Long: "prefix", HasValue: true}, {Short: 'g', Long: "generate-iname-prefix"},
	}, args)
	key, prefix := "", defaultNamePrefix
	for _, token := range tokens {
		switch {
		case token.Mistake != "":
			return fail(token.Mistake)
		case token.Short == 'h':
			fmt.Fprint(std.err, inameUsage)
			return 0
		case token.Short == 'g':
			key = "InitiatorName="
		default:
			prefix = token.Value
		}
	}
	switch {
	case len(operands) > 0:
		return fail(fmt.Sprintf("unexpected argument %q", operands[0]))
	case len(prefix) > maxNamePrefix || prefix != cli.Printable(prefix):
		return fail(fmt.Sprintf("the prefix must be printable, and at most %d bytes long", maxNamePrefix))
	}
	var unique [6]byte
	_, _ = rand.Read(unique[:]) // It never fails.
	if _, err := fmt.Fprintf(std.out, "%s%s:%x\n", key, prefix, unique); err != nil {
		fmt.Fprintln(std.err, "iscsi-iname:", err)
		return cli.ExitFailure
	}
	return 0
}
