package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/gate"
	"rdmastor/internal/store"
	"rdmastor/internal/sys/buffer"
)

// LimitFlags bound what initiators can hold, and for how long. Zero is the default.
type LimitFlags struct {
	BufferLimit    cli.Size      `placeholder:"SIZE" help:"The most that all sessions' data buffers may take (default: an eighth of the available memory)."`
	MaxConnections int           `placeholder:"N" help:"How many connections may be logged in, half of them from one host (default: 8192)."`
	PingAfter      time.Duration `placeholder:"TIME" help:"Ping an initiator that has been silent so long (default: 15s, or its ACL's nopin_timeout)."`
	PingTimeout    time.Duration `placeholder:"TIME" help:"Drop one that stays silent so much longer (default: 30s, or its ACL's nopin_response_timeout)."`
}

func (f LimitFlags) check() error {
	outside := func(d time.Duration) bool { return d != 0 && (d < time.Second || d > time.Hour) }
	switch {
	case f.BufferLimit != 0 && f.BufferLimit < buffer.MinBudget:
		return fmt.Errorf("--buffer-limit must be at least %dM, to hold the largest command", buffer.MinBudget>>20)
	case f.MaxConnections < 0:
		return errors.New("--max-connections cannot be negative")
	case outside(f.PingAfter) || outside(f.PingTimeout):
		return errors.New("--ping-after and --ping-timeout must be from 1s to 1h")
	}
	return nil
}

func (f LimitFlags) timeouts() config.Timeouts {
	return config.Timeouts{Ping: f.PingAfter, Answer: f.PingTimeout}.Or(config.DefaultTimeouts())
}

// limits has defaults that leave descriptors for stores and the state tree. A
// connection on an adapter takes five.
func (f LimitFlags) limits(memory int64) gate.Limits {
	connections := int(min(openFileLimit()/8, gate.DefaultLoggedIn))
	return gate.Limits{
		Anonymous: min(gate.DefaultAnonymous, connections/2), LoggedIn: cmp.Or(f.MaxConnections, connections),
		Buffers: cmp.Or(int64(f.BufferLimit), memory/6),
	}
}

func openFileLimit() int64 {
	files := unix.Rlimit{Cur: math.MaxInt32}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files)
	return int64(min(files.Cur, math.MaxInt32))
}

// takeDescriptors counts those that a store needs: its claim, and any file. It leaves
// enough for the daemon itself, and for the default number of connections over TCP.
func (s *service) takeDescriptors(spec *config.Store) (giveBack func(), err error) {
	const daemonsOwn = 32
	needed, limit := int64(1), openFileLimit()
	if spec.Kind == store.RBD { // Those of its pool's client are shared.
		needed = 0
	} else if spec.Kind != store.Null {
		needed++
	}
	giveBack = func() { s.descriptors.Add(-needed) }
	if s.descriptors.Add(needed) > limit-daemonsOwn-min(limit/8, gate.DefaultLoggedIn) {
		giveBack()
		return nil, fmt.Errorf("the rest of the %d open files that the daemon may have are needed for logins; raise LimitNOFILE or ulimit -Hn", limit)
	}
	return giveBack, nil
}
