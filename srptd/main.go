// Srptd serves disks over the SCSI RDMA Protocol. See srptd(8).
package main

import (
	"errors"
	"os"

	"rdmastor/internal/cli"
	"rdmastor/internal/net/rdma"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/daemon"
	"rdmastor/internal/server/session"
	"rdmastor/internal/store"
	"rdmastor/srptd/internal/srptarget"
)

const summary = `Serve disks over the SCSI RDMA Protocol.

	srptd DISK... [--listen ADDR:PORT] [--allow WHO]
	srptd [--config FILE]

A DISK is a file, a block device, raw:PATH, ram:SIZE, ram:IMAGE, null:SIZE or rbd:POOL/IMAGE. Disks are served on 127.0.0.1:5555 unless you give --listen. Without --allow, only root and the daemon's own user may log in. On any other address, --allow must say who may log in: an initiator's name, a network, or any. Without a DISK, srptd serves the file that targetcli saves.

Serve a RAM disk to this machine, or a file to one network:

	srptd ram:1G
	srptd /srv/disk.img --listen 192.0.2.1 --allow 192.0.2.0/24

"srptd help serve" lists every option for serving. The manual is srptd(8).`

type commandLine struct {
	daemon.GlobalFlags
	Serve   serveCommand           `cmd:"" default:"withargs" help:"Serve disks until stopped. This is the default command."`
	Check   checkCommand           `cmd:"" help:"Show what would be served, to whom, and every problem. Change nothing."`
	Status  daemon.OutputFlags     `cmd:"" help:"Show the running daemon's ports, stores, sessions, channels and latest errors."`
	Top     daemon.TopFlags        `cmd:"" help:"Show how busy and how slow each host and store is, every second."`
	Control daemon.ControlCommands `embed:""`
}

type targetFlags struct {
	daemon.ConfigFlags
	GUID guidFlag `name:"guid" placeholder:"GUID" help:"The id_ext and ioc_guid that initiators name (default: one derived from the machine id)."`
}

// A guidFlag is never empty, so that an unset variable cannot change the target's identity.
type guidFlag string

func (g *guidFlag) UnmarshalText(text []byte) error {
	if len(text) == 0 {
		return errors.New("the GUID is empty")
	}
	*g = guidFlag(text)
	return nil
}

func (f targetFlags) options() config.Options {
	options := f.Options(config.SRPT, "")
	options.GUID = string(f.GUID)
	return options
}

type serveCommand struct {
	Target targetFlags `embed:""`
	RDMA   rdma.Mode   `name:"rdma" enum:"auto,verbs,iwarp" default:"auto" placeholder:"MODE" help:"Serve on adapters (verbs), in software (iwarp), or both ways (auto, the default)."`
	Sim    []string    `placeholder:"NODE" help:"Answer discovery on these nodes of the simulator ibsim, instead of on InfiniBand adapters."`
	daemon.ServeFlags
}

func (c serveCommand) start(cfg *config.Config, host *session.Host) (daemon.Server, error) {
	return srptarget.Start(cfg, host, srptarget.Options{RDMA: c.RDMA, CRC: c.CRC, Sim: c.Sim})
}

type checkCommand struct {
	Target targetFlags `embed:""`
	daemon.CheckFlags
}

func main() { os.Exit(run(os.Args[1:], store.Open)) }

func run(args []string, open daemon.Opener) int {
	program := daemon.Program{
		Tool: cli.Tool{
			Name:      "srptd",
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
	case "serve":
		return program.Serve(line.GlobalFlags, line.Serve.ServeFlags, line.Serve.Target.options(), line.Serve.start)
	default:
		return program.Control(name, line.GlobalFlags, line.Control)
	}
}
