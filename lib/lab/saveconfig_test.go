package lab_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"rdmastor/lab"
)

// A storageObject is an entry of targetcli's saveconfig.json.
type storageObject struct {
	Plugin    string `json:"plugin"`
	Name      string `json:"name"`
	Dev       string `json:"dev,omitempty"`
	Size      int64  `json:"size,omitempty"`
	WWN       string `json:"wwn,omitempty"`
	WriteBack bool   `json:"write_back,omitempty"`

	Attributes storageAttributes `json:"attributes,omitzero"`
}

type storageAttributes struct {
	BlockSize      int `json:"block_size"`
	Unmap          int `json:"emulate_tpu"`
	WriteSameUnmap int `json:"emulate_tpws"`
}

// saveconfig writes a configuration in which every target offers all objects,
// to anyone, on every address: iSCSI and iSER on port 3260.
func saveconfig(t *testing.T, l *lab.Lab, targets []string, objects ...storageObject) string {
	t.Helper()
	type object = map[string]any
	var luns, entries []object
	for index, o := range objects {
		luns = append(luns, object{"index": index, "storage_object": "/backstores/" + o.Plugin + "/" + o.Name})
	}
	for _, name := range targets {
		entries = append(entries, object{"fabric": "iscsi", "wwn": name, "tpgs": []object{{
			"tag": 1, "enable": true, "luns": luns,
			"attributes": object{"authentication": 0, "generate_node_acls": 1, "demo_mode_write_protect": 0},
			"portals":    []object{{"ip_address": "0.0.0.0", "port": 3260, "iser": true}},
		}}})
	}
	text, err := json.Marshal(object{"storage_objects": objects, "targets": entries})
	if err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(l.TempDir(t), "saveconfig.json")
	if err := os.WriteFile(path, text, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}
