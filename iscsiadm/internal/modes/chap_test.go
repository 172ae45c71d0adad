package modes

import (
	"cmp"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/sessions"
)

const authPrefix = "node.session.auth."

var chapKeys = []string{"authmethod", "username", "password", "username_in", "password_in", "chap_algs"}

func formatCHAP(node *db.Record) string {
	var values []string
	for _, key := range chapKeys {
		values = append(values, cmp.Or(node.Get(authPrefix+key), "-"))
	}
	return strings.Join(values, " ")
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestRediscoveryInheritsCHAP(t *testing.T) {
	const target, address, storedCHAP = "iqn.2026-01.test:disk", "192.0.2.1", "CHAP host secret target secret-in SHA256"
	for name, c := range map[string]struct {
		// config has the lines of iscsid.conf, without authPrefix.
		config, storedAddress, expected string
		storedTPGT                      int
		op                              admin.Op
		firmware, addsPortal            bool
	}{
		"default operations":    {expected: storedCHAP},
		"update":                {op: admin.OpUpdate, expected: storedCHAP},
		"new":                   {op: admin.OpNew, expected: storedCHAP},
		"nonpersistent":         {op: admin.OpNonpersistent, expected: storedCHAP},
		"firmware":              {firmware: true, expected: storedCHAP},
		"record without a TPGT": {storedTPGT: db.UnknownTPGT, expected: storedCHAP},
		"changed TPGT":          {storedTPGT: 2, expected: storedCHAP},
		"moved portal":          {storedAddress: "192.0.2.2", expected: storedCHAP},
		"additional portal":     {storedAddress: "192.0.2.2", addsPortal: true, expected: "None - - - - MD5"},
		"outgoing credential":   {config: "username=u password=p", expected: "CHAP u p target secret-in SHA256"},
		"incoming credential":   {config: "username_in=u password_in=p", expected: "CHAP host secret u p SHA256"},
		"half credentials":      {config: "username=u password_in=p", expected: storedCHAP},
		"explicit defaults":     {config: "authmethod=None chap_algs=md5", expected: "None host secret target secret-in MD5"},
		"algorithms":            {config: "chap_algs=SHA1", expected: "CHAP host secret target secret-in SHA1"},
		"invalid algorithms":    {config: "chap_algs=CRC", expected: storedCHAP},
	} {
		t.Run(name, func(t *testing.T) {
			root, text := t.TempDir(), ""
			for line := range strings.FieldsSeq(c.config) {
				text += authPrefix + line + "\n"
			}
			configPath := filepath.Join(root, "iscsid.conf")
			requireNoError(t, os.WriteFile(configPath, []byte(text), 0o600))
			config, err := db.ReadConfig(configPath)
			requireNoError(t, err)
			var discovery *db.Record
			if !c.firmware {
				discovery, err = config.NewDiscovery(address, defaultPort)
				requireNoError(t, err)
			}
			newNode := func(address string, tpgt int) *db.Record {
				node, err := config.NewNode(target, address, defaultPort, tpgt, nil)
				requireNoError(t, err)
				if c.firmware {
					requireNoError(t, node.Set(db.KeyDiscoveryType, db.OriginFirmware))
				}
				return node
			}
			store, stored := db.Open(root), newNode(cmp.Or(c.storedAddress, address), cmp.Or(c.storedTPGT, 1))
			for i, value := range strings.Fields(storedCHAP) {
				requireNoError(t, stored.Set(authPrefix+chapKeys[i], value))
			}
			requireNoError(t, store.Change(func(tx *db.Tx) error { return tx.AddNode(stored, discovery, true) }))

			nodes := []*db.Record{newNode(address, 1)}
			if c.addsPortal {
				nodes = append(nodes, newNode(c.storedAddress, 1))
			}
			streams := admin.Streams{Out: io.Discard, Err: t.Output()}
			run := &command{Streams: streams, o: &admin.Options{Op: c.op}, store: store, config: config, sessions: sessions.New(streams, db.Version), hosts: resolver{}}
			requireNoError(t, run.useDiscovered(discovery, nodes))
			saved, err := store.Node(target, address, defaultPort, 1, db.DefaultIface)
			requireNoError(t, err)
			if formatCHAP(saved) != c.expected || formatCHAP(nodes[0]) != c.expected {
				t.Errorf("stored %q, and a login uses %q; expected %q", formatCHAP(saved), formatCHAP(nodes[0]), c.expected)
			}
		})
	}
}
