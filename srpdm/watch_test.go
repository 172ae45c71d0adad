package main

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"strings"
	"sync"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"

	"rdmastor/srpdm/internal/attach"
)

// lateAdapters has two adapters from a certain time on.
type lateAdapters struct {
	attach.Kernel
	from time.Time
}

func (k lateAdapters) Devices() fs.FS {
	if time.Now().Before(k.from) {
		return fstest.MapFS{}
	}
	layer := &fstest.MapFile{Data: []byte("InfiniBand\n")}
	return fstest.MapFS{"free/ports/1/link_layer": layer, "held/ports/1/link_layer": layer}
}

func allPortsJob(delay time.Duration, stderr *strings.Builder) *job {
	return &job{stay: true, flags: commonFlags{AllPorts: true}, Options: attach.Options{
		Console: &attach.Console{Stderr: stderr}, Kernel: lateAdapters{from: time.Now().Add(delay)}, Poll: pollInterval,
	}}
}

func TestAdaptersThatAppearLaterAreWatched(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		var (
			stderr   strings.Builder
			claims   = map[string]int{}
			followed sync.WaitGroup
		)
		followed.Add(1)
		err := allPortsJob(5*time.Second, &stderr).watchAll(ctx, func(s source) (func(context.Context), error) {
			switch claims[s.port.Device]++; {
			case s.port.Device == "held":
				return nil, lockError{errors.New("locked")}
			case claims["free"] < 3:
				return nil, errors.New("no umad device")
			}
			return func(ctx context.Context) { <-ctx.Done(); followed.Done() }, nil
		})
		followed.Wait()
		if err != nil || !maps.Equal(claims, map[string]int{"free": 3, "held": 1}) {
			t.Errorf("%v after the claims %v", err, claims)
		}
		for _, want := range []string{"waiting for", "free port 1: no umad device", "held port 1: locked"} {
			if strings.Count(stderr.String(), want) != 1 {
				t.Errorf("want %q once in\n%s", want, &stderr)
			}
		}
	})
}

func TestADaemonWithNoUsablePortFails(t *testing.T) {
	var stderr strings.Builder
	err := allPortsJob(0, &stderr).watchAll(t.Context(), func(source) (func(context.Context), error) {
		return nil, lockError{errors.New("locked")}
	})
	if err == nil || strings.Count(stderr.String(), "locked") != 2 {
		t.Errorf("%v, after\n%s", err, &stderr)
	}
}
