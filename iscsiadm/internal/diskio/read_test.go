package diskio

import (
	"bytes"
	"testing"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/testkit/targettest"
	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/scsi"
)

func TestISERReadNeverRepeatsAnEarlierChunk(t *testing.T) {
	const sent = StreamDepth * 512
	content := bytes.Repeat([]byte{0xaa}, 2*sent)
	reads := 0
	target := targettest.Start(t, targettest.Config{
		ISER: true, Disk: content, MaxBlocks: 1,
		Intercept: func(c *targettest.Conn, p targettest.PDU) bool {
			if p.Header.Opcode() != iscsi.OpSCSICommand || iscsi.ParseSCSICommand(&p.Header).CDB[0] != byte(scsi.Read10) {
				return false
			}
			if reads++; reads <= StreamDepth {
				return false
			}
			c.Fail(p, scsi.Good, scsi.Sense{})
			return true
		},
	})
	u, err := initiator.ParseURL(target.URL())
	if err != nil {
		t.Fatal(err)
	}
	s, err := initiator.Dial(u, initiator.Options{InitiatorName: "iqn.2026-01.test:initiator", Depth: StreamDepth})
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	disk, err := s.OpenDisk(0)
	if err != nil {
		t.Fatal(err)
	}
	var out bytes.Buffer
	if err := Read(disk, &out, 0, 2*sent, func(int) {}); err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(out.Bytes(), append(content[:sent:sent], make([]byte, sent)...)) {
		t.Error("the output is not the data sent and then zeros")
	}
}
