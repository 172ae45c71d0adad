package store

import (
	"bytes"
	"io"
)

// imageFormats are the headers of disk images that are not raw, under qemu-img's names.
var imageFormats = []struct {
	name   string
	offset int
	magic  string
}{
	{"qcow2", 0, "QFI\xfb"},
	{"qed", 0, "QED\x00"},
	{"vmdk", 0, "KDMV"},
	{"vmdk", 0, "# Disk DescriptorFile"},
	{"vhdx", 0, "vhdxfile"},
	{"vpc", 0, "conectix"},
	{"vdi", 64, "\x7f\x10\xda\xbe"},
}

// imageFormat returns "" for what seems raw, or cannot be read.
func imageFormat(file io.ReaderAt) string {
	var head [128]byte
	_, _ = file.ReadAt(head[:], 0)
	for _, format := range imageFormats {
		if bytes.HasPrefix(head[format.offset:], []byte(format.magic)) {
			return format.name
		}
	}
	return ""
}
