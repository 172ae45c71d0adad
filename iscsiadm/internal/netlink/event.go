package netlink

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"

	"rdmastor/pdu/iscsi"
)

// A Kind says what an event reports.
type Kind uint32

// The kinds of event.
const (
	// Overflow means that events were lost. It names no session.
	Overflow         Kind = 0
	Statistics       Kind = getStats
	ReceivedPDU      Kind = 101
	ConnectionFailed Kind = 102
	Destroyed        Kind = 104
	Unbound          Kind = 105

	interfaceError = 103
)

// An Event is news of a session.
type Event struct {
	Kind Kind
	SID  int
	// Header and Data belong to ReceivedPDU.
	Header iscsi.Header
	Data   []byte
	// Failure belongs to ConnectionFailed.
	Failure Failure
	// Counters belong to Statistics.
	Counters []Counter
}

// A Counter is one of a connection's statistics, named as in the kernel.
type Counter struct {
	Name  string
	Value uint64
	// Custom marks those that the transport adds.
	Custom bool
}

// A Failure is why the kernel gave up a connection (enum iscsi_err).
type Failure uint32

// HostRemoved is the one failure from which a session cannot recover.
const HostRemoved Failure = 1018

func (f Failure) Error() string {
	text := "the target broke the protocol"
	switch f {
	case 1011, 1013:
		text = "the connection failed"
	case 1014:
		text = "a header digest was wrong"
	case 1015:
		text = "a data digest was wrong"
	case HostRemoved:
		text = "the SCSI host is being removed"
	case 1019:
		text = "sending failed"
	case 1020:
		text = "the target closed the connection"
	case 1021:
		text = "SCSI error handling reset the session"
	case 1022:
		text = "the target did not answer a ping"
	}
	return fmt.Sprintf("%s (kernel error %d)", text, uint32(f))
}

// parseEvent copies what it keeps. It declines kinds that no software transport needs.
func parseEvent(message []byte) (Event, bool) {
	if len(message) < unix.NLMSG_HDRLEN+eventSize {
		return Event{}, false
	}
	body := message[unix.NLMSG_HDRLEN:]
	word := func(offset int) uint32 { return binary.NativeEndian.Uint32(body[offset:]) }
	result, payload := resultOffset(), body[eventSize:]
	event := Event{Kind: Kind(word(0)), SID: int(word(result))}
	switch event.Kind {
	case Unbound:
	case Destroyed:
		event.SID = int(word(result + 4))
	case ConnectionFailed:
		event.Failure = Failure(word(result + 8))
	case ReceivedPDU:
		if len(payload) < iscsi.HeaderLength {
			return Event{}, false
		}
		event.Header = iscsi.Header(payload)
		data := payload[iscsi.HeaderLength:]
		event.Data = bytes.Clone(data[:min(len(data), event.Header.DataLength())])
	case Statistics:
		event.SID, event.Counters = int(word(requestOffset)), parseCounters(payload)
	default:
		return Event{}, false
	}
	return event, true
}

// Sizes in struct iscsi_stats: of the standard counters, and of a custom one's name and whole.
const fixedSize, nameSize, customSize = 96, 64, 72

// AppendCounters appends the struct iscsi_stats that the counters of an event were read from.
func AppendCounters(b []byte, counters []Counter) []byte {
	order := binary.NativeEndian
	var custom []byte
	for i, counter := range counters {
		switch {
		case counter.Custom:
			var name [nameSize]byte
			copy(name[:nameSize-1], counter.Name)
			custom = order.AppendUint64(append(custom, name[:]...), counter.Value)
		case i < 2: // the octets
			b = order.AppendUint64(b, counter.Value)
		default:
			b = order.AppendUint32(b, uint32(counter.Value))
		}
	}
	return append(order.AppendUint32(b, uint32(len(custom)/customSize)), custom...)
}

// parseCounters reads struct iscsi_stats.
func parseCounters(b []byte) []Counter {
	if len(b) < fixedSize {
		return nil
	}
	order := binary.NativeEndian
	counters := []Counter{{Name: "txdata_octets", Value: order.Uint64(b)}, {Name: "rxdata_octets", Value: order.Uint64(b[8:])}}
	for i, name := range []string{
		"noptx_pdus", "scsicmd_pdus", "tmfcmd_pdus", "login_pdus", "text_pdus", "dataout_pdus", "logout_pdus", "snack_pdus",
		"noprx_pdus", "scsirsp_pdus", "tmfrsp_pdus", "textrsp_pdus", "datain_pdus", "logoutrsp_pdus", "r2t_pdus",
		"async_pdus", "rjt_pdus", "digest_err", "timeout_err",
	} {
		counters = append(counters, Counter{Name: name, Value: uint64(order.Uint32(b[16+4*i:]))})
	}
	custom := b[fixedSize:]
	for left := order.Uint32(b[fixedSize-4:]); left > 0 && len(custom) >= customSize; left-- {
		counters = append(counters, Counter{unix.ByteSliceToString(custom[:nameSize]), order.Uint64(custom[nameSize:]), true})
		custom = custom[customSize:]
	}
	return counters
}
