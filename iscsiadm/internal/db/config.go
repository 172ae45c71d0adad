package db

import (
	"errors"
	"fmt"
	"io/fs"
	"strconv"
	"strings"
	"unicode"
)

// Where open-iscsi keeps its settings, whichever root holds the records.
const (
	ConfigFile        = "/etc/iscsi/iscsid.conf"
	InitiatorNameFile = "/etc/iscsi/initiatorname.iscsi"
)

// A Config is iscsid.conf. It seeds new records and never reaches stored ones.
type Config struct {
	// Warnings name the wrong lines, and those that may not do what was meant.
	Warnings []Warning

	node, discovery *Record
	other           map[string]string
}

// ReadConfig reads an iscsid.conf. A missing file gives the built-in defaults.
func ReadConfig(path string) (*Config, error) {
	content, err := readText(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	c := &Config{node: New(Node), discovery: New(Discovery), other: map[string]string{}}
	lines := strings.Split(content, "\n")
	for n, s := range assignments(content) {
		if warning := warningFor(n, trim(lines[n-1]), s, c.load(s)); warning.Cause != "" {
			warning.Cause = fmt.Sprintf("%s: line %d: %s", path, n, warning.Cause)
			c.Warnings = append(c.Warnings, warning)
		}
	}
	// open-iscsi does not seed this key.
	delete(c.discovery.values, keyDiscoveryStartup)
	return c, nil
}

func (c *Config) load(s Setting) error {
	if s.Key == "" {
		return errors.New(`it is not "key = value"`)
	}
	if key := strings.ToLower(s.Key); c.other[key] == "" {
		c.other[key] = s.Value
	}
	if _, err := c.node.load(s); err != nil {
		return err
	}
	_, err := c.discovery.load(s)
	return err
}

// Get returns the first value that the file gives a key such as
// iscsid.safe_logout, or "".
func (c *Config) Get(key string) string { return c.other[strings.ToLower(key)] }

// NewNode returns a seeded node record, bound to iface unless that is nil.
// Names that cannot be part of a path give an [InvalidError].
func (c *Config) NewNode(target, address string, port, tpgt int, iface *Record) (*Record, error) {
	r := c.node.Clone()
	r.identifyNode(target, address, port, tpgt)
	if iface != nil {
		r.BindIface(iface)
	}
	if err := r.checkNode(); err != nil {
		return nil, err
	}
	return r, nil
}

// NewDiscovery returns a seeded SendTargets discovery record.
func (c *Config) NewDiscovery(address string, port int) (*Record, error) {
	if err := checkAddress(address); err != nil {
		return nil, err
	}
	r := c.discovery.Clone()
	r.identifyDiscovery(address, port)
	return r, nil
}

func (r *Record) identifyNode(target, address string, port, tpgt int) {
	r.values[KeyTarget], r.values[KeyAddress] = target, address
	r.values[KeyPort], r.values[KeyTPGT] = strconv.Itoa(port), strconv.Itoa(tpgt)
}

func (r *Record) identifyDiscovery(address string, port int) {
	r.values[keySendTargetsAddress], r.values[keySendTargetsPort] = address, strconv.Itoa(port)
}

// An Initiator is what initiatorname.iscsi calls this host.
type Initiator struct {
	Name  string
	Alias string // empty if the file gives none
}

// ReadInitiator reads an initiatorname.iscsi. The first name in it counts.
func ReadInitiator(path string) (Initiator, error) {
	content, err := readText(path)
	if err != nil {
		return Initiator{}, fmt.Errorf("read the initiator name from %s: %w", path, err)
	}
	var id Initiator
	for _, s := range assignments(content) {
		switch {
		case id.Name == "" && strings.EqualFold(s.Key, "InitiatorName"):
			id.Name = strings.TrimSpace(s.Value)
		case id.Alias == "" && strings.EqualFold(s.Key, "InitiatorAlias"):
			id.Alias = s.Value
		}
	}
	switch {
	case id.Name == "":
		return Initiator{}, fmt.Errorf("%s has no InitiatorName= line", path)
	case len(id.Name) > maxValue || len(id.Alias) > maxValue:
		return Initiator{}, fmt.Errorf("%s: the name or alias is longer than %d bytes", path, maxValue)
	case strings.ContainsFunc(id.Name, unicode.IsControl):
		return Initiator{}, fmt.Errorf("%s: initiator name %q holds a control character", path, id.Name)
	}
	return id, nil
}
