package conformance

import (
	"context"
	"errors"
	"net"
	"syscall"
	"time"

	"rdmastor/verbs"
)

// padded compares private data, to which a fabric may add zeros.
func (r *rig) padded(what string, got, want []byte) {
	r.Helper()
	full := make([]byte, max(len(got), len(want)))
	copy(full, want)
	r.equal(what, got, full)
}

func privateData(r *rig) {
	for _, size := range []struct{ dial, accept int }{{0, 0}, {1, 3}, {verbs.MaxDialData, verbs.MaxAcceptData}} {
		dial, accept := defaultConfig(), defaultConfig()
		dial.PrivateData, accept.PrivateData = pattern(1, size.dial), pattern(2, size.accept)
		dialled := r.startDial(r.context(), dial)
		request := r.nextRequest()
		r.padded("the request's private data", request.Peer().PrivateData, dial.PrivateData)
		acceptor, err := request.Accept(r.context(), accept)
		r.must("Accept", err)
		r.own(acceptor)
		dialler, err := await(r, "Dial", dialled)
		r.must("Dial", err)
		r.own(dialler)
		r.padded("the acceptor's Info", acceptor.Info().PrivateData, dial.PrivateData)
		r.padded("the dialler's Info", dialler.Info().PrivateData, accept.PrivateData)
	}
}

func info(r *rig) {
	dial, accept := defaultConfig(), defaultConfig()
	dial.OutboundReads, dial.InboundReads = 2, 4
	accept.OutboundReads, accept.InboundReads = 8, 8
	dialler, acceptor := r.connect(r.context(), dial, accept)
	d, a := dialler.Info(), acceptor.Info()

	if addr := r.listener.Addr(); addr.IP.Port() == 0 || d.Remote != addr || a.Local != addr {
		r.Errorf("the listener is at %v, the dialler reached %v and the acceptor is at %v", addr, d.Remote, a.Local)
	}
	if d.Local != a.Remote || d.Local.IP.Port() == 0 {
		r.Errorf("the dialler is at %v, and the acceptor sees it at %v", d.Local, a.Remote)
	}
	if d.OutboundReads != 2 || a.OutboundReads != 4 {
		r.Errorf("agreed Reads: dialler %d, acceptor %d; want 2 and 4", d.OutboundReads, a.OutboundReads)
	}
	for _, i := range []verbs.Info{d, a} {
		if i.Provider != r.provider.Name() || i.MaxMessage < largestTransfer {
			r.Errorf("got provider %q with messages of %d bytes", i.Provider, i.MaxMessage)
		}
	}
}

func reject(r *rig) {
	for _, size := range []int{0, 5, verbs.MaxRejectData} {
		dialled := r.startDial(r.context(), defaultConfig())
		r.must("Reject", r.nextRequest().Reject(pattern(3, size)))
		_, err := await(r, "Dial", dialled)
		rejected, ok := errors.AsType[*verbs.RejectedError](err)
		if !ok {
			r.Fatalf("Dial rejected with %d bytes: got %v, want a RejectedError", size, err)
		}
		r.padded("the rejection's private data", rejected.PrivateData, pattern(3, size))
	}
	dialler, acceptor := r.pair(defaultConfig())
	dialler.signal(acceptor)
}

func nobodyListens(r *rig) {
	r.must("Close", r.listener.Close())
	_, err := await(r, "Dial", r.startDial(r.context(), defaultConfig()))
	if !errors.Is(err, syscall.ECONNREFUSED) {
		r.Fatalf("Dial: got %v, want ECONNREFUSED", err)
	}
}

func addressInUse(r *rig) {
	second, err := r.provider.Listen(r.listener.Addr())
	if err == nil {
		_ = second.Close()
	}
	if !errors.Is(err, syscall.EADDRINUSE) {
		r.Fatalf("a second Listen: got %v, want EADDRINUSE", err)
	}
}

func dialCancelled(r *rig) {
	ctx, cancel := context.WithCancel(r.context())
	defer cancel()
	dialled := r.startDial(ctx, defaultConfig())
	request := r.nextRequest()
	cancel()
	_, err := await(r, "Dial", dialled)
	if !errors.Is(err, context.Canceled) {
		r.Errorf("Dial: got %v, want context.Canceled", err)
	}
	// The caller has gone, so the answer may or may not fail.
	_ = request.Reject(nil)
}

func contextBoundsSetUpOnly(r *rig) {
	ctx, cancel := context.WithCancel(r.context())
	d, a := r.connect(ctx, defaultConfig(), defaultConfig())
	cancel()
	time.Sleep(settle)
	dialler, acceptor := r.poll(d), r.poll(a)
	dialler.signal(acceptor)
	acceptor.signal(dialler)
}

func prepareFails(r *rig) {
	errPrepare := errors.New("no buffers")
	failing := defaultConfig()
	failing.Prepare = func(verbs.Conn) error { return errPrepare }

	r.sub("Accept", func(r *rig) {
		dialled := r.startDial(r.context(), defaultConfig())
		if _, err := r.nextRequest().Accept(r.context(), failing); !errors.Is(err, errPrepare) {
			r.Errorf("Accept: got %v, want Prepare's error", err)
		}
		if _, err := await(r, "Dial", dialled); err == nil || errors.Is(err, context.DeadlineExceeded) {
			r.Errorf("Dial: got %v, want a prompt failure", err)
		}
	})
	r.sub("Dial", func(r *rig) {
		if _, err := await(r, "Dial", r.startDial(r.context(), failing)); !errors.Is(err, errPrepare) {
			r.Errorf("Dial: got %v, want Prepare's error", err)
		}
	})
}

func listenerClose(r *rig) {
	r.sub("KeepsConnectionsAndRefusesRequests", func(r *rig) {
		dialler, acceptor := r.pair(defaultConfig())
		undelivered := r.startDial(r.context(), defaultConfig())
		time.Sleep(settle)
		r.must("Close", r.listener.Close())
		if _, err := await(r, "Dial", undelivered); err == nil || errors.Is(err, context.DeadlineExceeded) {
			r.Errorf("an undelivered Dial: got %v, want a prompt failure", err)
		}
		if _, err := await(r, "Next", background(r.listener.Next)); !errors.Is(err, net.ErrClosed) {
			r.Errorf("Next after Close: got %v, want net.ErrClosed", err)
		}
		dialler.signal(acceptor)
	})
	r.sub("UnblocksNext", func(r *rig) {
		r = newRig(r.T, r.provider, r.listen)
		next := background(r.listener.Next)
		time.Sleep(settle)
		r.must("Close", r.listener.Close())
		if _, err := await(r, "Next", next); !errors.Is(err, net.ErrClosed) {
			r.Errorf("Next: got %v, want net.ErrClosed", err)
		}
	})
}

func acceptorFirst(r *rig) {
	greeting, inbox := pattern(4, 100), make([]byte, 100)
	dial := defaultConfig()
	dial.AcceptorFirst = true
	dial.Prepare = func(conn verbs.Conn) error {
		m, err := register(conn, inbox, 0)
		if err != nil {
			return err
		}
		return conn.PostReceive([]verbs.Receive{m.receive(1)})
	}
	dialled := r.startDial(r.context(), dial)
	a, err := r.nextRequest().Accept(r.context(), defaultConfig())
	r.must("Accept", err)
	r.own(a)
	acceptor := r.poll(a)
	acceptor.post(acceptor.register(greeting, 0).send(2))

	d, err := await(r, "Dial", dialled)
	r.must("Dial", err)
	r.own(d)
	c := r.poll(d).expect(verbs.OpReceive, 1)
	r.equal("the greeting", inbox[:c.Len], greeting)
	acceptor.expect(verbs.OpSend, 2)
}
