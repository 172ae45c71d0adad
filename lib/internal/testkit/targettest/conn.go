package targettest

import (
	"cmp"
	"strconv"

	"rdmastor/pdu/iscsi"
)

// segment is the most data that the target takes, and sends, in one PDU.
const segment = 4096

// A Conn is one connection to a Target.
type Conn struct {
	target *Target
	link   link
	keys   map[string]string
	// deferred holds requests that came while a write waited for its data.
	deferred []PDU
	// The window moves as commands end; receivedSN is the next CmdSN to arrive.
	statSN, expCmdSN, receivedSN uint32
	unsentText                   []byte
}

// An Encoder is any of package iscsi's PDUs.
type Encoder interface{ Encode(*iscsi.Header) }

// Send sends a PDU, with the sequence numbers set.
func (c *Conn) Send(pdu Encoder, data []byte) {
	var h iscsi.Header
	pdu.Encode(&h)
	h.SetSequence(iscsi.Sequence{StatSN: c.statSN, ExpCmdSN: c.expCmdSN, MaxCmdSN: c.maxCmdSN()})
	op := h.Opcode()
	if op != iscsi.OpR2T && op != iscsi.OpNOPIn && (op != iscsi.OpDataIn || iscsi.ParseDataIn(&h).HasStatus) {
		c.statSN++
	}
	if c.link.send(&h, data) != nil {
		c.Close()
	}
}

// Close hangs up.
func (c *Conn) Close() { c.link.close() }

// Key returns what was agreed or declared for a key.
func (c *Conn) Key(name string) string { return c.keys[name] }

func (c *Conn) number(key string) int {
	n, _ := strconv.Atoi(c.keys[key]) // An absent key allows nothing.
	return n
}

func (c *Conn) maxCmdSN() uint32 { return c.expCmdSN + c.target.config.Window - 1 }

func (c *Conn) require(ok bool, format string, args ...any) {
	if !ok {
		c.target.t.Errorf("the initiator broke a rule: "+format, args...)
	}
}

func (c *Conn) receive() (PDU, error) {
	p, err := c.link.receive()
	if err != nil {
		return p, err
	}
	c.require(len(p.Data) == p.Header.DataLength(), "%d bytes follow a header that declares %d", len(p.Data), p.Header.DataLength())
	c.require(len(p.Data) <= segment, "a data segment of %d bytes", len(p.Data))
	if sn := p.Header.CmdSN(); p.Header.Opcode() == iscsi.OpSCSICommand {
		c.require(sn == c.receivedSN, "CmdSN %d, want %d", sn, c.receivedSN)
		c.require(!iscsi.Before(c.maxCmdSN(), sn), "CmdSN %d is past the window's end, %d", sn, c.maxCmdSN())
		c.receivedSN++
	}
	return p, nil
}

func (c *Conn) serve() {
	defer c.Close()
	for {
		if len(c.deferred) == 0 {
			p, err := c.receive()
			if err != nil {
				return
			}
			c.deferred = append(c.deferred, p)
		}
		p := c.deferred[0]
		c.deferred = c.deferred[1:]
		c.dispatch(p)
	}
}

func (c *Conn) dispatch(p PDU) {
	switch p.Header.Opcode() {
	case iscsi.OpLoginRequest:
		c.expCmdSN, c.receivedSN = p.Header.CmdSN(), p.Header.CmdSN()
	case iscsi.OpSCSICommand:
		c.expCmdSN++
	default:
	}
	if intercept := c.target.config.Intercept; intercept != nil && intercept(c, p) {
		return
	}
	switch p.Header.Opcode() {
	case iscsi.OpLoginRequest:
		c.login(p)
	case iscsi.OpTextRequest:
		c.text(p)
	case iscsi.OpSCSICommand:
		c.Execute(p)
	case iscsi.OpLogoutRequest:
		acknowledged := iscsi.ParseLogoutRequest(&p.Header).ExpStatSN
		c.require(acknowledged == c.statSN, "ExpStatSN %d at logout, want %d", acknowledged, c.statSN)
		c.Send(&iscsi.LogoutResponse{TaskTag: p.Header.TaskTag()}, nil)
	default: // Data-Out for a refused write, or the answer to a ping.
	}
}

func (c *Conn) login(p PDU) {
	request := iscsi.ParseLoginRequest(&p.Header)
	pairs, err := iscsi.ParsePairs(p.Data)
	c.require(err == nil, "login text: %v", err)
	limits := map[string]string{
		"MaxRecvDataSegmentLength": strconv.Itoa(segment), "TargetRecvDataSegmentLength": strconv.Itoa(segment),
		"FirstBurstLength": "16384", "MaxBurstLength": "65536",
	}
	var text []byte
	for _, pair := range pairs {
		c.require(c.keys[pair.Key] == "", "%s came twice", pair.Key)
		switch pair.Key {
		case "InitiatorName", "TargetName", "SessionType", "TaggedBufferForSolicitedDataOnly":
			c.keys[pair.Key] = pair.Value
		default:
			c.keys[pair.Key] = cmp.Or(c.target.config.Answers[pair.Key], limits[pair.Key], pair.Value)
			text = iscsi.AppendPair(text, pair.Key, c.keys[pair.Key])
		}
	}
	c.Send(&iscsi.LoginResponse{
		Transit: request.Transit, CurrentStage: request.CurrentStage, NextStage: request.NextStage,
		DataLength: len(text), ISID: request.ISID, TSIH: 1, TaskTag: request.TaskTag,
	}, text)
}

// text answers SendTargets in parts that cut through its pairs.
func (c *Conn) text(p PDU) {
	const moreTag = 77
	request := iscsi.ParseTextRequest(&p.Header)
	if request.TransferTag == iscsi.NoTag {
		c.require(string(p.Data) == "SendTargets=All\x00", "text %q", p.Data)
		c.unsentText = c.target.config.SendTargets
	} else {
		c.require(request.TransferTag == moreTag && len(p.Data) == 0, "a request for more text has tag %d and data %q", request.TransferTag, p.Data)
	}
	part := c.unsentText[:min(len(c.unsentText), segment-1)]
	c.unsentText = c.unsentText[len(part):]
	response := iscsi.TextResponse{Final: true, DataLength: len(part), TaskTag: request.TaskTag, TransferTag: iscsi.NoTag}
	if len(c.unsentText) > 0 {
		response.Final, response.Continue, response.TransferTag = false, true, moreTag
	}
	c.Send(&response, part)
}
