package admin

import (
	"math"
	"net/netip"
	"strconv"
	"strings"
)

// Atoi reads the number that text begins with, or 0, as C's atoi does.
func Atoi(text string) int {
	text = strings.TrimSpace(text)
	end := 0
	for end < len(text) && ('0' <= text[end] && text[end] <= '9' || end == 0 && (text[0] == '-' || text[0] == '+')) {
		end++
	}
	number, _ := strconv.ParseInt(text[:end], 10, 32) // Out of range gives the nearest.
	return int(number)
}

// SplitPortal takes HOST[:PORT][,TPGT] apart. An IPv6 address needs brackets only
// before a port. A number that is missing is Unset. An empty text is no portal,
// but anything else must name a host, since an empty one would match them all.
func SplitPortal(text string) (address string, port, tpgt int, ok bool) {
	port, tpgt = Unset, Unset
	address, tag, tagged := strings.Cut(text, ",")
	if tagged && tag != "" {
		tpgt = Atoi(tag)
	}
	var number string
	if inside, bracketed := strings.CutPrefix(address, "["); bracketed {
		if address, number, ok = strings.Cut(inside, "]"); !ok {
			return "", port, tpgt, false
		}
		number = strings.TrimPrefix(number, ":")
	} else if _, err := netip.ParseAddr(address); err != nil {
		address, number, _ = strings.Cut(address, ":")
	}
	if number != "" {
		port = Atoi(number)
	}
	return address, port, tpgt, (address != "" || text == "") && Unset <= port && port <= math.MaxUint16
}
