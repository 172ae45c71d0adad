package iwarp

import (
	"math/bits"

	"rdmastor/verbs"
)

// maxReads bounds IRD and ORD. Linux's siw refuses more.
const maxReads = 128

// terms are what the start-up frames settled, as seen from one end.
type terms struct {
	crc      bool
	ird, ord int
	// opener is the empty message with which a dialler lets its peer speak, if any.
	opener verbs.Op
}

// offeredIRD rounds down to a power of two, because siw rounds the number that
// it is given up to one, and then has that many Reads in flight.
func offeredIRD(config verbs.Config) int {
	if config.InboundReads == 0 {
		return 0
	}
	return 1 << (bits.Len(uint(min(config.InboundReads, maxReads))) - 1)
}

// requestFor always asks for peer-to-peer mode, without which Intel's adapters
// refuse an enhanced request.
func requestFor(config verbs.Config, crc bool) startupFrame {
	return startupFrame{
		revision:    2,
		enhanced:    true,
		crc:         crc,
		ird:         offeredIRD(config),
		ord:         min(config.OutboundReads, maxReads),
		peerToPeer:  true,
		writeRTR:    true,
		readRTR:     config.OutboundReads > 0,
		privateData: config.PrivateData,
	}
}

// answer is the acceptor's half of RFC 6581 section 9.
func answer(request startupFrame, config verbs.Config, crc bool) (startupFrame, terms) {
	// A peer that is never told our IRD gets all that we can give.
	agreed := terms{crc: crc || request.crc, ird: maxReads, ord: min(config.OutboundReads, maxReads)}
	reply := startupFrame{revision: request.revision, enhanced: request.enhanced, crc: agreed.crc, privateData: config.PrivateData}
	if !request.enhanced {
		return reply, agreed
	}
	if request.peerToPeer {
		reply.peerToPeer = true
		reply.readRTR = request.readRTR && !request.writeRTR
		reply.writeRTR = !reply.readRTR
	}
	reply.ird, reply.ord = readsUnstated, readsUnstated
	if request.ord != readsUnstated {
		agreed.ird = offeredIRD(config)
		if reply.readRTR {
			agreed.ird = max(agreed.ird, 1)
		}
		reply.ird = agreed.ird
	}
	if request.ird != readsUnstated {
		agreed.ord = min(agreed.ord, request.ird)
		reply.ord = agreed.ord
	}
	return reply, agreed
}

// conclude is the dialler's half. The terms' crc is valid even with a fault.
func conclude(request, reply startupFrame) (terms, *fault) {
	agreed := terms{crc: request.crc || reply.crc, ird: maxReads, ord: request.ord}
	if request.peerToPeer {
		// Any FPDU frees a peer that knows nothing of peer-to-peer mode.
		agreed.opener = verbs.OpWrite
	}
	if reply.markers {
		return agreed, faultf(mpaBadStartup, "the peer needs MPA markers, which are not supported")
	}
	if !reply.enhanced {
		return agreed, nil
	}
	agreed.ord = min(request.ord, reply.ird)
	if reply.ord != readsUnstated {
		if reply.ord > maxReads {
			return agreed, faultf(mpaInsufficientIRD, "the peer wants %d RDMA Reads in flight, over the limit of %d", reply.ord, maxReads)
		}
		agreed.ird = max(request.ird, reply.ord)
	}
	if request.peerToPeer && reply.peerToPeer && !reply.writeRTR {
		if !reply.readRTR || agreed.ord == 0 {
			return agreed, faultf(mpaNoMatchingRTR, "the peer accepts none of the ready-to-receive messages offered")
		}
		agreed.opener = verbs.OpRead
	}
	return agreed, nil
}
