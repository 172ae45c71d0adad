package db

import (
	"cmp"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"unicode"

	"rdmastor/internal/sys/durable"
)

const (
	nodesDir      = "nodes"
	ifacesDir     = "ifaces"
	discoveryDir  = "send_targets"
	discoveryFile = "st_config"
	exampleIface  = "iface.example" // shipped by packages; not a record
)

// checkName accepts a name that is one path element and survives being
// written to a record and read back. Targets choose some of these names.
func checkName(what, name string, maxLen int) error {
	switch {
	case name == "" || len(name) > maxLen:
		return invalidf("Invalid %s: it has %d bytes and must have from 1 to %d.", what, len(name), maxLen)
	case name == "." || name == ".." || name == emptyMark || strings.HasPrefix(name, durable.StagingPrefix):
		return invalidf("Invalid %s %q: the name is reserved.", what, name)
	case strings.Contains(name, "/") || strings.ContainsFunc(name, unicode.IsControl):
		return invalidf("Invalid %s %q: it holds a slash or a control character.", what, name)
	case trim(name) != name:
		return invalidf("Invalid %s %q: it begins or ends with a space.", what, name)
	}
	return nil
}

func checkIfaceName(name string) error { return checkName("iface name", name, maxIfaceName) }

func checkAddress(address string) error {
	if err := checkName("address", address, maxValue-len(",65535,65535")); err != nil {
		return err
	}
	if strings.Contains(address, ",") {
		return invalidf("Invalid address %q: it holds a comma.", address)
	}
	return nil
}

func (r *Record) checkNode() error {
	return cmp.Or(checkName("target name", r.Target(), maxValue), checkAddress(r.Address()), checkIfaceName(r.IfaceName()))
}

// portalFile is where a node is kept while its portal group is unknown.
func (s *Store) portalFile(node *Record) string {
	return filepath.Join(s.root, nodesDir, node.Target(), fmt.Sprintf("%s,%d", node.Address(), node.Port()))
}

func (s *Store) portalDir(node *Record) string {
	return s.portalFile(node) + "," + strconv.Itoa(node.TPGT())
}

func (s *Store) nodePath(node *Record) string {
	if node.TPGT() == UnknownTPGT {
		return s.portalFile(node)
	}
	return filepath.Join(s.portalDir(node), node.IfaceName())
}

func (s *Store) serverDir(origin, address string, port int) string {
	return filepath.Join(s.root, origin, fmt.Sprintf("%s,%d", address, port))
}

// linkName names the link to a node from its origin. It is "" if there can be none.
func linkName(node *Record) string {
	name := fmt.Sprintf("%s,%s,%d,%d,%s", node.Target(), node.Address(), node.Port(), node.TPGT(), node.IfaceName())
	const maxFileName = 255
	if node.TPGT() == UnknownTPGT || node.checkNode() != nil || len(name) > maxFileName {
		return ""
	}
	return name
}

// linkPath returns where a node's link belongs, or "" if it has none.
func (s *Store) linkPath(node *Record) string {
	name, server := linkName(node), node.Get(KeyDiscoveryAddress)
	switch origin := node.Get(KeyDiscoveryType); {
	case name == "":
		return ""
	case origin == OriginStatic || origin == OriginFirmware:
		return filepath.Join(s.root, origin, name)
	case (origin == OriginSendTargets || origin == OriginISNS) && checkAddress(server) == nil:
		return filepath.Join(s.serverDir(origin, server, node.Int(KeyDiscoveryPort)), name)
	}
	return ""
}

// splitPortal parses a file name of the form ADDRESS,PORT[,TPGT].
func splitPortal(name string) (address string, port, tpgt int, ok bool) {
	address, rest, _ := strings.Cut(name, ",")
	portText, tpgtText, grouped := strings.Cut(rest, ",")
	port, err := strconv.Atoi(portText)
	tpgt = UnknownTPGT
	if err == nil && grouped {
		tpgt, err = strconv.Atoi(tpgtText)
	}
	return address, port, tpgt, err == nil
}
