package cli_test

import (
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"rdmastor/internal/cli"
)

func TestComplete(t *testing.T) {
	var grammar struct {
		Dir    string `help:"Where."`
		Secret bool   `hidden:""`
		Serve  struct {
			RDMA string `name:"rdma" short:"r" enum:"auto,off" default:"auto"`
			Op   string `placeholder:"read|write"`
			Host string `placeholder:"N|MAC"`
			CRC  bool   `name:"crc"`
		} `cmd:"" default:"withargs"`
		Trace struct {
			State string `arg:"" enum:"on,off"`
		} `cmd:"" help:"Record."`
	}
	command := cli.CommandOf(kong.Must(&grammar, kong.NoDefaultHelp()).Model.Node)
	for line, want := range map[string]string{
		"":               "serve trace\tRecord.",
		"-":              "--dir\tWhere. --rdma --op --host --crc",
		"trace --":       "--dir\tWhere.",
		"trace o":        "on off",
		"--dir ":         "",
		"--dir trace t":  "trace\tRecord.",
		"--crc s":        "serve",
		"serve --rdma ":  "auto off",
		"-r a":           "auto",
		"--rdma=o":       "--rdma=off",
		"--rdma =":       "auto off",
		"--rdma = o":     "off",
		"--rdma = off s": "serve",
		"--op ":          "read write",
		"--host ":        "",
		"./disk":         "",
	} {
		words, ok := cli.CompletionRequest([]string{"--rdmastor-complete=" + strings.ReplaceAll(line, " ", "\n")})
		if !ok {
			t.Fatalf("%q is not taken for a request", line)
		}
		var out strings.Builder
		command.Complete(&out, words)
		if got := strings.TrimSpace(strings.ReplaceAll(out.String(), "\n", " ")); got != want {
			t.Errorf("%q offers %q, want %q", line, got, want)
		}
	}
	if _, ok := cli.CompletionRequest([]string{"--name", "--rdmastor-complete=x"}); ok {
		t.Error("a flag's value is taken for a request")
	}
}
