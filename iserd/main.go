// Iserd serves disks over iSER and plain iSCSI. See iserd(8).
package main

import (
	"os"
	"path/filepath"

	"rdmastor/internal/cli"
	"rdmastor/internal/net/rdma"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/daemon"
	"rdmastor/internal/server/session"
	"rdmastor/internal/store"
	"rdmastor/iserd/internal/iscsitarget"
	"rdmastor/iserd/internal/targetcli"
)

const summary = `Serve disks over iSER and iSCSI.

	iserd DISK... [--listen ADDR:PORT] [--allow WHO]
	iserd [--config FILE]

A DISK is a file, a block device, raw:PATH, ram:SIZE, ram:IMAGE, null:SIZE or rbd:POOL/IMAGE. Disks are served on 127.0.0.1:3260 unless you give --listen. Without --allow, only root and the daemon's own user may log in. On any other address, --allow must say who may log in: an initiator's name, a network, or any. Without a DISK, iserd serves the file that targetcli saves.

Serve a RAM disk to this machine, or a file to one network:

	iserd ram:1G
	iserd /srv/disk.img --listen 192.0.2.1 --allow 192.0.2.0/24

"iserd help serve" lists every option for serving. The manual is iserd(8).`

type commandLine struct {
	daemon.GlobalFlags
	Serve   serveCommand           `cmd:"" default:"withargs" help:"Serve disks until stopped. This is the default command."`
	Check   checkCommand           `cmd:"" help:"Show what would be served, to whom, and every problem. Change nothing."`
	Status  daemon.OutputFlags     `cmd:"" help:"Show the running daemon's stores, sessions and latest errors."`
	Top     daemon.TopFlags        `cmd:"" help:"Show how busy and how slow each host and store is, every second."`
	CLI     targetcli.Flags        `cmd:"" name:"cli" help:"Change the running configuration with targetcli's commands, or open its shell."`
	Control daemon.ControlCommands `embed:""`
}

type targetFlags struct {
	daemon.ConfigFlags
	Name string `placeholder:"IQN" help:"The name of the target that has the disks (default: one derived from the machine id)."`
}

func (f targetFlags) options() config.Options { return f.Options(config.ISCSI, f.Name) }

type serveCommand struct {
	Target targetFlags `embed:""`
	RDMA   rdma.Mode   `name:"rdma" enum:"auto,verbs,iwarp,off" default:"auto" placeholder:"MODE" help:"Offer iSER on adapters (verbs), in software (iwarp), both ways (auto, the default), or not at all (off)."`
	daemon.ServeFlags

	NoImmediateData bool `help:"Over iSER, take no write data with its command: fetch all of it."`
}

func (c serveCommand) start(cfg *config.Config, host *session.Host) (daemon.Server, error) {
	return iscsitarget.Start(cfg, host, iscsitarget.Options{
		RDMA: c.RDMA, CRC: c.CRC, NoImmediateData: c.NoImmediateData, PortalsFromFile: cfg.File != "" && len(c.Target.Listen) == 0,
	})
}

type checkCommand struct {
	Target targetFlags `embed:""`
	daemon.CheckFlags
}

func main() {
	args := os.Args[1:]
	if filepath.Base(os.Args[0]) == "targetcli" {
		args = append([]string{"cli"}, args...)
	}
	os.Exit(run(args, store.Open))
}

func run(args []string, open daemon.Opener) int {
	program := daemon.Program{
		Tool: cli.Tool{
			Name:      "iserd",
			Summary:   summary,
			Providers: rdma.Providers(),
		},
		Stdout: cli.Stdout(), Stderr: os.Stderr, Open: open,
	}
	var line commandLine
	parsed, err := program.Parse(&line, args)
	if err != nil {
		return program.Fail(cli.ExitUsage, err)
	}
	switch name := parsed.Selected().Name; name {
	case "check":
		return program.Check(line.Check.Target.options(), line.Check.CheckFlags)
	case "top":
		return program.Top(line.GlobalFlags, line.Top)
	case "status":
		return program.Status(line.GlobalFlags, line.Status)
	case "cli":
		return targetcli.Run(string(line.StateDir), line.CLI)
	case "serve":
		return program.Serve(line.GlobalFlags, line.Serve.ServeFlags, line.Serve.Target.options(), line.Serve.start)
	default:
		return program.Control(name, line.GlobalFlags, line.Control)
	}
}
