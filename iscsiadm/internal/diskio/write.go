package diskio

import (
	"cmp"
	"errors"
	"fmt"
	"io"

	"rdmastor/internal/iscsi/initiator"
)

// ErrTooLong means that Write filled its room and the input had more.
var ErrTooLong = errors.New("the input is longer than the disk")

// Write copies in to the disk from offset, into room bytes at most, and then
// flushes the disk's cache. It tells progress of each piece, and returns how
// many bytes the disk acknowledged without a gap; after a failure some later
// ones may have been written too. After an error a read of in may still be blocked.
func Write(disk *initiator.Disk, in io.Reader, offset, room int64, progress func(bytes int)) (written int64, err error) {
	p, free := newPipeline(disk)
	filled := make(chan *chunk, StreamDepth)
	outcome := make(chan error, 1)
	stop := make(chan struct{})
	defer close(stop)
	go func() {
		outcome <- fill(disk, in, offset, offset+room, free, filled, stop)
		disk.Wake()
	}()
	retire := func(c *chunk) {
		written += int64(len(c.stream()))
		progress(len(c.stream()))
		free <- c
	}

	for err == nil {
		inputEnded := len(outcome) > 0 // before looking for the last chunks
		for err == nil && len(filled) > 0 {
			c := <-filled
			if err = keepNeighbours(disk, c); err == nil {
				disk.PrepareWrite(&c.command, c.blocks(disk.BlockSize), c.start)
				p.submit(c)
			}
		}
		if err == nil && inputEnded && len(p.inFlight) == 0 {
			err = <-outcome
			break
		}
		if err == nil {
			err = p.advance(retire)
		}
	}
	p.drain()
	flushErr := disk.Sync()
	if errors.Is(err, ErrTooLong) && flushErr != nil {
		return written, flushErr // It casts doubt on what did fit.
	}
	return written, cmp.Or(err, flushErr)
}

// fill cuts in into chunks for the disk's bytes from position to end.
func fill(disk *initiator.Disk, in io.Reader, position, end int64, free <-chan *chunk, filled chan<- *chunk, stop <-chan struct{}) error {
	for position < end {
		var c *chunk
		select {
		case c = <-free:
		case <-stop:
			return nil
		}
		c.cover(position, end, disk.BlockSize)
		n, ended, err := readFull(in, c.stream())
		if n > 0 {
			c.tail = c.head + n
			position += int64(n)
			filled <- c
			disk.Wake()
		}
		if ended {
			return err
		}
	}
	n, _, err := readFull(in, make([]byte, 1))
	if n > 0 {
		return ErrTooLong
	}
	return err
}

// readFull does not take the end of the input for an error.
func readFull(in io.Reader, p []byte) (n int, ended bool, err error) {
	n, err = io.ReadFull(in, p)
	switch {
	case err == nil:
		return n, false, nil
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		return n, true, nil
	}
	return n, true, fmt.Errorf("reading the input: %w", err)
}

// keepNeighbours completes c's first and last blocks with what the disk holds.
// No other chunk shares a block with c.
func keepNeighbours(disk *initiator.Disk, c *chunk) error {
	if c.head > 0 {
		block, err := readBlock(disk, c.start)
		if err != nil {
			return err
		}
		copy(c.buffer[:c.head], block)
	}
	if used := c.tail % disk.BlockSize; used > 0 {
		block, err := readBlock(disk, c.start+int64(c.tail-used))
		if err != nil {
			return err
		}
		copy(c.buffer[c.tail:], block[used:])
	}
	return nil
}

func readBlock(disk *initiator.Disk, offset int64) ([]byte, error) {
	var c initiator.Command
	disk.PrepareRead(&c, make([]byte, disk.BlockSize), offset)
	if err := disk.Do(&c); err != nil {
		return nil, fmt.Errorf("reading the block at offset %d, to keep the rest of it: %w", offset, err)
	}
	return c.Data, nil
}
