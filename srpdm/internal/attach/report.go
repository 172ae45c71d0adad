package attach

import (
	"encoding/json"
	"fmt"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/pdu/mad"
	"rdmastor/srpdm/internal/subnet"
)

// A Format is a way to print reports.
type Format int

// The formats.
const (
	Silent  Format = iota
	Long           // ibsrpdm
	Verbose        // Long, with every slot
	Logins         // ibsrpdm -c
	Explain
	JSON
)

// A Report is the outcome for one remote port in one partition, or for one
// login string that was given.
type Report struct {
	Device string `json:"local_device,omitempty"`
	Port   int    `json:"local_port,omitempty"`
	// Address is a GID, or an IP address and port.
	Address    string   `json:"address,omitempty"`
	LID        uint16   `json:"lid,omitempty"`
	PKey       string   `json:"pkey,omitempty"`
	Advertises bool     `json:"advertises"`
	Reason     string   `json:"reason"`
	Error      string   `json:"error,omitempty"`
	Targets    []Target `json:"targets"`

	unit *subnet.Unit
}

// Print writes reports in the chosen format. For JSON they make one document.
func (o *Options) Print(reports ...Report) {
	var out strings.Builder
	for _, r := range reports {
		switch o.Format {
		case Long, Verbose:
			r.writeUnit(&out, o.Format == Verbose)
		case Logins:
			for _, t := range r.Targets {
				if t.State != Denied && (t.State != Existing || o.ListConnected) {
					fmt.Fprintln(&out, t.Login)
				}
			}
		case Explain:
			r.explain(&out)
		}
	}
	if o.Format == JSON {
		writeJSON(&out, reports)
	}
	o.Console.Print(out.String())
}

func (r Report) writeUnit(out *strings.Builder, slots bool) {
	if r.unit == nil {
		return
	}
	fmt.Fprintf(out, "IO Unit Info:\n    port LID:        %04x\n    port GID:        %s\n", r.LID, r.Address)
	fmt.Fprintf(out, "    change ID:       %04x\n    max controllers: 0x%02x\n", r.unit.ChangeID, len(r.unit.Slots))
	for i := 0; slots && i < len(r.unit.Slots); i++ {
		fmt.Fprintf(out, "    controller[%3d]: %s\n", i+1, slotName(r.unit.Slots[i]))
	}
	for _, c := range r.unit.Controllers {
		out.WriteString("\n")
		if c.Profile == nil {
			continue
		}
		p := c.Profile
		fmt.Fprintf(out, "    controller[%3d]\n        GUID:      %016x\n", c.Slot, p.GUID)
		fmt.Fprintf(out, "        vendor ID: %06x\n        device ID: %06x\n        IO class : %04x\n", p.VendorID, p.DeviceID, p.IOClass)
		fmt.Fprintf(out, "        Maximum size of Send Messages in bytes: %d\n", p.SendSize)
		fmt.Fprintf(out, "        ID:        %s\n        service entries: %d\n", cli.Printable(p.ID), p.ServiceEntries)
		for _, s := range c.Services {
			if strings.HasPrefix(s.Name, servicePrefix) {
				fmt.Fprintf(out, "            service[%3d]: %016x / %s\n", s.Index, s.ID, cli.Printable(s.Name))
			}
		}
	}
	out.WriteString("\n")
}

func slotName(slot mad.Slot) string {
	switch slot {
	case mad.SlotEmpty:
		return "not installed"
	case mad.SlotPresent:
		return "present"
	case mad.SlotAbsent:
		return "no slot"
	}
	return "<unknown>"
}

func (r Report) explain(out *strings.Builder) {
	var subject []string
	if r.Address != "" {
		subject = append(subject, r.Address)
	}
	if r.LID != 0 {
		subject = append(subject, fmt.Sprintf("LID %d", r.LID))
	}
	if r.PKey != "" {
		subject = append(subject, "P_Key "+r.PKey)
	}
	if r.Device != "" {
		subject = append(subject, fmt.Sprintf("from %s port %d", r.Device, r.Port))
	}
	fmt.Fprintf(out, "%s: %s\n", strings.Join(subject, ", "), r.Reason)
	for line := range strings.Lines(r.Error) {
		fmt.Fprintf(out, "    error: %s\n", cli.Printable(strings.TrimSpace(line)))
	}
	for _, t := range r.Targets {
		fmt.Fprintf(out, "    %s\n        %s\n", t.Login, cli.Printable(t.Reason))
		if t.Initiator != "" {
			fmt.Fprintf(out, "        the target's ACL needs %s\n", t.Initiator)
		}
	}
}

// Identifiers are hex strings, since many readers of JSON lose 64-bit numbers.
type (
	jsonPort struct {
		Report
		Controllers []jsonController `json:"controllers"`
	}
	jsonController struct {
		Slot     int           `json:"slot"`
		GUID     string        `json:"guid"`
		VendorID string        `json:"vendor_id"`
		DeviceID string        `json:"device_id"`
		IOClass  string        `json:"io_class"`
		SendSize uint32        `json:"send_size"`
		ID       string        `json:"id"`
		Services []jsonService `json:"services"`
	}
	jsonService struct {
		ID   string `json:"id"`
		Name string `json:"name"`
	}
)

func writeJSON(out *strings.Builder, reports []Report) {
	document := struct {
		Version int        `json:"version"`
		Ports   []jsonPort `json:"ports"`
	}{1, []jsonPort{}}
	for _, r := range reports {
		r.Targets = append([]Target{}, r.Targets...)
		document.Ports = append(document.Ports, jsonPort{r, jsonControllers(r.unit)})
	}
	text, _ := json.Marshal(document) // these types cannot fail
	fmt.Fprintln(out, cli.PrintableJSON(string(text)))
}

func jsonControllers(unit *subnet.Unit) []jsonController {
	controllers := []jsonController{}
	if unit == nil {
		return controllers
	}
	for _, c := range unit.Controllers {
		if p := c.Profile; p != nil {
			services := []jsonService{}
			for _, s := range c.Services {
				services = append(services, jsonService{fmt.Sprintf("%016x", s.ID), s.Name})
			}
			controllers = append(controllers, jsonController{
				c.Slot, fmt.Sprintf("%016x", p.GUID), fmt.Sprintf("%06x", p.VendorID), fmt.Sprintf("%06x", p.DeviceID),
				fmt.Sprintf("%04x", p.IOClass), p.SendSize, p.ID, services,
			})
		}
	}
	return controllers
}
