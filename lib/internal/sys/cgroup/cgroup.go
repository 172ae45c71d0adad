// Package cgroup reads the limits of the process's control groups (cgroups(7)).
package cgroup

import (
	"math"
	"path"
	"slices"
	"strconv"
	"strings"

	"rdmastor/internal/sys/sysfs"
)

// Limit returns a controller's lowest limit in the process's groups and their
// parents, or math.MaxInt64. The file that holds it differs between the two versions.
func Limit(controller, fileV1, fileV2 string) int64 {
	return lowest(sysfs.Read("/proc/self/cgroup"), "/sys/fs/cgroup", controller, fileV1, fileV2)
}

func lowest(memberships, root, controller, fileV1, fileV2 string) int64 {
	least := int64(math.MaxInt64)
	for line := range strings.Lines(memberships) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controllers, group, _ := strings.Cut(rest, ":")
		file := fileV2
		if slices.Contains(strings.Split(controllers, ","), controller) {
			file = fileV1
		} else if controllers != "" {
			continue
		}
		for group = path.Clean("/" + group); ; group = path.Dir(group) {
			if limit, err := strconv.ParseInt(sysfs.Read(path.Join(root, controllers, group, file)), 10, 64); err == nil {
				least = min(least, limit)
			}
			if group == "/" {
				break
			}
		}
	}
	return least
}
