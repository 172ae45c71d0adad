package config

import (
	"cmp"
	"slices"
)

// FindStore returns the store that a LUN maps to for an initiator, or nil. It does not check whether the initiator may log in.
func (t *TPG) FindStore(initiator string, lun uint16) *Store {
	mappings := t.LUNs
	if acl := t.findACL(initiator); acl != nil {
		mappings = acl.LUNs
	}
	if i, found := slices.BinarySearchFunc(mappings, lun, func(m Mapping, lun uint16) int { return cmp.Compare(m.LUN, lun) }); found {
		return mappings[i].Store
	}
	return nil
}
