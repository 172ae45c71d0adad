package threads

import (
	"context"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// turn is how long a survey waits for its first slow call. Later ones get less.
const turn = 200 * time.Millisecond

// A call is one of a survey's.
type call struct {
	done chan struct{}
	hung atomic.Bool // a survey has given up on it, or on one that it waits for
}

// surveys is what all of them share.
var surveys = struct {
	sync.Mutex
	unanswered map[string]*call  // by path: its latest call, until that returns
	shares     map[string]*Share // by directory, since the filesystem cannot be asked
	timedOut   map[string]int    // by path: how many functions [Call] has stopped waiting for
}{unanswered: map[string]*call{}, shares: map[string]*Share{}, timedOut: map[string]int{}}

// A Survey makes calls about files whose filesystems may be hung. It makes them in
// order while they return promptly, and leaves the others behind to finish.
type Survey struct{ slow, concurrent []*call }

// Go runs f, and returns a channel that is closed after it. Calls about one path take
// turns, and no survey waits for one that is behind a call that is known to be hung.
func (s *Survey) Go(path string, f func()) <-chan struct{} {
	c := startCall(path, f)
	if !c.hung.Load() {
		select {
		case <-c.done:
		case <-time.After(turn / time.Duration(1+len(s.slow))):
			s.slow = append(s.slow, c)
		}
	}
	return c.done
}

// GoConcurrently is Go for a call that later calls need not follow. Only [Survey.Wait] waits for it.
func (s *Survey) GoConcurrently(path string, f func()) <-chan struct{} {
	c := startCall(path, f)
	if !c.hung.Load() {
		s.concurrent = append(s.concurrent, c)
	}
	return c.done
}

func startCall(path string, f func()) *call {
	c, dir := &call{done: make(chan struct{})}, filepath.Dir(path)
	surveys.Lock()
	earlier := surveys.unanswered[path]
	c.hung.Store(earlier != nil && earlier.hung.Load())
	surveys.unanswered[path] = c
	if surveys.shares[dir] == nil {
		surveys.shares[dir] = Process().NewShare(0)
	}
	share := surveys.shares[dir]
	surveys.Unlock()
	go func() {
		if earlier != nil {
			<-earlier.done
		}
		share.Take()
		f()
		share.Give()
		surveys.Lock()
		defer surveys.Unlock()
		if close(c.done); surveys.unanswered[path] == c {
			delete(surveys.unanswered, path)
		}
	}()
	return c
}

// Wait gives the calls that were left behind until limit to return.
func (s *Survey) Wait(limit time.Duration) {
	over, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	for _, c := range slices.Concat(s.slow, s.concurrent) {
		select {
		case <-c.done:
		case <-over.Done():
			c.hung.Store(true)
		}
	}
}

// Returned reports whether the call behind a channel from [Survey.Go] has.
func Returned(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// Unanswered lists the paths about which a call has not returned.
func Unanswered() []string {
	surveys.Lock()
	defer surveys.Unlock()
	paths := slices.AppendSeq(slices.Collect(maps.Keys(surveys.unanswered)), maps.Keys(surveys.timedOut))
	slices.Sort(paths)
	return slices.Compact(paths)
}
