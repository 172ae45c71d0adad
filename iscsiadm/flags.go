package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"rdmastor/internal/cli"
	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/net/rdma"
)

type commandLine struct {
	Mode string `short:"m" placeholder:"io" help:"The mode. For the others, see iscsiadm --help."`
	Op   string `short:"o" placeholder:"info|read|write|bench" help:"Describe the disk, copy it to stdout, copy stdin to it, or measure it."`
	URL  string `arg:"" optional:"" name:"url" help:"iscsi:// or iser://[USER[%PASSWORD]@]HOST[:PORT]/IQN/LUN. Without /IQN/LUN, -o info lists the targets. LIBISCSI_CHAP_PASSWORD keeps the password off the command line."`

	InitiatorName string           `placeholder:"IQN" default:"iqn.2026-12.invalid.rdmastor:iscsiadm" help:"The name to log in with (${default})."`
	Timeout       duration         `placeholder:"TIME" default:"30s" help:"The longest wait for a connection, a login or a command (${default})."`
	RDMA          rdma.Mode        `name:"rdma" enum:"auto,verbs,iwarp" default:"auto" placeholder:"auto|verbs|iwarp" help:"How iser:// connects: by an adapter, by software iWARP, or whichever reaches the host."`
	CRC           bool             `name:"crc" help:"Ask for MPA's CRC on software iWARP."`
	TOS           uint8            `name:"tos" placeholder:"N" help:"The type of service of iser://: 4 times the DSCP, plus ECN."`
	JSON          bool             `name:"json" help:"Print the result of info or bench as JSON."`
	Version       kong.VersionFlag `short:"V" help:"Print the version and the RDMA providers."`

	Offset cli.Size  `group:"read, write and bench" placeholder:"SIZE" help:"Start at this byte of the disk."`
	Length *cli.Size `group:"read, write and bench" placeholder:"SIZE" help:"Use this many bytes (to the end of the disk, or of the input)."`

	RW          string   `group:"bench" name:"rw" enum:"read,write,randread,randwrite" default:"randread" placeholder:"WORKLOAD" help:"read, write, randread or randwrite (${default})."`
	BS          cli.Size `group:"bench" name:"bs" default:"4K" placeholder:"SIZE" help:"Bytes per command (${default})."`
	Depth       int      `group:"bench" default:"32" placeholder:"N" help:"Commands in flight (${default})."`
	Time        duration `group:"bench" default:"5s" placeholder:"TIME" help:"How long to run (${default})."`
	DestroyData bool     `group:"bench" help:"Allow a write workload to overwrite the disk."`
	Compare     bool     `group:"bench" help:"Measure TCP and iSER in turns, and say which is faster. Unless you give them, it tries three sizes and two depths, for 0.5s a run."`

	// For --compare.
	bsGiven bool
	depths  []int

	url  initiator.URL
	chap chap.Config
}

// A duration is positive, and in seconds unless it has a unit.
type duration time.Duration

func (d *duration) UnmarshalText(text []byte) error {
	spelled := string(text)
	if _, err := strconv.ParseFloat(spelled, 64); err == nil {
		spelled += "s"
	}
	value, err := time.ParseDuration(spelled)
	if err != nil || value <= 0 {
		return fmt.Errorf("%.32q is not a positive time such as 10, 500ms or 2m", text)
	}
	*d = duration(value)
	return nil
}

// flagOperations lists the operations for each flag that does not apply to all.
var flagOperations = map[string][]string{
	"json":         {"info", "bench"},
	"offset":       {"read", "write", "bench"},
	"length":       {"read", "write", "bench"},
	"rw":           {"bench"},
	"bs":           {"bench"},
	"depth":        {"bench"},
	"time":         {"bench"},
	"destroy-data": {"bench"},
	"compare":      {"bench"},
}

const ioSummary = `Read, write and measure an iSCSI or iSER disk, with no kernel driver and no root.

List the targets, save a disk, and compare TCP with iSER:

    iscsiadm -m io -o info iscsi://192.0.2.1
    iscsiadm -m io -o read iscsi://192.0.2.1/IQN/0 >disk.img
    iscsiadm -m io -o bench --compare iser://192.0.2.1/IQN/0`

func parseCommandLine(args []string) (*commandLine, error) {
	tool := cli.Tool{
		Name:      "iscsiadm",
		Summary:   ioSummary,
		Providers: rdma.Providers(),
	}
	args, credentials, err := cutCredentials(args)
	if err != nil {
		return nil, err
	}
	c := &commandLine{chap: credentials}
	parsed, err := tool.Parse(c, args)
	if err == nil {
		err = c.check(parsed)
	}
	if err != nil {
		return nil, usageError("%w", err)
	}
	return c, nil
}

func (c *commandLine) check(parsed *kong.Context) (err error) {
	switch {
	case c.Mode != "io":
		return errors.New("-m io cannot be combined with another mode")
	case !slices.Contains([]string{"info", "read", "write", "bench"}, c.Op):
		return errors.New("-m io needs -o info, read, write or bench")
	case c.URL == "":
		return errors.New("-m io needs a URL: iscsi:// or iser://HOST[:PORT]/IQN/LUN")
	}
	given := map[string]bool{}
	for _, step := range parsed.Path {
		if step.Flag == nil {
			continue
		}
		given[step.Flag.Name] = true
		if operations, limited := flagOperations[step.Flag.Name]; limited && !slices.Contains(operations, c.Op) {
			return fmt.Errorf("--%s does not apply to -o %s", step.Flag.Name, c.Op)
		}
	}
	if c.Compare {
		c.planComparison(given)
	}
	if c.url, err = initiator.ParseURL(c.URL); err != nil {
		return err
	}
	if err := initiator.CheckName(c.InitiatorName); err != nil {
		return fmt.Errorf("--initiator-name: %w", err)
	}
	switch {
	case c.url.Target == "" && c.Op != "info":
		return fmt.Errorf("-o %s needs /IQN/LUN at the end of the URL; -o info lists the portal's targets", c.Op)
	case c.Op != "bench":
		return nil
	case c.Depth < 1 || c.Depth > initiator.MaxDepth:
		return fmt.Errorf("--depth must be from 1 to %d", initiator.MaxDepth)
	case c.BS < 1 || c.BS > math.MaxInt32/cli.Size(c.Depth):
		return errors.New("--bs must be positive, and --bs times --depth less than 2 GiB")
	case c.writeWorkload() && !c.DestroyData:
		return fmt.Errorf("--rw %s overwrites the disk: add --destroy-data to allow it", c.RW)
	}
	return nil
}

// planComparison fills in what the given flags leave open.
func (c *commandLine) planComparison(given map[string]bool) {
	c.bsGiven, c.depths = given["bs"], []int{c.Depth}
	if !given["depth"] {
		c.depths = []int{1, c.Depth}
	}
	if !given["time"] {
		c.Time = duration(compareTime)
	}
}

func (c *commandLine) writeWorkload() bool { return strings.HasSuffix(c.RW, "write") }
