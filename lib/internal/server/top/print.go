package top

import (
	"fmt"
	"strings"
	"time"
	"unicode/utf8"
)

const (
	// The name comes last, so that no alphabet shifts the numbers.
	rowFormat    = "%5s %5s %5s %5s %5s %5s %5s %5s %5s %4s %s"
	numbersWidth = 9*6 + 5
)

// Lines is a frame for scripts: a line with the time, and one for each host and store.
func (f Frame) Lines() string {
	var out strings.Builder
	fmt.Fprintf(&out, "time\t%s\n", f.Time.UTC().Format(time.RFC3339))
	write := func(kind string, rows []Row) {
		for _, r := range rows {
			fmt.Fprintf(&out, "%s\t%s\t%.1f\t%.0f\t%.0f\t%.6f\t%.6f\t%.6f\t%d\t%d\t%.6f\t%d\n", kind, r.Name,
				r.IOPS, r.ReadBytes, r.WriteBytes, r.Latency, r.StoreLatency, r.P99, r.InFlight, r.Throttled, r.Oldest, r.IOErrors)
		}
	}
	write("host", f.Hosts)
	write("store", f.Stores)
	return out.String()
}

// Table is a frame for people. It leaves the last column and row of the screen free.
func (f Frame) Table(columns, rows int) []string {
	const titleAndHeadings = 5
	room := max(rows-1-titleAndHeadings, 2)
	forHosts := min(len(f.Hosts), max(room/2, room-len(f.Stores)))
	lines := []string{fmt.Sprintf("%s at %s", f.Daemon, f.Time.Format(time.TimeOnly))}
	lines = appendSection(lines, "HOST", f.Hosts, forHosts, columns)
	lines = appendSection(lines, "STORE", f.Stores, room-forHosts, columns)
	for i, line := range lines {
		if columns <= numbersWidth+len("STORE") && len(line) >= columns {
			lines[i] = strings.ToValidUTF8(line[:max(columns-1, 0)], "")
		}
	}
	return lines
}

func appendSection(lines []string, heading string, rows []Row, room, columns int) []string {
	lines = append(lines, "", fmt.Sprintf(rowFormat, "IOPS", "READ", "WRITE", "MEAN", "DISK", "P99", "CMDS", "HELD", "AGE", "ERR", heading))
	shown := rows
	if len(rows) > room {
		shown = rows[:room-1]
	}
	for _, r := range shown {
		ioErrors := fmt.Sprint(r.IOErrors)
		if r.IOErrors > 999 {
			ioErrors = ">999"
		}
		mean, disk, p99, age := "-", "-", "-", "-"
		if r.P99 > 0 {
			mean, disk, p99 = duration(r.Latency), duration(r.StoreLatency), duration(r.P99)
		}
		if r.InFlight > 0 {
			age = duration(r.Oldest)
		}
		lines = append(lines, fmt.Sprintf(rowFormat, scaled(r.IOPS, 1000, "kMG"), scaled(r.ReadBytes, 1024, "KMGT"), scaled(r.WriteBytes, 1024, "KMGT"),
			mean, disk, p99, scaled(float64(r.InFlight), 1000, "kM"), scaled(float64(r.Throttled), 1000, "kM"), age, ioErrors,
			tail(r.Name, columns-1-numbersWidth)))
	}
	if hidden := len(rows) - len(shown); hidden > 0 {
		lines = append(lines, fmt.Sprintf("and %d more", hidden))
	}
	return lines
}

// scaled takes at most five columns.
func scaled(value, base float64, prefixes string) string {
	prefix := ""
	for ; value >= 9999.5 && prefixes != ""; prefixes = prefixes[1:] {
		value, prefix = value/base, prefixes[:1]
	}
	if prefix != "" && value < 99.95 {
		return fmt.Sprintf("%.1f%s", value, prefix)
	}
	return fmt.Sprintf("%.0f%s", value, prefix)
}

// duration takes at most five columns.
func duration(seconds float64) string {
	switch {
	case seconds < 999.5e-6:
		return fmt.Sprintf("%.0fus", seconds*1e6)
	case seconds < 9.95e-3:
		return fmt.Sprintf("%.1fms", seconds*1e3)
	case seconds < 0.9995:
		return fmt.Sprintf("%.0fms", seconds*1e3)
	case seconds < 99.95:
		return fmt.Sprintf("%.1fs", seconds)
	case seconds < 9999.5:
		return fmt.Sprintf("%.0fs", seconds)
	}
	return fmt.Sprintf("%.0fh", seconds/3600)
}

// tail keeps the end of a long name, which is where initiators' names differ.
// It allows two columns for every character beyond ASCII.
func tail(name string, columns int) string {
	const mark = ".."
	used, cut := 0, len(name)
	for end := len(name); end > 0; {
		_, size := utf8.DecodeLastRuneInString(name[:end])
		end, used = end-size, used+min(size, 2)
		if used > columns {
			return mark + name[cut:]
		}
		if used+len(mark) <= columns {
			cut = end
		}
	}
	return name
}
