// Package sysfs reads the kernel's iSCSI sessions, hosts and disks, and asks it
// to rescan them. Sessions come and go at any time: a listing skips those that
// vanish, and an attribute that cannot be read is empty, or -1 if it is a number.
package sysfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"rdmastor/internal/sys/sysfs"
)

// A Root is where sysfs is mounted.
type Root string

// System is the running kernel's sysfs.
const System Root = "/sys"

func (r Root) class(class, name string) string {
	return filepath.Join(string(r), "class", class, name)
}

// read returns "" for an attribute that is missing, unset or not readable, as
// some are while a connection is down, and secrets are to all but root.
func read(dir, name string) string {
	if text := sysfs.ReadExact(dir, name); text != "(null)" && text != "<NULL>" {
		return text
	}
	return ""
}

func readInt(dir, name string) int {
	value, err := strconv.Atoi(read(dir, name))
	if err != nil {
		return -1
	}
	return value
}

// names lists a directory, which counts as empty if it is missing.
func names(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var list []string
	for _, entry := range entries {
		list = append(list, entry.Name())
	}
	return list, err
}

func number(name, prefix string) (int, bool) {
	digits, found := strings.CutPrefix(name, prefix)
	n, err := strconv.ParseUint(digits, 10, 31)
	return int(n), found && err == nil
}

// numbered reads the objects of a class in the order of their names, which is
// open-iscsi's: 10 comes before 2.
func numbered[T any](dir, prefix string, get func(int) (T, error)) ([]T, error) {
	list, err := names(dir)
	if err != nil {
		return nil, err
	}
	var objects []T
	for _, name := range list {
		n, ok := number(name, prefix)
		if !ok {
			continue
		}
		switch object, err := get(n); {
		case err == nil:
			objects = append(objects, object)
		case !errors.Is(err, fs.ErrNotExist):
			return nil, err
		}
	}
	return objects, nil
}

// TransportHandle returns what netlink requests call the transport "tcp" or
// "iser". The error is [fs.ErrNotExist] if its module is not loaded.
func (r Root) TransportHandle(name string) (uint64, error) {
	content, err := os.ReadFile(filepath.Join(r.class("iscsi_transport", name), "handle"))
	if err != nil {
		return 0, err
	}
	handle, err := strconv.ParseUint(strings.TrimSpace(string(content)), 10, 64)
	if err != nil {
		return 0, fmt.Errorf("the handle of transport %s: %w", name, err)
	}
	return handle, nil
}

// ClassVersion is the version of the kernel's iSCSI transport class, or "" if it is not loaded.
func (r Root) ClassVersion() string {
	return read(filepath.Join(string(r), "module", "scsi_transport_iscsi"), "version")
}
