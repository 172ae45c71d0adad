package storetest

import "bytes"

// Bomb is a zstd frame that does not state its length, of one byte repeated.
// The length is in whole blocks of 128 KiB.
func Bomb(fill byte, length int64) []byte {
	frame := []byte{0x28, 0xb5, 0x2f, 0xfd, 0, 7 << 3}
	frame = append(frame, bytes.Repeat([]byte{0x02, 0, 0x10, fill}, int(length>>17))...)
	return append(frame, 1, 0, 0) // an empty last block
}
