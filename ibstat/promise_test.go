package main

import (
	"testing"

	"rdmastor/internal/testkit/promise"
)

func TestPromisedFlags(t *testing.T) {
	var names []string
	for _, f := range flags() {
		names = append(names, promise.Flag("ibstat", f.long, f.letter, f.value != "")...)
	}
	promise.Check(t, "flags", names)
}

func TestPromisedJSON(t *testing.T) { promise.Check(t, "json", promise.Fields[jsonReport]("ibstat")) }
