package diskio

import (
	"cmp"
	"fmt"
	"io"

	"rdmastor/internal/iscsi/initiator"
)

// Read copies length bytes of the disk from offset to out, and tells progress
// of each piece. After a failure, out has the pieces before it and no others.
func Read(disk *initiator.Disk, out io.Writer, offset, length int64, progress func(bytes int)) error {
	p, free := newPipeline(disk)
	filled := make(chan *chunk, StreamDepth)
	outcome := make(chan error, 1)
	go func() {
		defer disk.Wake()
		for c := range filled {
			if _, err := out.Write(c.stream()); err != nil {
				outcome <- fmt.Errorf("writing the output: %w", err)
				return
			}
			progress(len(c.stream()))
			free <- c
			disk.Wake()
		}
		outcome <- nil
	}()

	overRDMA := disk.Info().Params.RDMAExtensions
	var err error
	position, end := offset, offset+length
	for err == nil && len(outcome) == 0 && (position < end || len(p.inFlight) > 0) {
		for position < end && len(free) > 0 {
			c := <-free
			c.cover(position, end, disk.BlockSize)
			disk.PrepareRead(&c.command, c.blocks(disk.BlockSize), c.start)
			if overRDMA {
				// RDMA Writes cannot be counted: what a faulty target leaves
				// out must not show an earlier chunk.
				clear(c.command.Data)
			}
			p.submit(c)
			position += int64(len(c.stream()))
		}
		err = p.advance(func(c *chunk) { filled <- c })
	}
	p.drain()
	close(filled)
	for len(outcome) == 0 {
		if p.wait() != nil {
			break // What has been read is still good.
		}
	}
	return cmp.Or(err, <-outcome)
}
