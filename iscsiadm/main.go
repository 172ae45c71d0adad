// Iscsiadm stands in for open-iscsi's program of that name and, under their
// names, for iscsid and iscsi-iname. With -m io it reads, writes and measures disks from user space.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/alecthomas/kong"

	"rdmastor/internal/cli"
	"rdmastor/internal/cli/getopt"
	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/iscsiadm/internal/iscsid"
	"rdmastor/iscsiadm/internal/modes"
)

// stdio is the program's standard streams.
type stdio struct {
	in       io.Reader
	out, err io.Writer
}

func main() {
	std := stdio{os.Stdin, cli.Stdout(), os.Stderr}
	switch args := os.Args[1:]; filepath.Base(os.Args[0]) {
	case "iscsid":
		os.Exit(iscsid.Main(args))
	case "iscsi-iname":
		os.Exit(runIname(args, std))
	default:
		os.Exit(run(args, std))
	}
}

func run(args []string, std stdio) int {
	out := &checkedWriter{to: std.out}
	streams := admin.Streams{Out: out, Err: std.err}
	parser := newStockParser(streams)
	if words, ok := cli.CompletionRequest(args); ok {
		if isModeIO(parser.split(words[:len(words)-1])) {
			return int(streams.Report(runIO(args, std)))
		}
		parser.completion().Complete(out, words)
		return 0
	}
	tokens := parser.split(args)
	if isModeIO(tokens) {
		return int(streams.Report(runIO(args, std)))
	}
	return int(cmp.Or(streams.Report(runStock(parser, tokens)), streams.Report(out.err)))
}

func runIO(args []string, std stdio) error {
	command, err := parseCommandLine(args)
	if err == nil {
		if pipe, ok := std.out.(cli.Pipe); ok && command.Op == "read" { // The rest of the disk would be read for nobody.
			std.out = pipe.Strict
		}
		err = command.run(std)
	}
	if failed, ok := errors.AsType[*fs.PathError](err); ok && errors.Is(failed, syscall.EPIPE) {
		return exit.Silent(128 + exit.Code(syscall.SIGPIPE)) // as for cat
	}
	if err != nil {
		return &exit.Error{Code: ioStatus(err), Err: err}
	}
	return nil
}

func runStock(parser *stockParser, tokens []getopt.Token) error {
	flags, streams := &parser.flags, parser.streams
	parsed, err := parser.parse(tokens)
	switch {
	case err != nil:
		return err
	case flags.Help:
		return kong.DefaultHelpPrinter(kong.HelpOptions{WrapUpperBound: 100, ValueFormatter: kong.DefaultHelpValueFormatter}, parsed)
	case flags.Version:
		streams.Printf("iscsiadm version %s\n", db.Version)
		return nil
	case flags.Killiscsid != nil:
		modes.StopDaemon(admin.Atoi(*flags.Killiscsid), streams)
		return nil
	}
	options, err := flags.options()
	if err != nil || options.Mode == "" {
		streams.Report(err)
		fmt.Fprintln(streams.Err, "Try `iscsiadm --help' for more information.")
		return exit.Silent(exit.Invalid)
	}
	return modes.Run(&options, streams)
}

// A checkedWriter keeps its first failure, so that lost output is not a success.
type checkedWriter struct {
	to  io.Writer
	err error
}

func (w *checkedWriter) Write(p []byte) (int, error) {
	n, err := w.to.Write(p)
	w.err = cmp.Or(w.err, err)
	return n, err
}
