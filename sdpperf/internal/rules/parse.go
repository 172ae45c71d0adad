package rules

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"path"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	maxFileSize = 1 << 20
	// connectionLevel is the level at which libsdp logs each connect and listen.
	connectionLevel = 7
)

var roles = map[string]Role{"server": Server, "listen": Server, "client": Client, "connect": Client}

// Parse reads a file. Its error names the first wrong line.
func Parse(r io.Reader) (File, error) {
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(r, unicode.BOMOverride(transform.Nop)), maxFileSize+1))
	if err != nil {
		return File{}, err
	}
	if len(text) > maxFileSize {
		return File{}, errors.New("a rules file may have at most 1 MiB")
	}
	var file File
	for i, line := range strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), "\n") {
		line, _, _ = strings.Cut(line, "#")
		if err := file.add(strings.Fields(line)); err != nil {
			return File{}, fmt.Errorf("line %d: %w", i+1, err)
		}
	}
	return file, nil
}

func (f *File) add(words []string) error {
	if len(words) == 0 {
		return nil
	}
	switch strings.ToLower(words[0]) {
	case "use":
		rule, err := parseRule(words[1:])
		f.Rules = append(f.Rules, rule)
		return err
	case "log":
		return f.setLog(words[1:])
	}
	return fmt.Errorf("%.40q is not a statement: want use or log", words[0])
}

func parseRule(words []string) (r Rule, err error) {
	if len(words) != 4 {
		return r, fmt.Errorf("use needs 4 words after it, not %d, as in: use sdp client curl 192.0.2.0/24:80", len(words))
	}
	r = Rule{Use: Use(strings.ToLower(words[0])), Role: roles[strings.ToLower(words[1])], Program: strings.ReplaceAll(words[2], "[!", "[^")}
	_, badPattern := path.Match(r.Program, "")
	colon := strings.LastIndexByte(words[3], ':')
	switch {
	case r.Use != SDP && r.Use != TCP && r.Use != Both:
		return r, fmt.Errorf("%.40q is not a transport: want sdp, tcp or both", words[0])
	case r.Role == "":
		return r, fmt.Errorf("%.40q is not a role: want server, listen, client or connect", words[1])
	case badPattern != nil || strings.ContainsAny(r.Program, `/"'`):
		return r, fmt.Errorf("%.40q is not a program: want a name or a pattern, with no directory and no quotes", words[2])
	case colon < 0:
		return r, fmt.Errorf("%.40q has no port: want ADDRESS:PORT, where either may be *", words[3])
	}
	if r.Network, err = parseNetwork(words[3][:colon]); err != nil {
		return r, err
	}
	r.FirstPort, r.LastPort, err = parsePorts(words[3][colon+1:])
	return r, err
}

func parseNetwork(text string) (netip.Prefix, error) {
	bare := strings.NewReplacer("[", "", "]", "").Replace(text)
	if bare == "*" || bare == "0.0.0.0" { // libsdp takes 0.0.0.0 for any address too
		return netip.Prefix{}, nil
	}
	if ip, err := netip.ParseAddr(bare); err == nil {
		bare += "/" + strconv.Itoa(ip.BitLen())
	}
	network, err := netip.ParsePrefix(bare)
	if err != nil {
		return network, fmt.Errorf("%.60q is not an address: want *, an IP address, or a network such as 192.0.2.0/24", text)
	}
	if ip := network.Addr(); ip.Is4In6() && network.Bits() >= 96 {
		network = netip.PrefixFrom(ip.Unmap(), network.Bits()-96)
	}
	return network, nil
}

func parsePorts(text string) (first, last uint16, err error) {
	if text == "*" {
		return 0, math.MaxUint16, nil
	}
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	low, lowErr := strconv.ParseUint(from, 10, 16)
	high, highErr := strconv.ParseUint(to, 10, 16)
	if lowErr != nil || highErr != nil || low > high {
		return 0, 0, fmt.Errorf("%.40q is not a port: want *, a number up to 65535, or a rising range such as 5000-5010", text)
	}
	return uint16(low), uint16(high), nil
}

// setLog checks the destination, which has no effect.
func (f *File) setLog(words []string) error {
	for len(words) > 0 {
		length := 2
		switch pair := strings.ToLower(strings.Join(words[:min(2, len(words))], " ")); {
		case pair == "destination stderr", pair == "destination syslog":
		case pair == "destination file" && len(words) > 2:
			length = 3
		case strings.HasPrefix(pair, "min-level "):
			level, err := strconv.Atoi(words[1])
			if err != nil || level < 1 || level > 9 {
				return fmt.Errorf("%.40q is not a level: want 1 to 9", words[1])
			}
			f.Verbose = level <= connectionLevel
		default:
			return fmt.Errorf("%.40q is not a log setting: want min-level 1 to 9, or destination stderr, syslog or file NAME", pair)
		}
		words = words[length:]
	}
	return nil
}
