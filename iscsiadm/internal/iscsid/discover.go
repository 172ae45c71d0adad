package iscsid

import (
	"context"
	"errors"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/db"
	"rdmastor/iscsiadm/internal/exit"
	"rdmastor/pdu/iscsi"
)

// maxDiscoveryText is room for some hundred thousand targets.
const maxDiscoveryText = 16 << 20

// Discover implements [control.Daemon].
func (d *daemon) Discover(discovery, iface *db.Record) ([]initiator.Target, error) {
	config, err := discoverySettings(discovery, iface)
	if err != nil {
		return nil, err
	}
	return d.discover(config)
}

func (d *daemon) discover(config settings) (targets []initiator.Target, err error) {
	s, err := d.prepare(config)
	if err != nil {
		return nil, err
	}
	d.lock.Lock()
	err = d.startLocked(s, func() (err error) {
		targets, err = s.sendTargets()
		return errors.Join(err, s.destroy())
	})
	d.lock.Unlock()
	if err != nil {
		return nil, err
	}
	<-s.done
	return targets, s.err
}

func (s *session) sendTargets() ([]initiator.Target, error) {
	err := s.retry(stageNone, func(failures int, err error) bool { return !isFatal(err) && failures <= s.config.reopenMax })
	if !isFatal(err) { // open-iscsi's status for a discovery that runs out of retries
		return nil, &exit.Error{Code: exit.PDUTimeout, Err: s.explain(err)}
	} else if err != nil {
		return nil, err
	}
	text, err := s.askText(iscsi.AppendPair(nil, "SendTargets", "All"))
	if err != nil {
		return nil, err
	}
	s.sayGoodbye()
	return initiator.ParseTargets(text)
}

// askText sends a text request and joins all the parts of its answer.
func (s *session) askText(question []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(s.ctx, s.config.activeTimeout)
	defer cancel()
	request := iscsi.TextRequest{Immediate: true, Final: true, TransferTag: iscsi.NoTag, ExpStatSN: s.expStatSN}
	var text []byte
	for len(text) <= maxDiscoveryText {
		var header iscsi.Header
		request.DataLength = len(question)
		request.Encode(&header)
		part, err := s.exchange(ctx, &header, question, iscsi.OpTextResponse)
		if err != nil {
			return nil, err
		}
		text = append(text, part.Data...)
		response := iscsi.ParseTextResponse(&part.Header)
		if response.Final {
			return text, nil
		}
		question, request.LUN, request.TransferTag, request.ExpStatSN = nil, response.LUN, response.TransferTag, response.StatSN+1
	}
	return nil, exit.Errorf(exit.Failure, "the target's answer is longer than the limit of %d bytes", maxDiscoveryText)
}
