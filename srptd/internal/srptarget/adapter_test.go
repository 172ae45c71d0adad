package srptarget

import (
	"context"
	"encoding/hex"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"

	"rdmastor/internal/net/portal"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/gate"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/statetree"
	"rdmastor/pdu/srp"
	"rdmastor/verbs"
	"rdmastor/verbs/device"
)

func gid(last byte) [16]byte { return [16]byte{0xfe, 0x80, 9: 0x02, 10: 0xc9, 15: last} }

// fileServer has targets for the ports whose GIDs end in 1 and 3.
func fileServer() *Server {
	tpg := &config.TPG{Origin: "tpg", Enabled: true, ACLs: []config.ACL{{Initiator: "ib.000000000000000000000000000000aa"}}}
	cfg := &config.Config{File: "saveconfig.json", GUID: 0x0102, Targets: []*config.Target{
		{Name: "ib.fe800000000000000002c90000000001", TPGs: []*config.TPG{tpg}},
		{Name: "ib.fe800000000000000002c90000000003", TPGs: []*config.TPG{tpg}},
	}}
	s := &Server{host: session.NewHost(slog.New(slog.DiscardHandler), gate.Limits{Anonymous: 1, LoggedIn: 1}), serviceID: ibServices | 5555}
	s.config.Store(cfg)
	return s
}

func TestALineForEveryWayIn(t *testing.T) {
	devices := []device.Device{
		{Name: "mlx5_0", Ports: []device.Port{
			{Number: 1, State: device.PortActive, LinkLayer: "InfiniBand", GID: gid(1), PKey: 0xffff, Interfaces: []string{"ib0"}},
			{Number: 2, State: device.PortActive, LinkLayer: "InfiniBand", GID: gid(2), Interfaces: []string{"ib1"}},
		}},
		{Name: "mlx5_1", Ports: []device.Port{{Number: 1, State: 1, LinkLayer: "Ethernet", GID: gid(3), Interfaces: []string{"eth1"}}}},
	}
	locals := []localAddr{
		{netip.MustParseAddr("192.0.2.1"), "ib0"}, {netip.MustParseAddr("2001:db8::1"), "ib0"},
		{netip.MustParseAddr("192.0.2.2"), "ib1"}, {netip.MustParseAddr("192.0.2.3"), "eth1"},
	}
	const identity = "id_ext=0000000000000102,ioc_guid=0000000000000102,"
	want := []statetree.Port{
		{Name: "192.0.2.1:5555", LoginInfo: identity + "dest=192.0.2.1:5555,initiator_ext=000415b3c0000201"},
		{Name: "[2001:db8::1]:5555", LoginInfo: identity + "dest=[2001:db8::1]:5555,initiator_ext=000615b36e5b04f4"},
		{Name: "mlx5_0-1", LoginInfo: identity + "dgid=fe800000000000000002c90000000001,pkey=ffff,service_id=00000000013f15b3,initiator_ext=0002c90000000001"},
	}
	s := fileServer()
	if got := s.planPorts([]listening{{addr: netip.MustParseAddrPort("[::]:5555"), adapters: true}}, devices, locals); !slices.Equal(got, want) {
		t.Errorf("adapters alone:\n got %v\nwant %v", got, want)
	}
	if got := s.planPorts([]listening{{addr: netip.MustParseAddrPort("0.0.0.0:5555"), software: true}}, nil, locals); len(got) != 3 || got[0] != want[0] {
		t.Errorf("software iWARP on every IPv4 address: %v", got)
	}
}

func TestALimitedMemberOffersThePartitionWhereItIsFull(t *testing.T) {
	for want, keys := range map[uint16][]string{
		0x8002: {"0x7fff", "0x0001", "0x8000", "0x8002", "0x8003"},
		0x7fff: {"0x7fff", "0x0001", "0x0000"},
	} {
		class := fstest.MapFS{}
		for index, key := range keys {
			class["mlx5_0/ports/1/pkeys/"+strconv.Itoa(index)] = &fstest.MapFile{Data: []byte(key + "\n")}
		}
		devices := []device.Device{{Name: "mlx5_0", Ports: []device.Port{{Number: 1, State: device.PortActive, LinkLayer: "InfiniBand", PKey: 0x7fff}}}}
		if choosePartitions(class, devices); devices[0].Ports[0].PKey != want {
			t.Errorf("of %v it chose %04x, want %04x", keys, devices[0].Ports[0].PKey, want)
		}
	}
}

// An ibRequest stands in for InfiniBand's CM, which no software driver has.
type ibRequest struct {
	peer               verbs.Peer
	accepted, rejected []byte
}

var errNoAdapter = errors.New("no adapter")

func (r *ibRequest) Peer() verbs.Peer { return r.peer }

func (r *ibRequest) Reject(data []byte) error {
	r.rejected = data
	return nil
}

func (r *ibRequest) Accept(_ context.Context, config verbs.Config) (verbs.Conn, error) {
	r.accepted = config.PrivateData
	return nil, errNoAdapter
}

// An overheard channel passes on why it ended.
type overheard struct {
	channel
	ended chan<- error
}

func (o *overheard) Explain(cause error) (string, error) {
	o.ended <- cause
	return o.channel.Explain(cause)
}

func TestNativeInfiniBandLogin(t *testing.T) {
	// The standard's 64 bytes, padded to the 92 that the CM delivers.
	login, err := hex.DecodeString("0000000000000000" + "1122334455667788" + "0000204400000000" + "0006800000440000" +
		"000000000000000000000000000000aa" + "00000000000001020000000000000102" + strings.Repeat("00", 28))
	if err != nil {
		t.Fatal(err)
	}
	try := func(port byte) (*ibRequest, error) {
		request := &ibRequest{peer: verbs.Peer{PrivateData: login, Device: "mlx5_0", Port: int(port), GID: gid(port)}}
		s, ended := fileServer(), make(chan error)
		defer s.Close()
		s.host.Admit(portal.RDMACaller(request), func(conn *session.Conn) session.Protocol {
			return &overheard{channel{conn: conn, server: s}, ended}
		})
		return request, <-ended
	}

	request, err := try(1)
	response, _ := srp.ParseLoginResponse(request.accepted)
	if !errors.Is(err, errNoAdapter) || response.Tag != 0x1122334455667788 || response.MaxInitiatorIU != 8260 || !response.Immediate {
		t.Errorf("a port with a target: %+v, %v", response, err)
	}
	request, err = try(2)
	if reject, _ := srp.ParseLoginReject(request.rejected); reject.Tag != 0x1122334455667788 ||
		!strings.Contains(err.Error(), "with the wwn ib.fe800000000000000002c90000000002") {
		t.Errorf("a port without one: %+v, %v", reject, err)
	}

	// The ACL has no extension. It covers that of the port's login_info, and no other port's.
	first := gid(1)
	copy(login[32:], first[8:])
	if _, err = try(1); !errors.Is(err, errNoAdapter) {
		t.Errorf("the port's own extension: %v", err)
	}
	if _, err = try(3); !errors.Is(err, config.ErrNotAuthorized) {
		t.Errorf("another port's extension: %v", err)
	}
}
