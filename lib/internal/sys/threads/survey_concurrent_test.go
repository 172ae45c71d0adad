package threads

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

func TestGoConcurrentlyOverlapsFastCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const callDuration = 20 * time.Millisecond
		var survey Survey
		startTime := time.Now()
		for i := range 16 {
			survey.GoConcurrently(fmt.Sprint("pool/image", i), func() { time.Sleep(callDuration) })
		}
		survey.Wait(time.Minute)
		if elapsed := time.Since(startTime); elapsed != callDuration {
			t.Errorf("16 calls took %v, expected %v", elapsed, callDuration)
		}
	})
}
