package initiator

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"rdmastor/pdu/scsi"
)

// A DeviceID lists the designators of a logical unit in VPD page 83h, such as
// "naa.6001405…", most specific first. It is empty if the identity is unknown.
type DeviceID []string

// designatorTypes is in descending order of priority (SPC-5 7.7.6).
var designatorTypes = []designatorType{{0x3, "naa"}, {0x2, "eui"}, {0xa, "uuid"}, {0x8, "name"}, {0x1, "t10"}}

type designatorType struct {
	code   byte
	prefix string
}

// ParseDeviceID parses VPD page 83h, including its header. The result is empty for
// a truncated page, and for an absent LUN, for which tgt returns the designators of LUN 0.
func ParseDeviceID(page []byte) DeviceID {
	const headerLength, logicalUnitAssociation = 4, 0
	if len(page) < headerLength || page[0]>>5 != 0 || page[1] != pageIdentifiers {
		return nil
	}
	pageLength := headerLength + int(binary.BigEndian.Uint16(page[2:]))
	if len(page) < pageLength {
		return nil
	}
	type designator struct {
		typeIndex int
		value     []byte
	}
	var designators []designator
	for rest := page[headerLength:pageLength]; len(rest) > 0; {
		if len(rest) < headerLength || len(rest) < headerLength+int(rest[3]) {
			return nil
		}
		association, code, value := rest[1]>>4&3, rest[1]&0x0f, rest[headerLength:headerLength+int(rest[3])]
		rest = rest[headerLength+len(value):]
		typeIndex := slices.IndexFunc(designatorTypes, func(t designatorType) bool { return t.code == code })
		if association == logicalUnitAssociation && typeIndex >= 0 && trimmed(value) != "" {
			designators = append(designators, designator{typeIndex, value})
		}
	}
	slices.SortStableFunc(designators, func(a, b designator) int {
		return cmp.Or(a.typeIndex-b.typeIndex, len(b.value)-len(a.value))
	})
	var id DeviceID
	for _, d := range designators {
		prefix, text := designatorTypes[d.typeIndex].prefix, hex.EncodeToString(d.value)
		if isTextDesignator(prefix) {
			text = strings.ToValidUTF8(trimmed(d.value), "?")
		}
		id = append(id, prefix+"."+text)
	}
	return id
}

func isTextDesignator(prefix string) bool { return prefix == "name" || prefix == "t10" }

// getDesignatorFormat returns the type of a designator, with the length if it is binary.
func getDesignatorFormat(designator string) string {
	prefix, value, _ := strings.Cut(designator, ".")
	if isTextDesignator(prefix) {
		return prefix
	}
	return fmt.Sprintf("%s/%d", prefix, len(value))
}

// Differs reports whether both IDs are known and identify different logical units. It compares
// the most specific format that both have, so a target may add or drop a designator.
func (id DeviceID) Differs(other DeviceID) bool {
	for _, designator := range id {
		hasFormat := func(candidate string) bool { return getDesignatorFormat(candidate) == getDesignatorFormat(designator) }
		if slices.ContainsFunc(other, hasFormat) {
			return !slices.ContainsFunc(other, func(candidate string) bool { return hasFormat(candidate) && slices.Contains(id, candidate) })
		}
	}
	return len(id) > 0 && len(other) > 0
}

// ReadDeviceIDs logs in to u's target, reads VPD page 83h of each of luns, and logs out.
// It sends no other command: a target may take a standard INQUIRY for the scan of a new device.
// A LUN that is absent or fails the command has no entry. After an error the result is partial.
func ReadDeviceIDs(u URL, options Options, luns []uint16) (map[uint16]DeviceID, error) {
	const enableVPD, allocationLength = 0x01, 0x0fff
	cdb := [16]byte{byte(scsi.Inquiry), enableVPD, pageIdentifiers, allocationLength >> 8, allocationLength & 0xff}
	ids := map[uint16]DeviceID{}
	s, err := establish(u, options, func(s *Session) error {
		for _, lun := range luns {
			page, _ := (&Disk{Session: s, LUN: lun}).ask(cdb, 0, allocationLength) // Only a session error is fatal.
			if s.err != nil {
				return s.err
			}
			if id := ParseDeviceID(page); len(id) > 0 {
				ids[lun] = id
			}
		}
		return nil
	})
	if err == nil {
		_ = s.Logout() // The result is complete either way.
	}
	return ids, err
}
