package cli

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
)

// sizePrefixes lists the multiples of 1024 in order.
const sizePrefixes = "KMGTPE"

// ParseSize reads a whole number of bytes with an optional unit, in any case.
// K, KB and KiB all mean 1024, and so on for M, G, T, P and E.
func ParseSize(text string) (int64, error) {
	trimmed := strings.TrimSpace(text)
	unit := strings.TrimLeft(trimmed, "0123456789")
	digits := trimmed[:len(trimmed)-len(unit)]
	shift, known := unitShift(strings.TrimSpace(unit))
	if digits == "" || !known {
		return 0, fmt.Errorf("%q is not a size: want a whole number with an optional unit, such as 512, 4K or 100GiB", text)
	}
	count, err := strconv.ParseInt(digits, 10, 64)
	if errors.Is(err, strconv.ErrRange) || count > math.MaxInt64>>shift {
		return 0, fmt.Errorf("size %q is too large: it must be under 8 EiB", text)
	}
	return count << shift, nil
}

func unitShift(unit string) (shift int, known bool) {
	if unit == "" || strings.EqualFold(unit, "B") {
		return 0, true
	}
	for i, prefix := range sizePrefixes {
		for _, suffix := range [...]string{"", "B", "iB"} {
			if strings.EqualFold(unit, string(prefix)+suffix) {
				return 10 * (i + 1), true
			}
		}
	}
	return 0, false
}

// FormatSize writes a number of bytes for people: "512 B", "4 KiB", "1.5 GiB".
// A figure without a decimal is exact.
func FormatSize(bytes int64) string {
	if bytes < 1024 {
		return fmt.Sprintf("%d B", bytes)
	}
	i, unit := 0, int64(1024)
	for bytes/unit >= 1024 {
		i, unit = i+1, unit*1024
	}
	if bytes%unit == 0 {
		return fmt.Sprintf("%d %ciB", bytes/unit, sizePrefixes[i])
	}
	return fmt.Sprintf("%.1f %ciB", float64(bytes)/float64(unit), sizePrefixes[i])
}

// A Size is a number of bytes given as a flag or an argument.
type Size int64

// UnmarshalText reads the forms that [ParseSize] does.
func (s *Size) UnmarshalText(text []byte) error {
	bytes, err := ParseSize(string(text))
	if err != nil {
		return err
	}
	*s = Size(bytes)
	return nil
}

func (s Size) String() string { return FormatSize(int64(s)) }
