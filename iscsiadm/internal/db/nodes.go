package db

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
)

// Nodes lists the node records sorted by path, as "-m node" does.
func (s *Store) Nodes() (Listing, error) {
	return s.settled(func(l *Listing) error { return s.scanNodes(l, true) })
}

// NodesInDirectoryOrder lists the node records in the order in which
// open-iscsi acts on them and prints them under a discovery record.
func (s *Store) NodesInDirectoryOrder() (Listing, error) {
	return s.settled(func(l *Listing) error { return s.scanNodes(l, false) })
}

// NodesOf is Nodes for one target, and reads no other target's records.
func (s *Store) NodesOf(target string) (Listing, error) {
	return s.settled(func(l *Listing) error {
		if checkName("target name", target, maxValue) == nil {
			s.scanTarget(l, target, true)
		}
		return nil
	})
}

// Node returns the record for a session. If there is none with that portal
// group and iface, it returns the portal's record that has no group.
func (s *Store) Node(target, address string, port, tpgt int, iface string) (*Record, error) {
	named := namedNode(target, address, port, tpgt, iface)
	if err := named.checkNode(); err != nil {
		return nil, err
	}
	return s.one(named, s.nodePath(named), s.portalFile(named))
}

func namedNode(target, address string, port, tpgt int, iface string) *Record {
	r := New(Node)
	r.identifyNode(target, address, port, tpgt)
	r.values[KeyIfaceName] = iface
	return r
}

func (s *Store) scanNodes(l *Listing, sorted bool) error {
	targets, err := list(filepath.Join(s.root, nodesDir), sorted)
	for _, target := range targets {
		s.scanTarget(l, target.Name(), sorted)
	}
	return err
}

func (s *Store) scanTarget(l *Listing, target string, sorted bool) {
	entries := func(dir string) []fs.DirEntry {
		found, err := list(dir, sorted)
		if err != nil {
			l.Damaged = append(l.Damaged, &DamagedError{Path: dir, Err: err})
		}
		return found
	}
	dir := filepath.Join(s.root, nodesDir, target)
	for _, portal := range entries(dir) {
		path := filepath.Join(dir, portal.Name())
		address, port, tpgt, ok := splitPortal(portal.Name())
		switch {
		case !ok:
			l.Damaged = append(l.Damaged, &DamagedError{Path: path, Err: errors.New("its name is not ADDRESS,PORT[,TPGT]")})
		case portal.IsDir() || !portal.Type().IsRegular() && isDir(path):
			for _, iface := range entries(path) {
				l.read(filepath.Join(path, iface.Name()), namedNode(target, address, port, tpgt, iface.Name()))
			}
		default:
			l.read(path, namedNode(target, address, port, tpgt, DefaultIface))
		}
	}
}

// AddNode stores a new node and links it to the discovery record that found
// it, or to its own origin if from is nil. A record that exists is replaced if
// overwrite is set or it is damaged, and is otherwise left alone.
func (tx *Tx) AddNode(node, from *Record, overwrite bool) error {
	old, err := tx.Node(node.Target(), node.Address(), node.Port(), node.TPGT(), node.IfaceName())
	_, damaged := errors.AsType[*DamagedError](err)
	switch {
	case err == nil && !overwrite:
		return nil
	case err != nil && !damaged && !errors.Is(err, ErrNotFound):
		return err
	}
	if from != nil {
		node.values[KeyDiscoveryType] = OriginSendTargets
		node.values[KeyDiscoveryAddress] = from.Address()
		node.values[KeyDiscoveryPort] = strconv.Itoa(from.Port())
		// The link needs the discovery record's directory.
		if !isDir(tx.serverDir(discoveryDir, from.Address(), from.Port())) {
			if err := tx.putDiscovery(from); err != nil {
				return err
			}
		}
	}
	if old != nil && node.Get(KeyDiscoveryType) == OriginFirmware { // open-iscsi marks only one that it replaces.
		node.values[KeyStartup], node.values[KeyConnStartup] = "onboot", "onboot"
	}
	link := tx.linkPath(node)
	if old != nil && tx.linkPath(old) != link {
		if err := tx.unlinkNode(old); err != nil {
			return err
		}
	}
	// The record comes first, so that no link ever dangles.
	if err := tx.putNode(node); err != nil || link == "" {
		return err
	}
	return makeLink(tx.portalDir(node), link)
}

func (tx *Tx) putNode(node *Record) error {
	if err := node.checkNode(); err != nil {
		return err
	}
	if err := tx.writeFile(tx.nodePath(node), node.encode()); err != nil {
		return err
	}
	if node.TPGT() == UnknownTPGT {
		return nil
	}
	// open-iscsi would read the portal's file in preference to this record.
	return remove(tx.portalFile(node))
}

func (tx *Tx) unlinkNode(node *Record) error {
	if link := tx.linkPath(node); link != "" {
		return remove(link)
	}
	return nil
}

func (tx *Tx) deleteNode(node *Record) error {
	path := node.path
	if path == "" {
		if err := node.checkNode(); err != nil {
			return err
		}
		path = tx.nodePath(node)
	}
	if !exists(path) {
		return fmt.Errorf("%s: %w", path, ErrNotFound)
	}
	if err := tx.unlinkEverywhere(node); err != nil {
		return err
	}
	if err := remove(path); err != nil {
		return err
	}
	// Removing a directory fails, as it should, while other records are in it.
	top := filepath.Join(tx.root, nodesDir)
	for dir := filepath.Dir(path); len(dir) > len(top) && isDirItself(dir) && os.Remove(dir) == nil; {
		dir = filepath.Dir(dir)
	}
	return nil
}

func isDirItself(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.IsDir()
}

// unlinkEverywhere removes a node's link even if the record, being damaged,
// no longer says where that is.
func (tx *Tx) unlinkEverywhere(node *Record) error {
	name := linkName(node)
	if name == "" || exists(tx.linkPath(node)) {
		return tx.unlinkNode(node)
	}
	servers, err := list(filepath.Join(tx.root, discoveryDir), false)
	for _, server := range servers {
		if server.IsDir() {
			err = errors.Join(err, remove(filepath.Join(tx.root, discoveryDir, server.Name(), name)))
		}
	}
	return err
}
