package main

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/internal/cli/getopt"
)

type options struct {
	names, short, guids bool
	all, json, check    bool
	help, version       bool
	// spelledOut tells --help and --version from -h and -V, which print only
	// what rdma-core's do.
	spelledOut bool
	minMbps    int
	sysfs      string
	device     *string
	port       int // negative for all
}

type flag struct {
	long   string
	letter rune   // zero for those that rdma-core lacks
	value  string // its name in the help, if there is one
	help   string
}

func flags() []flag {
	return []flag{
		{"list_of_cas", 'l', "", "list all IB devices"},
		{"short", 's', "", "short output"},
		{"port_list", 'p', "", "show port list"},
		{"config", 'z', "<config>", "use config file, default: /etc/infiniband-diags/ibdiag.conf"},
		{"verbose", 'v', "", "increase verbosity level"},
		{"debug", 'd', "", "raise debug level"},
		{"help", 'h', "", "help message"},
		{"version", 'V', "", "show version"},
		{"all", 0, "", "add iWARP devices, interfaces, capabilities and error counters"},
		{"json", 0, "", "print everything as JSON"},
		{"check", 0, "", "say what is wrong with each port, and exit 1 if anything is"},
		{"min-rate", 0, "<Gb/s>", "like --check, and a slower link is wrong too"},
		{"sysfs", 0, "<dir>", "read a saved copy of /sys or /sys/class/infiniband"},
	}
}

func usage(additions bool) string {
	var b strings.Builder
	b.WriteString("\nUsage: ibstat [options] <ca_name> [portnum]\n\nOptions:\n")
	for _, f := range flags() {
		if f.letter != 0 {
			fmt.Fprintf(&b, "  %-23s %s\n", fmt.Sprintf("--%s, -%c %s", f.long, f.letter, f.value), f.help)
		} else if additions {
			fmt.Fprintf(&b, "  %-23s %s\n", "--"+f.long+" "+f.value, f.help)
		}
	}
	b.WriteString("\nExamples:\n  ibstat -l       # list all IB devices\n  ibstat mthca0 2 # stat port 2 of 'mthca0'\n")
	if additions {
		b.WriteString("  ibstat --all    # show every RDMA device, iWARP too\n  ibstat --check  # say why a port does not work\n")
	}
	return b.String() + "\n"
}

func completion() (c cli.Command) {
	for _, f := range flags() {
		c.Flags = append(c.Flags, cli.Flag{Long: f.long, Help: f.help, Short: f.letter, HasValue: f.value != ""})
	}
	return c
}

// parseOptions reads no further than a request for help or the version.
func parseOptions(args []string) (options, error) {
	var known []getopt.Option
	for _, f := range flags() {
		known = append(known, getopt.Option{Short: f.letter, Long: f.long, HasValue: f.value != "", Addition: f.letter == 0})
	}
	o := options{port: -1}
	tokens, operands := getopt.Split(known, args)
	for _, token := range tokens {
		if token.Mistake != "" {
			return options{}, errors.New(token.Mistake)
		}
		if err := o.set(token.Long, token.Value); err != nil {
			return options{}, err
		}
		if o.help || o.version {
			o.spelledOut = token.SpelledOut
			break
		}
	}
	brief := o.names || o.short || o.guids
	if brief && (o.json || o.check) {
		return options{}, errors.New("-l, -s and -p do not go with --json, --check or --min-rate")
	}
	if len(operands) > 0 {
		o.device = &operands[0]
	}
	if len(operands) > 1 && !brief {
		o.port = leadingInteger(operands[1])
	}
	return o, nil
}

// set applies a flag. Config, verbose and debug change nothing that is shown.
func (o *options) set(long, value string) error {
	switch long {
	case "list_of_cas":
		o.names = true
	case "short":
		o.short = true
	case "port_list":
		o.guids = true
	case "help":
		o.help = true
	case "version":
		o.version = true
	case "all":
		o.all = true
	case "json":
		o.json = true
	case "check":
		o.check = true
	case "min-rate":
		gbps, err := strconv.ParseFloat(value, 64)
		if inRange := gbps >= 0.001 && gbps <= 1e6; err != nil || !inRange {
			return fmt.Errorf("--min-rate wants a number of Gb/s from 0.001 to 1000000, such as 100, not %q", value)
		}
		o.check, o.minMbps = true, int(math.Round(gbps*1000))
	case "sysfs":
		if o.sysfs = value; value == "" {
			return errors.New("--sysfs wants a directory, not an empty word")
		}
	}
	return nil
}

// leadingInteger reads as C's strtol does in base 0: no digits mean zero.
func leadingInteger(text string) int {
	digits := regexp.MustCompile(`^[-+]?(0[xX][[:xdigit:]]+|0[0-7]*|[0-9]+)`).FindString(strings.TrimSpace(text))
	n, _ := strconv.ParseInt(digits, 0, 32)
	return int(n)
}
