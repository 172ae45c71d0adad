package iscsitarget

import (
	"bytes"
	"errors"
	"fmt"
	"sync"

	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/internal/server/rdmalink"
	"rdmastor/internal/server/scsi"
	"rdmastor/pdu/iscsi"
)

// An addressConvention says which byte of a write's buffer an iSER initiator
// advertises when it has sent part of the write as unsolicited data.
//
// Nothing in a login is reliable evidence of it, so each connection measures it.
// No such write reaches a store until two independent tests agree:
//
//  1. The advertised address selects one convention. The first burst has an odd length,
//     so only one convention puts the start of the buffer on a multiple of bufferAlignment.
//     If alignment does not decide, the bytes at the address must differ from the
//     unsolicited data, which excludes addressOfBuffer.
//  2. An RDMA Read at the start of the buffer, by that convention, returns the unsolicited data.
//
// Uniform data, such as zeros, can pass the second test under either convention. Such a write
// never sets the connection's convention, and must also pass [iserLink.acceptsUniformWrite].
// If a test fails, the connection ends and the initiator's later logins get no unsolicited
// data, without which the conventions are the same.
type addressConvention uint8

const (
	conventionUnknown addressConvention = iota
	// addressOfBuffer is the default of RFC 7145 6.9.
	addressOfBuffer
	// addressOfSolicitedData is what Linux and libiscsi use.
	addressOfSolicitedData
)

const (
	bufferAlignment = 4
	// uniformBufferAlignment is that of malloc, from which libiscsi takes its buffers.
	uniformBufferAlignment = 16
)

var errUnknownConvention = errors.New("the meaning of a write's iSER address could not be verified, so the write was not stored; " +
	"this initiator's next login gets ImmediateData=No and InitialR2T=Yes")

// chooseFirstBurstLength returns the greatest odd length that an initiator with these
// offers can send as unsolicited data, so that FirstBurstLength is the limit that applies.
func chooseFirstBurstLength(preferred *negotiate.Params, offers []iscsi.Pair) uint32 {
	const minFirstBurstLength = 512
	offered := negotiate.Defaults()
	for _, offer := range offers {
		_ = offered.Set(offer.Key, offer.Value) // The negotiation reports invalid offers.
	}
	length := min(preferred.FirstBurstLength, preferred.MaxBurstLength, offered.FirstBurstLength, offered.MaxBurstLength)
	if preferred.InitialR2T || offered.InitialR2T {
		length = min(length, preferred.TargetRecvDataSegmentLength, offered.TargetRecvDataSegmentLength)
	}
	if length%2 == 0 && length > minFirstBurstLength {
		length--
	}
	return length
}

// getBufferStart returns the address of the first byte of a write.
func (c addressConvention) getBufferStart(advertised, unsolicitedLength uint64) uint64 {
	if c == addressOfSolicitedData {
		return advertised - unsolicitedLength
	}
	return advertised
}

// inferConvention returns the only convention that aligns the buffer, if there is one.
func inferConvention(advertised, unsolicitedLength uint64) addressConvention {
	for _, convention := range []addressConvention{addressOfBuffer, addressOfSolicitedData} {
		if unsolicitedLength%2 == 1 && convention.getBufferStart(advertised, unsolicitedLength)%bufferAlignment == 0 {
			return convention
		}
	}
	return conventionUnknown
}

// An addressProbe is an RDMA Read whose result is compared with a write's unsolicited data.
type addressProbe struct {
	// candidate is the convention to confirm. With conventionUnknown, the Read is to exclude addressOfBuffer.
	candidate addressConvention
	abandoned bool
}

// Fetch reads the solicited part of a write, after a probe if that is needed.
func (l *iserLink) Fetch(t *scsi.Task) {
	control, unsolicitedLength := &l.controls[t.Slot()], uint64(t.Arrived())
	switch {
	case !control.WriteValid:
		l.Fail(errors.New("a command writes more than it sent but advertises no buffer for the rest"))
	case unsolicitedLength > 0 && l.convention == conventionUnknown:
		l.startProbe(t, inferConvention(control.WriteAddr, unsolicitedLength))
	default:
		l.pullSolicitedData(t, l.convention)
	}
}

func (l *iserLink) pullSolicitedData(t *scsi.Task, convention addressConvention) {
	control, unsolicitedLength := &l.controls[t.Slot()], uint64(t.Arrived())
	address := convention.getBufferStart(control.WriteAddr, unsolicitedLength) + unsolicitedLength
	l.Pull(t, t.Room(), t.Key(), rdmalink.Remote{Key: control.WriteSTag, Addr: address})
}

// isUniform reports whether data, which is not empty, is one repeated byte.
func isUniform(data []byte) bool { return bytes.Equal(data[1:], data[:len(data)-1]) }

// acceptsUniformWrite reports whether the login and t's address are those of Linux or libiscsi.
func (l *iserLink) acceptsUniformWrite(t *scsi.Task, candidate addressConvention) bool {
	params := &l.conn.params
	claimsRFCConvention := l.helloReceived || params.TaggedBufferDeclared && !params.TaggedBufferForSolicitedDataOnly
	bufferStart := candidate.getBufferStart(l.controls[t.Slot()].WriteAddr, uint64(t.Arrived()))
	return candidate == addressOfSolicitedData && bufferStart%uniformBufferAlignment == 0 && !claimsRFCConvention
}

func (l *iserLink) startProbe(t *scsi.Task, candidate addressConvention) {
	control, length := &l.controls[t.Slot()], t.Arrived()
	from := rdmalink.Remote{Key: control.WriteSTag, Addr: candidate.getBufferStart(control.WriteAddr, uint64(length))}
	if candidate == conventionUnknown {
		length = min(length, len(t.Room())) // within the buffer by either convention
	}
	if err := l.PullOwn(t, length, from); err != nil {
		l.Fail(fmt.Errorf("allocating %d bytes to verify a write's iSER address: %w", length, errors.Unwrap(err)))
		return
	}
	l.probes[t] = addressProbe{candidate: candidate}
}

func (l *iserLink) Pulled(t *scsi.Task, probedData []byte) {
	l.conn.Watch.Heard = true
	if probedData == nil {
		l.conn.Queue.Received(t)
		return
	}
	probe, matches := l.probes[t], bytes.HasPrefix(t.Data(), probedData)
	delete(l.probes, t)
	switch {
	case probe.abandoned:
		l.conn.Queue.Received(t)
	case l.convention != conventionUnknown: // another write's probe has finished first
		l.Fetch(t)
	case probe.candidate == conventionUnknown && !matches:
		l.startProbe(t, addressOfSolicitedData)
	case probe.candidate != conventionUnknown && matches && !isUniform(probedData):
		l.convention = probe.candidate
		l.Fetch(t)
	case matches && l.acceptsUniformWrite(t, probe.candidate):
		l.pullSolicitedData(t, probe.candidate)
	default:
		l.conn.server.unverifiedInitiators.add(l.conn.Initiator)
		l.Fail(errUnknownConvention)
	}
}

// Abandon keeps a running probe from starting another Read for t.
func (l *iserLink) Abandon(t *scsi.Task) bool {
	recalled := l.Link.Abandon(t)
	if _, probing := l.probes[t]; probing && recalled {
		delete(l.probes, t)
	} else if probing {
		l.probes[t] = addressProbe{abandoned: true}
	}
	return recalled
}

func (l *iserLink) hasActiveProbe() bool {
	for _, probe := range l.probes {
		if !probe.abandoned {
			return true
		}
	}
	return false
}

// Close counts an active probe as failed if the initiator has ended the connection
// unasked, as it does after a Read outside its registered memory.
func (l *iserLink) Close() error {
	if l.convention == conventionUnknown && l.hasActiveProbe() && l.HasTransportFailed() && !l.conn.IsEnding() {
		l.conn.server.unverifiedInitiators.add(l.conn.Initiator)
		l.conn.Report("request", errUnknownConvention)
	}
	return l.Link.Close()
}

// maxUnverifiedInitiators bounds an initiatorSet. An evicted initiator is measured again.
const maxUnverifiedInitiators = 4096

// An initiatorSet holds initiator names. It is safe for concurrent use.
type initiatorSet struct {
	mutex sync.Mutex
	names map[string]bool
}

func (s *initiatorSet) add(name string) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.names == nil || len(s.names) >= maxUnverifiedInitiators {
		s.names = map[string]bool{}
	}
	s.names[name] = true
}

func (s *initiatorSet) contains(name string) bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return s.names[name]
}
