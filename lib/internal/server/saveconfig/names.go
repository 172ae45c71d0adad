package saveconfig

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"os"
	"strings"
	"unicode"

	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
)

const (
	hexDigits = "0123456789abcdef"
	// maxISCSIName is in bytes (RFC 7143 section 4.2.7.1).
	maxISCSIName = 223
)

func isHex(s string, digits int) bool {
	return len(s) == digits && strings.Trim(s, hexDigits) == ""
}

func isBlankOrControl(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }

// parseName returns the normal form of a target's or an initiator's name.
func (l *loader) parseName(text string) (string, error) {
	name := config.Fold(strings.TrimSpace(text))
	if l.fabric == config.SRPT {
		digits := strings.TrimPrefix(strings.TrimPrefix(name, "ib."), "0x")
		digits = strings.NewReplacer(":", "", "-", "").Replace(digits)
		if !isHex(digits, 32) {
			return "", fmt.Errorf("%s is not an SRP port name, which is ib. and 32 hex digits", config.Quote(text))
		}
		return "ib." + digits, nil
	}
	name = spellOut(name)
	if len(name) > maxISCSIName {
		return "", fmt.Errorf("%s has %d bytes; an iSCSI name has at most %d", config.Quote(text), len(name), maxISCSIName)
	}
	if !isISCSIName(name) {
		return "", fmt.Errorf("%s is not an iSCSI name such as iqn.2004-10.com.example:host "+
			"(no spaces or underscores), or eui. or naa. and 16 hex digits", config.Quote(text))
	}
	return name, nil
}

func (l *loader) isName(text string) bool {
	_, err := l.parseName(text)
	return err == nil
}

// spellOut gives 16 hex digits their prefix, and takes out their punctuation, as rtslib does.
func spellOut(name string) string {
	format, digits, found := strings.Cut(name, ".")
	if !found {
		format, digits = "eui", strings.TrimPrefix(name, "0x")
	}
	digits = strings.NewReplacer(":", "", "-", "").Replace(digits)
	switch {
	case !isHex(digits, 16) || format != "eui" && format != "naa":
		return name
	case !found && strings.ContainsAny(digits[:1], "125"):
		format = "naa"
	}
	return format + "." + digits
}

// isISCSIName is as lenient as rtslib, since names in use often stray from the RFC.
func isISCSIName(name string) bool {
	format, rest, _ := strings.Cut(name, ".")
	switch format {
	case "iqn":
		return rest != "" && !strings.Contains(rest, "_") && !strings.ContainsFunc(rest, isBlankOrControl)
	case "eui":
		return isHex(rest, 16)
	case "naa":
		return isHex(rest, 16) || isHex(rest, 32)
	}
	return false
}

// A machineID keys the names that must last as long as the installation.
type machineID string

// readMachineID falls back on the host name, since containers often have no ID.
func readMachineID() (machineID, error) {
	for _, path := range []string{"/etc/machine-id", "/var/lib/dbus/machine-id"} {
		text, err := os.ReadFile(path)
		if id := strings.TrimSpace(string(text)); err == nil && len(id) == 32 {
			return machineID(id), nil
		}
	}
	host, err := os.Hostname()
	if err != nil {
		return "", fmt.Errorf("there is no /etc/machine-id and no host name: %w", err)
	}
	return machineID(host), nil
}

// derive hides the ID behind a keyed hash, as machine-id(5) asks. Hosts
// remember the results, so the rule must never change.
func (m machineID) derive(subject string) [16]byte {
	mac := hmac.New(sha256.New, []byte(m))
	mac.Write([]byte("rdmastor " + subject))
	return [16]byte(mac.Sum(nil))
}

// serial names a store that was given no wwn. A disk in memory gets a new name
// every time, so that a host which looks does not take an emptied one for the old.
func (l *loader) serial(s *config.Store) string {
	var b [16]byte
	if s.Kind == store.RBD {
		return standInSerial(s)
	} else if s.Path == "" {
		_, _ = rand.Read(b[:]) // documented never to fail
	} else {
		b = l.machine.derive("disk " + l.lastingPath(s.Path))
	}
	return store.SerialOf(b)
}
