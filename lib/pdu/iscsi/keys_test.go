package iscsi

import (
	"slices"
	"strings"
	"testing"
)

const sampleText = "InitiatorAlias=(none)\x00Empty=\x00CHAP_C=0bAA==\x00Empty=again\x00"

func TestParsePairs(t *testing.T) {
	want := []Pair{{"InitiatorAlias", "(none)"}, {"Empty", ""}, {"CHAP_C", "0bAA=="}, {"Empty", "again"}}
	if got, err := ParsePairs([]byte(sampleText + "\x00\x00")); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q, %v", got, err)
	}
	for _, bad := range []string{"NoValue\x00", "=1\x00", "a b=1\x00", "a\n=1\x00", strings.Repeat("k", 64) + "=1\x00"} {
		if _, err := ParsePairs([]byte(bad)); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func TestTruncatedTextIsRefused(t *testing.T) {
	for n := 1; n < len(sampleText); n++ {
		if _, err := ParsePairs([]byte(sampleText[:n])); (err == nil) != (sampleText[n-1] == 0) {
			t.Errorf("%q: got error %v", sampleText[:n], err)
		}
	}
}

func FuzzPairs(f *testing.F) {
	f.Add([]byte(sampleText))
	f.Fuzz(func(t *testing.T, text []byte) {
		pairs, _ := ParsePairs(text)
		var encoded []byte
		for _, pair := range pairs {
			encoded = AppendPair(encoded, pair.Key, pair.Value)
		}
		if again, err := ParsePairs(encoded); err != nil || !slices.Equal(again, pairs) {
			t.Errorf("%q became %q, %v", pairs, again, err)
		}
	})
}
