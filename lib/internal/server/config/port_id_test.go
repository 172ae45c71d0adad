package config

import (
	"fmt"
	"strings"
	"testing"
)

func newConfigWithPorts(gateway int, names ...string) *Config {
	c := &Config{Gateway: gateway}
	for _, name := range names {
		c.Targets = append(c.Targets, &Target{TPGs: []*TPG{{PortName: name}}})
	}
	return c
}

func TestPortIDsStayInTheGatewayRange(t *testing.T) {
	for _, gateway := range []int{1, 255} {
		var known PortIDs
		for i := range 1000 {
			name := fmt.Sprint("temporary", i)
			known = newConfigWithPorts(gateway, "permanent", name).NumberPorts(known)
			if id := int(known[name]); id/PortsPerGateway != gateway || known["permanent"] != uint16(gateway*PortsPerGateway+1) || known[name] == known["permanent"] {
				t.Fatalf("gateway %d gave %s the ID %d, and the permanent port %d", gateway, name, id, known["permanent"])
			}
		}
		if len(known) >= PortsPerGateway {
			t.Errorf("gateway %d retains %d IDs", gateway, len(known))
		}
	}
}

func TestRetainedPortIDsAreBounded(t *testing.T) {
	known := PortIDs{}
	for i := range 5000 {
		known[fmt.Sprint("port", i)] = uint16(i + 1)
	}
	c := newConfigWithPorts(0, "port4999")
	if ids := c.NumberPorts(known); len(ids) != 1025 || ids["port4999"] != 5000 || ids["port0"] != 1 {
		t.Errorf("%d IDs are retained, and the live port has %d", len(ids), ids["port4999"])
	}
	c.Problems.Errorf("", "a problem that may omit ports")
	if ids := c.NumberPorts(known); len(ids) != len(known) {
		t.Errorf("%d of %d IDs are retained although ports may be omitted", len(ids), len(known))
	}
}

func TestOutOfRangePortIDIsKeptUntilThePortIsDeleted(t *testing.T) {
	c := newConfigWithPorts(1, "old", "new")
	known := c.NumberPorts(PortIDs{"old": 513})
	if problems := c.CheckPortIDs(); known["old"] != 513 || known["new"] != 257 || len(problems) != 1 || !strings.Contains(problems[0].Message, "ID 513") {
		t.Errorf("the IDs are %v, and the problems %v", known, problems)
	}
	known = newConfigWithPorts(1, "new").NumberPorts(known)
	if known = c.NumberPorts(known); known["old"] != 258 || len(c.CheckPortIDs()) > 0 {
		t.Errorf("after the port was created again, the IDs are %v", known)
	}
}
