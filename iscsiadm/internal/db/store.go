package db

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"rdmastor/internal/sys/durable"
)

// A Store is one database. It is safe for concurrent use.
type Store struct {
	root, lockDir string
	locked        bool // it belongs to a Tx
}

// Open returns the database of the system whose file tree starts at top, which
// is "/" except in tests. It creates nothing.
func Open(top string) *Store {
	return &Store{root: chooseRoot(top), lockDir: filepath.Join(top, "run/lock/iscsi")}
}

// Root returns the directory that holds the records.
func (s *Store) Root() string { return s.root }

func chooseRoot(top string) string {
	state, etc := filepath.Join(top, "var/lib/iscsi"), filepath.Join(top, "etc/iscsi")
	switch {
	case !exists(state):
		return etc
	case holdsRecords(state):
		return state
	case holdsRecords(etc):
		return etc
	case exists(filepath.Join(state, nodesDir)) || exists(filepath.Join(state, ifacesDir)):
		return state
	}
	return etc
}

func holdsRecords(root string) bool {
	return slices.ContainsFunc([]string{nodesDir, discoveryDir, ifacesDir}, func(dir string) bool {
		entries, err := list(filepath.Join(root, dir), false)
		// What cannot be read may hold records; using it reports the cause.
		return err != nil || slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() != exampleIface })
	})
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// list returns a directory's entries; a missing directory has none.
func list(dir string, sorted bool) ([]fs.DirEntry, error) {
	f, err := os.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	var entries []fs.DirEntry
	if err == nil {
		defer f.Close()
		entries, err = f.ReadDir(-1)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if sorted {
		slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	}
	return slices.DeleteFunc(entries, func(e fs.DirEntry) bool { return strings.HasPrefix(e.Name(), durable.StagingPrefix) }), nil
}

// A Listing is the records that could be read and the files that could not.
type Listing struct {
	Records []*Record
	Damaged []*DamagedError
}

// read adds the file at path, unless it has vanished. named is what the path
// says about the record.
func (l *Listing) read(path string, named *Record) {
	named.path = path
	content, err := readText(path)
	var r *Record
	if err == nil {
		r, err = parseRecord(named.kind, content)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		l.Damaged = append(l.Damaged, &DamagedError{Path: path, Record: named, Err: err})
	default:
		r.path = path
		if r.kind != Node {
			// These are looked up by path, so a copied file takes its new name.
			for key, value := range named.values {
				r.values[key] = value
			}
		}
		l.Records = append(l.Records, r)
	}
}

// settled runs scan, and again under the lock if it met damage: open-iscsi
// rewrites files in place, so an empty one may be about to fill.
func (s *Store) settled(scan func(*Listing) error) (Listing, error) {
	var l Listing
	if err := scan(&l); err != nil || len(l.Damaged) == 0 || s.locked {
		return l, err
	}
	// Without the lock the first answer stands, with its damage named.
	if held, err := acquire(s.lockDir); err == nil {
		defer held.release()
		l = Listing{}
		err = scan(&l)
		return l, err
	}
	return l, nil
}

// one reads the first of paths that exists.
func (s *Store) one(named *Record, paths ...string) (*Record, error) {
	l, err := s.settled(func(l *Listing) error {
		if i := slices.IndexFunc(paths, exists); i >= 0 {
			l.read(paths[i], named)
		}
		return nil
	})
	switch {
	case err != nil:
		return nil, err
	case len(l.Damaged) > 0:
		return nil, l.Damaged[0]
	case len(l.Records) == 0:
		return nil, fmt.Errorf("%s: %w", paths[0], ErrNotFound)
	}
	return l.Records[0], nil
}

// A Tx is a Store whose lock is held. What it reads stays true until it ends.
type Tx struct{ *Store }

// Change calls fn with the lock held and returns its error. Records that fn
// has written stay written. It must not wait on the network or call Change.
func (s *Store) Change(fn func(*Tx) error) error {
	held, err := acquire(s.lockDir)
	if err != nil {
		return fmt.Errorf("lock the database: %w", err)
	}
	defer held.release()
	sweep(s.root)
	return fn(&Tx{&Store{root: s.root, lockDir: s.lockDir, locked: true}})
}

// Put stores a record of any kind, replacing the one with the same identity.
// New nodes go through [Tx.AddNode], which also links them to their origin.
func (tx *Tx) Put(r *Record) error {
	switch r.kind {
	case Node:
		return tx.putNode(r)
	case Discovery:
		return tx.putDiscovery(r)
	default:
		return tx.putIface(r)
	}
}

// Delete removes a record of any kind. A discovery record takes with it the
// nodes that it found.
func (tx *Tx) Delete(r *Record) error {
	switch r.kind {
	case Node:
		return tx.deleteNode(r)
	case Discovery:
		return tx.deleteDiscovery(r)
	default:
		return tx.deleteIface(r.IfaceName())
	}
}
