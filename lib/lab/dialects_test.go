package lab_test

import (
	"fmt"
	"slices"
	"testing"

	"rdmastor/lab"
)

// Debian 12's libiscsi declares immediate data over iSER and sends none.
// It loses any command of more than 256 KiB.
func TestQemuWritesOverISER(t *testing.T) {
	r := overRDMACore.prepare(t)
	want := noise(11, 2*mib)
	file := r.file(t, "disk", want).Dev
	iserd := r.server.StartDaemon(t, "iserd", "--listen", r.target.Portal, "--name", targetName, "--allow", "any", file)

	want = slices.Clone(want)
	args, offset := []string{r.target.URL(lab.ISER)}, 0
	for i, size := range []int{512, 4 * kib, 8*kib - 512, 8 * kib, 8*kib + 512, 64 * kib, 64*kib + 512, 256 * kib} {
		offset += 512
		source, data := fmt.Sprint(r.dir, "/data", i), noise(byte(20+i), size)
		r.Guest.WriteFile(t, source, data)
		args = append(args, "-c", fmt.Sprintf("write -s %s %d %d", source, offset, size))
		offset += copy(want[offset:], data)
	}
	r.Guest.Run(t, `timeout 100 qemu-io -f raw "$@"`, args...)
	checkSame(t, "the backing file", r.Guest.ReadFile(t, file), want)
	r.Guest.Run(t, `timeout 100 qemu-img dd -f raw -O raw bs=128K if="$1" of="$2/read"`, args[0], r.dir)
	checkSame(t, "what was read", r.Guest.ReadFile(t, r.dir+"/read"), want)
	if drops := iserd.Status(t).Errors; len(drops) != 0 {
		t.Errorf("iserd reports %+v", drops)
	}
}

// Zeros match the immediate data under either address convention, so the target must decide by alignment.
func TestLinuxFirstWriteOfZerosOverISER(t *testing.T) {
	r := overRDMACore.prepare(t)
	expected := noise(12, mib)
	path := r.file(t, "disk", expected).Dev
	adapter := r.StrictAdapter(t, lab.Profiles[0])
	iserd := adapter.Guest.StartDaemon(t, "iserd", "--listen", r.target.Portal, "--name", targetName, "--allow", "any", "--page-cache", path)
	disk := r.login(t, iserd, r.OpenISCSI(t)).Disk(t, 0)

	expected = slices.Clone(expected)
	offset := 0
	for _, write := range []struct {
		data      []byte
		readCount int
	}{
		{slices.Concat(make([]byte, 32*kib), noise(13, 32*kib)), 2}, // one Read is the probe
		{noise(14, 4*kib), 0},
		{noise(15, 8*kib), 2}, // zeros have not set the convention
		{make([]byte, 64*kib), 1},
	} {
		r.Guest.WriteFile(t, r.dir+"/data", write.data)
		counts := adapter.Count(t, func() {
			r.Guest.Run(t, `dd if="$1/data" of="$2" bs="$3" seek="$4" oflag=direct,seek_bytes`, r.dir, disk, fmt.Sprint(len(write.data)), fmt.Sprint(offset))
		})
		if counts.Reads != write.readCount {
			t.Errorf("a write of %d bytes took %d RDMA Reads, expected %d", len(write.data), counts.Reads, write.readCount)
		}
		offset += copy(expected[offset:], write.data)
	}
	checkSame(t, "the backing file", r.Guest.ReadFile(t, path), expected)
}
