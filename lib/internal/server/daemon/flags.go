package daemon

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strconv"

	"github.com/alecthomas/kong"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/statetree"
)

// GlobalFlags may stand before or after a command's name.
type GlobalFlags struct {
	StateDir Path             `placeholder:"DIR" help:"Where the daemon publishes its state (default: in /run, or in the user's runtime directory)."`
	Version  kong.VersionFlag `help:"Print the version and the RDMA providers built in."`
}

func (f GlobalFlags) stateDir(daemon string) string {
	return cmp.Or(string(f.StateDir), statetree.DefaultDir(daemon))
}

// ConfigFlags say what to serve and to whom, for serve and check.
type ConfigFlags struct {
	Disks  []string `arg:"" optional:"" name:"disk" sep:"none" help:"A file, a block device, raw:PATH, ram:SIZE, ram:IMAGE[.zst], null:SIZE or rbd:POOL/IMAGE. LUNs count from 0."`
	Config Path     `placeholder:"FILE" help:"targetcli's saveconfig.json (default without disks: the system's)."`
	Listen []string `placeholder:"ADDR:PORT" help:"Listen here, not on loopback or the file's portals. Port 0 picks one. Repeatable."`
	Allow  []string `placeholder:"WHO" help:"Who may use the disks: an initiator's name, a network (CIDR) or any. Repeatable."`

	PageCache   bool     `help:"Serve the disks through the page cache, not by direct I/O."`
	ReadOnly    bool     `help:"Let no host write to the disks."`
	BlockSize   cli.Size `placeholder:"N" help:"The disks' block size: 512, 1024, 2048 or 4096 (default: a device's own, or 512)."`
	Gateway     Gateway  `placeholder:"N" help:"Share the Ceph images with other gateways. Each needs a number of its own, from 1 to 255."`
	SingleOwner bool     `help:"With --gateway, let one gateway at a time write an image. Hosts with several initiator names need it."`
	DataDir     Path     `placeholder:"DIR" help:"Where reservations, port IDs and the list of served files are kept (default: /var/lib/rdmastor, or in the user's state directory)."`
}

// Options adds the daemon's fabric, and its flag that names the target.
func (f ConfigFlags) Options(fabric config.Fabric, name string) config.Options {
	return config.Options{
		Fabric: fabric, Name: name,
		Disks: f.Disks, File: string(f.Config), Listen: f.Listen, Allow: f.Allow,
		PageCache: f.PageCache, ReadOnly: f.ReadOnly, BlockSize: int(min(f.BlockSize, math.MaxInt32)), DataDir: f.dataDir(),
		Gateway: int(f.Gateway), SingleOwner: f.SingleOwner,
	}
}

// A Gateway is the number in --gateway, or 0 without the flag.
type Gateway uint8

// UnmarshalText implements [encoding.TextUnmarshaler].
func (g *Gateway) UnmarshalText(text []byte) error {
	number, err := strconv.ParseUint(string(text), 10, 8)
	if *g = Gateway(number); err != nil || number == 0 {
		return fmt.Errorf("%.32q is not a number from 1 to 255", text)
	}
	return nil
}

// ServeFlags are for serve alone.
type ServeFlags struct {
	CRC      bool     `name:"crc" help:"Ask for a CRC on every software iWARP frame."`
	RAMLimit cli.Size `name:"ram-limit" placeholder:"SIZE" help:"The most that RAM disks may hold together (default: three quarters of the available memory)."`
	LimitFlags
	StartEmpty bool   `help:"If the configuration file is missing or blank, start with nothing and wait for iserd cli."`
	DebugLevel string `enum:"0,1,2" default:"0" placeholder:"N" help:"Log warnings and errors (0, the default), sessions too (1), or everything (2)."`
}

// dataDir is the same for both daemons, so that a disk's reservations follow it.
func (f ConfigFlags) dataDir() string {
	switch state, home := os.Getenv("XDG_STATE_HOME"), os.Getenv("HOME"); {
	case f.DataDir != "":
		return string(f.DataDir)
	case os.Geteuid() == 0:
		return "/var/lib/rdmastor"
	case filepath.IsAbs(state):
		return filepath.Join(state, "rdmastor")
	case filepath.IsAbs(home):
		return filepath.Join(home, ".local/state/rdmastor")
	}
	return ""
}

// OutputFlags are for check and status.
type OutputFlags struct {
	JSON bool `name:"json" help:"Print JSON."`
}
