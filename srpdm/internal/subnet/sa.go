package subnet

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"rdmastor/pdu/mad"
	"rdmastor/verbs/umad"
)

// A View is the subnet as seen in one state of the local port.
type View struct {
	client *Client
	queue  *saQueue
	Local  umad.Port
	// Filters says that the SA can select ports by capability.
	Filters bool
}

// A Remote is a port in the subnet.
type Remote struct {
	LID    uint16
	Prefix uint64
	// GUID is zero until Identify has been called, unless every port was listed.
	GUID uint64
	// Advertises says that the port has the Device Management capability bit.
	Advertises bool
}

// GID returns the port's global identifier.
func (r Remote) GID() [16]byte {
	return [16]byte(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, r.Prefix), r.GUID))
}

// View greets the SA that the local port names.
func (c *Client) View(ctx context.Context, local umad.Port) (*View, error) {
	switch {
	case !local.InfiniBand:
		return nil, errors.New("its link layer is not InfiniBand, so it has no discovery: use --dest or login_info lines")
	case !local.Active || local.SMLID == 0:
		return nil, errors.New("it is not active: no cable or no subnet manager (ibstat --check says which)")
	}
	v := &View{client: c, queue: newSAQueue(), Local: local}
	response, err := v.askSA(ctx, mad.Request(mad.ClassSA, mad.MethodGet, mad.AttrClassPortInfo, 0))
	if err != nil {
		return nil, err
	}
	info, err := mad.ParseClassPortInfo(response.Data)
	v.Filters = info.Capabilities&mad.SAMatchesCapabilities != 0
	return v, err
}

// saGUID is the well-known one at which a virtual function reaches the SA (IB_SA_WELL_KNOWN_GUID in Linux).
const saGUID = 0x0200000000000002

const partitionBits = 0x7fff // of a P_Key; the other one is full membership

func (v *View) askSA(ctx context.Context, request mad.Packet) (mad.Packet, error) {
	defaultPartition := slices.IndexFunc(v.Local.PKeys, func(key uint16) bool { return key&partitionBits == partitionBits })
	to := umad.Addr{LID: v.Local.SMLID, SL: v.Local.SMSL, PKeyIndex: uint16(max(defaultPartition, 0))}
	to.FallbackGID = Remote{Prefix: binary.BigEndian.Uint64(v.Local.GID[:]), GUID: saGUID}.GID()
	response, err := v.queue.run(ctx, func() (mad.Packet, error) {
		return v.client.query(ctx, request, to, v.client.patience.Tries)
	})
	if err != nil {
		err = fmt.Errorf("the subnet manager at LID %d: %w", to.LID, err)
	}
	return response, err
}

func getRecord[R any](ctx context.Context, v *View, attribute mad.Attribute, mask uint64, data []byte, parse func([]byte) (R, error)) (R, error) {
	request := mad.Request(mad.ClassSA, mad.MethodGet, attribute, 0)
	request.ComponentMask, request.Data = mask, data
	response, err := v.askSA(ctx, request)
	if err != nil {
		var none R
		return none, err
	}
	return parse(response.Data)
}

func getTable[R any](ctx context.Context, v *View, request mad.Packet, parse func([]byte) (R, error)) ([]R, error) {
	response, err := v.askSA(ctx, request)
	if errors.Is(err, statusError(mad.StatusNoRecords)) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	rows, err := response.Records()
	if err != nil {
		return nil, err
	}
	records := make([]R, len(rows))
	for i, row := range rows {
		if records[i], err = parse(row); err != nil {
			return nil, err
		}
	}
	return records, nil
}

// Ports lists the ports that advertise Device Management, in the SA's order. With
// all, the other adapters' ports follow. Without it, and with an SA that Filters,
// that is a single query.
func (v *View) Ports(ctx context.Context, all bool) ([]Remote, error) {
	var nodes []mad.NodeRecord
	var err error
	if all || !v.Filters {
		nodes, err = getTable(ctx, v, mad.Request(mad.ClassSA, mad.MethodGetTable, mad.AttrNodeRecord, 0), mad.ParseNodeRecord)
		if err != nil {
			return nil, err
		}
	}
	infos, err := v.portInfos(ctx, nodes)
	if err != nil {
		return nil, err
	}
	var ports []Remote
	index := map[uint16]int{}
	for _, info := range infos {
		if _, seen := index[info.LID]; !seen && info.Capabilities&mad.PortIsDM != 0 {
			index[info.LID] = len(ports)
			ports = append(ports, Remote{LID: info.LID, Prefix: info.GIDPrefix, Advertises: true})
		}
	}
	slices.SortFunc(nodes, func(a, b mad.NodeRecord) int { return cmp.Compare(a.LID, b.LID) })
	for _, node := range nodes {
		if i, seen := index[node.LID]; seen {
			ports[i].GUID = node.PortGUID
		} else if all && node.Type == mad.NodeCA {
			ports = append(ports, Remote{LID: node.LID, Prefix: binary.BigEndian.Uint64(v.Local.GID[:]), GUID: node.PortGUID})
		}
	}
	return ports, nil
}

func (v *View) portInfos(ctx context.Context, nodes []mad.NodeRecord) ([]mad.PortInfoRecord, error) {
	if v.Filters {
		request := mad.Request(mad.ClassSA, mad.MethodGetTable, mad.AttrPortInfoRecord, mad.MatchCapabilities)
		request.ComponentMask, request.Data = mad.PortInfoRecordCapabilities, mad.PortInfoRecord{Capabilities: mad.PortIsDM}.Append(nil)
		return getTable(ctx, v, request, mad.ParsePortInfoRecord)
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	infos := make([]mad.PortInfoRecord, len(nodes))
	var group sync.WaitGroup
	for i, node := range nodes {
		mask := mad.PortInfoRecordLID
		if node.Type != mad.NodeCA {
			mask |= mad.PortInfoRecordPort // a switch's ports share a LID, and port 0 has the agents
		}
		group.Go(func() {
			var err error
			infos[i], err = getRecord(ctx, v, mad.AttrPortInfoRecord, mask, mad.PortInfoRecord{LID: node.LID}.Append(nil), mad.ParsePortInfoRecord)
			if err != nil && !errors.Is(err, statusError(mad.StatusNoRecords)) {
				fail(err)
			}
		})
	}
	group.Wait()
	return infos, context.Cause(ctx)
}

// Identify fills in the port's GUID.
func (v *View) Identify(ctx context.Context, r Remote) (Remote, error) {
	if r.GUID != 0 {
		return r, nil
	}
	node, err := getRecord(ctx, v, mad.AttrNodeRecord, mad.NodeRecordLID, mad.NodeRecord{LID: r.LID}.Append(nil), mad.ParseNodeRecord)
	r.GUID = node.PortGUID
	return r, err
}

// A Path leads to a port through one partition.
type Path struct {
	PKey uint16
	to   umad.Addr
}

// Paths returns one path for each partition that the port shares with ours. If
// only some queries fail, it returns both the rest and an error.
func (v *View) Paths(ctx context.Context, r Remote) (paths []Path, problem error) {
	for index, key := range v.Local.PKeys {
		if key&partitionBits == 0 {
			continue
		}
		record, err := getRecord(ctx, v, mad.AttrPathRecord, mad.PathRecordDLID|mad.PathRecordSLID|mad.PathRecordPKey,
			mad.PathRecord{DLID: r.LID, SLID: v.Local.LID, PKey: key}.Append(nil), mad.ParsePathRecord)
		switch _, refused := errors.AsType[statusError](err); {
		case errors.Is(err, statusError(mad.StatusNoRecords)):
		case refused && !stalled(err):
			problem = fmt.Errorf("P_Key %04x: %w", key, err)
		case err != nil:
			return paths, err
		case !slices.ContainsFunc(paths, func(p Path) bool { return p.PKey == record.PKey }):
			paths = append(paths, Path{record.PKey, umad.Addr{LID: r.LID, SL: record.SL, PKeyIndex: uint16(index), FallbackGID: record.DGID}})
		}
	}
	return paths, problem
}

// Subscribe starts or ends the notices of new ports and changed capabilities.
func (v *View) Subscribe(ctx context.Context, subscribe bool) error {
	for _, trap := range []uint16{mad.TrapGIDInService, mad.TrapCapabilityChanged} {
		request := mad.Request(mad.ClassSA, mad.MethodSet, mad.AttrInformInfo, 0)
		request.Data = mad.InformInfo{Subscribe: subscribe, Trap: trap, QP: v.Local.QP}.Append(nil)
		if _, err := v.askSA(ctx, request); err != nil {
			return err
		}
	}
	return nil
}
