package statetree

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"rdmastor/internal/cli"
)

// WriteLines writes a status for scripts: a line for each item, with its kind
// first and tabs between the fields.
func (s Status) WriteLines(w io.Writer) error {
	var out strings.Builder
	fmt.Fprintf(&out, "state\t%s\n", s.State)
	if s.State != Stopped {
		fmt.Fprintf(&out, "pid\t%d\n", s.PID)
	}
	for _, portal := range s.Portals {
		fmt.Fprintf(&out, "portal\t%s\n", portal)
	}
	for _, target := range s.Targets {
		fmt.Fprintf(&out, "target\t%s\n", target)
	}
	for _, port := range s.Ports {
		fmt.Fprintf(&out, "port\t%s\t%s\n", port.Name, port.LoginInfo)
	}
	for _, gateway := range s.Gateways {
		fmt.Fprintf(&out, "gateway\t%s\n", gateway.columns())
	}
	for _, store := range s.Stores {
		fmt.Fprintf(&out, "store\t%s\t%s\t%d\t%s\t%s\n", store.Name, store.State, store.Size, orDash(store.WWID), orDash(store.Error))
		for _, r := range store.Reservations {
			fmt.Fprintf(&out, "reservation\t%s\t%s\n", store.Name, r.columns())
		}
	}
	for _, session := range s.Sessions {
		fmt.Fprintf(&out, "session\t%s\n", session.columns())
		for _, channel := range session.Channels {
			fmt.Fprintf(&out, "channel\t%d\t%s\n", session.ID, channel.columns())
		}
		for _, blocked := range session.Blocked {
			fmt.Fprintf(&out, "blocked\t%d\t%s\t%s\n", session.ID, orDash(session.Initiator), blocked.formatColumns())
		}
	}
	for line := range strings.Lines(formatReports(s.Reports)) {
		out.WriteString("error\t" + line)
	}
	_, err := io.WriteString(w, out.String())
	return err
}

// WriteTable writes a status for people.
func (s Status) WriteTable(w io.Writer) error {
	const reportsShown = 5
	var out strings.Builder
	if s.State == Stopped {
		fmt.Fprintf(&out, "%s is not running (state directory %s)\n", s.Daemon, s.Dir)
	} else {
		fmt.Fprintf(&out, "%s is %s (pid %d, state directory %s)\n", s.Daemon, s.State, s.PID, s.Dir)
	}
	if len(s.Portals) > 0 {
		fmt.Fprintf(&out, "Listening on %s\n", strings.Join(s.Portals, ", "))
	}
	for _, target := range s.Targets {
		fmt.Fprintf(&out, "Target %s\n", target)
	}
	if len(s.Ports) > 0 {
		out.WriteString("\nPORT\tLOGIN INFO\n")
	}
	for _, port := range s.Ports {
		fmt.Fprintf(&out, "%s\t%s\n", port.Name, port.LoginInfo)
	}
	if len(s.Gateways) > 0 {
		out.WriteString("\nPOOL\tGATEWAY\tHEALTH\tHOST\tDAEMON\tPORTALS\tACCESS\tDIFFERING IMAGES\n" + formatGateways(s.Gateways))
	}
	if len(s.Stores) > 0 {
		out.WriteString("\nSTORE\tSIZE\tWWID\tREAD\tWRITTEN\tERRORS\tSTATE\n")
	}
	for _, store := range s.Stores {
		state := store.State
		if store.Error != "" {
			state += ": " + store.Error
		}
		fmt.Fprintf(&out, "%s\t%s\t%s\t%s\t%s\n", store.Name, cli.FormatSize(store.Size), orDash(store.WWID), store.Stat.columns(), state)
	}
	heading := "\nRESERVATIONS\tKEY\tHOLDS\tINITIATOR\tPORT\tUNTIL\n"
	for _, store := range s.Stores {
		for _, r := range store.Reservations {
			fmt.Fprintf(&out, "%s%s\t%s\n", heading, store.Name, r.columns())
			heading = ""
		}
	}
	if len(s.Sessions) > 0 {
		out.WriteString("\nSESSION\tINITIATOR\tTARGET\tTRANSPORT\tPROVIDER\tPEER\tREAD\tWRITTEN\tERRORS\n")
	}
	for _, session := range s.Sessions {
		fmt.Fprintf(&out, "%s\t%s\n", session.columns(), session.Stat.columns())
	}
	heading = "\nBLOCKED SESSION\tINITIATOR\tLUN\tSTORE\tWWID THAT IT KNOWS\n"
	for _, session := range s.Sessions {
		for _, blocked := range session.Blocked {
			fmt.Fprintf(&out, "%s%d\t%s\t%s\n", heading, session.ID, orDash(session.Initiator), blocked.formatColumns())
			heading = ""
		}
	}
	heading = "\nSESSION\tCHANNEL\tPEER\tCREDITS\tCOMMANDS\tIMMEDIATE\tTABLES\tABORTS\n"
	for _, session := range s.Sessions {
		for _, channel := range session.Channels {
			fmt.Fprintf(&out, "%s%d\t%s\n", heading, session.ID, channel.columns())
			heading = ""
		}
	}
	if len(s.Reports) > 0 {
		out.WriteString("\nLAST ERRORS\tPEER\tSTAGE\tCOUNT\tCAUSE\n")
	}
	for _, r := range s.Reports[max(0, len(s.Reports)-reportsShown):] {
		fmt.Fprintf(&out, "%s\t%s\t%s\t%d\t%s\n", r.Time.Local().Format(time.DateTime), orDash(r.Peer), r.Stage, r.Count, r.Cause)
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if _, err := io.WriteString(table, out.String()); err != nil {
		return err
	}
	return table.Flush()
}

func (s Session) columns() string {
	return fmt.Sprintf("%d\t%s\t%s\t%s\t%s\t%s",
		s.ID, orDash(s.Initiator), orDash(s.Target), orDash(s.Transport), orDash(s.Provider), orDash(s.Peer))
}

func (c Counts) columns() string {
	return fmt.Sprintf("%s\t%s\t%d", cli.FormatSize(int64(c.ReadBytes)), cli.FormatSize(int64(c.WriteBytes)), c.Errors)
}

// orDash keeps an empty field from shifting the rest, as it would in awk.
func orDash(field string) string {
	if field == "" {
		return "-"
	}
	return field
}
