package lab_test

import (
	"encoding/hex"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"rdmastor/lab"
	"rdmastor/pdu/mad"
	"rdmastor/verbs/umad"
)

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func TestUmadThroughTheKernel(t *testing.T) {
	l := rxeLab(t)
	const run = `RDMASTOR_TEST_UMAD=rxe0 exec "$1" -test.v -test.run "$2"`
	tests := l.BuildTest(t, "rdmastor/verbs/umad")
	l.Guest.Run(t, `
		modprobe ib_umad
		[[ ! -e /sys/kernel/config/target/srpt ]] || rmdir /sys/kernel/config/target/srpt
		[[ ! -e /sys/module/ib_srpt ]] || rmmod ib_srpt`)
	if out := l.Guest.Run(t, run, tests, "TestKernelAlone"); !strings.Contains(out, "--- PASS") {
		t.Errorf("it did not run:\n%s", out)
	}

	guid := l.Guest.Run(t, `modprobe ib_srpt; tr -d ':\n' </sys/class/infiniband/rxe0/node_guid`)
	t.Cleanup(func() { l.Guest.Run(t, "rmmod ib_srpt") })
	out := l.Guest.Run(t, run, tests, "TestKernelWithSRPT")
	logged := strings.TrimPrefix(regexp.MustCompile(`response \w+`).FindString(out), "response ")
	response := must(mad.Parse(must(hex.DecodeString(logged))(t)))(t)
	profile := must(mad.ParseIOControllerProfile(response.Data))(t)
	if fmt.Sprintf("%016x", profile.GUID) != guid || profile.ID != "Linux SRP target" || profile.IOClass != 0x0100 || profile.RDMASize != 65536 {
		t.Errorf("ib_srpt's profile on %s is %+v", guid, profile)
	}
}

// TestSAAgainstOpenSM checks the codecs against a real SA, and that its Reports arrive.
func TestSAAgainstOpenSM(t *testing.T) {
	l, subnet := hostLab(t), sixPorts()
	fabric := l.StartFabric(t, lab.Forged, subnet)
	var conn umad.Conn
	if err := l.OnHostNetwork(func() (err error) {
		conn, err = umad.Open("sim:ini", umad.Options{Reports: true})
		return err
	}); err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	port := must(conn.Port())(t)
	if fmt.Sprintf("%x", port.GID) != subnet.Initiator.GID() || !port.Active || port.SMLID != port.LID || port.PKeys[0] != 0xffff {
		t.Fatalf("the port is %+v", port)
	}
	receive := func() mad.Packet {
		t.Helper()
		packet, _, err := conn.Receive(time.Now().Add(time.Minute))
		return must(mad.Parse(must(packet, err)(t)))(t)
	}
	ask := func(method mad.Method, attribute mad.Attribute, mask uint64, data []byte) mad.Packet {
		t.Helper()
		request := mad.Request(mad.ClassSA, method, attribute, 0)
		request.ComponentMask, request.Data = mask, data
		if err := conn.Send(request.Append(nil), umad.Addr{LID: port.SMLID}, time.Minute); err != nil {
			t.Fatal(err)
		}
		response := receive()
		if response.Status != 0 || response.Attribute != attribute {
			t.Fatalf("%+v got %+v", request.Header, response.Header)
		}
		return response
	}

	// A probe may reach the subnet manager's own port, which must survive it.
	if err := conn.Send(mad.Request(mad.ClassDM, mad.MethodGet, mad.AttrIOUnitInfo, 0).Append(nil), umad.Addr{LID: port.SMLID}, time.Minute); err != nil {
		t.Fatal(err)
	}
	if refusal := receive(); refusal.Status != mad.StatusBadAttribute {
		t.Errorf("a port without an agent gave %+v", refusal.Header)
	}
	if info := must(mad.ParseClassPortInfo(ask(mad.MethodGet, mad.AttrClassPortInfo, 0, nil).Data))(t); info.Capabilities&mad.SAMatchesCapabilities == 0 {
		t.Errorf("the SA is %+v", info)
	}
	nodes := map[string]mad.NodeRecord{}
	for _, record := range must(ask(mad.MethodGetTable, mad.AttrNodeRecord, 0, nil).Records())(t) {
		node := must(mad.ParseNodeRecord(record))(t)
		nodes[node.Description] = node
	}
	for _, target := range subnet.Targets {
		if node := nodes[target.Name]; node.PortGUID != target.PortGUID || node.Type != mad.NodeCA || node.Port != 1 {
			t.Errorf("%s is %+v", target.Name, node)
		}
	}
	last := subnet.Targets[5]
	lid := nodes[last.Name].LID
	info := must(mad.ParsePortInfoRecord(
		ask(mad.MethodGet, mad.AttrPortInfoRecord, mad.PortInfoRecordLID, mad.PortInfoRecord{LID: lid}.Append(nil)).Data))(t)
	if info.LID != lid || info.SMLID != port.LID || info.GIDPrefix != 0xfe80<<48 {
		t.Errorf("%s has %+v", last.Name, info)
	}
	path := must(mad.ParsePathRecord(ask(mad.MethodGet, mad.AttrPathRecord, mad.PathRecordDLID|mad.PathRecordSLID|mad.PathRecordPKey,
		mad.PathRecord{DLID: lid, SLID: port.LID, PKey: 0xffff}.Append(nil)).Data))(t)
	if fmt.Sprintf("%x", path.DGID) != last.GID() || path.SGID != port.GID {
		t.Errorf("the path to %s is %+v", last.Name, path)
	}

	ask(mad.MethodSet, mad.AttrInformInfo, 0, mad.InformInfo{Subscribe: true, Trap: mad.TrapGIDOutOfService}.Append(nil))
	fabric.Unlink(t, last)
	if notice := must(mad.ParseNotice(receive().Data))(t); notice.Trap != mad.TrapGIDOutOfService || notice.GID != path.DGID {
		t.Errorf("unlinking %s gave %+v", last.Name, notice)
	}
}
