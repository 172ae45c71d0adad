package statetree

import (
	"bytes"
	"cmp"
	"errors"
	"io/fs"
	"path"
	"reflect"
	"slices"
	"strings"
	"time"
)

// A publisher remembers what the files say, and writes only what differs.
type publisher struct {
	dir      dir
	daemon   string
	last     *Snapshot // nil unless the files match it
	top      map[string]string
	stores   map[string]Store
	sessions map[string]Session
	ports    map[string]Port
	// lacksFiles says that something which it wrote has been deleted.
	lacksFiles bool

	metrics, spare []byte // what the file says, and room for its next text
	began, looked  time.Time
	clock          time.Duration // see [Loads]
}

func newPublisher(d dir, daemon string) *publisher {
	return &publisher{
		dir: d, daemon: daemon, began: time.Now(), looked: time.Now(),
		top: map[string]string{}, stores: map[string]Store{}, sessions: map[string]Session{}, ports: map[string]Port{},
	}
}

func (p *publisher) publish(s Snapshot) error {
	now := time.Now()
	elapsed := now.Sub(p.looked)
	p.looked = now
	sameLoads := p.last != nil && slices.Equal(p.last.HostLoads, s.HostLoads) && slices.Equal(p.last.StoreLoads, s.StoreLoads)
	var loadsErr error
	if sameLoads {
		s.HostLoads, s.StoreLoads = p.last.HostLoads, p.last.StoreLoads // which DeepEqual need not walk
		if reflect.DeepEqual(*p.last, s) {
			return nil
		}
	} else {
		p.clock += elapsed
		loadsErr = p.writeLoads(s)
	}
	// Every step is tried. The state goes last, since scripts wait on it.
	err := cmp.Or(
		loadsErr,
		publishEntries(p.dir, storesDir, p.stores, s.Stores),
		publishEntries(p.dir, sessionsDir, p.sessions, s.Sessions),
		publishEntries(p.dir, portsDir, p.ports, s.Ports),
		p.writeTop(portalsFile, formatList(s.Portals)),
		p.writeTop(targetsFile, formatList(s.Targets)),
		p.writeTop(gatewaysFile, formatGateways(s.Gateways)),
		p.writeTop(lastErrorsFile, formatReports(s.Reports)),
		p.writeMetrics(s),
		p.writeTop(stateFile, s.State+"\n"),
	)
	p.last, p.lacksFiles = nil, errors.Is(err, fs.ErrNotExist)
	if err == nil {
		p.last = &s
	}
	return err
}

func formatList(values []string) string {
	var text strings.Builder
	for _, value := range values {
		text.WriteString(oneLine(value) + "\n")
	}
	return text.String()
}

func (p *publisher) writeTop(name, content string) error {
	if old, ok := p.top[name]; ok && old == content {
		return nil
	}
	if err := p.dir.write(name, content); err != nil {
		return err
	}
	p.top[name] = content
	return nil
}

func (p *publisher) writeMetrics(s Snapshot) error {
	if p.spare = appendMetrics(p.spare[:0], p.daemon, s); bytes.Equal(p.spare, p.metrics) {
		return nil
	}
	if err := p.dir.writeBytes(metricsFile, p.spare); err != nil {
		return err
	}
	p.metrics, p.spare = p.spare, p.metrics
	return nil
}

// publishEntries makes the directories under parent, which shown describes,
// match entries. It returns the first failure.
func publishEntries[E entry](d dir, parent string, shown map[string]E, entries []E) error {
	var first error
	current := make(map[string]bool, len(entries))
	for _, e := range entries {
		name := e.dirName()
		current[name] = true
		var err error
		if old, ok := shown[name]; !ok {
			err = d.writeDir(path.Join(parent, name), e.files())
		} else if !reflect.DeepEqual(old, e) {
			err = d.update(path.Join(parent, name), old.files(), e.files())
		}
		if err == nil {
			shown[name] = e
		}
		first = cmp.Or(first, err)
	}
	for name, old := range shown {
		if current[name] {
			continue
		}
		err := d.removeDir(path.Join(parent, name), old.files())
		if err == nil {
			delete(shown, name)
		}
		first = cmp.Or(first, err)
	}
	return first
}
