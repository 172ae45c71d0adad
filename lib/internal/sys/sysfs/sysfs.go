// Package sysfs reads and writes the kernel's attribute files, in /sys and in
// /proc. One that cannot be read counts as empty, since attributes differ
// between kernels and vanish with their objects. Paths are not cleaned, which
// would misread ".." after a link.
package sysfs

import (
	"errors"
	"os"
	"strings"
)

// Read returns the text of the file at the joined path, without outer white space.
func Read(path ...string) string { return strings.TrimSpace(ReadExact(path...)) }

// ReadExact drops only the final newline, for values such as passwords.
func ReadExact(path ...string) string {
	text, err := os.ReadFile(strings.Join(path, "/"))
	if err != nil {
		return ""
	}
	return strings.TrimSuffix(string(text), "\n")
}

// Write sets an attribute. It never creates a file.
func Write(dir, name, value string) error {
	file, err := os.OpenFile(dir+"/"+name, os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}
