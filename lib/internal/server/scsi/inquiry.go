package scsi

import (
	"slices"

	wire "rdmastor/pdu/scsi"
)

// noUnit is the first byte of INQUIRY data for a LUN that is not mapped.
const noUnit = 0x7f

const standardInquiryLength = 96

// A vpdPage appends its body, which follows the four-byte header.
type vpdPage struct {
	code uint8
	body func(t *Task, b []byte) []byte
}

// vpdPages lists, in order, every page but the list of pages.
var vpdPages = []vpdPage{
	{0x80, appendSerial},
	{0x83, appendIdentification},
	{0x86, appendExtendedInquiry},
	{0xb0, appendBlockLimits},
	{0xb1, appendCharacteristics},
	{0xb2, appendProvisioning},
}

func planInquiry(t *Task) {
	const vital, obsolete = 0x01, 0x02
	code, allocation := t.CDB[2], uint32(be.Uint16(t.CDB[3:]))
	switch {
	case t.CDB[1]&obsolete != 0 || t.CDB[1]&vital == 0 && code != 0:
		t.invalidField()
		return
	case t.CDB[1]&vital == 0:
		t.respond(appendStandardInquiry(t, t.scratch[:0]), allocation)
		return
	case t.path == nil:
		t.fail(wire.IllegalRequest, wire.LUNNotSupported)
		return
	}
	data := t.blank(4)
	data[1] = code
	if i := slices.IndexFunc(vpdPages, func(p vpdPage) bool { return p.code == code }); i >= 0 {
		data = vpdPages[i].body(t, data)
	} else if code == 0 {
		data = append(data, 0)
		for _, page := range vpdPages {
			data = append(data, page.code)
		}
	} else {
		t.invalidField()
		return
	}
	be.PutUint16(data[2:], uint16(len(data)-4))
	t.respond(data, allocation)
}

// Version descriptors (SPC-4 6.6.2), none claiming a revision.
const (
	versionSAM5  = 0x00a0
	versionSPC4  = 0x0460
	versionSBC3  = 0x04c0
	versionSRP   = 0x0940
	versionISCSI = 0x0960
)

func appendStandardInquiry(t *Task, b []byte) []byte {
	const spc4, hierarchicalFormat2, multiPort, queueing = 6, 0x12, 0x10, 0x02
	data := [standardInquiryLength]byte{2: spc4, 3: hierarchicalFormat2, 4: standardInquiryLength - 5, 6: multiPort, 7: queueing}
	var config UnitConfig
	if t.path == nil {
		data[0] = noUnit
	} else {
		const thirdPartyCopy = 0x08
		config = t.disk.UnitConfig
		data[5] = bit(!config.NoCopy, thirdPartyCopy)
		if group := t.path.group(t.disk); group != nil {
			data[5] |= bit(group.Implicit, 0x10) | bit(group.Explicit, 0x20)
		}
	}
	putPadded(data[8:16], config.Vendor)
	putPadded(data[16:32], config.Product)
	putPadded(data[32:36], config.Revision)
	transport := uint16(versionISCSI)
	if t.queue.nexus.port.Protocol == SRP {
		transport = versionSRP
	}
	for i, version := range []uint16{versionSAM5, transport, versionSPC4, versionSBC3} {
		be.PutUint16(data[58+2*i:], version)
	}
	return append(b, data[:]...)
}

func putPadded(field []byte, text string) {
	for i := copy(field, text); i < len(field); i++ {
		field[i] = ' '
	}
}

// appendSerial counts a final NUL, as LIO does; so does the T10 designator.
func appendSerial(t *Task, b []byte) []byte {
	return append(append(b, t.disk.Serial...), 0)
}

// Code sets, associations and types of designators (SPC-4 7.8.6.1).
const (
	codeBinary = 1
	codeASCII  = 2
	codeUTF8   = 3

	ofUnit   = 0x00
	ofPort   = 0x90 // with the bit that validates the protocol identifier
	ofTarget = 0xa0 // likewise

	typeT10          = 1
	typeNAA          = 3
	typeRelativePort = 4
	typePortGroup    = 5
	typeName         = 8
)

func appendIdentification(t *Task, b []byte) []byte {
	config, port := t.disk, &t.queue.nexus.port
	protocol := uint8(port.Protocol) << 4
	var vendor [8]byte
	putPadded(vendor[:], config.Vendor)

	b = appendDesignator(b, codeBinary, ofUnit|typeNAA, config.NAA[:])
	b = appendDesignator(b, codeASCII, ofUnit|typeT10, []byte(string(vendor[:])+config.Product+":"+config.Serial+"\x00"))
	b = appendDesignator(b, protocol|codeBinary, ofPort|typeRelativePort, be.AppendUint32(nil, uint32(port.RelativeID)))
	if group := t.path.group(t.disk); group != nil {
		b = appendDesignator(b, protocol|codeBinary, ofPort|typePortGroup, be.AppendUint32(nil, uint32(group.ID)))
	}
	b = appendDesignator(b, protocol|codeUTF8, ofPort|typeName, nameString(port.Name))
	return appendDesignator(b, protocol|codeUTF8, ofTarget|typeName, nameString(port.Target))
}

func appendDesignator(b []byte, codeSet, kind uint8, designator []byte) []byte {
	designator = designator[:min(len(designator), 255)]
	return append(append(b, codeSet, kind, 0, uint8(len(designator))), designator...)
}

// nameString ends a name with NULs, to a multiple of four bytes.
func nameString(name string) []byte {
	return append([]byte(name), make([]byte, 4-len(name)%4)...)
}

func appendExtendedInquiry(t *Task, b []byte) []byte {
	const headOfQueueOrderedAndSimple, volatileCache = 0x07, 0x01
	body := [60]byte{1: headOfQueueOrderedAndSimple, 2: bit(t.disk.WriteBack, volatileCache)}
	return append(b, body[:]...)
}

func appendBlockLimits(t *Task, b []byte) []byte {
	const alignmentValid = 0x80
	size := t.disk.BlockSize
	var body [60]byte
	if !t.disk.NoCompareAndWrite {
		body[1] = t.disk.maxCompareBlocks()
	}
	be.PutUint16(body[2:], uint16(min(t.disk.MinimumIO, MaxTransfer)/size))
	be.PutUint32(body[4:], uint32(MaxTransfer/size))
	be.PutUint32(body[8:], uint32(min(t.disk.OptimalIO, MaxTransfer)/size))
	be.PutUint32(body[12:], uint32(MaxTransfer/size)) // of PRE-FETCH
	if t.disk.Unmap {
		be.PutUint32(body[16:], uint32(maxUnmap/size))
		be.PutUint32(body[20:], maxUnmapRanges)
	}
	if t.disk.thin() {
		be.PutUint32(body[24:], uint32(max(1, t.disk.DiscardGranularity/size)))
		be.PutUint32(body[28:], uint32(t.disk.DiscardAlignment/size))
		body[28] |= alignmentValid
	}
	be.PutUint64(body[32:], uint64(maxWriteSame/size))
	return append(b, body[:]...)
}

func appendProvisioning(t *Task, b []byte) []byte {
	const unmap, writeSame16And10, readsZeros, thin = 0x80, 0x60, 0x04, 0x02
	s := t.disk
	return append(b, 0, bit(s.Unmap, unmap)|bit(s.WriteSameUnmap, writeSame16And10)|bit(s.thin() && !s.UnmapLeavesData, readsZeros), bit(s.thin(), thin), 0)
}

func bit(set bool, mask uint8) uint8 {
	if set {
		return mask
	}
	return 0
}

func appendCharacteristics(t *Task, b []byte) []byte {
	var body [60]byte
	if t.disk.NonRotational {
		body[1] = 1
	}
	return append(b, body[:]...)
}
