package sdp

import (
	"fmt"
	"io"
	"net"
	"testing"
)

func tcpPair(b *testing.B) (net.Conn, net.Conn) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(b, err)
	defer l.Close()
	dialler, err := net.Dial("tcp", l.Addr().String())
	must(b, err)
	acceptor, err := l.Accept()
	must(b, err)
	return dialler, acceptor
}

// compare runs client against serve on TCP and in each mode, with messages of each size.
func compare(b *testing.B, sizes []int, client, serve func(net.Conn, []byte) error) {
	for _, size := range sizes {
		for _, transport := range []struct {
			name string
			pair func(*testing.B) (net.Conn, net.Conn)
		}{
			{"tcp", tcpPair},
			{"bcopy", func(b *testing.B) (net.Conn, net.Conn) { return pair(b, bcopy) }},
			{"zcopy", func(b *testing.B) (net.Conn, net.Conn) { return pair(b, zcopy) }},
		} {
			b.Run(fmt.Sprintf("%d/%s", size, transport.name), func(b *testing.B) {
				near, far := transport.pair(b)
				served := make(chan struct{})
				go func() {
					defer close(served)
					for p := noise(size); serve(far, p) == nil; {
					}
					_ = far.Close()
				}()
				p := noise(size)
				b.SetBytes(int64(size))
				b.ReportAllocs()
				for b.Loop() {
					if err := client(near, p); err != nil {
						b.Fatal(err)
					}
				}
				must(b, near.Close())
				<-served
			})
		}
	}
}

func put(c net.Conn, p []byte) error {
	_, err := c.Write(p)
	return err
}

func get(c net.Conn, p []byte) error {
	_, err := io.ReadFull(c, p)
	return err
}

func inOrder(first, second func(net.Conn, []byte) error) func(net.Conn, []byte) error {
	return func(c net.Conn, p []byte) error {
		if err := first(c, p); err != nil {
			return err
		}
		return second(c, p)
	}
}

func BenchmarkStream(b *testing.B) { compare(b, []int{64, 16 << 10, 1 << 20}, put, get) }

func BenchmarkRoundTrip(b *testing.B) {
	compare(b, []int{1, 16 << 10}, inOrder(put, get), inOrder(get, put))
}
