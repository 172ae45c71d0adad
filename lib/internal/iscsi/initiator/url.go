package initiator

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/pdu/iscsi"
)

// maxNameLength is the longest iSCSI name (RFC 7143 section 4.2.7.1).
const maxNameLength = 223

// A Portal is where a target listens.
type Portal struct {
	// Host is a name or an address, without brackets.
	Host string
	Port uint16
}

func (p Portal) String() string { return net.JoinHostPort(p.Host, strconv.Itoa(int(p.Port))) }

// parsePortal reads HOST[:PORT], with an IPv6 address in brackets.
func parsePortal(text string) (Portal, error) {
	bracketed := strings.HasPrefix(text, "[")
	if !bracketed && strings.Count(text, ":") > 1 {
		return Portal{}, errors.New("an IPv6 address needs brackets, as in [::1]:3260")
	}
	if !strings.Contains(text, ":") || strings.HasSuffix(text, "]") {
		text += ":" + strconv.Itoa(iscsi.Port)
	}
	host, port, err := net.SplitHostPort(text)
	if err != nil || !isPrintable(host) {
		return Portal{}, errors.New("the portal is not HOST or HOST:PORT")
	}
	if bracketed {
		host = strings.Replace(host, "%25", "%", 1) // a zone, as URLs spell it
		if _, err := netip.ParseAddr(host); err != nil {
			return Portal{}, fmt.Errorf("%.64q is not an IPv6 address", host)
		}
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 {
		return Portal{}, fmt.Errorf("port %.16q is not a number from 1 to 65535", port)
	}
	return Portal{Host: host, Port: uint16(number)}, nil
}

// A URL names a LUN or, where Target is empty, only a portal.
type URL struct {
	ISER   bool
	Portal Portal
	Target string
	LUN    uint16
}

// ParseURL reads iscsi:// or iser://, then HOST[:PORT], then /IQN/LUN or nothing.
// It refuses credentials, which [CutCredentials] takes out, without repeating them.
func ParseURL(text string) (URL, error) {
	scheme, rest, found := strings.Cut(strings.TrimSpace(text), "://")
	u := URL{ISER: strings.EqualFold(scheme, "iser")}
	if !found || !u.ISER && !strings.EqualFold(scheme, "iscsi") {
		return URL{}, errors.New("the URL must start with iscsi:// or iser://")
	}
	if strings.Contains(rest, "@") {
		return URL{}, errors.New("the URL has CHAP credentials, which cannot be used here")
	}
	portal, path, _ := strings.Cut(strings.TrimSuffix(rest, "/"), "/")
	var err error
	if u.Portal, err = parsePortal(portal); err != nil || path == "" {
		return u, err
	}
	slash := strings.LastIndexByte(path, '/')
	if slash < 0 {
		return URL{}, errors.New("the URL needs a LUN after the target's name, as in /IQN/0")
	}
	lun, err := strconv.ParseUint(path[slash+1:], 10, 16)
	if err != nil {
		return URL{}, fmt.Errorf("LUN %.16q is not a number from 0 to 65535", path[slash+1:])
	}
	u.LUN = uint16(lun)
	if u.Target, err = url.PathUnescape(path[:slash]); err == nil {
		err = CheckName(u.Target)
	}
	if err != nil {
		return URL{}, fmt.Errorf("the target's name: %w", err)
	}
	return u, nil
}

// CutCredentials takes libiscsi's USER[%PASSWORD]@ and ?target_user=USER&target_password=PASSWORD
// out of a URL. As there, nothing is escaped, and a colon may stand for the percent sign. The password
// runs to the last @, so that no part of it can end up in an error about the rest.
func CutCredentials(text string) (rest string, config chap.Config, err error) {
	scheme, address, found := strings.Cut(text, "://")
	if !found {
		return text, config, nil
	}
	if start := strings.Index(address, "?target_"); start >= 0 {
		if config.Target, err = parseTargetCredential(strings.TrimSpace(address[start+1:])); err != nil {
			return "", chap.Config{}, err
		}
		address = address[:start]
	}
	if at := strings.LastIndexByte(address, '@'); at >= 0 {
		user := &config.Initiator
		if user.Name, user.Secret, found = strings.Cut(address[:at], "%"); !found {
			user.Name, user.Secret, _ = strings.Cut(address[:at], ":")
		}
		address = address[at+1:]
	}
	return scheme + "://" + address, config, nil
}

func parseTargetCredential(query string) (target chap.Credential, err error) {
	for argument := range strings.SplitSeq(query, "&") {
		switch key, value, _ := strings.Cut(argument, "="); key {
		case "target_user":
			target.Name = value
		case "target_password":
			target.Secret = value
		default:
			return chap.Credential{}, errors.New("the URL's only arguments are target_user and target_password")
		}
	}
	return target, nil
}

// CheckName reports why name cannot be sent as an iSCSI name. It leaves the
// finer rules to the target, since real names often break them.
func CheckName(name string) error {
	if len(name) > maxNameLength {
		return fmt.Errorf("it has %d bytes, and the limit is %d", len(name), maxNameLength)
	}
	if !isPrintable(name) {
		return fmt.Errorf("%q is empty, or has a space or a control character", name)
	}
	return nil
}

func isPrintable(word string) bool {
	unfit := func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }
	return word != "" && utf8.ValidString(word) && !strings.ContainsFunc(word, unfit)
}
