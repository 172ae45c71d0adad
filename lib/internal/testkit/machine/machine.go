// Package machine decides what becomes of a test that this machine cannot run.
package machine

import (
	"fmt"
	"os"
	"testing"
)

// Lacks skips the test for want of root or a feature. With CI=true it fails
// instead, so that a green run has tested everything.
func Lacks(t testing.TB, format string, args ...any) {
	t.Helper()
	reason := fmt.Sprintf(format, args...)
	if os.Getenv("CI") == "true" {
		t.Fatalf("cannot skip with CI=true: %s", reason)
	} else {
		t.Skip(reason)
	}
}
