package conformance

import (
	"bytes"
	"encoding/binary"
	"os"
	"runtime"
	"syscall"

	"rdmastor/verbs"
)

const (
	largestTransfer = 4<<20 + 3
	readWrite       = verbs.RemoteRead | verbs.RemoteWrite
)

func sendsFillReceivesInOrder(r *rig) {
	const count, slot = 100, 128
	dialler, acceptor := r.pair(defaultConfig())
	out, in := dialler.register(pattern(1, count*slot), 0), acceptor.register(make([]byte, count*slot), 0)
	// IDs are the caller's own: any bits, in any order.
	id := func(i int) uint64 { return ^uint64(i * 7919) }
	var work []verbs.Work
	for i := range count {
		acceptor.postReceive(in.slot(i, slot).receive(id(i)))
		work = append(work, out.part(i*slot, i).send(id(i)))
	}
	dialler.post(work...)
	clear(work) // Post does not keep the slice.
	for i := range count {
		dialler.expect(verbs.OpSend, id(i))
		c := acceptor.expect(verbs.OpReceive, id(i))
		r.equal("a message", in.part(i*slot, c.Len).data, out.part(i*slot, i).data)
		if c.Invalidated {
			r.Fatal("a plain Send invalidated a key")
		}
	}
}

// sizes moves each size by each operation, at an odd offset between guard bytes.
func sizes(r *rig) {
	const guard = 13
	dialler, acceptor := r.pair(defaultConfig())
	source := dialler.register(pattern(1, guard+largestTransfer), 0)
	for _, size := range []int{0, 1, 2, 3, 5, 1023, 1024, 4097, 65535, 65536, 1 << 20, largestTransfer} {
		out := source.part(guard, size)
		want := make([]byte, guard+size+guard)
		copy(want[guard:], out.data)
		inbox := acceptor.register(make([]byte, len(want)), 0)
		target := acceptor.register(make([]byte, len(want)), readWrite)
		sink := dialler.register(make([]byte, len(want)), 0)

		acceptor.postReceive(inbox.part(guard, size).receive(1))
		dialler.post(out.work(verbs.OpWrite, 2, target.part(guard, size)), out.send(3))
		dialler.expect(verbs.OpWrite, 2)
		dialler.expect(verbs.OpSend, 3)
		if c := acceptor.expect(verbs.OpReceive, 1); c.Len != size {
			r.Fatalf("a Send of %d bytes arrived as %d", size, c.Len)
		}
		r.equal("Send", inbox.data, want)
		r.equal("RDMA Write", target.data, want)

		dialler.post(sink.part(guard, size).work(verbs.OpRead, 4, target.part(guard, size)))
		dialler.expect(verbs.OpRead, 4)
		r.equal("RDMA Read", sink.data, want)

		r.must("Deregister", acceptor.Deregister(inbox.Region))
		r.must("Deregister", acceptor.Deregister(target.Region))
		r.must("Deregister", dialler.Deregister(sink.Region))
	}
}

// mixedWorkCompletesInOrder puts short work behind long Reads, quiet and not.
func mixedWorkCompletesInOrder(r *rig) {
	const rounds, size = 8, 128 << 10
	dialler, acceptor := r.pair(defaultConfig())
	source := acceptor.register(pattern(1, rounds*size), verbs.RemoteRead)
	target := acceptor.register(make([]byte, 8), verbs.RemoteWrite)
	inbox := acceptor.register(make([]byte, rounds*8), 0)
	sink, small := dialler.register(make([]byte, rounds*size), 0), dialler.register(pattern(2, 8), 0)
	var work []verbs.Work
	for i := range rounds {
		acceptor.postReceive(inbox.slot(i, 8).receive(0))
		read := sink.slot(i, size).work(verbs.OpRead, uint64(i), source.slot(i, size))
		read.Quiet = i%2 == 1
		work = append(work, read, small.work(verbs.OpWrite, uint64(i), target), small.send(uint64(i)))
	}
	dialler.post(work...)
	for i := range rounds {
		if i%2 == 0 {
			dialler.expect(verbs.OpRead, uint64(i))
		}
		dialler.expect(verbs.OpWrite, uint64(i))
		r.equal("a Read before completed work", sink.slot(i, size).data, source.slot(i, size).data)
		dialler.expect(verbs.OpSend, uint64(i))
	}
}

func writeLandsBeforeSend(r *rig) {
	const size = 256 << 10
	dialler, acceptor := r.pair(defaultConfig())
	dialler.signal(acceptor)
	out, target := acceptor.register(pattern(1, size), 0), dialler.register(make([]byte, size), verbs.RemoteWrite)
	acceptor.post(quiet(out.work(verbs.OpWrite, 1, target)))
	acceptor.signal(dialler)
	r.equal("the Write", target.data, out.data)
}

// quietWork posts many times the send queue with no completion asked for.
func quietWork(r *rig) {
	const count, slot = 200, 64
	for _, depth := range []int{1, 2, 5, 16} {
		config := defaultConfig()
		config.SendDepth = depth
		dialler, acceptor := r.pair(config)
		out, in := dialler.register(pattern(1, count*slot), 0), acceptor.register(make([]byte, count*slot), 0)
		for i := range count {
			acceptor.postReceive(in.slot(i, slot).receive(uint64(i)))
			dialler.post(quiet(out.slot(i, slot).send(uint64(i))))
		}
		for i := range count {
			acceptor.expect(verbs.OpReceive, uint64(i))
		}
		r.equal("quiet Sends", in.data, out.data)
		// This fails if any of them yielded a completion.
		dialler.signal(acceptor)
	}
}

func moreWorkThanSendDepth(r *rig) {
	const count, slot = 1000, 256
	config := defaultConfig()
	config.SendDepth = 4
	d, a := r.connect(r.context(), config, config)
	out, err := register(d, pattern(1, count*slot), 0)
	r.must("Register", err)
	target, err := register(a, make([]byte, count*slot), verbs.RemoteWrite)
	r.must("Register", err)
	// Nobody polls yet, so a Post that waited for the peer would hang.
	for i := range count {
		r.must("Post", d.Post([]verbs.Work{out.slot(i, slot).work(verbs.OpWrite, uint64(i), target.slot(i, slot))}))
	}
	dialler, acceptor := r.poll(d), r.poll(a)
	for i := range count {
		dialler.expect(verbs.OpWrite, uint64(i))
	}
	dialler.signal(acceptor)
	r.equal("the Writes", target.data, out.data)
}

func moreReadsThanAgreed(r *rig) {
	const count, slot = 100, 3000
	for _, reads := range []int{1, 3} {
		config := defaultConfig()
		config.OutboundReads, config.InboundReads = reads, reads
		dialler, acceptor := r.pair(config)
		dialler.signal(acceptor)
		for _, ends := range [][2]*end{{dialler, acceptor}, {acceptor, dialler}} {
			reader := ends[0]
			sink, source := reader.register(make([]byte, count*slot), 0), ends[1].register(pattern(1, count*slot), verbs.RemoteRead)
			var work []verbs.Work
			for i := range count {
				work = append(work, sink.slot(i, slot).work(verbs.OpRead, uint64(i), source.slot(i, slot)))
			}
			reader.post(work...)
			for i := range count {
				reader.expect(verbs.OpRead, uint64(i))
			}
			r.equal("the Reads", sink.data, source.data)
		}
	}
}

// bothWaysAtOnce deadlocks a provider that stops reading while it cannot write.
func bothWaysAtOnce(r *rig) {
	const count, size = 4, 1 << 20
	dialler, acceptor := r.pair(defaultConfig())
	dialler.signal(acceptor)
	ends := [2]*end{dialler, acceptor}
	var source, target, sink [2]memory
	for i, e := range ends {
		source[i] = e.register(pattern(byte(i), size), verbs.RemoteRead)
		target[i] = e.register(make([]byte, size), verbs.RemoteWrite)
		sink[i] = e.register(make([]byte, size), 0)
	}
	for i, e := range ends {
		for range count {
			e.post(quiet(source[i].work(verbs.OpWrite, 0, target[1-i])), sink[i].work(verbs.OpRead, 1, source[1-i]))
		}
	}
	for _, e := range ends {
		for range count {
			e.expect(verbs.OpRead, 1)
		}
	}
	dialler.signal(acceptor)
	acceptor.signal(dialler)
	for i := range ends {
		r.equal("the Writes", target[i].data, source[1-i].data)
		r.equal("the Reads", sink[i].data, source[1-i].data)
	}
}

func concurrentPosts(r *rig) {
	const posters, each, slot = 4, 60, 4
	dialler, acceptor := r.pair(defaultConfig())
	in := acceptor.register(make([]byte, posters*each*slot), 0)
	for i := range posters * each {
		acceptor.postReceive(in.slot(i, slot).receive(uint64(i)))
	}
	var posted []<-chan outcome[int]
	for poster := range posters {
		posted = append(posted, background(func() (int, error) {
			out, err := register(dialler, make([]byte, each*slot), 0)
			for i := 0; i < each && err == nil; i++ {
				binary.BigEndian.PutUint32(out.slot(i, slot).data, uint32(poster*each+i))
				err = dialler.Post([]verbs.Work{out.slot(i, slot).send(0)})
			}
			return 0, err
		}))
	}
	for _, done := range posted {
		_, err := await(r, "Post", done)
		r.must("Post", err)
	}
	var next [posters]int
	for i := range posters * each {
		dialler.expect(verbs.OpSend, 0)
		acceptor.expect(verbs.OpReceive, uint64(i))
		n := int(binary.BigEndian.Uint32(in.slot(i, slot).data))
		if n >= posters*each || n%each != next[n/each] {
			r.Fatalf("message %d arrived when the posters had reached %v", n, next)
		}
		next[n/each]++
	}
}

func inline(r *rig) {
	const count = 64 // more than the send queue holds
	dialler, acceptor := r.pair(defaultConfig())
	limit := dialler.Info().MaxInline
	size := min(limit, 1000)
	in := acceptor.register(make([]byte, 2*count*size+1), verbs.RemoteWrite)
	scratch := make([]byte, size)
	for i := range count {
		acceptor.postReceive(in.slot(2*i, size).receive(uint64(i)))
		copy(scratch, pattern(byte(i), size))
		dialler.post(
			verbs.Work{Op: verbs.OpWrite, Quiet: true, Inline: true, Data: scratch, RemoteKey: in.RemoteKey, RemoteAddr: in.slot(2*i+1, size).Addr},
			verbs.Work{Op: verbs.OpSend, Quiet: true, Inline: true, Data: scratch})
		clear(scratch)
	}
	for i := range count {
		c := acceptor.expect(verbs.OpReceive, uint64(i))
		r.equal("an inline Send", in.part(2*i*size, c.Len).data, pattern(byte(i), size))
		r.equal("an inline Write", in.slot(2*i+1, size).data, pattern(byte(i), size))
	}
	if dialler.Post([]verbs.Work{{Op: verbs.OpSend, Inline: true, Data: r.mapping(limit+1, syscall.PROT_READ)}}) == nil {
		r.Fatal("Post took more than MaxInline")
	}
	if _, err := dialler.ended(); err == nil {
		r.Fatal("a failed Post left the connection open")
	}
}

// mapping returns zeros outside the Go heap, which cost nothing until touched.
func (r *rig) mapping(size, protection int) []byte {
	b, err := syscall.Mmap(-1, 0, size, protection, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	r.must("mmap", err)
	r.Cleanup(func() { _ = syscall.Munmap(b) })
	return b
}

func kindsOfMemory(r *rig) {
	size := os.Getpagesize()
	writable, readOnly := r.mapping(size, syscall.PROT_READ|syscall.PROT_WRITE), r.mapping(size, syscall.PROT_READ)
	dialler, acceptor := r.pair(defaultConfig())
	sink := dialler.register(writable, 0)

	// Only the provider keeps this buffer from the collector.
	heap := memory{Region: acceptor.register(pattern(1, size), verbs.RemoteRead).Region}
	for range 3 {
		runtime.GC()
		for range 100 {
			runtime.KeepAlive(bytes.Repeat([]byte{0xEE}, size))
		}
	}
	dialler.post(sink.work(verbs.OpRead, 1, heap))
	dialler.expect(verbs.OpRead, 1)
	r.equal("the Go heap", sink.data, pattern(1, size))

	dialler.post(sink.work(verbs.OpRead, 2, acceptor.register(readOnly, verbs.RemoteRead)))
	dialler.expect(verbs.OpRead, 2)
	r.equal("a read-only mapping", sink.data, readOnly)
}
