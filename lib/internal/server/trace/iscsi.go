package trace

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/iser"
)

const (
	// maxText is how much of one PDU's keys is kept.
	maxText = 2048
	// maxMissing fits one IP packet, and stays within the made-up TCP window.
	maxMissing = 32 << 10
)

// ISCSI takes a PDU. On iSER, prefix is the iSER header.
func (r *Recorder) ISCSI(direction Direction, prefix []byte, h *iscsi.Header, data []byte) {
	next := r.begin(direction, h.DataLength())
	n := copy(next.head[:], prefix)
	n += copy(next.head[n:], h[:])
	switch opcode := h.Opcode(); {
	case len(data) == 0:
	case opcode == iscsi.OpLoginRequest, opcode == iscsi.OpLoginResponse, opcode == iscsi.OpTextRequest, opcode == iscsi.OpTextResponse:
		next.text = r.publicKeys(direction, data)
	case direction == Sent && (opcode == iscsi.OpSCSIResponse || opcode == iscsi.OpAsyncMessage):
		n += copy(next.head[n:], data) // sense data
	}
	next.headLen = uint8(n)
	r.commit(next)
}

// Bare takes an iSER message that has no PDU in it.
func (r *Recorder) Bare(direction Direction, message []byte) {
	next := r.begin(direction, 0)
	next.headLen = uint8(copy(next.head[:iser.HeaderLength], message))
	r.commit(next)
}

// publicKeys copies whole pairs only, since the rest of a split one could be
// anything. Every authentication key, and no other standard one, has a '_'.
func (r *Recorder) publicKeys(direction Direction, data []byte) (text []byte) {
	continued := &r.continued[0]
	if direction == Sent {
		continued = &r.continued[1]
	}
	for {
		pair, rest, whole := bytes.Cut(data, []byte{0})
		if !whole {
			*continued = *continued || len(pair) > 0
			return text
		}
		key, _, valid := bytes.Cut(pair, []byte("="))
		if bytes.ContainsRune(key, '_') && string(key) != "CHAP_A" {
			pair = slices.Concat(key, []byte("=(left out)"))
		}
		if valid && !*continued && len(text)+len(pair) < maxText {
			text = append(append(text, pair...), 0)
		}
		data, *continued = rest, false
	}
}

// showISCSI returns a PDU whose length field fits the data that was kept, so
// that a dissector finds the next one. If none was, the PDU is shown as cut
// short by missing bytes: Wireshark calls an INQUIRY's empty answer malformed.
func showISCSI(protocol Protocol, r *record) (payload []byte, missing int, comment string) {
	head := r.head[:r.headLen]
	var notes []string
	if protocol == ISER {
		if len(head) < iser.HeaderLength+iscsi.HeaderLength {
			return nil, 0, fmt.Sprintf("iSER message without a PDU: % x", head)
		}
		control, _ := iser.ParseControl(head) // it was parsed when it came
		if control.ReadValid {
			notes = append(notes, fmt.Sprintf("iSER read buffer: key %#x, address %#x", control.ReadSTag, control.ReadAddr))
		}
		if control.WriteValid {
			notes = append(notes, fmt.Sprintf("iSER write buffer: key %#x, address %#x", control.WriteSTag, control.WriteAddr))
		}
		head = head[iser.HeaderLength:]
	}
	payload = slices.Concat(head, r.text)
	kept := len(payload) - iscsi.HeaderLength
	if kept != int(r.length) {
		notes = append(notes, fmt.Sprintf("the data segment had %d bytes", r.length))
	}
	if length := int(r.length); kept == 0 && length <= maxMissing {
		be.PutUint32(payload[4:], uint32(length))
		return payload, length + iscsi.Padding(length), strings.Join(notes, "; ")
	}
	be.PutUint32(payload[4:], uint32(kept)) // and no additional header segments
	return append(payload, make([]byte, iscsi.Padding(kept))...), 0, strings.Join(notes, "; ")
}
