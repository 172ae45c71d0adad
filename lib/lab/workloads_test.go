package lab_test

// What the guest does with a disk. A fault that misplaces reads and writes
// alike passes any read-back, so each check also looks at the backing file.

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"rdmastor/lab"
)

const knownContentSize = 8 * mib

// Sizes at and just past the usual limits of a PDU, a first burst and a burst.
var transferSizes = []int{512, 1536, 4 * kib, 8*kib - 512, 8 * kib, 8*kib + 512, 64 * kib, 64*kib + 512, 256 * kib, 256*kib + 512, mib, 4 * mib}

// liftSizeLimit stops the block layer from splitting what the transport could carry whole.
const liftSizeLimit = `
queue=/sys/block/${1#/dev/}/queue
for kib in 4096 2048 1024; do echo $kib 2>/dev/null >"$queue/max_sectors_kb" && break; done
`

// checkKnownContent reads and then writes disk in transfers of each size.
// Its backing file, on server, holds content.
func checkKnownContent(t *testing.T, l *lab.Lab, disk string, server *lab.Machine, file string, content []byte) {
	t.Helper()
	fresh := noise(99, len(content))
	wantRead, wantFile := []byte{}, slices.Clone(content)
	scratch := l.Guest.TempDir(t)
	args := []string{disk, scratch}
	offset := 0
	for _, size := range transferSizes {
		offset += 512 // a gap, which must stay as it is
		args = append(args, fmt.Sprintf("%d:%d", offset, size))
		wantRead = append(wantRead, content[offset:offset+size]...)
		copy(wantFile[offset:], fresh[offset:offset+size])
		offset += size
	}
	l.Guest.WriteFile(t, scratch+"/fresh", fresh[:offset])
	l.Guest.Run(t, liftSizeLimit+`
		for range in "${@:3}"; do
			at=${range%:*}B size=${range#*:}
			dd if="$1" iflag=direct skip="$at" bs="$size" count=1 >>"$2/read"
			dd if="$2/fresh" skip="$at" of="$1" oflag=direct seek="$at" bs="$size" count=1
		done
		sync "$1"`, args...)
	checkSame(t, "what was read", l.Guest.ReadFile(t, scratch+"/read"), wantRead)
	checkSame(t, "the backing file", server.ReadFile(t, file), wantFile)
}

// checkFarEnd writes the last MiB of an empty disk, and looks for it there and
// where an offset cut to 32 bits would have put it.
func checkFarEnd(t *testing.T, l *lab.Lab, disk string, size int64) {
	t.Helper()
	file := l.Guest.TempDir(t) + "/data"
	data := noise(4, mib)
	l.Guest.WriteFile(t, file, data)
	l.Guest.Run(t, `
		dd if="$2" of="$1" oflag=direct bs=1M seek="$3"
		for at in "$3" $(($3 % 4096)); do dd if="$1" iflag=direct bs=1M skip="$at" count=1; done >"$2"`,
		disk, file, fmt.Sprint(size/mib-1))
	checkSame(t, "what was read", l.Guest.ReadFile(t, file), append(data, make([]byte, mib)...))
}

// Each block that fio writes holds its offset and a checksum, so the same job
// with --verify_only checks the backing file without the target.
const fioVerify = `fio --verify=crc32c --verify_fatal=1 --verify_state_save=0 --ioengine=libaio --rw=randwrite --filename="$1" `

func checkFioVerify(t *testing.T, l *lab.Lab, disk string, server *lab.Machine, file string) {
	t.Helper()
	const jobs = `--stonewall --iodepth=32 \
		--name=512 --offset=0 --size=256K --bs=512 \
		--name=small --offset=1M --size=4M --bsrange=512-64K \
		--name=medium --offset=8M --size=16M --bsrange=512-1M \
		--name=large --offset=24M --size=24M --bsrange=512-4M \
		--name=4M --offset=48M --size=16M --bs=4M`
	l.Guest.Run(t, liftSizeLimit+fioVerify+"--direct=1 "+jobs, disk)
	server.Run(t, fioVerify+"--verify_only "+jobs, file)
}

func checkFortyReaders(t *testing.T, l *lab.Lab, disk string) {
	t.Helper()
	// Direct, or all but the first reader would be served from the page cache.
	report := l.Guest.Run(t, `fio --rw=read --bs=4K --numjobs=40 --direct=1 --size=512K --group_reporting --name=readers --filename="$1"`, disk)
	if !strings.Contains(report, "err= 0") || !strings.Contains(report, "io=20.0MiB") {
		t.Errorf("fio did not read 20 MiB without error:\n%s", report)
	}
}

func checkResetUnderLoad(t *testing.T, l *lab.Lab, disk string, server *lab.Machine, file string) {
	t.Helper()
	const job = "--name=load --size=16M --bsrange=4K-128K --iodepth=32"
	attentions := func() int { return strings.Count(l.KernelLog(t), "Power-on or device reset occurred") }
	before := attentions()
	l.Guest.Run(t, `
		resets=0
		while ((resets < 3)); do
			`+fioVerify+job+` --direct=1 &
			while ((resets < 3)) && kill -0 $! 2>/dev/null; do
				read -r reads writes <"/sys/block/${1#/dev/}/inflight"
				if ((reads + writes > 0)); then
					sg_reset --device --no-esc "$1"
					resets=$((resets + 1))
				fi
				sleep 0.05
			done
			wait $!
		done
		dd if="$1" iflag=direct of=/dev/null count=1`, disk)
	server.Run(t, fioVerify+job+" --verify_only", file)
	if attentions() == before {
		t.Error("the guest saw no unit attention for the reset")
	}
}

func checkExt4(t *testing.T, l *lab.Lab, disk string, server *lab.Machine, file string) {
	t.Helper()
	scratch := l.Guest.TempDir(t)
	data := noise(5, 6*mib+123)
	l.Guest.WriteFile(t, scratch+"/data", data)
	l.Guest.Run(t, `
		cd "$2"
		mkdir mnt
		modprobe -a ext4 crc32c_generic
		mkfs.ext4 -q "$1"
		mount "$1" mnt
		trap 'umount mnt' EXIT
		mkdir mnt/{kept,deleted}
		split -b 30011 data mnt/kept/
		split -b 100003 data mnt/deleted/
		sync -f mnt
		rm -r mnt/deleted
		cp data mnt/whole
		umount mnt
		blockdev --flushbufs "$1"
		e2fsck -fn "$1"
		mount -o ro "$1" mnt
		cmp data mnt/whole
		cat mnt/kept/* | cmp data -`, disk, scratch)

	extracted := filepath.Join(server.TempDir(t), "whole")
	server.Run(t, `e2fsck -fn "$1"; debugfs -R "dump /whole $2" "$1"`, file, extracted)
	checkSame(t, "the file within the backing file", server.ReadFile(t, extracted), data)
}
