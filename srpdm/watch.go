package main

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"rdmastor/srpdm/internal/kernel"
	"rdmastor/srpdm/internal/subnet"
	"rdmastor/verbs/umad"
)

const lockDir = "/run"

// A lockError is not worth another try: the port is another daemon's.
type lockError struct{ error }

// watch follows the sources' subnets until ctx ends.
func (j *job) watch(ctx context.Context, sources []source) error {
	if j.flags.AllPorts && (len(sources) == 0 || sources[0].path == "") {
		return j.watchAll(ctx, j.claim)
	}
	return j.forEach(sources, func(_ int, s source) error {
		follow, err := j.claim(s)
		if err == nil {
			follow(ctx)
		}
		return err
	})
}

// watchAll also takes on the ports that appear later, or cannot be opened yet.
// It fails only if there are ports at the start, and none of them is of use.
func (j *job) watchAll(ctx context.Context, claim func(source) (func(context.Context), error)) error {
	var group sync.WaitGroup
	defer group.Wait()
	settled := map[source]bool{}
	for first := true; ; first = false {
		sources, _, err := j.sources()
		j.Console.Trouble("looking for ports", err)
		started := false
		for _, s := range sources {
			if settled[s] {
				continue
			}
			follow, err := claim(s)
			j.Console.Trouble("opening "+s.String(), err)
			if _, settled[s] = errors.AsType[lockError](err); err == nil {
				settled[s], started = true, true
				group.Go(func() { follow(ctx) })
			}
		}
		switch {
		case first && len(sources) == 0:
			j.Console.Notef("waiting for an InfiniBand adapter: there is none yet")
		case first && !started:
			return errReported
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(j.Poll):
		}
	}
}

// claim opens and locks a source. The caller must call follow, which frees both.
func (j *job) claim(s source) (follow func(context.Context), _ error) {
	scanner, client, err := j.start(s)
	if err != nil {
		return nil, err
	}
	locked := scanner.Port
	if node, simulated := strings.CutPrefix(s.path, umad.SimPrefix); simulated {
		locked.Device += "-" + strings.ReplaceAll(node, "/", "-") // every node calls its adapter ibsim0
	} else {
		s = source{port: scanner.Port} // an adapter that returns may get another umad device
	}
	lock, err := kernel.Lock(lockDir, locked)
	if err != nil {
		return nil, lockError{errors.Join(err, client.Close())}
	}
	return func(ctx context.Context) {
		defer lock.Close()
		scanner.Watch(ctx, client, func() (*subnet.Client, error) { return j.open(s) })
	}, nil
}
