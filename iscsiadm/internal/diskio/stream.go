// Package diskio copies between a remote disk and a stream, and measures a disk.
package diskio

import (
	"fmt"

	"rdmastor/internal/iscsi/initiator"
)

const (
	// StreamDepth is how many commands Read and Write keep in flight.
	StreamDepth = 8
	chunkSize   = 512 << 10
)

// A chunk is one command's worth of a stream. It passes between two goroutines,
// so that the session answers its target however long the stream blocks.
type chunk struct {
	command initiator.Command
	// buffer is whole blocks from the disk's byte start. Its bytes from head to
	// tail belong to the stream.
	buffer     []byte
	start      int64
	head, tail int
	finished   bool
}

// A pipeline runs chunks' commands at once and gives them back in order.
type pipeline struct {
	disk     *initiator.Disk
	chunks   []chunk
	inFlight []*chunk
}

// newPipeline also returns a channel that holds all the chunks.
func newPipeline(disk *initiator.Disk) (*pipeline, chan *chunk) {
	p := &pipeline{disk: disk, chunks: make([]chunk, StreamDepth)}
	size := min(disk.MaxTransfer, roundUp(chunkSize, disk.BlockSize))
	free := make(chan *chunk, StreamDepth)
	for i := range p.chunks {
		p.chunks[i] = chunk{command: initiator.Command{ID: i}, buffer: make([]byte, size)}
		free <- &p.chunks[i]
	}
	return p, free
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// cover gives c as much as it can hold of the disk from position to end.
func (c *chunk) cover(position, end int64, blockSize int) {
	c.head = int(position % int64(blockSize))
	c.start = position - int64(c.head)
	c.tail = int(min(int64(len(c.buffer)), end-c.start))
}

func (c *chunk) stream() []byte { return c.buffer[c.head:c.tail] }

func (c *chunk) blocks(blockSize int) []byte { return c.buffer[:roundUp(c.tail, blockSize)] }

func (p *pipeline) submit(c *chunk) {
	c.finished = false
	p.inFlight = append(p.inFlight, c)
	p.disk.Submit(&c.command)
}

func (p *pipeline) wait() error {
	commands, err := p.disk.Wait()
	for _, command := range commands {
		p.chunks[command.ID].finished = true
	}
	return err
}

// advance waits once, and passes the oldest chunks to retire if they have succeeded.
func (p *pipeline) advance(retire func(*chunk)) error {
	if err := p.wait(); err != nil {
		return err
	}
	for len(p.inFlight) > 0 && p.inFlight[0].finished {
		c := p.inFlight[0]
		if c.command.Err != nil {
			return commandError(&c.command, c.start)
		}
		p.inFlight = p.inFlight[1:]
		retire(c)
	}
	return nil
}

// drain waits out the commands behind a failure, so that the session can go on.
func (p *pipeline) drain() {
	for _, c := range p.inFlight {
		for !c.finished {
			if p.wait() != nil {
				return
			}
		}
	}
}

func commandError(c *initiator.Command, offset int64) error {
	verb := "reading"
	if c.Write {
		verb = "writing"
	}
	return fmt.Errorf("%s %d bytes at offset %d: %w", verb, len(c.Data), offset, c.Err)
}
