package db

import (
	"bytes"
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"
)

// FuzzRecordFile holds that a record that has been read can be written and read back.
func FuzzRecordFile(f *testing.F) {
	f.Add([]byte(contents("testdata/node-2.0-869")), uint8(0))
	f.Add([]byte(contents("testdata/node-2.1.11")), uint8(0))
	f.Add(must(testConfig().NewDiscovery(testAddress, 3260)).encode(), uint8(1))
	f.Add([]byte("\ufeffIFACE.transport_name = iser\r\nunknown = <empty>\r\n"), uint8(2))
	f.Add([]byte("\xff\xfea\x00=\x00b\x00"), uint8(2))
	f.Add([]byte("node.session.auth.chap_algs = SHA512"), uint8(1))
	path := filepath.Join(f.TempDir(), "record")
	f.Fuzz(func(t *testing.T, file []byte, which uint8) {
		kind := []Kind{Node, Discovery, Iface}[which%3]
		content, err := readText(plant(t, path, string(file)))
		if err != nil {
			return
		}
		record, err := parseRecord(kind, content)
		if err != nil {
			return
		}
		written := record.encode()
		again, err := parseRecord(kind, string(written))
		if err != nil {
			t.Fatalf("%v in\n%s", err, written)
		}
		wantText(t, "the record read back", string(again.encode()), string(written))
	})
}

// FuzzSettingsFile reads a file as iscsid.conf and as initiatorname.iscsi.
func FuzzSettingsFile(f *testing.F) {
	f.Add([]byte(contents("testdata/iscsid.conf")))
	f.Add([]byte(contents("testdata/initiatorname.iscsi")))
	f.Add([]byte("NODE.session.cmds_max = 0x10\rnode.startup = never\nnode.session.auth.chap_algs = md5,,x\n="))
	path := filepath.Join(f.TempDir(), "settings")
	f.Fuzz(func(t *testing.T, file []byte) {
		plant(t, path, string(file))
		if id, err := ReadInitiator(path); err == nil && (id.Name == "" || len(id.Name) > maxValue || strings.ContainsAny(id.Name, "\x00\n\x1b")) {
			t.Errorf("the initiator is named %q", id.Name)
		}
		config, err := ReadConfig(path)
		if err != nil {
			return
		}
		node, err := config.NewNode(testTarget, testAddress, 3260, 1, builtinIface(DefaultIface))
		check(t, err)
		stored, err := parseRecord(Node, string(node.encode()))
		if err != nil || stored.Target() != testTarget || stored.Address() != testAddress {
			t.Errorf("%v in the record that it seeds:\n%s", err, node.encode())
		}
	})
}

// FuzzRecordJSON holds that no value from the control socket can add a line to a file.
func FuzzRecordJSON(f *testing.F) {
	f.Add(must(json.Marshal(newNode(testTarget, 1, ISERIface))))
	f.Add([]byte(`{"kind": "node", "values": {"node.name": "YQpiID0gYw=="}}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		var record Record
		if record.UnmarshalJSON(text) != nil {
			return
		}
		for _, s := range assignments(string(record.encode())) {
			if schemas[record.kind].byKey[s.Key] == nil {
				t.Errorf("its file has the key %q", s.Key)
			}
		}
		var again Record
		check(t, again.UnmarshalJSON(must(record.MarshalJSON())))
		if !bytes.Equal(again.encode(), record.encode()) {
			t.Errorf("sent on, it becomes\n%s", again.encode())
		}
	})
}
