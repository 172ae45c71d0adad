package saveconfig

import (
	"strconv"
	"testing"

	"rdmastor/internal/server/config"
)

func withImage(t *testing.T, text, members string) config.Options {
	return withStores(t, `{"plugin":"user","name":"d","size":1,"hw_max_sectors":128,"control":"max_data_area_mb=8","config":`+strconv.Quote(text)+`}`,
		members+`"attributes":{"authentication":0,"generate_node_acls":1},"portals":[{"ip_address":"127.0.0.1","port":3260}],
		"luns":[{"index":0,"storage_object":"/backstores/user/d"}]`)
}

func TestTcmuRunnersObjects(t *testing.T) {
	s := loadWanting(t, withImage(t, " RBD/pool/disk;osd_op_timeout=30; ID=gw;conf=/etc/c.conf;", "")).Stores[0]
	wantEqual(t, s.RBD.Key(), `"/etc/c.conf" "pool/disk"`)
	wantEqual(t, s.Identity.Product, "TCMU device")
	wantEqual(t, s.IdentityInStore && !s.FreshIdentity && s.Features.Unmap, true)

	const at = "storage_objects[0]."
	for text, want := range map[string]string{
		"rbd/pool":                 "error " + at + "config: want POOL/IMAGE",
		"rbd/pool/disk@snapshot":   "error " + at + "config: snapshots cannot be served",
		"rbd/pool/disk;user=gw":    "error " + at + `config: "user=gw" is not an option`,
		"rbd/pool/di\nsk":          "error " + at + "config: no control character",
		"glfs/volume@host/file.db": "warning " + at + "plugin: only the handler rbd",
	} {
		wantEqual(t, len(loadWanting(t, withImage(t, text, ""), want).Stores), 0)
	}
}

func TestAnImageThatIsStillOpeningIsNotKeptForAnother(t *testing.T) {
	load := func(text string) *config.Store {
		s := loadWanting(t, withImage(t, text, "")).Stores[0]
		s.Identity.Serial = "1" // as with a wwn
		return s
	}
	wantEqual(t, load("rbd/p/a").OpensAs(load("rbd/p/a")), true)
	wantEqual(t, load("rbd/p/a").OpensAs(load("rbd/p/b")), false)
	wantEqual(t, load("rbd/p/a").OpensAs(load("rbd/p/a;id=other")), false)
}

func TestGatewaysHavePortsOfTheirOwn(t *testing.T) {
	load := func(fabric config.Fabric, gateway int) *config.Config {
		return loadWanting(t, config.Options{Fabric: fabric, Disks: []string{"rbd:pool/disk:id=gw"}, Gateway: gateway})
	}
	first, last := load(config.ISCSI, 1).Targets[0], load(config.ISCSI, 255).Targets[0]
	wantEqual(t, first.Name, last.Name)
	wantEqual(t, [4]uint16{first.TPGs[0].Tag, first.TPGs[0].PortID, last.TPGs[0].Tag, last.TPGs[0].PortID}, [4]uint16{257, 257, 65281, 65281})
	one, two := load(config.SRPT, 1), load(config.SRPT, 2)
	wantEqual(t, one.GUID != two.GUID && one.Targets[0].TPGs[0].PortName != two.Targets[0].TPGs[0].PortName, true)

	tooHigh := withImage(t, "rbd/pool/disk", `"tag":256,`)
	tooHigh.Gateway = 1
	loadWanting(t, tooHigh, "error targets[0].tpgs[0].tag: must be under 256")
	loadWanting(t, config.Options{Fabric: config.ISCSI, Disks: []string{"ram:1M"}, Gateway: 1},
		"error --gateway: only a Ceph image", `warning DISK 0 ("ram:1M"): no other gateway may serve it`)
	loadWanting(t, config.Options{Fabric: config.ISCSI, Disks: []string{"rbd:p/d", "RBD:p/d:id=other"}}, `error DISK 1 ("RBD:p/d:id=other"): is already served as`)
}
