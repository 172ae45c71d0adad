package umad

// The RMPP header of an SA datagram (InfiniBand Architecture, volume 1, 13.6.2).
const (
	saHeaderLength = 56

	rmppFlags   = 26
	rmppSegment = 28
	rmppActive  = 1
	rmppFirst   = 2
	rmppLast    = 4

	maxPartialTables = 64
)

// A joiner reassembles SA tables on ibsim, which has no RMPP: a preloaded
// library makes the subnet manager send numbered segments, unacknowledged.
type joiner struct {
	partial map[uint64]*partialTable // by TID
}

type partialTable struct {
	packet []byte
	next   uint32
}

// add returns a whole packet, or nil if there is none yet. A table with a gap
// is dropped, so that its request times out and no port is silently missed.
func (j *joiner) add(packet []byte) []byte {
	if len(packet) < saHeaderLength || packet[1] != classSA || packet[rmppFlags]&rmppActive == 0 {
		return packet
	}
	tid, flags, segment := be.Uint64(packet[8:]), packet[rmppFlags], be.Uint32(packet[rmppSegment:])
	table := j.partial[tid]
	delete(j.partial, tid)
	switch {
	case segment == 0: // short enough to be sent as it was
		return packet
	case segment == 1 && flags&rmppFirst != 0:
		table = &partialTable{packet: packet}
	case table == nil || segment != table.next || len(table.packet) > maxTable:
		return nil
	default:
		table.packet = append(table.packet, packet[saHeaderLength:]...)
	}
	if flags&rmppLast != 0 {
		return table.packet
	}
	if j.partial == nil || len(j.partial) >= maxPartialTables {
		j.partial = map[uint64]*partialTable{}
	}
	table.next = segment + 1
	j.partial[tid] = table
	return nil
}
