package main

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"rdmastor/internal/cli"
	"rdmastor/internal/cli/getopt"
	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/exit"
)

const maxIfaceName = 64

// stockFlags is open-iscsi's command line, in its order, which shows in the
// complaint about an ambiguous prefix. A long flag of our own must begin with a
// letter that none of open-iscsi's does, or it would spoil a prefix.
type stockFlags struct {
	Mode       string   `short:"m" placeholder:"MODE" help:"discovery, discoverydb, node, session, iface, host, fw, or io (see iscsiadm -m io --help)."`
	Portal     string   `short:"p" placeholder:"HOST[:PORT][,TPGT]" help:"The portal."`
	Targetname string   `short:"T" placeholder:"IQN" help:"The target."`
	Interface  []string `short:"I" sep:"none" placeholder:"IFACE" help:"The iface: default (TCP), iser, or one of your own."`
	Op         []string `short:"o" sep:"none" placeholder:"OP" help:"new, update, delete, show or nonpersistent."`
	Type       string   `short:"t" placeholder:"sendtargets|fw" help:"The kind of discovery."`
	Name       []string `short:"n" sep:"none" placeholder:"KEY" help:"A key to update."`
	Value      []string `short:"v" sep:"none" placeholder:"VALUE" help:"Its new value."`
	Host       string   `short:"H" placeholder:"N|MAC" help:"The SCSI host."`
	SID        string   `short:"r" name:"sid" placeholder:"SID|PATH" help:"The session, by its id or a sysfs path."`
	Rescan     bool     `short:"R" help:"Look for new LUNs and new sizes."`
	Print      *string  `short:"P" placeholder:"LEVEL" help:"How much to list, from 0 to 3."`
	Discover   bool     `short:"D" help:"Discover with the stored discovery record."`
	Login      bool     `short:"l" help:"Log in."`
	Loginall   *string  `short:"L" placeholder:"STARTUP" help:"Log in to all, manual, automatic or onboot nodes."`
	Logout     bool     `short:"u" help:"Log out."`
	Logoutall  *string  `short:"U" placeholder:"STARTUP" help:"Log out of all, manual or automatic nodes."`
	Stats      bool     `short:"s" help:"Print the sessions' counters."`
	Killiscsid *string  `short:"k" placeholder:"0" help:"Stop the daemon. Sessions stay."`
	Debug      string   `short:"d" placeholder:"LEVEL" help:"Above 0, add the cause of every failed login, and name damaged records."`
	Show       bool     `short:"S" help:"Print secrets in clear."`
	Version    bool     `short:"V" help:"Print the version of open-iscsi that this stands in for."`
	Help       bool     `short:"h" help:"Print this help."`

	// These are for offload cards.
	Submode    string `short:"C" hidden:""`
	IP         string `short:"a" hidden:"" name:"ip"`
	Packetsize string `short:"b" hidden:""`
	Count      string `short:"c" hidden:""`
	Interval   string `short:"i" hidden:""`
	Index      string `short:"x" hidden:""`
	PortalType string `short:"A" hidden:"" name:"portal_type"`

	NoWait bool `short:"W" name:"no_wait" help:"Do not wait for the logins."`
	JSON   bool `name:"json" help:"Print a listing as JSON."`
}

// modeLetters lists the options that each mode allows.
var modeLetters = map[string]string{
	"discovery":   "mdDIlnopPStv",
	"discoverydb": "mdDIlnopPStv",
	"node":        "mdIlLnopPRsSTuUvW",
	"session":     "mdinoPrRsSuv",
	"host":        "mdACHnoPtvx",
	"iface":       "mdabcCHiInoPv",
	"fw":          "mdlnvW",
}

var operations = map[string]admin.Op{
	"new": admin.OpNew, "delete": admin.OpDelete, "update": admin.OpUpdate, "show": admin.OpShow,
	"nonpersistent": admin.OpNonpersistent, "apply": admin.OpApply, "applyall": admin.OpApplyAll,
	"login": admin.OpLogin, "logout": admin.OpLogout,
}

// A stockParser reads open-iscsi's command line into flags.
type stockParser struct {
	flags   stockFlags
	kong    *kong.Kong
	streams admin.Streams
}

const stockSummary = `Discover iSCSI and iSER targets and attach their disks, with open-iscsi's command line.

Find a portal's targets, attach one, and see its disks (add -I iser to the first two for RDMA):

    iscsiadm -m discovery -t sendtargets -p 192.0.2.1
    iscsiadm -m node -T IQN --login
    iscsiadm -m session -P 3

Find out whether RDMA is worth it on a link:

    iscsiadm -m io -o bench --compare iser://192.0.2.1/IQN/0`

func newStockParser(streams admin.Streams) *stockParser {
	p := &stockParser{streams: streams}
	p.kong = kong.Must(&p.flags, kong.Name("iscsiadm"), kong.NoDefaultHelp(),
		kong.Description(stockSummary),
		kong.Writers(streams.Out, streams.Err),
		kong.KindMapper(reflect.String, kong.MapperFunc(decodeVerbatim)))
	return p
}

// decodeVerbatim keeps bytes that are not UTF-8, as a secret may have.
func decodeVerbatim(ctx *kong.DecodeContext, target reflect.Value) error {
	target.SetString(fmt.Sprint(ctx.Scan.Pop().Value))
	return nil
}

func (p *stockParser) split(args []string) []getopt.Token {
	var options []getopt.Option
	for _, flag := range p.kong.Model.Flags {
		options = append(options, getopt.Option{Short: flag.Short, Long: flag.Name, HasValue: !flag.IsBool()})
	}
	tokens, _ := getopt.Split(options, args)
	return tokens
}

// parse checks tokens in open-iscsi's order, so that the same mistake is the one
// reported, and gives kong the rest. It reads no further than -V or -h.
func (p *stockParser) parse(tokens []getopt.Token) (*kong.Context, error) {
	var args []string
	var name, value *string
	var badLetter rune
	for _, token := range tokens {
		if token.Mistake != "" {
			p.streams.Errorf("%s", token.Mistake)
			badLetter = token.Short
			continue
		}
		if err := p.check(token, tokens); err != nil {
			return nil, err
		}
		switch {
		case token.Short == 'V' || token.Short == 'h':
			return p.kong.Parse([]string{"--" + token.Long})
		case token.Short == 'n':
			name = &token.Value
		case token.Short == 'v':
			value = &token.Value
		case token.HasValue:
			args = append(args, "--"+token.Long+"="+token.Value)
		default:
			args = append(args, "--"+token.Long)
		}
		if name != nil && value != nil {
			args = append(args, "--name="+*name, "--value="+*value)
			name, value = nil, nil
		}
	}
	if badLetter != 0 {
		return nil, exit.Errorf(exit.Invalid, "unrecognized character '%c'", badLetter)
	}
	parsed, err := p.kong.Parse(args)
	if err != nil {
		return nil, &exit.Error{Code: exit.Invalid, Err: err}
	}
	return parsed, nil
}

func (p *stockParser) check(token getopt.Token, all []getopt.Token) error {
	switch token.Short {
	case 'm':
		return p.checkMode(token.Value, all)
	case 'o':
		if operations[token.Value] == 0 {
			return exit.Errorf(exit.Invalid, "can not recognize operation: '%s'", token.Value)
		}
	case 'k':
		if priority := admin.Atoi(token.Value); priority < 0 {
			return exit.Errorf(exit.Invalid, "Invalid killiscsid priority %d Priority must be greater than or equal to zero.", priority)
		}
	case 'I':
		if token.Value == "" || len(token.Value) > maxIfaceName {
			p.streams.Printf("Invalid iface name %s. Must be from 1 to %d characters.\n", cli.Printable(token.Value), maxIfaceName)
			return exit.Silent(exit.Invalid)
		}
	case 'r':
		if token.Value == "" { // It would otherwise stand for every session.
			return exit.Errorf(exit.Invalid, "invalid sid ''")
		}
	}
	return nil
}

func (p *stockParser) checkMode(mode string, tokens []getopt.Token) error {
	letters, known := modeLetters[mode]
	if !known {
		return exit.Errorf(exit.Invalid, "mode -1 is not yet supported")
	}
	for _, token := range tokens {
		letter := token.Short
		if token.Mistake != "" {
			p.streams.Errorf("%s", token.Mistake)
			letter = '?'
		}
		if letter != 0 && !strings.ContainsRune(letters, letter) {
			return exit.Errorf(exit.Invalid, "%s mode: option '-%c' is not allowed/supported", strings.TrimSuffix(mode, "db"), letter)
		}
	}
	return nil
}

func isModeIO(tokens []getopt.Token) bool {
	return slices.ContainsFunc(tokens, func(t getopt.Token) bool { return t.Short == 'm' && t.Value == "io" })
}

func (f *stockFlags) options() (admin.Options, error) {
	o := admin.Options{
		Mode: f.Mode, Submode: f.Submode, Type: f.Type,
		Target: f.Targetname, Ifaces: f.Interface, Session: f.SID, Host: f.Host,
		Print: admin.Unset, ShowSecrets: f.Show, JSON: f.JSON, Debug: admin.Atoi(f.Debug),
		Discover: f.Discover, Login: f.Login, Logout: f.Logout, Rescan: f.Rescan, Stats: f.Stats, NoWait: f.NoWait,
	}
	for _, name := range f.Op {
		o.Op |= operations[name]
	}
	for i, name := range f.Name {
		o.Settings = append(o.Settings, admin.Setting{Name: name, Value: f.Value[i]})
	}
	if f.Print != nil {
		o.Print = admin.Atoi(*f.Print)
	}
	switch {
	case f.Loginall != nil:
		if o.LoginAll = *f.Loginall; !slices.Contains([]string{"all", "manual", "automatic", "onboot"}, o.LoginAll) {
			return o, exit.Errorf(exit.Invalid, "Invalid loginall option %s.", o.LoginAll)
		}
	case f.Logoutall != nil:
		if o.LogoutAll = *f.Logoutall; !slices.Contains([]string{"all", "manual", "automatic"}, o.LogoutAll) {
			return o, exit.Errorf(exit.Invalid, "Invalid logoutall option %s.", o.LogoutAll)
		}
	}
	var ok bool
	if o.Address, o.Port, o.TPGT, ok = admin.SplitPortal(f.Portal); !ok {
		return o, exit.Errorf(exit.Invalid, "Invalid portal %s: expected HOST[:PORT][,TPGT], with a port up to 65535.", f.Portal)
	}
	return o, nil
}
