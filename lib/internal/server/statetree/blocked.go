package statetree

import (
	"fmt"
	"strings"
)

// A BlockedLUN is a LUN at which a session is refused, because its initiator still has another disk there.
type BlockedLUN struct {
	LUN uint16 `json:"lun"`
	// Store names the disk that the LUN has now, and KnownWWID the one that the initiator knows.
	Store     string `json:"store"`
	KnownWWID string `json:"known_wwid"`
}

const blockedLUNFormat = "%d\t%s\t%s"

func (b BlockedLUN) formatColumns() string {
	return fmt.Sprintf(blockedLUNFormat, b.LUN, oneLine(b.Store), oneLine(b.KnownWWID))
}

func formatBlockedLUNs(luns []BlockedLUN) string {
	var text strings.Builder
	for _, b := range luns {
		text.WriteString(b.formatColumns() + "\n")
	}
	return text.String()
}

func parseBlockedLUN(line string) (b BlockedLUN, err error) {
	_, err = fmt.Sscanf(line, blockedLUNFormat, &b.LUN, &b.Store, &b.KnownWWID)
	b.Store, b.KnownWWID = oneLine(b.Store), oneLine(b.KnownWWID)
	return b, err
}
