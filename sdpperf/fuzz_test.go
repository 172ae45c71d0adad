package main

import (
	"slices"
	"testing"
)

func FuzzFlagValues(f *testing.F) {
	for _, seed := range []string{"never", "64K,1", "0.25", "2m", "[::1]:80", "sdp:host:1", "tcp:", "-", ":1", "[]"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var (
			zcopy    threshold
			duration length
			pair     sizePair
			list     sizeList
			addr     address
			end      endpoint
		)
		for name, wrong := range map[string]bool{
			"threshold": zcopy.UnmarshalText(text) == nil && (zcopy == 0 || zcopy < -1),
			"length":    duration.UnmarshalText(text) == nil && duration <= 0,
			"sizes":     pair.UnmarshalText(text) == nil && min(pair.request, pair.response) < 0,
			"size list": list.UnmarshalText(text) == nil && (len(list.sizes) == 0 || !slices.IsSorted(list.sizes)),
			"address":   addr.UnmarshalText(text) == nil && addr.host == "",
			"endpoint":  end.UnmarshalText(text) == nil && string(text) != "-" && (end.host == "" || !end.hasPort),
		} {
			if wrong {
				t.Errorf("it is taken for an unusable %s", name)
			}
		}
	})
}
