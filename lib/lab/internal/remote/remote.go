// Package remote holds the gob messages between a test and the agent, which
// are always built from the same source. A connection runs one script: a
// Request and any number of Signals go in, Events come out. Closing it kills
// the script's process group.
package remote

// A Request starts a bash script with its positional parameters.
type Request struct {
	Script string
	Args   []string
}

// A Signal is sent to the script's process group.
type Signal struct{ Number int }

// An Event is news from the script. The first has PID, the last Exited.
type Event struct {
	PID            int
	Stdout, Stderr []byte
	Exited         bool
	Status         int // as a shell gives it: 128+N after signal N
}
