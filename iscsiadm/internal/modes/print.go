package modes

import (
	"fmt"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/iscsiadm/internal/db"
)

func portalText(node *db.Record) string {
	if address := node.Address(); !strings.Contains(address, ":") {
		return cli.Printable(fmt.Sprintf("%s:%d", address, node.Port()))
	}
	return cli.Printable(fmt.Sprintf("[%s]:%d", node.Address(), node.Port()))
}

func describe(node *db.Record) string {
	return cli.Printable(fmt.Sprintf("[iface: %s, target: %s, portal: %s,%d]", node.IfaceName(), node.Target(), node.Address(), node.Port()))
}

func describeBinding(node *db.Record) string {
	return cli.Printable(fmt.Sprintf("[%s:[hw=%s,ip=%s,net_if=%s,iscsi_if=%s] %s,%d,%d %s]",
		node.Transport(), node.Get(db.KeyHWAddress), node.Get(db.KeyIPAddress), node.Get(db.KeyNetdev), node.IfaceName(),
		node.Address(), node.Port(), node.TPGT(), node.Target()))
}

// flatText has a line for each node. "-m node" prints an unknown portal group
// as an unsigned number, and discovery as -1.
func flatText(nodes []*db.Record, unsigned bool) string {
	var text strings.Builder
	for _, node := range nodes {
		tpgt := int64(node.TPGT())
		if unsigned {
			tpgt = int64(uint32(tpgt))
		}
		fmt.Fprintf(&text, "%s,%d %s\n", portalText(node), tpgt, cli.Printable(node.Target()))
	}
	return text.String()
}

// A tree is one of the forms that -P 1 gives to nodes.
type tree struct {
	indent string
	// everyPortal repeats a portal for each of its ifaces.
	everyPortal bool
	ifaces      bool
}

func (t tree) text(nodes []*db.Record) string {
	var text strings.Builder
	var target, portal string
	for _, node := range nodes {
		if node.Target() != target {
			target, portal = node.Target(), ""
			fmt.Fprintf(&text, "%sTarget: %s\n", t.indent, cli.Printable(target))
		}
		if next := portalText(node); next != portal || t.everyPortal {
			portal = next
			fmt.Fprintf(&text, "%s\tPortal: %s,%d\n", t.indent, portal, node.TPGT())
		}
		if t.ifaces {
			fmt.Fprintf(&text, "\t\tIface Name: %s\n", cli.Printable(node.IfaceName()))
		}
	}
	return text.String()
}

func (c *command) recordText(records []*db.Record) string {
	var text strings.Builder
	for _, record := range records {
		_ = record.Print(&text, c.o.ShowSecrets) // A Builder does not fail.
	}
	return text.String()
}

func (c *command) printNodes(nodes []*db.Record, text func([]*db.Record) string) error {
	if !c.o.JSON {
		c.Printf("%s", text(nodes))
	} else if err := c.printNodesJSON(nodes); err != nil {
		return err
	}
	if len(nodes) == 0 {
		return errNoRecords
	}
	return nil
}
