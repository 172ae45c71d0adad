package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/cheggaaa/pb/v3"

	"rdmastor/internal/cli"
	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/diskio"
)

func (c *commandLine) run(std stdio) error {
	options := initiator.Options{
		InitiatorName: c.InitiatorName,
		CHAP:          c.chap,
		Timeout:       time.Duration(c.Timeout),
		Depth:         diskio.StreamDepth,
		RDMA:          c.RDMA,
		CRC:           c.CRC,
		TOS:           c.TOS,
	}
	input, inputIsFile := std.in.(*os.File)
	switch {
	case c.Op == "read" && cli.IsTerminal(std.out):
		return usageError("will not write a disk's bytes to a terminal: redirect or pipe the output")
	case c.Op == "write" && inputIsFile && cli.IsTerminal(input):
		return usageError("will not overwrite a disk from a terminal: redirect or pipe the input")
	case c.url.Target == "":
		return c.listTargets(options, std.out)
	case c.Compare:
		return c.compare(options, std)
	case c.Op == "bench":
		options.Depth = c.Depth
	}
	session, err := initiator.Dial(c.url, options)
	if err != nil {
		return err
	}
	err = c.operate(session, std)
	return cmp.Or(err, session.Logout())
}

func (c *commandLine) operate(session *initiator.Session, std stdio) error {
	disk, err := session.OpenDisk(c.url.LUN)
	if err != nil {
		return err
	}
	offset, length, err := c.extent(disk.Size)
	if err != nil {
		return err
	}
	switch c.Op {
	case "read":
		progress, finish := showProgress(std.err, length)
		defer finish()
		return diskio.Read(disk, std.out, offset, length, progress)
	case "write":
		return c.write(disk, std, offset, length)
	case "bench":
		return c.bench(disk, std.out, offset, length)
	}
	return c.info(disk, std.out)
}

// extent returns the part of the disk that --offset and --length select.
func (c *commandLine) extent(size int64) (offset, length int64, err error) {
	offset = int64(c.Offset)
	switch {
	case offset > size:
		return 0, 0, usageError("--offset %d is past the end of the disk, which has %d bytes", offset, size)
	case c.Length == nil:
		return offset, size - offset, nil
	case int64(*c.Length) > size-offset:
		return 0, 0, usageError("--length %d from offset %d passes the end of the disk, which has %d bytes", *c.Length, offset, size)
	}
	return offset, int64(*c.Length), nil
}

func (c *commandLine) write(disk *initiator.Disk, std stdio, offset, room int64) error {
	exact := c.Length != nil
	size, sizeKnown := remainingSize(std.in)
	switch {
	case exact && sizeKnown && size < room:
		return fmt.Errorf("the input has %d bytes, fewer than --length %d; wrote 0 bytes", size, room)
	case exact:
		size = room
	case sizeKnown && size > room:
		return fmt.Errorf("the input is longer than the disk: it has %d bytes, and %d fit from offset %d; wrote 0 bytes", size, room, offset)
	}
	input := std.in
	if exact {
		input = io.LimitReader(input, room)
	}
	progress, finish := showProgress(std.err, size)
	defer finish()
	written, err := diskio.Write(disk, input, offset, room, progress)
	if err == nil && exact && written < room {
		err = errors.New("the input is shorter than --length")
	}
	if err != nil {
		return fmt.Errorf("%w; wrote %d bytes from offset %d", err, written, offset)
	}
	return nil
}

// remainingSize returns how much is left of a regular file. An empty one counts
// as unknown, since files in /proc claim to be.
func remainingSize(input io.Reader) (size int64, known bool) {
	file, ok := input.(*os.File)
	if !ok {
		return 0, false
	}
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
		return 0, false
	}
	position, err := file.Seek(0, io.SeekCurrent)
	return max(0, info.Size()-position), err == nil
}

// showProgress draws a bar if w is a terminal. A total of 0 is unknown.
func showProgress(w io.Writer, total int64) (progress func(bytes int), finish func()) {
	if !cli.IsTerminal(w) {
		return func(int) {}, func() {}
	}
	template := pb.Full
	if total == 0 {
		template = `{{counters .}} {{speed .}}`
	}
	bar := pb.New64(total).SetTemplate(template).SetWriter(w).Set(pb.Bytes, true).Start()
	return func(bytes int) { bar.Add(bytes) }, func() { bar.Finish() }
}

func (c *commandLine) bench(disk *initiator.Disk, out io.Writer, offset, length int64) error {
	workload, err := c.workload(disk, c.BS, c.Depth, offset, length)
	if err != nil {
		return err
	}
	result, err := diskio.Bench(disk, workload)
	if err != nil {
		return err
	}
	return c.printBench(out, disk.Info(), result)
}

func (c *commandLine) workload(disk *initiator.Disk, size cli.Size, depth int, offset, length int64) (diskio.Workload, error) {
	workload := diskio.Workload{
		Write:    c.writeWorkload(),
		Random:   strings.HasPrefix(c.RW, "rand"),
		Size:     int(size),
		Depth:    depth,
		Duration: time.Duration(c.Time),
		Offset:   offset,
		Length:   length,
	}
	switch {
	case workload.Size%disk.BlockSize != 0 || offset%int64(disk.BlockSize) != 0:
		return workload, usageError("--bs and --offset must be multiples of the disk's block size, %d", disk.BlockSize)
	case workload.Size > disk.MaxTransfer:
		return workload, usageError("--bs %v is more than the %v that one command to this disk may move", size, cli.Size(disk.MaxTransfer))
	case int64(workload.Size) > length:
		return workload, usageError("--bs %v is more than the %d bytes to be used", size, length)
	}
	return workload, nil
}
