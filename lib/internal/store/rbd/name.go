package rbd

import (
	"errors"
	"fmt"
	"strings"
	"unicode"

	"rdmastor/internal/sys/ceph"
)

const maxName = 1024

// A Name says which image, and how to reach its cluster.
type Name struct {
	poolName
	image string
}

type poolName struct {
	access ceph.Access
	pool   string
}

// String is POOL/IMAGE, or empty for the zero Name.
func (n Name) String() string {
	if n == (Name{}) {
		return ""
	}
	return n.pool + "/" + n.image
}

// Key differs between any two names that may lead to different images.
func (n Name) Key() string { return fmt.Sprintf("%q %q", n.access.ConfigFile, n.String()) }

// ParseName takes POOL/IMAGE, and then the options id=USER and conf=FILE, each after the separator.
func ParseName(text, separator string) (Name, error) {
	if len(text) > maxName || strings.ContainsFunc(text, unicode.IsControl) {
		return Name{}, fmt.Errorf("an image's name has at most %d bytes, and no control character", maxName)
	}
	var n Name
	parts := strings.Split(strings.TrimSpace(text), separator)
	n.pool, n.image, _ = strings.Cut(parts[0], "/")
	switch {
	case n.pool == "" || n.image == "":
		return Name{}, errors.New("want POOL/IMAGE")
	case strings.ContainsAny(n.image, "/@"):
		return Name{}, errors.New("want POOL/IMAGE; namespaces and snapshots cannot be served")
	}
	for _, option := range parts[1:] {
		key, value, _ := strings.Cut(option, "=")
		switch key, value = strings.ToLower(strings.TrimSpace(key)), strings.TrimSpace(value); {
		case key == "id" && value != "":
			n.access.User = strings.TrimPrefix(value, "client.")
		case key == "conf" && value != "":
			n.access.ConfigFile = value
		case key != "" && key != "osd_op_timeout": // tcmu-runner's. A write that has timed out can still land.
			return Name{}, fmt.Errorf("%.64q is not an option; they are id=USER and conf=FILE", option)
		}
	}
	return n, nil
}
