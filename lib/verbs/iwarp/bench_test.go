package iwarp

import (
	"encoding/binary"
	"fmt"
	"testing"
	"time"

	"rdmastor/verbs"
)

const (
	benchDepth = 32
	// commandLen is that of an iSER header and an iSCSI header.
	commandLen = 76
)

// A benchEnd exchanges commands whose first bytes name a region.
type benchEnd struct {
	end
	inbox       memory
	completions []verbs.Completion
	work        []verbs.Work
	receive     [1]verbs.Receive
}

func (e *benchEnd) slot(i uint64) []byte { return e.inbox.buf[i*commandLen:][:commandLen] }

func (e *benchEnd) repost(i uint64) error {
	e.receive[0] = verbs.Receive{ID: i, Data: e.slot(i), LocalKey: e.inbox.LocalKey}
	return e.PostReceive(e.receive[:])
}

func newBenchEnd(b *testing.B, c verbs.Conn) *benchEnd {
	e := &benchEnd{end: newEnd(b, c), completions: make([]verbs.Completion, 2*benchDepth)}
	e.inbox = e.register(make([]byte, benchDepth*commandLen), 0)
	for i := range uint64(benchDepth) {
		must(b, e.repost(i))
	}
	return e
}

// serve answers each command with an RDMA Write of data and a Send.
func (e *benchEnd) serve(data []byte) {
	status := make([]byte, commandLen)
	for {
		n, err := e.Poll(e.completions, time.Time{})
		e.work = e.work[:0]
		for _, c := range e.completions[:n] {
			command := e.slot(c.ID)
			e.work = append(e.work, verbs.Work{
				Op: verbs.OpWrite, Quiet: true, Inline: true, Data: data,
				RemoteKey: binary.BigEndian.Uint32(command), RemoteAddr: binary.BigEndian.Uint64(command[4:]),
			}, verbs.Work{Op: verbs.OpSend, Quiet: true, Inline: true, Data: status})
			err = e.repost(c.ID)
		}
		if err != nil || e.Post(e.work) != nil {
			return
		}
	}
}

// BenchmarkDiskRead has the traffic of iSER reads, with a registration for each.
func BenchmarkDiskRead(b *testing.B) {
	for _, crc := range []bool{false, true} {
		for _, size := range []int{4 << 10, 256 << 10} {
			b.Run(fmt.Sprintf("crc=%v/%dKiB", crc, size>>10), func(b *testing.B) { benchmarkDiskRead(b, Provider{CRC: crc}, size) })
		}
	}
}

func benchmarkDiskRead(b *testing.B, provider Provider, size int) {
	config := verbs.Config{ReceiveDepth: benchDepth}
	l, err := provider.Listen(loopback)
	must(b, err)
	defer l.Close()
	acceptor := make(chan verbs.Conn, 1)
	go func() {
		if request, err := l.Next(); err == nil {
			c, _ := request.Accept(b.Context(), config)
			acceptor <- c
		}
	}()
	c, err := provider.Dial(b.Context(), l.Addr(), config)
	must(b, err)
	e := newBenchEnd(b, c)
	go newBenchEnd(b, <-acceptor).serve(noise(size))

	buffers, commands := make([]byte, benchDepth*size), make([]byte, benchDepth*commandLen)
	var regions [benchDepth]verbs.Region
	b.SetBytes(int64(size))
	b.ReportAllocs()
	b.ResetTimer()
	for issued, done := 0, 0; done < b.N; {
		e.work = e.work[:0]
		for ; issued < min(b.N, done+benchDepth); issued++ {
			i := issued % benchDepth
			if regions[i], err = e.Register(buffers[i*size:][:size], verbs.RemoteWrite); err != nil {
				b.Fatal(err)
			}
			command := commands[i*commandLen:][:commandLen]
			binary.BigEndian.PutUint32(command, regions[i].RemoteKey)
			binary.BigEndian.PutUint64(command[4:], regions[i].Addr)
			e.work = append(e.work, verbs.Work{Op: verbs.OpSend, Quiet: true, Inline: true, Data: command})
		}
		must(b, e.Post(e.work))
		n, err := e.Poll(e.completions, time.Time{})
		must(b, err)
		for _, c := range e.completions[:n] {
			if e.Deregister(regions[done%benchDepth]) != nil || e.repost(c.ID) != nil {
				b.Fatal("cannot reuse a buffer")
			}
			done++
		}
	}
}
