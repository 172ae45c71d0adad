package config

import (
	"encoding/hex"
	"strings"
)

// An Identity is what INQUIRY says about a disk. No field is padded.
type Identity struct {
	Vendor   string // at most 8 bytes
	Product  string // at most 16
	Revision string // at most 4
	Serial   string // printable ASCII, at most 253 bytes
}

// NAA returns the designator that LIO derives from the serial: type 6, its
// company ID, then the serial's first 25 hex digits, filled up with zeros.
func (id Identity) NAA() [16]byte {
	naa := [16]byte{0x60, 0x01, 0x40, 0x50}
	nibble := 7
	for _, c := range []byte(Fold(id.Serial)) {
		digit := strings.IndexByte("0123456789abcdef", c)
		if digit < 0 || nibble == 2*len(naa) {
			continue
		}
		naa[nibble/2] |= byte(digit) << (4 * (1 - nibble%2))
		nibble++
	}
	return naa
}

// WWID returns the name by which udev and multipath know the disk.
func (id Identity) WWID() string {
	naa := id.NAA()
	return "3" + hex.EncodeToString(naa[:])
}
