package statetree

import (
	"fmt"
	"runtime"
	"strconv"
)

// metrics builds Prometheus's text format.
type metrics struct {
	text   []byte
	daemon string
}

// A series is one store's, host's or session's share of every counter.
type series struct {
	labels string
	counts Counts
}

func appendMetrics(text []byte, daemon string, s Snapshot) []byte {
	m := metrics{text: text, daemon: daemon}
	m.family("sessions", "gauge", "Sessions logged in.")
	m.sample("sessions", "", uint64(len(s.Sessions)))
	var blockedCount int
	for _, session := range s.Sessions {
		blockedCount += len(session.Blocked)
	}
	m.family("blocked_luns", "gauge", "LUNs at which a session is refused, because its host still has another disk there.")
	m.sample("blocked_luns", "", uint64(blockedCount))
	m.family("refusals_and_drops_total", "counter", "Connections refused or dropped.")
	m.sample("refusals_and_drops_total", "", s.ReportCount)
	m.family("buffer_bytes", "gauge", "Data buffers of all sessions.")
	m.sample("buffer_bytes", "", s.BufferBytes)
	// Not in the snapshot, lest a wait for adapters have an idle tree rewritten.
	m.family("cgo_calls_total", "counter", "Calls into rdma-core.")
	m.sample("cgo_calls_total", "", uint64(runtime.NumCgoCall()))

	stores := make([]series, len(s.Stores))
	for i, store := range s.Stores {
		stores[i] = series{"{" + label("store", store.Name) + "}", store.Stat}
	}
	for _, gauge := range [][2]string{{StoreReady, "Whether the store is served."}, {StoreStalled, "Whether the store has stopped answering."}} {
		m.family("store_"+gauge[0], "gauge", gauge[1])
		for i, store := range s.Stores {
			var is uint64
			if store.State == gauge[0] {
				is = 1
			}
			m.sample("store_"+gauge[0], stores[i].labels, is)
		}
	}
	m.family("store_size_bytes", "gauge", "Size of the store.")
	for i, store := range s.Stores {
		m.sample("store_size_bytes", stores[i].labels, uint64(store.Size))
	}
	m.counters("store", stores)
	m.loads("store", "store", s.StoreLoads)
	m.counters("host", m.loads("host", "initiator", s.HostLoads))

	sessions := make([]series, len(s.Sessions))
	for i, session := range s.Sessions {
		sessions[i] = series{fmt.Sprintf(`{session="%d",%s,%s,%s}`, session.ID,
			label("initiator", session.Initiator), label("target", session.Target), label("transport", session.Transport),
		), session.Stat}
	}
	m.counters("session", sessions)
	return m.text
}

func (m *metrics) counters(kind string, all []series) {
	for i, c := range new(Counts).counters() {
		name := kind + "_" + c.name + "_total"
		m.family(name, "counter", c.help)
		for j := range all {
			m.sample(name, all[j].labels, *all[j].counts.counters()[i].value)
		}
	}
}

func (m *metrics) family(name, kind, help string) {
	m.text = fmt.Appendf(m.text, "# HELP %[1]s_%[2]s %[3]s\n# TYPE %[1]s_%[2]s %[4]s\n", m.daemon, name, help, kind)
}

func (m *metrics) sample(name, labels string, value uint64) {
	m.text = append(strconv.AppendUint(m.startSample(name, labels), value, 10), '\n')
}

// startSample avoids fmt, which would take most of a refresh with thousands of LUNs.
func (m *metrics) startSample(name, labels string) []byte {
	text := append(append(m.text, m.daemon...), '_')
	return append(append(append(text, name...), labels...), ' ')
}

// label quotes a value. In printable text %q escapes only backslashes and
// quotes, just as Prometheus wants.
func label(name, value string) string { return fmt.Sprintf("%s=%q", name, oneLine(value)) }
