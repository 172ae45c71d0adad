package rbd

import (
	"fmt"
	"strconv"
	"time"

	"rdmastor/internal/store/gateway"
	"rdmastor/internal/sys/ceph"
)

// This file makes a link a [gateway.Cluster].

var processStartTime = time.Now()

func keyOf(seq uint64) string { return fmt.Sprintf("%016x", seq) }

func (l *link) Read(after uint64) ([]gateway.Entry, error) {
	pairs, err := l.record.List(keyOf(after))
	entries := make([]gateway.Entry, 0, len(pairs))
	for _, pair := range pairs {
		if seq, err := strconv.ParseUint(pair.Key, 16, 64); err == nil {
			entries = append(entries, gateway.Entry{Seq: seq, Value: pair.Value})
		}
	}
	return entries, err
}

func (l *link) Append(e gateway.Entry, deleted []uint64) (bool, error) {
	was := keyOf(e.Seq - 1)
	if e.Seq == 1 {
		was = ""
	}
	deletedKeys := make([]string, len(deleted))
	for i, seq := range deleted {
		deletedKeys[i] = keyOf(seq)
	}
	return l.record.Swap(latestKey, was, keyOf(e.Seq), ceph.Pair{Key: keyOf(e.Seq), Value: e.Value}, deletedKeys...)
}

func (l *link) Notify(seq uint64) ([][]byte, error) { return l.record.Notify(seq, gateway.AnswerTime) }
func (l *link) Blocklist(address string) error      { return l.ceph.Blocklist(address, blocklistTerm) }
func (l *link) AwaitMap() error                     { return l.ceph.AwaitMap() }
func (*link) Now() time.Duration                    { return time.Since(processStartTime) }
func (*link) Sleep(d time.Duration)                 { time.Sleep(d) }
