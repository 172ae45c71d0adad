package main

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"rdmastor/verbs/device"
)

// A tree is the two classes of sysfs that describe RDMA ports, live or saved.
type tree struct{ class, net fs.FS }

// openTree opens a copy of /, /sys, /sys/class or /sys/class/infiniband, or
// with no dir the machine's own.
func openTree(dir string) (tree, error) {
	if dir == "" {
		return tree{device.Class(), os.DirFS("/sys/class/net")}, nil
	}
	if _, err := os.ReadDir(dir); err != nil {
		return tree{}, fmt.Errorf("--sysfs: %w", err)
	}
	class := dir
	for _, level := range []string{"sys", "class", "infiniband"} {
		below := filepath.Join(class, level)
		// A copy of /sys from a machine without RDMA lacks the last level.
		if _, err := os.Stat(below); err == nil || level == "infiniband" && filepath.Base(class) == "class" {
			class = below
		}
	}
	return tree{os.DirFS(class), os.DirFS(filepath.Join(class, "../net"))}, nil
}

// wholeDevice stands among the unreadable files for the device's directory.
const wholeDevice = "."

// describeUnreadable returns a sentence for each cause, naming its files.
func describeUnreadable(unreadable map[string]error) (sentences []string) {
	files := map[string][]string{}
	for file, err := range unreadable {
		if file == wholeDevice {
			file = "the device's directory"
		}
		files[err.Error()] = append(files[err.Error()], file)
	}
	for cause, names := range files {
		slices.Sort(names)
		sentences = append(sentences, fmt.Sprintf("cannot read %s: %s", strings.Join(names, ", "), cause))
	}
	slices.Sort(sentences)
	return sentences
}

func firstCause(unreadable map[string]error) error {
	if len(unreadable) == 0 {
		return nil
	}
	return unreadable[slices.Min(slices.Collect(maps.Keys(unreadable)))]
}

// known reports whether a file's value was read.
func known(unreadable map[string]error, file string) bool {
	return unreadable[file] == nil && unreadable[wholeDevice] == nil
}

func (t tree) interfaces(d *device.Status, p *device.PortStatus) (interfaces []device.Interface) {
	for _, name := range p.Interfaces {
		interfaces = append(interfaces, device.InspectInterface(t.class, t.net, d.Name, name))
	}
	return interfaces
}

// errorCounters returns those of a port's counters that count faults, not traffic.
func (t tree) errorCounters(d *device.Status, p *device.PortStatus) map[string]uint64 {
	counters := device.Counters(t.class, d.Name, p.Number)
	maps.DeleteFunc(counters, func(name string, _ uint64) bool {
		return !strings.Contains(name, "error") && !slices.Contains([]string{"link_downed", "port_xmit_discards", "VL15_dropped"}, name)
	})
	return counters
}
