// Package admin holds what all of open-iscsi's modes share: the parsed command
// line and the output streams.
//
// A mode returns an error with an exit status. The program prints it after
// "iscsiadm: ", unless it is silent.
package admin

// An Op is a set of -o operations.
type Op uint

// The operations. The zero Op is a command line without -o.
const (
	OpNew Op = 1 << iota
	OpDelete
	OpUpdate
	OpShow
	OpNonpersistent
	OpApply
	OpApplyAll
	OpLogin
	OpLogout
)

// Unset stands for a number that was not given.
const Unset = -1

// A Setting is a -n and its -v.
type Setting struct{ Name, Value string }

// Options is a command line. Strings that were not given are empty.
type Options struct {
	Mode     string    // -m
	Submode  string    // -C
	Type     string    // -t
	Op       Op        // every -o
	Settings []Setting // every -n and -v, in order

	Target string   // -T
	Ifaces []string // every -I
	// Address, Port and TPGT are the parts of -p. The address has no brackets,
	// and the numbers may be Unset.
	Address    string
	Port, TPGT int
	Session    string // -r as typed: an id or a sysfs path
	Host       string // -H as typed: a number or a MAC address

	Print       int  // -P, or Unset
	ShowSecrets bool // -S
	JSON        bool // --json
	Debug       int  // -d

	Discover, Login, Logout bool   // -D, -l, -u
	Rescan, Stats           bool   // -R, -s
	LoginAll, LogoutAll     string // -L, -U
	NoWait                  bool   // -W
}
