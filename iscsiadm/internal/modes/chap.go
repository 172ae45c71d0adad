package modes

import (
	"slices"

	"rdmastor/iscsiadm/internal/db"
)

// inheritNodeCHAP gives each discovered node the CHAP settings of the stored record that it succeeds.
// It must run before any record is written or deleted. A nil discovery is the firmware.
func (c *command) inheritNodeCHAP(store *db.Store, discovery *db.Record, nodes []*db.Record) error {
	config, err := c.readConfig()
	if err != nil {
		return err
	}
	byTarget := map[string][]*db.Record{}
	for _, node := range nodes {
		byTarget[node.Target()] = append(byTarget[node.Target()], node)
	}
	for target, discovered := range byTarget {
		stored, err := store.NodesOf(target)
		if err != nil {
			return err
		}
		vanished := slices.DeleteFunc(foundBy(stored.Records, discovery), func(old *db.Record) bool {
			return slices.ContainsFunc(discovered, func(node *db.Record) bool { return sameNode(old, node) })
		})
		for _, node := range discovered {
			if previous := findPreviousNode(node, stored.Records, vanished); previous != nil {
				config.InheritCHAP(node, previous)
			}
		}
	}
	return nil
}

// findPreviousNode returns the record that node succeeds, or nil. stored has the records
// of node's target, and vanished those of them whose portal the discovery no longer lists.
func findPreviousNode(node *db.Record, stored, vanished []*db.Record) *db.Record {
	for _, matches := range []func(*db.Record) bool{
		func(old *db.Record) bool { return sameNode(old, node) && old.TPGT() == node.TPGT() },
		// Storing node deletes its portal's record that has no TPGT, whatever the iface.
		func(old *db.Record) bool {
			return old.TPGT() == db.UnknownTPGT && old.Address() == node.Address() && old.Port() == node.Port()
		},
		// The target has changed the portal's TPGT.
		func(old *db.Record) bool { return sameNode(old, node) },
		// The target has moved to another portal.
		func(old *db.Record) bool {
			return old.IfaceName() == node.IfaceName() && slices.Contains(vanished, old)
		},
	} {
		if index := slices.IndexFunc(stored, matches); index >= 0 {
			return stored[index]
		}
	}
	return nil
}
