package modes

import (
	"rdmastor/iscsiadm/internal/admin"
	"rdmastor/iscsiadm/internal/db"
)

type nodeJSON struct {
	Target    string            `json:"target"`
	Address   string            `json:"address"`
	Port      int               `json:"port"`
	TPGT      int               `json:"tpgt"`
	Iface     string            `json:"iface"`
	Transport string            `json:"transport"`
	Settings  map[string]string `json:"settings"`
}

type discoveryJSON struct {
	Type     string            `json:"type"`
	Address  string            `json:"address"`
	Port     int               `json:"port"`
	Settings map[string]string `json:"settings"`
	Nodes    []nodeJSON        `json:"nodes"`
}

type ifaceJSON struct {
	Name      string            `json:"name"`
	Transport string            `json:"transport"`
	Settings  map[string]string `json:"settings"`
	Nodes     []nodeJSON        `json:"nodes"`
}

func (c *command) settingsJSON(record *db.Record) map[string]string {
	settings := map[string]string{}
	for _, setting := range record.Settings(c.o.ShowSecrets) {
		if setting.Value != "" {
			settings[setting.Key] = setting.Value
		}
	}
	return settings
}

func (c *command) nodesJSON(nodes []*db.Record) []nodeJSON {
	list := make([]nodeJSON, len(nodes))
	for i, n := range nodes {
		list[i] = nodeJSON{n.Target(), n.Address(), n.Port(), n.TPGT(), n.IfaceName(), n.Transport(), c.settingsJSON(n)}
	}
	return list
}

func (c *command) printNodesJSON(nodes []*db.Record) error {
	return c.JSON(struct {
		Version int        `json:"version"`
		Nodes   []nodeJSON `json:"nodes"`
	}{admin.JSONVersion, c.nodesJSON(nodes)})
}

func (c *command) printDiscoveriesJSON(discoveries []*db.Record) error {
	all, err := c.store.Nodes()
	if err != nil {
		return err
	}
	nodes, list := c.usable(all), make([]discoveryJSON, len(discoveries))
	for i, d := range discoveries {
		list[i] = discoveryJSON{"sendtargets", d.Address(), d.Port(), c.settingsJSON(d), c.nodesJSON(foundBy(nodes, d))}
	}
	return c.JSON(struct {
		Version     int             `json:"version"`
		Discoveries []discoveryJSON `json:"discoveries"`
	}{admin.JSONVersion, list})
}

func (c *command) printIfacesJSON(ifaces, nodes []*db.Record) error {
	list := make([]ifaceJSON, len(ifaces))
	for i, iface := range ifaces {
		bound := withValue(nodes, db.KeyIfaceName, iface.IfaceName())
		list[i] = ifaceJSON{iface.IfaceName(), iface.Transport(), c.settingsJSON(iface), c.nodesJSON(bound)}
	}
	return c.JSON(struct {
		Version int         `json:"version"`
		Ifaces  []ifaceJSON `json:"ifaces"`
	}{admin.JSONVersion, list})
}
