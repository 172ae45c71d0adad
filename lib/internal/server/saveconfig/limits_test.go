package saveconfig

import (
	"testing"

	"rdmastor/internal/server/config"
)

func withLimits(t *testing.T, store, tpg, acl string) config.Options {
	return withStores(t, `{"plugin":"ramdisk","name":"d","size":4096,"attributes":{`+store+`}}`,
		`"attributes":{`+tpg+`"authentication":0},"portals":[{"ip_address":"127.0.0.1","port":3260}],
		"luns":[{"index":0,"storage_object":"/backstores/ramdisk/d"}],
		"node_acls":[{"node_wwn":"`+kim+`","attributes":{`+acl+`},"mapped_luns":[{"index":0,"tpg_lun":0}]}]`)
}

func TestLimits(t *testing.T) {
	c := loadWanting(t, withLimits(t, `"max_iops":500`, "", `"max_bytes_per_sec":"1000","max_iops":0`))
	wantEqual(t, c.Stores[0].Limits, config.Limits{IOPS: 500})
	wantEqual(t, c.Targets[0].TPGs[0].ACLs[0].LUNs[0].Limits, config.Limits{BytesPerSec: 1000})
	wantEqual(t, len(c.Unused), 0)
}

func TestNoMistakeInALimitIsSilent(t *testing.T) {
	const store, tpg = "storage_objects[0].attributes.", "targets[0].tpgs[0]."
	for _, key := range []string{"max_iop", "max_ipos", "iops_limit", "max_bytes_per_second", "max_byte_per_sec", "max_bps"} {
		loadWanting(t, withLimits(t, `"`+key+`":1`, "", ""), "warning "+store+key+": limits nothing")
		loadWanting(t, withLimits(t, "", "", `"`+key+`":1`), "warning "+tpg+"node_acls[0].attributes."+key+": limits nothing")
	}
	loadWanting(t, withLimits(t, "", `"max_iops":1,`, ""), "warning "+tpg+"attributes.max_iops: limits nothing")
	loadWanting(t, withLimits(t, `"max_iops":-1`, "", `"max_bytes_per_sec":"fast"`),
		"error "+store+"max_iops: not a whole number", "error "+tpg+"node_acls[0].attributes.max_bytes_per_sec: not a whole number")
}
