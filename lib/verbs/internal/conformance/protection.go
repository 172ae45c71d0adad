package conformance

import (
	"errors"
	"math"
	"net"

	"rdmastor/verbs"
)

const (
	regionSize = 4096
	probeSize  = 64
)

// refused posts an RDMA operation that owner must refuse. Both ends must
// fail, and the probe's buffer must learn nothing.
func (r *rig) refused(prober, owner *end, op verbs.Op, remote memory) {
	r.Helper()
	probe := prober.register(pattern(9, probeSize), 0)
	owner.postReceive(owner.register(make([]byte, probeSize), 0).receive(0))
	// Post may itself notice the end; Poll must in any case.
	_ = prober.Post([]verbs.Work{probe.work(op, 1, remote), probe.send(2)})

	unread, err := prober.ended()
	if op == verbs.OpRead && len(unread) > 0 {
		r.Errorf("completions after a forbidden Read: %v", unread)
	}
	r.Logf("the prober's error: %v", err)
	unread, err = owner.ended()
	if op == verbs.OpWrite && len(unread) > 0 {
		r.Errorf("a Send was delivered after a forbidden Write: %v", unread)
	}
	if errors.Is(err, net.ErrClosed) {
		r.Errorf("the owner, which nobody closed, reports %v", err)
	}
	r.Logf("the owner's error: %v", err)
	r.equal("the probe's buffer", probe.data, pattern(9, probeSize))
}

func forbiddenAccess(r *rig) {
	moved := func(m memory, addr uint64) memory {
		m.Addr = addr
		return m
	}
	// Each case registers buf, and returns what the prober aims at.
	for _, tc := range []struct {
		name string
		aim  func(r *rig, owner *end, buf []byte, needed verbs.Access) memory
	}{
		{"LocalOnly", func(_ *rig, owner *end, buf []byte, _ verbs.Access) memory {
			return owner.register(buf, 0)
		}},
		{"LocalKey", func(_ *rig, owner *end, buf []byte, _ verbs.Access) memory {
			m := owner.register(buf, 0)
			m.RemoteKey = m.LocalKey
			return m
		}},
		{"OtherRight", func(_ *rig, owner *end, buf []byte, needed verbs.Access) memory {
			return owner.register(buf, readWrite&^needed)
		}},
		{"BeforeStart", func(_ *rig, owner *end, buf []byte, _ verbs.Access) memory {
			m := owner.register(buf, readWrite)
			return moved(m, m.Addr-1)
		}},
		{"PastEnd", func(_ *rig, owner *end, buf []byte, _ verbs.Access) memory {
			m := owner.register(buf, readWrite)
			return moved(m, m.Addr+regionSize-probeSize+1)
		}},
		{"FarAway", func(_ *rig, owner *end, buf []byte, _ verbs.Access) memory {
			m := owner.register(buf, readWrite)
			return moved(m, m.Addr+math.MaxUint32+1)
		}},
		{"Deregistered", func(r *rig, owner *end, buf []byte, _ verbs.Access) memory {
			m := owner.register(buf, readWrite)
			r.must("Deregister", owner.Deregister(m.Region))
			return m
		}},
		{"OtherConnection", func(r *rig, _ *end, buf []byte, _ verbs.Access) memory {
			_, other := r.pair(defaultConfig())
			return other.register(buf, readWrite)
		}},
	} {
		for _, probe := range []struct {
			name   string
			op     verbs.Op
			needed verbs.Access
		}{{"Write", verbs.OpWrite, verbs.RemoteWrite}, {"Read", verbs.OpRead, verbs.RemoteRead}} {
			r.sub(tc.name+probe.name, func(r *rig) {
				prober, owner := r.pair(defaultConfig())
				prober.signal(owner)
				guarded := pattern(1, 3*regionSize)
				r.refused(prober, owner, probe.op, tc.aim(r, owner, guarded[regionSize:2*regionSize], probe.needed))
				r.equal("the owner's memory", guarded, pattern(1, 3*regionSize))
			})
		}
	}
}

func receiveTooSmall(r *rig) {
	dialler, acceptor := r.pair(defaultConfig())
	in := acceptor.register(make([]byte, 2*probeSize), 0)
	acceptor.postReceive(in.part(0, probeSize).receive(1))
	dialler.post(dialler.register(pattern(1, probeSize+1), 0).send(2))
	unread, err := acceptor.ended()
	if len(unread) > 0 {
		r.Errorf("a Send that did not fit was delivered: %v", unread)
	}
	r.Logf("the receiver's error: %v", err)
	r.equal("the bytes after the receive", in.data[probeSize:], make([]byte, probeSize))
}

func noReadsAgreed(r *rig) {
	config := defaultConfig()
	config.OutboundReads, config.InboundReads = 0, 0
	dialler, acceptor := r.pair(config)
	if got := dialler.Info().OutboundReads; got != 0 {
		r.Fatalf("%d Reads agreed where none was wanted", got)
	}
	dialler.signal(acceptor)
	source, sink := acceptor.register(pattern(1, 8), verbs.RemoteRead), dialler.register(make([]byte, 8), 0)
	if dialler.Post([]verbs.Work{sink.work(verbs.OpRead, 1, source)}) == nil {
		r.Fatal("Post took a Read that can never start")
	}
	if unread, _ := dialler.ended(); len(unread) > 0 {
		r.Errorf("completions after a refused Read: %v", unread)
	}
}

func sendWithInvalidate(r *rig) {
	dialler, acceptor := r.pair(defaultConfig())
	target, err := register(acceptor, make([]byte, probeSize), verbs.RemoteWrite|verbs.RemoteInvalidate)
	if errors.Is(err, errors.ErrUnsupported) {
		r.Logf("not offered: %v", err)
		dialler.signal(acceptor)
		return
	}
	r.must("Register", err)
	acceptor.postReceive(acceptor.register(make([]byte, probeSize), 0).receive(1))
	out := dialler.register(pattern(1, probeSize), 0)
	dialler.post(quiet(out.work(verbs.OpWrite, 0, target)), out.work(verbs.OpSendInvalidate, 2, target))
	dialler.expect(verbs.OpSendInvalidate, 2)
	if c := acceptor.expect(verbs.OpReceive, 1); !c.Invalidated || c.InvalidatedKey != target.RemoteKey || c.Len != probeSize {
		r.Fatalf("got %+v, want %d bytes that invalidate key %#x", c, probeSize, target.RemoteKey)
	}
	r.refused(dialler, acceptor, verbs.OpWrite, target)
	r.equal("the invalidated region", target.data, out.data)
}
