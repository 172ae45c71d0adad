package threads

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestATimedOutCallBlocksItsPathUntilItReturns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const path = "/hung"
		release := make(chan struct{})
		err := Run(path, time.Second, func(ctx context.Context) error {
			if <-release; ctx.Err() == nil {
				t.Error("the context was not canceled at the timeout")
			}
			return nil
		})
		if _, timedOut := errors.AsType[*TimeoutError](err); !timedOut || !slices.Contains(Unanswered(), path) {
			t.Errorf("Run returned %v, and Unanswered %q", err, Unanswered())
		}
		succeed := func(context.Context) error { return nil }
		if Run(path, time.Second, succeed) == nil {
			t.Error("a second call ran behind the blocked one")
		}
		close(release)
		synctest.Wait()
		if err := Run(path, time.Second, succeed); err != nil || slices.Contains(Unanswered(), path) {
			t.Errorf("after the call returned, Run returned %v, and Unanswered %q", err, Unanswered())
		}
	})
}
