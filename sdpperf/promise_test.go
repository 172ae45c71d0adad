package main

import (
	"testing"

	"rdmastor/internal/testkit/promise"
)

func TestPromisedFlags(t *testing.T) {
	promise.Check(t, "flags", promise.Flags("sdpperf", &commandLine{}))
}

func TestPromisedJSON(t *testing.T) {
	promise.Check(t, "json", promise.Fields[testReport]("stream|rr"), promise.Fields[sweepReport]("sweep"))
}
