package scsi

import (
	"fmt"
	"testing"
)

// BenchmarkCounting gives all that the counters cost a command, with its share of the
// clock. Compare it with the time of one in iscsitarget's BenchmarkIO4KiBDepth32.
func BenchmarkCounting(b *testing.B) {
	for _, shape := range []struct{ batch, luns int }{{32, 1}, {32, 16}, {1, 1}} {
		b.Run(fmt.Sprintf("batch=%d/luns=%d", shape.batch, shape.luns), func(b *testing.B) {
			q := NewNexus(Initiator{}, Port{}, nil).NewQueue(nil, QueueConfig{Host: &Meter{}})
			tasks := make([]Task, shape.luns)
			for i := range tasks {
				tasks[i].path, tasks[i].plan = &path{unit: &Unit{}}, plan{access: accessRead, length: 4096}
			}
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				t := &tasks[i&(shape.luns-1)]
				t.arrival = q.now()
				if q.count(t); (i+1)&(shape.batch-1) == 0 {
					q.Poll()
				}
			}
		})
	}
}
