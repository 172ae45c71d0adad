package main

import (
	"os/exec"
	"strings"
	"testing"

	"rdmastor/internal/testkit/promise"
)

func TestPromisedFlags(t *testing.T) {
	var all []string
	for program, grammar := range map[string]any{
		"srpdm": &listFlags{}, "ibsrpdm": &listFlags{}, "srp_daemon": &daemonFlags{}, "run_srp_daemon": &daemonFlags{},
	} {
		_, isDaemon := grammar.(*daemonFlags)
		if help, err := exec.Command(program, "--help").Output(); err != nil || strings.Contains(string(help), "--execute") != isDaemon {
			t.Errorf("%s does not take %T: %v\n%s", program, grammar, err, help)
		}
		all = append(all, promise.Flags(program, grammar)...)
	}
	promise.Check(t, "flags", all)
}
