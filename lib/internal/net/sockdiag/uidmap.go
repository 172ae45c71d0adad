package sockdiag

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

const (
	defaultOverflowUID = "65534"
	// uidCount is the length of a uid_map range that maps every uid.
	uidCount = "4294967295"
)

// checkUIDMapped returns an error if uid may stand for a user outside this user
// namespace. The kernel reports all of those as the overflow uid.
func checkUIDMapped(uid uint32) error {
	overflowUID := defaultOverflowUID
	if text, err := os.ReadFile("/proc/sys/kernel/overflowuid"); err == nil {
		overflowUID = strings.TrimSpace(string(text))
	}
	if strconv.FormatUint(uint64(uid), 10) != overflowUID {
		return nil
	}
	uidMap, err := os.ReadFile("/proc/self/uid_map")
	if err != nil {
		return fmt.Errorf("uid %d is the overflow uid, and the uid map is unreadable: %w", uid, err)
	}
	if fields := strings.Fields(string(uidMap)); len(fields) != 3 || fields[2] != uidCount {
		return fmt.Errorf("uid %d stands for every user that this user namespace does not map", uid)
	}
	return nil
}
