package trace

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"
)

const (
	// These bound what waits for the tracer's goroutine.
	maxWaitingEvents  = 8192
	maxWaitingEndings = 2 * keptDrops
	// A running trace is written at least this often, and at this size.
	writeInterval = time.Second
	writeSize     = 1 << 20
)

// A Tracer has a daemon's traces, and the one goroutine that writes them. The
// zero Tracer writes nothing.
type Tracer struct {
	on              atomic.Bool
	lost            atomic.Uint64
	events          chan event // made before on is first set
	drops, refusals chan []event
	switches        chan switchRequest
	stop, stopped   chan struct{}
	log             *slog.Logger

	files   *files
	running *running // nil while it is off
}

type switchRequest struct {
	on      bool
	outcome chan error
}

// Start writes program's traces in dir, which is made when the first is. Close must follow.
func Start(program, dir string, log *slog.Logger) *Tracer {
	t := &Tracer{
		drops: make(chan []event, maxWaitingEndings), refusals: make(chan []event, keptRefusals),
		switches: make(chan switchRequest), stop: make(chan struct{}), stopped: make(chan struct{}),
		log: log, files: &files{program: program, dir: dir, limit: maxTraceFile},
	}
	go t.run()
	return t
}

// Close writes what is waiting.
func (t *Tracer) Close() {
	close(t.stop)
	<-t.stopped
}

// Switch starts or ends the trace of all connections. Once it is off, its file is complete.
func (t *Tracer) Switch(ctx context.Context, on bool) error {
	request := switchRequest{on, make(chan error, 1)}
	select {
	case t.switches <- request:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	select {
	case err := <-request.outcome:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (t *Tracer) offer(e event) {
	select {
	case t.events <- e:
	default:
		t.lost.Add(1)
	}
}

// keep skips a connection only if enough others wait to push its file out.
func (t *Tracer) keep(events []event, loggedIn bool) {
	queue := t.refusals
	if loggedIn {
		queue = t.drops
	}
	for queue != nil {
		select {
		case queue <- events:
			return
		default:
		}
		select {
		case <-queue:
		default:
		}
	}
}

func (t *Tracer) run() {
	defer close(t.stopped)
	var due <-chan time.Time
	for {
		select {
		case e := <-t.events:
			if t.add(&e); due == nil {
				due = time.After(writeInterval)
			}
		case <-due:
			if due = nil; t.running != nil {
				t.check(t.running.write())
			}
		case events := <-t.drops:
			t.save(dropKind, events)
		case events := <-t.refusals:
			t.save(refusalKind, events)
		case request := <-t.switches:
			request.outcome <- t.switchTo(request.on)
		case <-t.stop:
			t.check(t.switchTo(false))
			t.saveWaiting(dropKind, t.drops)
			t.saveWaiting(refusalKind, t.refusals)
			return
		}
	}
}

func (t *Tracer) add(e *event) {
	if t.running != nil {
		t.check(t.running.add(e, t.lost.Swap(0)))
	}
}

// check ends a trace that cannot be written.
func (t *Tracer) check(err error) {
	if err == nil {
		return
	}
	if t.on.Store(false); t.running != nil {
		err = errors.Join(err, t.running.file.Close())
		t.running = nil
	}
	t.log.Warn("the trace has ended", "cause", err)
}

func (t *Tracer) switchTo(on bool) (err error) {
	switch {
	case on && t.running == nil:
		if t.events == nil {
			t.events = make(chan event, maxWaitingEvents)
		}
		t.running, err = t.files.start()
		t.on.Store(err == nil)
	case !on && t.running != nil:
		t.on.Store(false)
		for range len(t.events) {
			e := <-t.events
			t.add(&e)
		}
		if t.running != nil {
			err = errors.Join(t.running.write(), t.running.file.Close())
			t.running = nil
		}
	}
	return err
}

func (t *Tracer) save(kind kind, events []event) {
	if err := t.files.save(kind, events); err != nil {
		t.log.Warn("a connection's last PDUs were not kept", "cause", err)
	}
}

func (t *Tracer) saveWaiting(kind kind, queue chan []event) {
	for {
		select {
		case events := <-queue:
			t.save(kind, events)
		default:
			return
		}
	}
}
