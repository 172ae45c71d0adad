package trace

import (
	"fmt"
	"slices"

	wire "rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
)

const (
	// A command's immediate data can begin at leastImmediate, and no earlier.
	leastImmediate = 52
	// describedCommand ends after a direct descriptor, or an indirect one's total.
	describedCommand = 68
	// maxLogin is the longer of a login request's layouts.
	maxLogin = 64
)

// SRP takes an information unit, or the private data of a login.
func (r *Recorder) SRP(direction Direction, iu []byte) {
	next := r.begin(direction, len(iu))
	kept := leastImmediate
	switch {
	case len(iu) <= kept:
	case direction == Sent:
		kept = maxHead
	case srp.Type(iu[0]) == srp.TypeLoginRequest && r.count == 1:
		kept = maxLogin
	case srp.Type(iu[0]) == srp.TypeCommand && srp.Format(iu[5]>>4) < srp.FormatImmediate && iu[5] != 0:
		kept = describedCommand
	}
	next.headLen = uint8(copy(next.head[:kept], iu))
	r.commit(next)
}

// showSRP decodes into the comment, since Wireshark has no dissector for SRP.
func showSRP(f *flow, r *record) (payload []byte, comment string) {
	payload = r.head[:r.headLen]
	if len(payload) == 0 {
		return nil, "an empty message"
	}
	comment, err := describeSRP(f, slices.Concat(payload, make([]byte, int(r.length)-len(payload))))
	if err != nil {
		comment = fmt.Sprintf("malformed unit of %d bytes: %v", r.length, err)
	}
	return payload, comment
}

func describeSRP(f *flow, iu []byte) (string, error) {
	switch srp.Type(iu[0]) {
	case srp.TypeLoginRequest:
		layout := srp.LayoutRDMACM
		if f.remote.Port() == 0 {
			layout = srp.LayoutIB
		}
		m, err := srp.ParseLoginRequest(iu, layout)
		return fmt.Sprintf("SRP_LOGIN_REQ initiator=%v target=%v max_iu=%d add_channel=%t immediate=%t",
			m.Initiator, m.Target, m.MaxIU, m.AddChannel, m.Immediate), err
	case srp.TypeLoginResponse:
		m, err := srp.ParseLoginResponse(iu)
		return fmt.Sprintf("SRP_LOGIN_RSP credits=%d max_iu=%d immediate=%t", m.Credits, m.MaxInitiatorIU, m.Immediate), err
	case srp.TypeLoginReject:
		m, err := srp.ParseLoginReject(iu)
		return fmt.Sprintf("SRP_LOGIN_REJ reason=%#x", uint32(m.Reason)), err
	case srp.TypeCommand:
		var m srp.Command
		err := m.Parse(iu, leastImmediate)
		return fmt.Sprintf("SRP_CMD tag=%#x lun=%s cdb=%x%s%s", m.Tag, describeLUN(m.LUN), m.CDB,
			describeBuffer("out", &m.Out), describeBuffer("in", &m.In)), err
	case srp.TypeResponse:
		m, err := srp.ParseResponse(iu)
		return describeResponse(&m), err
	case srp.TypeTaskManagement:
		m, err := srp.ParseTaskManagement(iu)
		return fmt.Sprintf("SRP_TSK_MGMT tag=%#x lun=%s function=%q task=%#x", m.Tag, describeLUN(m.LUN), m.Function, m.TaskTag), err
	case srp.TypeCreditRequest:
		m, err := srp.ParseCredit(iu)
		return fmt.Sprintf("SRP_CRED_REQ tag=%#x credits=%d", m.Tag, m.Credits), err
	case srp.TypeCreditResponse:
		m, err := srp.ParseCredit(iu)
		return fmt.Sprintf("SRP_CRED_RSP tag=%#x", m.Tag), err
	case srp.TypeInitiatorLogout:
		return "SRP_I_LOGOUT", nil
	}
	return "", fmt.Errorf("type 0x%02x is unknown", iu[0])
}

func describeLUN(lun uint64) string {
	if number, ok := wire.DecodeLUN(lun); ok {
		return fmt.Sprint(number)
	}
	return fmt.Sprintf("%#x", lun)
}

func describeBuffer(name string, b *srp.Buffer) string {
	switch b.Format {
	case srp.FormatDirect:
		return fmt.Sprintf(" %s=%d key=%#x address=%#x", name, b.Length, b.Inline.At(0).Key, b.Inline.At(0).Addr)
	case srp.FormatIndirect:
		return fmt.Sprintf(" %s=%d descriptors=%d", name, b.Length, b.Table.Len/srp.DescriptorLength)
	case srp.FormatImmediate:
		return fmt.Sprintf(" %s=%d immediate", name, b.Length)
	}
	return ""
}

func describeResponse(m *srp.Response) string {
	text := fmt.Sprintf("SRP_RSP tag=%#x credits=%d", m.Tag, m.Credits)
	if m.HasResult {
		return fmt.Sprintf("%s result=%d", text, m.Result)
	}
	text += fmt.Sprintf(" status=%q", wire.Status(m.Status))
	if residual := m.InResidual + m.OutResidual; residual != 0 {
		text += fmt.Sprintf(" residual=%d", residual)
	}
	if sense, err := wire.ParseSense(m.Sense); err == nil {
		text += fmt.Sprintf(" sense=%q", sense)
	}
	return text
}
