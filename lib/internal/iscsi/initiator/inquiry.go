package initiator

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"rdmastor/pdu/scsi"
)

// Vital product data pages (SPC-4 7.8, SBC-3 6.6).
const (
	pageList        = 0x00
	pageSerial      = 0x80
	pageIdentifiers = 0x83
	pageBlockLimits = 0xb0
)

// Identity is what a LUN says of itself. It is a peer's text, and may be empty.
type Identity struct {
	Vendor, Product, Revision, Serial string
	// WWID is as scsi_id and multipath spell it.
	WWID string
}

func trimmed(field []byte) string { return strings.Trim(string(field), " \x00") }

// inquire returns the standard INQUIRY data. What a short answer left out is zero.
func (d *Disk) inquire() ([]byte, error) {
	const length = 36
	data, err := d.ask([16]byte{byte(scsi.Inquiry), 4: length}, 1, length)
	return data[:cap(data)], err
}

func (d *Disk) identify() error {
	const directAccess = 0x00
	data, err := d.inquire()
	switch {
	case senseOf(err).Code == scsi.LUNNotSupported || err == nil && data[0]>>5 != 0:
		return fmt.Errorf("%w: %d%s", ErrNoLUN, d.LUN, d.otherLUNs())
	case err != nil:
		return fmt.Errorf("asking what LUN %d is: %w", d.LUN, err)
	case data[0] != directAccess:
		return fmt.Errorf("LUN %d is not a disk, but of device type 0x%02x%s", d.LUN, data[0], d.otherLUNs())
	}
	d.Vendor, d.Product, d.Revision = trimmed(data[8:16]), trimmed(data[16:32]), trimmed(data[32:36])
	return nil
}

// otherLUNs returns a hint to end an error with, or nothing if the target will not say.
func (d *Disk) otherLUNs() string {
	const header, entry, shown = 8, 8, 30
	const room = header + entry*shown
	first := Disk{Session: d.Session}
	data, err := first.ask([16]byte{byte(scsi.ReportLUNs), 9: room}, header, room)
	if err != nil {
		return ""
	}
	total := int(binary.BigEndian.Uint32(data) / entry)
	var numbers []string
	for i := range min(total, (len(data)-header)/entry) {
		if number, ok := scsi.DecodeLUN(binary.BigEndian.Uint64(data[header+i*entry:])); ok {
			numbers = append(numbers, strconv.Itoa(int(number)))
		}
	}
	if len(numbers) == 0 {
		return ""
	}
	if total > shown {
		numbers = append(numbers, "...")
	}
	return " (the target lists LUN " + strings.Join(numbers, ", ") + ")"
}

// page returns a page without its header, or nothing if the disk lacks it.
func (d *Disk) page(code byte) ([]byte, error) {
	const vital, header, room = 0x01, 4, 1024
	data, err := d.ask([16]byte{byte(scsi.Inquiry), vital, code, room >> 8, room & 0xff}, header, room)
	if unsupported(err) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("page 0x%02x: %w", code, err)
	}
	return data[header:min(len(data), header+int(binary.BigEndian.Uint16(data[2:])))], nil
}

func (d *Disk) readVitalData() error {
	supported, err := d.page(pageList)
	if err != nil {
		return err
	}
	for _, code := range []byte{pageSerial, pageIdentifiers, pageBlockLimits} {
		if !slices.Contains(supported, code) {
			continue
		}
		data, err := d.page(code)
		if err != nil {
			return err
		}
		switch code {
		case pageSerial:
			d.Serial = trimmed(data)
		case pageIdentifiers:
			d.WWID = wwid(data)
		case pageBlockLimits:
			d.obeyLimits(data)
		}
	}
	return nil
}

func (d *Disk) obeyLimits(page []byte) {
	if len(page) < 8 {
		return
	}
	if blocks := int64(binary.BigEndian.Uint32(page[4:])); blocks > 0 {
		d.MaxTransfer = int(min(int64(d.MaxTransfer), blocks*int64(d.BlockSize)))
	}
}

// wwid picks the LUN's longest NAA name, or else its longest EUI-64 one.
func wwid(page []byte) string {
	const header, ofTheLUN, eui64, naa = 4, 0, 2, 3
	var bestKind byte
	var best []byte
	for len(page) >= header && len(page) >= header+int(page[3]) {
		association, kind, name := page[1]>>4&3, page[1]&0x0f, page[header:header+int(page[3])]
		page = page[header+len(name):]
		better := kind > bestKind || kind == bestKind && len(name) > len(best)
		if association == ofTheLUN && (kind == eui64 || kind == naa) && better {
			bestKind, best = kind, name
		}
	}
	if len(best) == 0 {
		return ""
	}
	return strconv.Itoa(int(bestKind)) + hex.EncodeToString(best)
}
