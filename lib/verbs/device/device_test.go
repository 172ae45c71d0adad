package device_test

import (
	"os"
	"reflect"
	"testing"
	"testing/fstest"

	"rdmastor/verbs/device"
)

func TestList(t *testing.T) {
	class := fstest.MapFS{}
	for name, content := range map[string]string{
		"mlx4_0/node_guid":                      "0002:c903:0000:1678\n",
		"mlx4_0/device/net/ib0/dev_port":        "0\n",
		"mlx4_0/device/net/ib1/dev_port":        "1\n",
		"mlx4_0/ports/2/state":                  "4: ACTIVE\n",
		"mlx4_0/ports/2/link_layer":             "InfiniBand\n",
		"mlx4_0/ports/2/pkeys/0":                "0xffff\n",
		"mlx4_0/ports/2/gids/0":                 "fe80:0000:0000:0000:0002:c903:0000:167a\n",
		"mlx4_0/device/net/ib1/upper_bond0/mtu": "2044\n",
		"rxe0/parent":                           "eth0\n",
		"rxe0/ports/1/gid_attrs/ndevs/0":        "eth0\n",
		"rxe0/ports/1/gid_attrs/ndevs/3":        "eth0.7\n",
	} {
		class[name] = &fstest.MapFile{Data: []byte(content)}
	}
	want := []device.Device{
		{Name: "mlx4_0", NodeGUID: 0x0002c90300001678, Ports: []device.Port{{
			Number: 2, State: device.PortActive, LinkLayer: "InfiniBand", PKey: 0xffff, Interfaces: []string{"bond0", "ib1"},
			GID: [16]byte{0xfe, 0x80, 8: 0, 2, 0xc9, 3, 0, 0, 0x16, 0x7a},
		}}},
		{Name: "rxe0", Ports: []device.Port{{Number: 1, Interfaces: []string{"eth0", "eth0.7"}}}},
	}
	if got, err := device.List(class); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v\nwant %+v", got, err, want)
	}
	if got, err := device.List(os.DirFS(t.TempDir() + "/absent")); got != nil || err != nil {
		t.Errorf("without RDMA: %v, %v", got, err)
	}
}
