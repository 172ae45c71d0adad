package scsi

// EncodeLUN returns the eight wire bytes, read big-endian, for a LUN's number.
//
// The number fills the first two bytes as it is, which is how Linux and its
// target count. Below 256 that is SAM's peripheral addressing; above, flat
// space addressing would make Linux show another number than was configured.
func EncodeLUN(number uint16) uint64 { return uint64(number) << 48 }

// DecodeLUN is the inverse of [EncodeLUN]. It reports false for an address of
// more than one level.
func DecodeLUN(wire uint64) (number uint16, ok bool) {
	return uint16(wire >> 48), wire<<16 == 0
}
