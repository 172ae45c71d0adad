package statetree

import (
	"fmt"
	"strings"
)

// A Reservation is a registration, or a RESERVE(6).
type Reservation struct {
	// Key is in hex, and empty for a RESERVE(6).
	Key string `json:"key"`
	// Type is empty unless the initiator holds the reservation.
	Type      string `json:"type"`
	Initiator string `json:"initiator"`
	Port      string `json:"port"`
	// Until is what ends it, short of a command: "logout", "reboot" or "cleared".
	Until string `json:"until"`
}

func (r Reservation) columns() string {
	return strings.Join([]string{orDash(r.Key), orDash(r.Type), oneLine(r.Initiator), oneLine(r.Port), r.Until}, "\t")
}

func formatReservations(reservations []Reservation) string {
	var text strings.Builder
	for _, r := range reservations {
		text.WriteString(r.columns() + "\n")
	}
	return text.String()
}

func parseReservation(line string) (Reservation, error) {
	fields := strings.Split(line, "\t")
	if len(fields) < 5 {
		return Reservation{}, fmt.Errorf("a line has %d fields, want 5", len(fields))
	}
	for i, field := range fields {
		if fields[i] = oneLine(field); field == "-" {
			fields[i] = ""
		}
	}
	return Reservation{fields[0], fields[1], fields[2], fields[3], fields[4]}, nil
}
