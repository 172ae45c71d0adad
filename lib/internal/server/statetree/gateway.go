package statetree

import (
	"fmt"
	"strconv"
	"strings"
)

// A Gateway is a process that shares the images of a Ceph pool, as this one sees it.
type Gateway struct {
	Pool    string   `json:"pool"`
	Number  int      `json:"number"`
	Health  string   `json:"health"`
	Host    string   `json:"host"`
	Daemon  string   `json:"daemon"`
	Portals []string `json:"portals"`
	// Access says how its ACLs and secrets compare with this gateway's. It is empty if there is nothing to compare.
	Access string `json:"access"`
	// DifferingImages names, for people, the first images for which they differ.
	DifferingImages string `json:"differing_images"`
}

// The values of [Gateway.Access].
const (
	AccessSame    = "same"
	AccessDiffers = "differs"
)

func (g Gateway) columns() string {
	return strings.Join([]string{
		oneLine(g.Pool), strconv.Itoa(g.Number), g.Health, orDash(oneLine(g.Host)), orDash(oneLine(g.Daemon)), orDash(oneLine(strings.Join(g.Portals, ","))),
		orDash(g.Access), orDash(oneLine(g.DifferingImages)),
	}, "\t")
}

func formatGateways(gateways []Gateway) string {
	var text strings.Builder
	for _, g := range gateways {
		text.WriteString(g.columns() + "\n")
	}
	return text.String()
}

func parseGateway(line string) (Gateway, error) {
	fields := strings.Split(line, "\t")
	if len(fields) < 6 {
		return Gateway{}, fmt.Errorf("a line has %d fields, want 6", len(fields))
	}
	for i, field := range fields {
		fields[i] = oneLine(field)
	}
	number, err := strconv.Atoi(fields[1])
	portals := strings.FieldsFunc(strings.TrimPrefix(fields[5], "-"), func(c rune) bool { return c == ',' })
	g := Gateway{Pool: fields[0], Number: number, Health: fields[2], Host: fields[3], Daemon: fields[4], Portals: portals}
	if len(fields) >= 8 && fields[6] != "-" { // An earlier release writes 6 fields.
		if g.Access = fields[6]; g.Access == AccessDiffers {
			g.DifferingImages = fields[7]
		}
	}
	return g, err
}
