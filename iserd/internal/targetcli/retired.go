package targetcli

import (
	"fmt"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/saveconfig"
)

// listRetiredLUNs returns the numbers in g under which a logged-in host has used another disk than store.
// Such a host may still have a device for that disk, and would be blocked at that number.
func (g portalGroup) listRetiredLUNs(c *call, store *value) map[int64]bool {
	portName := nameOf(g.fabric, g.target, "wwn")
	if g.fabric == config.ISCSI {
		portName = fmt.Sprintf("%s,t,0x%04x", portName, tagsOf(g.target)[g.tpg])
	}
	wwid, retired := config.Identity{Serial: store.Get("wwn").Text()}.WWID(), map[int64]bool{}
	for _, lun := range c.turn.RetiredLUNs {
		if lun.TPG == portName && lun.WWID != wwid {
			retired[int64(lun.LUN)] = true
		}
	}
	return retired
}

// chooseLUN returns the lowest number that is neither taken nor retired. If there is none, it takes a retired one.
func chooseLUN(taken map[int64]*value, retired map[int64]bool) int64 {
	for lun := range int64(saveconfig.MaxLUN + 1) {
		if taken[lun] == nil && !retired[lun] {
			return lun
		}
	}
	return lowestFree(taken, 0)
}
