package statetree

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// States of a daemon. Stopped is never written: [Read] infers it.
const (
	Starting = "starting"
	Running  = "running"
	Stopping = "stopping"
	Stopped  = "stopped"
)

// States of a store.
const (
	StoreReady   = "ready"
	StoreStalled = "stalled"
	StoreFailed  = "failed"
)

// A Snapshot is what a daemon has to show at one moment.
type Snapshot struct {
	State    string    `json:"state"`
	Portals  []string  `json:"portals"`
	Targets  []string  `json:"targets"`
	Ports    []Port    `json:"ports,omitempty"`
	Gateways []Gateway `json:"gateways,omitempty"`
	Stores   []Store   `json:"stores"`
	Sessions []Session `json:"sessions"`
	// Reports holds the latest refusals and drops, oldest first.
	Reports []Report `json:"last_errors"`
	// ReportCount counts every refusal and drop since the start.
	ReportCount uint64 `json:"-"`
	// BufferBytes is what counts against the limit on buffers.
	BufferBytes uint64 `json:"-"`
	// The loads are read back by [ReadLoads].
	HostLoads  []Load `json:"-"`
	StoreLoads []Load `json:"-"`
}

// A Store is a storage object, served or not. Names are unique.
type Store struct {
	Name  string `json:"name"`
	Size  int64  `json:"size"`
	WWID  string `json:"wwid"`
	State string `json:"state"`
	// Error says why the store is not ready, or else what last went wrong in it.
	Error        string        `json:"error,omitempty"`
	Stat         Counts        `json:"stat"`
	Reservations []Reservation `json:"reservations,omitempty"`
}

// A Session is one initiator logged in to one target.
type Session struct {
	ID        uint64 `json:"id"`
	Initiator string `json:"initiator"`
	Target    string `json:"target"`
	Transport string `json:"transport"`
	Provider  string `json:"provider"`
	Peer      string `json:"peer"`
	Stat      Counts `json:"stat"`
	// Blocked lists the LUNs at which the initiator is refused, because it still has another disk there.
	Blocked []BlockedLUN `json:"blocked,omitempty"`
	// Channels is for SRP.
	Channels []Channel `json:"channels,omitempty"`
}

// A Report is a refusal or a drop.
type Report struct {
	Time  time.Time `json:"time"`
	Peer  string    `json:"peer"`
	Stage string    `json:"stage"`
	// Count is how often it happened; Time and Peer are those of the latest.
	Count uint64 `json:"count"`
	Cause string `json:"cause"`
}

// Counts are the totals of a store or a session.
type Counts struct {
	Commands   uint64 `json:"commands"`
	Reads      uint64 `json:"reads"`
	Writes     uint64 `json:"writes"`
	ReadBytes  uint64 `json:"read_bytes"`
	WriteBytes uint64 `json:"write_bytes"`
	Errors     uint64 `json:"errors"`
	Aborts     uint64 `json:"aborts"`
	IOErrors   uint64 `json:"io_errors"`
}

type counter struct {
	name, help string
	value      *uint64
}

// counters drives the stat files and the metrics.
func (c *Counts) counters() [8]counter {
	return [...]counter{
		{"commands", "SCSI commands.", &c.Commands},
		{"reads", "Read commands.", &c.Reads},
		{"writes", "Write commands.", &c.Writes},
		{"read_bytes", "Bytes read.", &c.ReadBytes},
		{"write_bytes", "Bytes written.", &c.WriteBytes},
		{"errors", "Commands that failed.", &c.Errors},
		{"aborts", "Commands that were aborted.", &c.Aborts},
		{"io_errors", "Commands that the store failed.", &c.IOErrors},
	}
}

func formatCounts(counts Counts) string {
	var text strings.Builder
	for _, c := range counts.counters() {
		fmt.Fprintf(&text, "%s %d\n", c.name, *c.value)
	}
	return text.String()
}

// parseCounts passes over unknown counters, which a later release may add.
func parseCounts(text string) (Counts, error) {
	var counts Counts
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		for _, c := range counts.counters() {
			if c.name != name {
				continue
			}
			var err error
			if *c.value, err = strconv.ParseUint(value, 10, 64); err != nil {
				return Counts{}, fmt.Errorf("counter %s: %w", name, err)
			}
		}
	}
	return counts, nil
}

// formatReports writes a line for each report. Tabs part the fields, which
// hold none once they are printable.
func formatReports(reports []Report) string {
	var text strings.Builder
	for _, r := range reports {
		fmt.Fprintf(&text, "%s\t%s\t%s\t%d\t%s\n",
			r.Time.UTC().Format(time.RFC3339), oneLine(r.Peer), oneLine(r.Stage), r.Count, oneLine(r.Cause))
	}
	return text.String()
}

func parseReport(line string) (Report, error) {
	fields := strings.Split(line, "\t")
	if len(fields) != 5 {
		return Report{}, fmt.Errorf("a line has %d fields, want 5", len(fields))
	}
	when, err := time.Parse(time.RFC3339, fields[0])
	if err != nil {
		return Report{}, err
	}
	count, err := strconv.ParseUint(fields[3], 10, 64)
	if err != nil {
		return Report{}, err
	}
	return Report{Time: when, Peer: oneLine(fields[1]), Stage: oneLine(fields[2]), Count: count, Cause: oneLine(fields[4])}, nil
}
