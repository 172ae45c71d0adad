package sdp

import (
	"io"
	"net"
	"os"
)

// Read returns the next bytes of the stream, and io.EOF only after the peer has
// closed its direction in good order.
func (c *Conn) Read(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n, err := c.read(p)
	if err != nil && err != io.EOF { //nolint:errorlint // Only read's own io.EOF is the end of the stream.
		return n, c.opError("read", err)
	}
	return n, err
}

func (c *Conn) read(p []byte) (int, error) {
	defer c.timeOffer()
	if err := c.takeTurn(&c.reading, c.readInterrupted); err != nil {
		return 0, err
	}
	defer c.endTurn(&c.reading)
	for {
		switch err := c.readInterrupted(); {
		case err != nil || len(p) == 0:
			return 0, err
		case c.inbox.len > 0:
			return c.copyIn(p), nil
		case c.disconnReceived:
			return 0, io.EOF
		case c.err != nil:
			return 0, c.err
		case c.offer.fetchable():
			if n := c.fetch(p); n > 0 {
				return n, nil
			}
			if c.err != nil && !c.closed {
				return 0, c.err // it says more than a deadline that has passed meanwhile
			}
		default:
			c.await()
		}
	}
}

func (c *Conn) readInterrupted() error {
	switch {
	case c.closed:
		return net.ErrClosed
	case c.readDeadline.passed:
		return os.ErrDeadlineExceeded
	}
	return nil
}

// copyIn moves bytes from the inbox to p.
func (c *Conn) copyIn(p []byte) (n int) {
	for n < len(p) && c.inbox.len > 0 {
		oldest := c.inbox.at(0)
		copied := copy(p[n:], oldest.unread)
		n += copied
		if oldest.unread = oldest.unread[copied:]; len(oldest.unread) == 0 {
			c.repost(c.inbox.pop())
		}
	}
	c.stats.BcopyReceived += int64(n)
	c.sendControl()
	return n
}
