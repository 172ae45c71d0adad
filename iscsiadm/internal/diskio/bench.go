package diskio

import (
	"math/rand/v2"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
	"golang.org/x/sys/unix"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/sys/buffer"
)

const (
	longestLatency = time.Hour
	latencyDigits  = 3
)

// A Workload keeps Depth commands of Size bytes in flight for Duration, within
// Length bytes from Offset. Size and Offset are whole blocks.
type Workload struct {
	Write, Random  bool
	Size, Depth    int
	Duration       time.Duration
	Offset, Length int64
}

// A Result counts every command, including those that ended after the Duration.
type Result struct {
	Elapsed time.Duration
	// CPU is the user and system time of this whole process.
	CPU time.Duration
	// Latency holds the nanoseconds from each command's submission to its end.
	Latency *hdrhistogram.Histogram
}

type benchSlot struct {
	command   initiator.Command
	data      []byte
	offset    int64
	submitted time.Time
}

type benchRun struct {
	Workload
	disk *initiator.Disk
	// The workload's part of the disk has this many places for a command.
	places, next int64
	inFlight     int
}

// Bench runs w, and stops at the first command that fails.
func Bench(disk *initiator.Disk, w Workload) (Result, error) {
	memory, err := buffer.Map(w.Size * w.Depth)
	if err != nil {
		return Result{}, err
	}
	defer buffer.Unmap(memory)
	// Touch every page beforehand, with data that a target cannot compress.
	_, _ = rand.NewChaCha8([32]byte{}).Read(memory)
	reclaim, err := disk.Lend(memory, w.Write)
	if err != nil {
		return Result{}, err
	}
	defer reclaim()

	run := benchRun{Workload: w, disk: disk, places: w.Length / int64(w.Size)}
	slots := make([]benchSlot, w.Depth)
	result := Result{Latency: hdrhistogram.New(1, int64(longestLatency), latencyDigits)}
	start, cpuBefore := time.Now(), cpuTime()
	for i := range slots {
		slots[i] = benchSlot{command: initiator.Command{ID: i}, data: memory[i*w.Size:][:w.Size]}
		run.submit(&slots[i], start)
	}
	var failure error
	for run.inFlight > 0 {
		finished, err := disk.Wait()
		if err != nil {
			return Result{}, err
		}
		now := time.Now()
		result.Elapsed = now.Sub(start)
		for _, c := range finished {
			slot := &slots[c.ID]
			run.inFlight--
			if c.Err != nil && failure == nil {
				failure = commandError(c, slot.offset)
			}
			_ = result.Latency.RecordValue(int64(min(now.Sub(slot.submitted), longestLatency))) // always in range
			if failure == nil && result.Elapsed < w.Duration {
				run.submit(slot, now)
			}
		}
	}
	result.CPU = cpuTime() - cpuBefore
	return result, failure
}

func cpuTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // every Linux has this clock
	return time.Duration(used.Nano())
}

func (r *benchRun) submit(slot *benchSlot, now time.Time) {
	place := r.next
	if r.Random {
		place = rand.Int64N(r.places)
	} else {
		r.next = (r.next + 1) % r.places
	}
	slot.offset, slot.submitted = r.Offset+place*int64(r.Size), now
	if r.Write {
		r.disk.PrepareWrite(&slot.command, slot.data, slot.offset)
	} else {
		r.disk.PrepareRead(&slot.command, slot.data, slot.offset)
	}
	r.disk.Submit(&slot.command)
	r.inFlight++
}
