package netlink

import (
	"bytes"
	"encoding/binary"
	"reflect"
	"testing"

	"golang.org/x/sys/unix"
)

func FuzzEventKeepsNothingOfItsBuffer(f *testing.F) {
	for _, kind := range []Kind{Statistics, ReceivedPDU, ConnectionFailed, Destroyed, Unbound, interfaceError} {
		message := bytes.Repeat([]byte{1}, unix.NLMSG_HDRLEN+eventSize+200)
		binary.NativeEndian.PutUint32(message[unix.NLMSG_HDRLEN:], uint32(kind))
		f.Add(message)
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		want, _ := parseEvent(message)
		reused := bytes.Clone(message)
		event, _ := parseEvent(reused)
		if clear(reused); !reflect.DeepEqual(event, want) {
			t.Errorf("%+v became %+v", want, event)
		}
		if len(event.Data) > event.Header.DataLength() {
			t.Errorf("%d bytes of data for a PDU with %d", len(event.Data), event.Header.DataLength())
		}
	})
}
