package srptarget_test

import (
	"encoding/binary"
	"encoding/hex"
	"strings"
	"testing"
	"time"

	"rdmastor/internal/testkit/srpclient"
	wire "rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

// during is the rig as one fuzz input's test uses it.
func (r *rig) during(t *testing.T) *rig {
	each := *r.Rig
	each.TB = t
	return &rig{&each}
}

func FuzzLoginIsAnswered(f *testing.F) {
	target, err := hex.DecodeString(guid + guid)
	must(f, err)
	login := srpclient.LinuxLogin(initiatorID, srp.PortID(target))
	f.Add(login.Append(nil, srp.LayoutRDMACM))
	f.Add([]byte{})
	shared := newRig(f)
	f.Fuzz(func(t *testing.T, request []byte) {
		r := shared.during(t)
		conn, err := iwarp.Provider{}.Dial(t.Context(), verbs.Addr{IP: r.Addr}, verbs.Config{PrivateData: request[:min(len(request), verbs.MaxDialData)]})
		if rejected, ok := err.(*verbs.RejectedError); ok { //nolint:errorlint // Dial does not wrap it.
			_, err = srp.ParseLoginReject(rejected.PrivateData)
		} else if err == nil {
			_, err = srp.ParseLoginResponse(conn.Info().PrivateData)
			must(t, conn.Close())
		}
		must(t, err)
		r.AwaitNothingHeld()
	})
}

// The input is a series of units, each after two bytes of length. In them,
// these stand for memory that the target can really reach.
const fuzzKey, fuzzAddr = "KEY.", "ADDRESS."

func FuzzChannelAlwaysEnds(f *testing.F) {
	join := func(units ...[]byte) (series []byte) {
		for _, unit := range units {
			series = append(binary.BigEndian.AppendUint16(series, uint16(len(unit))), unit...)
		}
		return series
	}
	memory := srp.Descriptor{Addr: binary.BigEndian.Uint64([]byte(fuzzAddr)), Key: binary.BigEndian.Uint32([]byte(fuzzKey)), Len: 512}
	direct := srp.Buffer{Format: srp.FormatDirect, Length: 512, Inline: memory.Append(nil)}
	command := func(opcode wire.Opcode, in, out srp.Buffer) []byte {
		return (&srp.Command{Tag: 1, CDB: blockCDB(opcode, 0, 512), In: in, Out: out}).Append(nil, srpclient.ImmediateOffset)
	}
	f.Add(join(command(wire.Write16, srp.Buffer{}, immediate(noise(1, 512))), command(wire.Read16, direct, srp.Buffer{})))
	f.Add(join(command(wire.Write16, srp.Buffer{}, direct), (&srp.TaskManagement{Function: srp.AbortTask, TaskTag: 1}).Append(nil)))
	f.Add(join(command(wire.Read16, srp.Buffer{Format: srp.FormatIndirect, Length: 512, Table: memory}, srp.Buffer{}),
		(&srp.TaskManagement{Function: srp.ResetLUN}).Append(nil), (&srp.Credit{Type: srp.TypeCreditResponse}).Append(nil)))
	shared := newRig(f)
	f.Fuzz(func(t *testing.T, series []byte) {
		r := shared.during(t)
		p := r.login()
		exposed := p.expose(make([]byte, 4096)).Append(nil)
		series = []byte(strings.NewReplacer(fuzzAddr, string(exposed[:8]), fuzzKey, string(exposed[8:12])).Replace(string(series)))
		for len(series) >= 2 {
			end := min(len(series), 2+int(binary.BigEndian.Uint16(series)))
			p.Raw(series[2:end])
			series = series[end:]
		}
		if p.Flush() == nil {
			_, _ = p.Exchange(time.Now().Add(time.Millisecond)) // answers the target's Reads, if they are quick
		}
		p.Raw(nil)
		_ = p.until(func() bool { return false })
		r.AwaitNothingHeld()
	})
}
