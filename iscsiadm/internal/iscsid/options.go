package iscsid

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"github.com/alecthomas/kong"

	"rdmastor/internal/cli"
	"rdmastor/internal/cli/getopt"
	"rdmastor/iscsiadm/internal/db"
)

const defaultPIDFile = "/run/iscsid.pid"

// options is the command line of open-iscsi's iscsid.
type options struct {
	Config        string `short:"c" default:"${config}" placeholder:"FILE" help:"Read settings from this file (${config})."`
	InitiatorName string `short:"i" default:"${name}" name:"initiatorname" placeholder:"FILE" help:"Read the initiator's name from this file (${name})."`
	Foreground    bool   `short:"f" help:"Stay in the foreground, and log to stderr."`
	Debug         int    `short:"d" placeholder:"LEVEL" help:"Above 0, log details."`
	UID           uint32 `short:"u" name:"uid" placeholder:"0" help:"Only 0 is possible: the kernel takes requests from no other user."`
	GID           uint32 `short:"g" name:"gid" placeholder:"GID" help:"Run in this group."`
	NoPIDFile     bool   `short:"n" name:"no-pid-file" help:"Write no pid file."`
	PID           string `short:"p" name:"pid" placeholder:"FILE" help:"Write the process id to this file (${pid})."`
	Help          bool   `short:"h" help:"Print this help."`
	Version       bool   `short:"v" help:"Print the version of open-iscsi that this stands in for."`
}

// parseOptions reports whether to run the daemon: it answers --help and --version itself.
func parseOptions(args []string, out io.Writer) (o options, proceed bool, err error) {
	parser := kong.Must(&o, kong.Name("iscsid"), kong.NoDefaultHelp(), kong.Writers(out, out),
		kong.Description("Log the kernel's iSCSI and iSER sessions in and out, and recover them."),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, WrapUpperBound: 100}),
		kong.Vars{"config": db.ConfigFile, "name": db.InitiatorNameFile, "pid": defaultPIDFile})
	if words, ok := cli.CompletionRequest(args); ok {
		cli.CommandOf(parser.Model.Node).Complete(out, words)
		return o, false, nil
	}
	var known []getopt.Option
	for _, f := range parser.Model.Flags {
		known = append(known, getopt.Option{Short: f.Short, Long: f.Name, HasValue: !f.IsBool()})
	}
	var spelled []string
	tokens, _ := getopt.Split(known, args)
	for _, token := range tokens {
		switch {
		case token.Mistake != "":
			return o, false, fmt.Errorf("%s (see iscsid --help)", token.Mistake)
		case token.HasValue:
			spelled = append(spelled, "--"+token.Long+"="+token.Value)
		default:
			spelled = append(spelled, "--"+token.Long)
		}
	}
	parsed, err := parser.Parse(spelled)
	switch {
	case err != nil:
	case o.Help:
		err = parsed.PrintUsage(false)
	case o.Version:
		_, err = fmt.Fprintln(out, "iscsid version", db.Version)
	case o.PID != "" && (o.NoPIDFile || o.Foreground):
		err = errors.New("--pid goes with neither --no-pid-file nor --foreground")
	case o.UID != 0:
		err = errors.New("--uid must be 0: the kernel takes iSCSI requests only with CAP_SYS_ADMIN")
	default:
		err = makeAbsolute(&o.Config, &o.InitiatorName, &o.PID)
		return o, err == nil, err
	}
	return o, false, err
}

// makeAbsolute keeps paths valid after the daemon has left its caller's directory.
func makeAbsolute(paths ...*string) (err error) {
	for _, path := range paths {
		if *path != "" && err == nil {
			*path, err = filepath.Abs(*path)
		}
	}
	return err
}
