package initiator

import (
	"encoding/hex"
	"slices"
	"strings"
	"sync"
	"testing"

	"rdmastor/internal/testkit/targettest"
	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/scsi"
)

func TestParseDeviceID(t *testing.T) {
	const t10, naa, port = "0201000441422000", "010300083000000100000001", "0114000400000001"
	for page, expected := range map[string]DeviceID{
		"0083001c" + t10 + naa + port: {"naa.3000000100000001", "t10.AB"},
		"7f83000c" + naa:              nil, // The LUN is absent.
		"00830014" + naa:              nil, // The page is truncated.
		"00830008" + naa:              nil, // The designator is truncated.
		"0080000c" + naa:              nil,
		"00830008" + port:             nil,
		"0083":                        nil,
	} {
		data, _ := hex.DecodeString(page)
		if id := ParseDeviceID(data); !slices.Equal(id, expected) {
			t.Errorf("page %s: got %q, expected %q", page, id, expected)
		}
	}
}

func TestDeviceIDDiffers(t *testing.T) {
	for _, c := range []struct {
		known, current string
		expected       bool
	}{
		{"naa.61 t10.A", "naa.61 t10.B", false},
		{"naa.61 t10.A", "naa.62 t10.A", true},
		{"naa.6001 naa.31", "naa.6002 naa.31", true},
		{"naa.31", "naa.6001 naa.31", false},
		{"naa.61 naa.62", "naa.62", false},
		{"naa.61 t10.A", "t10.A", false},
		{"t10.A", "t10.AB", true},
		{"naa.61", "eui.61", true},
		{"naa.61", "", false},
		{"", "naa.61", false},
	} {
		if differs := DeviceID(strings.Fields(c.known)).Differs(strings.Fields(c.current)); differs != c.expected {
			t.Errorf("%q and %q: Differs is %v", c.known, c.current, differs)
		}
	}
}

func TestReadDeviceIDsSendsOnlyPage83(t *testing.T) {
	bothTransports(t, func(t *testing.T, iser bool) {
		var lock sync.Mutex
		var commands []string
		target := targettest.Start(t, targettest.Config{ISER: iser, Intercept: func(c *targettest.Conn, p targettest.PDU) bool {
			if p.Header.Opcode() != iscsi.OpSCSICommand {
				return false
			}
			command := iscsi.ParseSCSICommand(&p.Header)
			lock.Lock()
			defer lock.Unlock()
			commands = append(commands, hex.EncodeToString(command.CDB[:3]))
			if command.LUN != 0 {
				c.Fail(p, scsi.CheckCondition, scsi.Sense{Key: scsi.IllegalRequest, Code: scsi.LUNNotSupported})
			}
			return command.LUN != 0
		}})
		u, err := ParseURL(target.URL())
		if err != nil {
			t.Fatal(err)
		}
		ids, err := ReadDeviceIDs(u, Options{InitiatorName: testName}, []uint16{3, 0})
		if len(ids) != 1 || len(ids[0]) == 0 || ids[0][0] != "naa."+targettest.WWID[1:] || err != nil {
			t.Errorf("got %v, %v; expected WWID %s for LUN 0 only", ids, err, targettest.WWID)
		}
		lock.Lock()
		defer lock.Unlock()
		if expected := []string{"120183", "120183"}; !slices.Equal(commands, expected) {
			t.Errorf("the CDBs begin with %q; expected %q", commands, expected)
		}
	})
}
