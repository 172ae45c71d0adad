package conformance

import (
	"errors"
	"io"
	"net"
	"time"

	"rdmastor/verbs"
)

func startPoll(conn verbs.Conn, deadline time.Time) <-chan outcome[int] {
	return background(func() (int, error) { return conn.Poll(make([]verbs.Completion, 4), deadline) })
}

func (r *rig) emptyPoll(what string, polled <-chan outcome[int]) {
	r.Helper()
	if n, err := await(r, what, polled); n != 0 || err != nil {
		r.Fatalf("%s: got %d, %v; want 0 and no error", what, n, err)
	}
}

func pollDeadline(r *rig) {
	d, a := r.connect(r.context(), defaultConfig(), defaultConfig())
	r.emptyPoll("Poll with a past deadline", startPoll(d, time.Now().Add(-time.Hour)))

	// Poll may return early, but one that always does makes its caller spin.
	polls := 0
	for deadline := time.Now().Add(4 * settle); time.Now().Before(deadline); polls++ {
		r.emptyPoll("Poll with a deadline", startPoll(d, deadline))
	}
	if polls > 20 {
		r.Errorf("an idle Poll returned %d times before its deadline", polls)
	}

	// A past deadline still collects what has completed.
	acceptor := r.poll(a)
	acceptor.postReceive(acceptor.register(make([]byte, 1), 0).receive(1))
	out, err := register(d, []byte{1}, 0)
	r.must("Register", err)
	r.must("Post", d.Post([]verbs.Work{out.send(2)}))
	into := make([]verbs.Completion, 1)
	for start := time.Now(); into[0].ID != 2; time.Sleep(time.Millisecond) {
		_, err := d.Poll(into, start)
		r.must("Poll", err)
		if time.Since(start) > patience {
			r.Fatal("Poll with a past deadline never delivered a completion")
		}
	}
	acceptor.expect(verbs.OpReceive, 1)
	r.poll(d).signal(acceptor)
}

func wake(r *rig) {
	d, a := r.connect(r.context(), defaultConfig(), defaultConfig())
	d.Wake()
	r.emptyPoll("Poll after Wake", startPoll(d, time.Time{}))

	polled := startPoll(d, time.Time{})
	time.Sleep(settle)
	d.Wake()
	r.emptyPoll("a sleeping Poll", polled)

	for i := range 300 {
		polled := startPoll(d, time.Time{})
		time.Sleep(time.Duration(i) * time.Microsecond)
		d.Wake()
		r.emptyPoll("Poll racing with Wake", polled)
	}
	r.poll(d).signal(r.poll(a))
}

func closeUnblocksPoll(r *rig) {
	dialler, _ := r.pair(defaultConfig())
	m := dialler.register(make([]byte, 8), 0)
	dialler.postReceive(m.receive(1))
	time.Sleep(settle)
	r.must("Close", dialler.Close())
	if unread, err := dialler.ended(); !errors.Is(err, net.ErrClosed) || len(unread) > 0 {
		r.Errorf("Poll: got %v and %v, want only net.ErrClosed", unread, err)
	}
	if _, err := await(r, "Poll", startPoll(dialler, time.Time{})); !errors.Is(err, net.ErrClosed) {
		r.Errorf("a later Poll: got %v, want net.ErrClosed", err)
	}
	if dialler.Post([]verbs.Work{m.send(2)}) == nil {
		r.Error("Post succeeded after Close")
	}
	if dialler.PostReceive([]verbs.Receive{m.receive(3)}) == nil {
		r.Error("PostReceive succeeded after Close")
	}
	if _, err := dialler.Register(make([]byte, 8), 0); err == nil {
		r.Error("Register succeeded after Close")
	}
	// These have nothing left to do, and must be harmless.
	_ = dialler.Deregister(m.Region)
	dialler.Wake()
	r.must("a second Close", dialler.Close())
}

func peerClose(r *rig) {
	for _, closer := range []string{"Dialler", "Acceptor"} {
		r.sub(closer, func(r *rig) {
			const sent, posted = 20, 25
			leaver, stayer := r.pair(defaultConfig())
			leaver.signal(stayer)
			if closer == "Acceptor" {
				leaver, stayer = stayer, leaver
			}
			in, out := stayer.register(make([]byte, posted), 0), leaver.register(pattern(1, sent), 0)
			for i := range posted {
				stayer.postReceive(in.slot(i, 1).receive(uint64(i)))
			}
			for i := range sent {
				leaver.post(out.slot(i, 1).send(uint64(i)))
			}
			for i := range sent {
				leaver.expect(verbs.OpSend, uint64(i))
			}
			r.must("Close", leaver.Close())

			unread, err := stayer.ended()
			if !errors.Is(err, io.EOF) || len(unread) != sent {
				r.Fatalf("Poll: got %d completions and %v, want %d and io.EOF", len(unread), err, sent)
			}
			r.equal("what was sent before Close", in.data[:sent], out.data)
			r.must("Close", stayer.Close())
			if _, err := await(r, "Poll", startPoll(stayer, time.Time{})); !errors.Is(err, io.EOF) {
				r.Errorf("Poll after Close: got %v, want the first cause, io.EOF", err)
			}
		})
	}
}

// closeUnderLoad closes an end twice at once while it posts, registers and
// polls, and while its peer writes to it.
func closeUnderLoad(r *rig) {
	const size, writes = 32 << 10, 50
	for round := range 10 {
		dialler, acceptor := r.pair(defaultConfig())
		dialler.signal(acceptor)
		target, sink := acceptor.register(make([]byte, size), verbs.RemoteWrite), acceptor.register(make([]byte, size), 0)
		source := dialler.register(pattern(1, size), verbs.RemoteRead)
		for range writes {
			dialler.post(quiet(source.work(verbs.OpWrite, 0, target)))
		}
		busy := background(func() (int, error) {
			for range writes {
				m, err := register(acceptor, make([]byte, 64), 0)
				if err != nil {
					return 0, err
				}
				if err := errors.Join(acceptor.Deregister(m.Region), acceptor.Post([]verbs.Work{sink.work(verbs.OpRead, 0, source)})); err != nil {
					return 0, err
				}
			}
			return 0, nil
		})
		time.Sleep(time.Duration(round) * 200 * time.Microsecond)
		other := background(func() (int, error) { return 0, acceptor.Close() })
		r.must("Close", acceptor.Close())
		clear(target.data)
		clear(sink.data)

		_, err := await(r, "Close", other)
		r.must("Close", err)
		_, _ = await(r, "Post", busy)
		if _, err := acceptor.ended(); !errors.Is(err, net.ErrClosed) {
			r.Fatalf("Poll: got %v, want net.ErrClosed", err)
		}
		_, _ = dialler.ended()
		r.equal("a region after Close", target.data, make([]byte, size))
		r.equal("a Read's buffer after Close", sink.data, make([]byte, size))
	}
}
