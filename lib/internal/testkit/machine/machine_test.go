package machine_test

import (
	"fmt"
	"testing"

	"rdmastor/internal/testkit/machine"
)

// A spy records how a test would have ended.
type spy struct {
	testing.TB
	ending string
}

func (s *spy) Skip(args ...any) { s.ending += "skip: " + fmt.Sprint(args...) }

func (s *spy) Fatalf(format string, args ...any) { s.ending += "fail: " + fmt.Sprintf(format, args...) }

func TestALackIsASkipExceptInCI(t *testing.T) {
	for ci, want := range map[string]string{
		"":      "skip: needs root",
		"false": "skip: needs root",
		"true":  "fail: cannot skip with CI=true: needs root",
	} {
		t.Setenv("CI", ci)
		s := &spy{TB: t}
		if machine.Lacks(s, "needs %s", "root"); s.ending != want {
			t.Errorf("CI=%s gave %q, want %q", ci, s.ending, want)
		}
	}
}
