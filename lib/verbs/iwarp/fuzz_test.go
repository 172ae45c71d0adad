package iwarp

import (
	"bytes"
	"slices"
	"testing"

	"rdmastor/verbs"
)

func FuzzStartupFrame(f *testing.F) {
	f.Add(mpaRequest("10 02 0008 0080 0001 80000000"))
	f.Add(mpaRequest("c0 01 0001 aa"))
	f.Fuzz(func(t *testing.T, in []byte) {
		request, err := readStartupFrame(bytes.NewReader(in), requestKey)
		if err != nil {
			return
		}
		reply, agreed := answer(request, verbs.Config{InboundReads: 1000, OutboundReads: 1000}, false)
		if agreed.ird > maxReads || agreed.ord > maxReads || request.enhanced && agreed.ord > request.ird {
			t.Errorf("%+v led to %+v", request, agreed)
		}
		_, err = readStartupFrame(bytes.NewReader(reply.marshal(replyKey)), replyKey)
		must(t, err)
	})
}

// The fuzzed connection has fixed keys and addresses, so that inputs can name them.
const (
	fuzzReadable = 1<<slotBits | iota
	fuzzWritable
	fuzzAddr = 0x1000
)

// parseInSteps feeds stream to a connection with no socket. Its memory is 16
// bytes each of guard, readable, writable, receive buffer, Read sink and guard.
func parseInSteps(t *testing.T, stream []byte, crc bool, step int) (mem []byte, received int, failure string) {
	mem = make([]byte, 96)
	c := &conn{terms: terms{crc: crc, ird: 2}}
	c.peerGone = true // so nothing is sent
	for i, access := range []verbs.Access{verbs.RemoteRead, verbs.RemoteWrite | verbs.RemoteInvalidate} {
		_, err := c.regions.add(mem[16*(i+1):][:16], access)
		must(t, err)
		c.regions.slots[i].addr = fuzzAddr
	}
	c.receives.push().buf = mem[48:64]
	*c.reads.push() = readSink{stag: 9, addr: fuzzAddr, buf: mem[64:80]}
	var buffered []byte
	for piece := range slices.Chunk(stream, step) {
		buffered = append(buffered, piece...)
		used, err := c.consume(buffered)
		if err != nil {
			return mem, c.received, err.Error()
		}
		buffered = buffered[used:]
	}
	return mem, c.received, ""
}

func FuzzFrames(f *testing.F) {
	seed := slices.Concat(
		rawWrite(fuzzWritable, fuzzAddr+1, noise(15)),
		rawRead(1, fuzzReadable, fuzzAddr, 16),
		tagged("c142", 9, fuzzAddr, noise(16)),
		untagged("4144", fuzzWritable, 0, 1, 0, noise(5)),
		untagged("4147", 0, 2, 1, 0, unhex("1205 0000")))
	f.Add(seed, false, uint8(0))
	f.Add(seed, true, uint8(6))
	f.Fuzz(func(t *testing.T, stream []byte, crc bool, step uint8) {
		mem, received, failure := parseInSteps(t, stream, crc, len(stream)+1)
		if !bytes.Equal(slices.Concat(mem[:32], mem[80:]), make([]byte, 48)) {
			t.Errorf("the peer wrote where it may not: %x", mem)
		}
		mem2, received2, failure2 := parseInSteps(t, stream, crc, int(step)+1)
		if !bytes.Equal(mem, mem2) || received != received2 || failure != failure2 {
			t.Errorf("whole: %x, %d, %q\nin pieces: %x, %d, %q", mem, received, failure, mem2, received2, failure2)
		}
	})
}
