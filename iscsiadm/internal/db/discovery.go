package db

import (
	"path/filepath"
)

// Discoveries lists the SendTargets records in directory order, as open-iscsi does.
func (s *Store) Discoveries() (Listing, error) {
	return s.settled(func(l *Listing) error {
		servers, err := list(filepath.Join(s.root, discoveryDir), false)
		for _, server := range servers {
			if address, port, _, ok := splitPortal(server.Name()); ok {
				l.read(discoveryPath(filepath.Join(s.root, discoveryDir, server.Name())), namedDiscovery(address, port))
			}
		}
		return err
	})
}

// Discovery returns the SendTargets record for a portal.
func (s *Store) Discovery(address string, port int) (*Record, error) {
	if err := checkAddress(address); err != nil {
		return nil, err
	}
	return s.one(namedDiscovery(address, port), discoveryPath(s.serverDir(discoveryDir, address, port)))
}

// FoundBy reports whether a node came from the given discovery record.
func (r *Record) FoundBy(discovery *Record) bool {
	return r.Get(KeyDiscoveryType) == OriginSendTargets &&
		r.Get(KeyDiscoveryAddress) == discovery.Address() && r.Int(KeyDiscoveryPort) == discovery.Port()
}

func namedDiscovery(address string, port int) *Record {
	r := New(Discovery)
	r.identifyDiscovery(address, port)
	return r
}

// discoveryPath allows for the oldest layout, a file in place of the directory.
func discoveryPath(server string) string {
	if isDir(server) {
		return filepath.Join(server, discoveryFile)
	}
	return server
}

func (tx *Tx) putDiscovery(r *Record) error {
	if err := checkAddress(r.Address()); err != nil {
		return err
	}
	dir := tx.serverDir(discoveryDir, r.Address(), r.Port())
	if isDir(dir) {
		return tx.writeFile(filepath.Join(dir, discoveryFile), r.encode())
	}
	// open-iscsi complains of a directory without its record, so both appear at once.
	return writeDir(dir, discoveryFile, r.encode())
}

func (tx *Tx) deleteDiscovery(r *Record) error {
	if err := checkAddress(r.Address()); err != nil {
		return err
	}
	dir := tx.serverDir(discoveryDir, r.Address(), r.Port())
	nodes, err := tx.Nodes()
	if err != nil {
		return err
	}
	var found []*Record
	for _, node := range nodes.Records {
		// open-iscsi goes by links, which a node with no portal group lacks.
		if node.FoundBy(r) && node.TPGT() != UnknownTPGT {
			found = append(found, node)
		}
	}
	for _, d := range nodes.Damaged {
		if d.Record != nil && linkName(d.Record) != "" && exists(filepath.Join(dir, linkName(d.Record))) {
			found = append(found, d.Record)
		}
	}
	// The nodes go first, so that an interrupted delete can be repeated.
	for _, node := range found {
		if err := tx.deleteNode(node); err != nil {
			return err
		}
	}
	return removeDir(dir)
}

// ISNSServers names the iSNS discovery records, which [Store.Discoveries] leaves out.
func (s *Store) ISNSServers() (names []string) {
	servers, _ := list(filepath.Join(s.root, OriginISNS), true) // They are only mentioned.
	for _, server := range servers {
		names = append(names, server.Name())
	}
	return names
}
