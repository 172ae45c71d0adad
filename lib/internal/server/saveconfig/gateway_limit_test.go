package saveconfig

import (
	"fmt"
	"strings"
	"testing"

	"rdmastor/internal/server/config"
)

func TestGatewayRefusesMoreTPGsThanPortIDs(t *testing.T) {
	var targets []string
	for i := range config.PortsPerGateway {
		targets = append(targets, fmt.Sprintf(`{"fabric":"iscsi","wwn":"iqn.2020-01.a.b:%d","tpgs":[{"enable":false}]}`, i))
	}
	file := scratchFile(t, `{"targets":[`+strings.Join(targets, ",")+`]}`)
	cfg, problems := load(config.Options{Fabric: config.ISCSI, File: file, Gateway: 255}, testMachine, nil)
	if cfg != nil || !strings.Contains(fmt.Sprint(problems), "at most 255 TPGs") {
		t.Errorf("256 TPGs were not refused: %.300s", fmt.Sprint(problems))
	}
}
