package device

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"
)

// longestValue is the smallest page, which no sysfs value read here outgrows.
const longestValue = 4096

var errNotRegular = errors.New("not a regular file")

// A directory reads sysfs values. One that cannot be read is zero.
type directory struct {
	fs   fs.FS
	path string
	// unreadable, unless nil, collects the failures by file name.
	unreadable map[string]error
}

func (d directory) sub(name string) directory {
	return directory{fs: d.fs, path: path.Join(d.path, name)}
}

func (d directory) port(number int) directory { return d.sub("ports/" + strconv.Itoa(number)) }

// optional returns the same directory, for values whose absence is no failure.
func (d directory) optional() directory { return d.sub(".") }

// strict returns the same directory, with a new record of failures.
func (d directory) strict() directory {
	d.unreadable = map[string]error{}
	return d
}

// fail keeps the first cause of a file's failure, if there is one.
func (d directory) fail(name string, err error) {
	if pathError, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathError.Err
	}
	if err != nil && d.unreadable != nil && d.unreadable[name] == nil {
		d.unreadable[name] = err
	}
}

func (d directory) check(name, text, kind string, err error) {
	if err != nil && d.unreadable != nil {
		d.fail(name, fmt.Errorf("%.60q is not %s", text, kind))
	}
}

func (d directory) list(name string) []string {
	entries, err := fs.ReadDir(d.fs, path.Join(d.path, name))
	d.fail(name, err)
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names
}

func (d directory) portNumbers() (numbers []int) {
	for _, name := range d.list("ports") {
		if number, err := strconv.ParseUint(name, 10, 31); err == nil {
			numbers = append(numbers, int(number))
		}
	}
	slices.Sort(numbers)
	return numbers
}

func (d directory) text(name string) string {
	// In a saved tree it could be a pipe, which would never open.
	if info, err := fs.Stat(d.fs, path.Join(d.path, name)); err != nil || !info.Mode().IsRegular() {
		d.fail(name, cmp.Or(err, errNotRegular))
		return ""
	}
	file, err := d.fs.Open(path.Join(d.path, name))
	if err != nil {
		d.fail(name, err)
		return ""
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, longestValue+1))
	if len(content) > longestValue {
		err = fmt.Errorf("longer than %d bytes", longestValue)
	}
	if err != nil {
		d.fail(name, err)
		return ""
	}
	return strings.TrimSpace(strings.TrimPrefix(string(content), "\ufeff"))
}

// number reads a leading integer in C's notation, as of "4: ACTIVE" or "0xffff".
func (d directory) number(name string, bits int) uint64 {
	text := d.text(name)
	digits, _, _ := strings.Cut(text, ":")
	n, err := strconv.ParseUint(digits, 0, bits)
	if err != nil {
		d.check(name, text, fmt.Sprintf("a number of %d bits", bits), err)
		return 0
	}
	return n
}

func (d directory) guid(name string) uint64 {
	text := d.text(name)
	n, err := strconv.ParseUint(strings.ReplaceAll(text, ":", ""), 16, 64)
	if err != nil {
		d.check(name, text, "a GUID", err)
		return 0
	}
	return n
}

func (d directory) gid(name string) [16]byte {
	text := d.text(name)
	gid, err := netip.ParseAddr(text)
	d.check(name, text, "a GID", err)
	return gid.As16()
}

// rate reads a value such as "2.5 Gb/sec (1X SDR)". Old kernels name no speed for SDR.
func (d directory) rate(name string) Rate {
	text := d.text(name)
	figure, rest, _ := strings.Cut(text, " ")
	whole, fraction, _ := strings.Cut(figure, ".")
	mbps, err := strconv.ParseUint(whole+(fraction + "000")[:3], 10, 31)
	if whole == "" || strings.Trim(fraction, "0123456789") != "" {
		err = strconv.ErrSyntax
	}
	if err != nil {
		d.check(name, text, "a rate", err)
		return Rate{}
	}
	_, link, _ := strings.Cut(strings.TrimSuffix(rest, ")"), "(")
	width, speed, _ := strings.Cut(link, "X")
	lanes, err := strconv.ParseUint(width, 10, 8)
	if err != nil {
		lanes = 0 // the figure is of use without them
	}
	return Rate{Mbps: int(mbps), Lanes: int(lanes), Speed: strings.TrimSpace(speed)}
}
