package statetree

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strconv"
	"time"

	"rdmastor/internal/server/load"
)

const (
	// loadVersion changes with the meaning of a key, and with [load.Bounds].
	loadVersion = 1
	maxLoadFile = 256 << 20
)

// ErrStopped says that no daemon lives in a state directory.
var ErrStopped = errors.New("the daemon is not running")

// A Load is the totals of a host or a store, and what it has in flight.
type Load struct {
	Name string `json:"name"`
	Stat Counts `json:"stat"`
	load.Reading
}

// Loads are what load.json holds.
type Loads struct {
	Version int `json:"version"`
	// Began changes when the counters may have started again.
	Began int64 `json:"began"`
	// Clock is the time in which the counters grew. It stands still while the daemon
	// is idle, so that the file need not be rewritten.
	Clock  time.Duration `json:"clock_nanoseconds"`
	Hosts  []Load        `json:"hosts"`
	Stores []Load        `json:"stores"`
}

func (p *publisher) writeLoads(s Snapshot) error {
	text, err := json.Marshal(Loads{loadVersion, p.began.UnixNano(), p.clock, s.HostLoads, s.StoreLoads})
	if err != nil {
		return err
	}
	return p.dir.writeBytes(loadFile, append(text, '\n'))
}

// ReadLoads returns the loads that the named daemon publishes, with printable names.
func ReadLoads(stateDir, daemon string) (loads Loads, err error) {
	root, err := os.OpenRoot(stateDir)
	if err == nil {
		defer root.Close()
		loads, err = dir{root}.readLoads(daemon)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, ErrStopped):
		return Loads{}, ErrStopped
	case err != nil:
		return Loads{}, fmt.Errorf("state directory %s: %w", stateDir, err)
	}
	return loads, nil
}

func (d dir) readLoads(daemon string) (loads Loads, err error) {
	if err := d.checkFormat(); err != nil {
		return loads, err
	}
	if alive, err := d.daemonLives(); err != nil {
		return loads, err
	} else if !alive {
		return loads, ErrStopped
	}
	if owner, err := d.readValue(daemonFile); err == nil && owner != daemon {
		return loads, fmt.Errorf("it is in use by %s, not %s", owner, daemon)
	}
	f, err := d.openRegular(loadFile)
	if errors.Is(err, fs.ErrNotExist) {
		return loads, fmt.Errorf("it has no %s: the running %s is older than this program", loadFile, daemon)
	} else if err != nil {
		return loads, err
	}
	defer f.Close()
	err = json.NewDecoder(io.LimitReader(f, maxLoadFile)).Decode(&loads)
	if loads.Version != loadVersion && (err == nil || loads.Version != 0) {
		return loads, fmt.Errorf("its %s has version %d, and this release knows only %d", loadFile, loads.Version, loadVersion)
	} else if err != nil {
		return loads, fmt.Errorf("%s: %w", loadFile, err)
	}
	for _, list := range [][]Load{loads.Hosts, loads.Stores} {
		for i := range list {
			list[i].Name = oneLine(list[i].Name)
		}
	}
	return loads, nil
}

// loads writes the gauges and histograms of hosts or stores, and returns their series.
func (m *metrics) loads(kind, labelName string, loads []Load) []series {
	all := make([]series, len(loads))
	for i := range loads {
		all[i] = series{"{" + label(labelName, loads[i].Name) + "}", loads[i].Stat}
	}
	each := func(suffix, metricType, help string, write func(name, labels string, l *Load)) {
		name := kind + suffix
		m.family(name, metricType, help)
		for i := range loads {
			write(name, all[i].labels, &loads[i])
		}
	}
	each("_commands_in_flight", "gauge", "Commands that have come and have not been answered.",
		func(name, labels string, l *Load) { m.sample(name, labels, l.Commands) })
	each("_commands_throttled", "gauge", "Commands that wait for max_iops or max_bytes_per_sec.",
		func(name, labels string, l *Load) { m.sample(name, labels, l.Throttled) })
	each("_oldest_command_seconds", "gauge", "Age of the oldest command in flight.",
		func(name, labels string, l *Load) { m.seconds(name, labels, l.Oldest.Seconds()) })
	each("_latency_seconds", "histogram", "Time from a command's arrival to its answer.",
		func(name, labels string, l *Load) { m.histogram(name, labels, &l.Latency) })
	each("_disk_latency_seconds", "histogram", "The part of that time which the store took.",
		func(name, labels string, l *Load) { m.histogram(name, labels, &l.StoreLatency) })
	return all
}

// bucketLabels end the labels of a histogram's buckets.
var bucketLabels = func() (ends []string) {
	for _, bound := range load.Bounds {
		ends = append(ends, `,le="`+strconv.FormatFloat(bound.Seconds(), 'g', -1, 64)+`"}`)
	}
	return append(ends, `,le="+Inf"}`)
}()

// histogram leaves out an empty one: thousands of unused LUNs would fill the file.
func (m *metrics) histogram(name, labels string, h *load.Histogram) {
	if h.Count() == 0 {
		return
	}
	var count uint64
	start := m.daemon + "_" + name + "_bucket" + labels[:len(labels)-1]
	for i, n := range h.Buckets {
		count += n
		m.text = append(append(append(m.text, start...), bucketLabels[i]...), ' ')
		m.text = append(strconv.AppendUint(m.text, count, 10), '\n')
	}
	m.seconds(name+"_sum", labels, float64(h.Microseconds)/1e6)
	m.sample(name+"_count", labels, count)
}

func (m *metrics) seconds(name, labels string, value float64) {
	m.text = append(strconv.AppendFloat(m.startSample(name, labels), value, 'f', -1, 64), '\n')
}
