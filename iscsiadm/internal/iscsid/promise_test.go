package iscsid

import (
	"testing"

	"github.com/alecthomas/kong"

	"rdmastor/internal/testkit/promise"
)

func TestPromisedFlags(t *testing.T) {
	promise.Check(t, "flags", promise.Flags("iscsid", &options{}, kong.NoDefaultHelp(), kong.Vars{"config": "", "name": "", "pid": ""}))
}
