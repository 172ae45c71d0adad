package db

import (
	"fmt"
	"path/filepath"
)

// Ifaces lists the stored ifaces by name and then the built-in ones, as
// "-m iface" does.
func (s *Store) Ifaces() (Listing, error) {
	return s.settled(func(l *Listing) error {
		files, err := list(filepath.Join(s.root, ifacesDir), true)
		for _, file := range files {
			if name := file.Name(); name != exampleIface && !IsBuiltinIface(name) {
				named := New(Iface)
				named.values[KeyIfaceName] = name
				l.read(s.ifacePath(name), named)
			}
		}
		l.Records = append(l.Records, builtinIface(DefaultIface), builtinIface(ISERIface))
		return err
	})
}

// Iface returns a stored or built-in iface.
func (s *Store) Iface(name string) (*Record, error) {
	if IsBuiltinIface(name) {
		return builtinIface(name), nil
	}
	named, err := NewIface(name)
	if err != nil {
		return nil, err
	}
	return s.one(named, s.ifacePath(name))
}

func (s *Store) ifacePath(name string) string { return filepath.Join(s.root, ifacesDir, name) }

func (tx *Tx) putIface(r *Record) error {
	name := r.IfaceName()
	if IsBuiltinIface(name) {
		return invalidf("iface %s is a special interface and is not stored in %s.", name, filepath.Join(tx.root, ifacesDir))
	}
	if err := checkIfaceName(name); err != nil {
		return err
	}
	return tx.writeFile(tx.ifacePath(name), r.encode())
}

func (tx *Tx) deleteIface(name string) error {
	if IsBuiltinIface(name) {
		return invalidf("iface %s is a special interface and cannot be deleted.", name)
	}
	if err := checkIfaceName(name); err != nil {
		return err
	}
	if !exists(tx.ifacePath(name)) {
		return fmt.Errorf("%s: %w", tx.ifacePath(name), ErrNotFound)
	}
	return remove(tx.ifacePath(name))
}
