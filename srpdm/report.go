package main

import (
	"fmt"
	"os"
	"strings"

	"rdmastor/srpdm/internal/kernel"
)

// report returns the configuration in srp_daemon's layout, stray blanks and all.
func (f *daemonFlags) report(port kernel.Port) string {
	var out strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&out, " "+format+"\n", args...) }
	bit := map[bool]int{true: 1}
	rule := strings.Repeat("-", 48)
	line("configuration report")
	line("%s", rule)
	line("Current pid                \t\t: %d", os.Getpid())
	line("Device name                \t\t: %q", port.Device)
	line("IB port                    \t\t: %d", port.Number)
	line("Mad Retries                \t\t: %d", f.Common.Tries)
	line("Number of outstanding WR   \t\t: 10") // no setting in either program
	line("Mad timeout (msec)\t     \t\t: %d", f.Common.Timeout)
	line("Prints add target command  \t\t: %d", bit[f.Common.Logins])
	line("Executes add target command\t\t: %d", bit[f.Execute])
	line("Print also connected targets \t\t: %d", bit[f.All])
	line("Report current targets and stop \t: %d", bit[f.Once])
	line("Reads rules from \t\t\t: %s", f.Rules)
	if f.Common.Extend {
		line("Print initiator_ext")
	} else {
		line("Do not print initiator_ext")
	}
	if f.Rescan != 0 {
		line("Performs full target rescan every %d seconds", f.Rescan)
	} else {
		line("No full target rescan")
	}
	if f.Recheck != 0 {
		line("Retries to connect to existing target after %d seconds", f.Recheck)
	} else {
		line("Do not retry to connect to existing targets")
	}
	line("%s", rule)
	return out.String()
}
