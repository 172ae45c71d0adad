package main

import (
	"testing"

	"github.com/alecthomas/kong"

	"rdmastor/internal/testkit/promise"
)

func TestPromisedFlags(t *testing.T) {
	var choices []string
	for mode, letters := range modeLetters {
		for _, letter := range letters {
			choices = append(choices, "iscsiadm -m "+mode+" -"+string(letter))
		}
	}
	for operation := range operations {
		choices = append(choices, "iscsiadm --op="+operation)
	}
	for flag, operations := range flagOperations {
		for _, operation := range operations {
			choices = append(choices, "iscsiadm -m io -o "+operation+" --"+flag)
		}
	}
	promise.Check(t, "flags", choices,
		promise.Flags("iscsiadm", &stockFlags{}, kong.NoDefaultHelp()), promise.Flags("iscsiadm -m io", &commandLine{}))
}

func TestPromisedJSON(t *testing.T) {
	promise.Check(t, "json",
		promise.Fields[discoveryReport]("info PORTAL"), promise.Fields[diskReport]("info DISK"), promise.Fields[benchReport]("bench"),
		promise.Fields[compareReport]("bench --compare"))
}
