package saveconfig

import (
	"math"
	"regexp"

	"github.com/agnivade/levenshtein"

	"rdmastor/internal/server/config"
)

const limitKeys = "max_iops max_bytes_per_sec"

// limitWords match none of the kernel's attributes.
var limitWords = regexp.MustCompile(`iops|bps|bytes|per.?s|bandw|throttl|qos|rate.?limit`)

func readLimits(attributes object) config.Limits {
	return config.Limits{
		IOPS:        attributes.get("max_iops").integerOr(0, 0, math.MaxInt64),
		BytesPerSec: attributes.get("max_bytes_per_sec").integerOr(0, 0, math.MaxInt64),
	}
}

func limit(acl *config.ACL, limits config.Limits) {
	if limits == (config.Limits{}) {
		return
	}
	for i := range acl.LUNs {
		acl.LUNs[i].ACL, acl.LUNs[i].Limits = acl.Initiator, limits
	}
}

// warnIfLimit reports whether an unknown attribute looks like a limit that is misspelt or misplaced.
func warnIfLimit(stray node) bool {
	key := stray.key()
	resembles := func(name string) bool { return len(key) < 32 && levenshtein.ComputeDistance(key, name) <= 2 }
	if !limitWords.MatchString(key) && !resembles("max_iops") && !resembles("max_bytes_per_sec") {
		return false
	}
	stray.warnf("limits nothing: the limits are max_iops and max_bytes_per_sec, among the attributes of a storage object or an ACL")
	return true
}
