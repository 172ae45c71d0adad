package initiator

import (
	"fmt"

	"rdmastor/pdu/iscsi"
)

// maxDiscoveryText is room for some hundred thousand targets.
const maxDiscoveryText = 16 << 20

// A Target is one entry of a discovery.
type Target struct {
	Name string
	// Addresses are as the target gave them: HOST:PORT,TAG. With none, the
	// target is at the portal that was asked.
	Addresses []string
}

// Discover lists the targets that u's portal shows (RFC 7143 appendix C).
func Discover(u URL, options Options) (targets []Target, info Info, err error) {
	u.Target = ""
	s, err := establish(u, options, func(s *Session) (err error) {
		targets, err = s.sendTargets()
		return err
	})
	if err != nil {
		return nil, Info{}, err
	}
	_ = s.Logout() // The list stands, and some targets just hang up.
	return targets, s.Info(), nil
}

func (s *Session) sendTargets() ([]Target, error) {
	text, err := s.askText(iscsi.AppendPair(nil, "SendTargets", "All"))
	if err != nil {
		return nil, err
	}
	return ParseTargets(text)
}

// ParseTargets reads the whole answer to SendTargets.
func ParseTargets(text []byte) ([]Target, error) {
	pairs, err := iscsi.ParsePairs(text)
	if err != nil {
		return nil, protocolError("%w", err)
	}
	var targets []Target
	for _, pair := range pairs {
		switch pair.Key {
		case "TargetName":
			targets = append(targets, Target{Name: pair.Value})
		case "TargetAddress":
			if len(targets) == 0 {
				return nil, protocolError("it sent a TargetAddress before any TargetName")
			}
			last := &targets[len(targets)-1]
			last.Addresses = append(last.Addresses, pair.Value)
		case "SendTargets":
			return nil, fmt.Errorf("the target refused discovery: it answered %.64q", pair.Value)
		}
	}
	return targets, nil
}

// askText sends a text request and joins all the parts of its answer.
func (s *Session) askText(question []byte) ([]byte, error) {
	request := iscsi.TextRequest{Immediate: true, Final: true, TaskTag: controlTag, TransferTag: iscsi.NoTag}
	deadline := s.readClock().Add(s.options.Timeout)
	var text []byte
	for len(text) <= maxDiscoveryText {
		request.DataLength, request.CmdSN, request.ExpStatSN = len(question), s.state.CmdSN, s.state.ExpStatSN
		request.Encode(&s.header)
		part, err := s.exchange(question, iscsi.OpTextResponse, deadline)
		if err != nil {
			return nil, err
		}
		text = append(text, part.data...)
		response := iscsi.ParseTextResponse(&part.header)
		if response.Final {
			return text, nil
		}
		question, request.LUN, request.TransferTag = nil, response.LUN, response.TransferTag
	}
	return nil, s.fail(fmt.Errorf("the target's answer is longer than the limit of %d bytes", maxDiscoveryText))
}
