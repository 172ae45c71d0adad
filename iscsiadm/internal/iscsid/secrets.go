package iscsid

import (
	"slices"
	"time"

	"rdmastor/internal/iscsi/chap"
)

// recordPatience bounds the wait for a record, whose disk may be the one that is down.
const recordPatience = time.Second

// A secretChooser picks the CHAP settings for the attempts of one recovery.
type secretChooser struct {
	*session
	// proven last logged in. It is never forgotten, since the target may refuse only for the moment.
	proven, announced chap.Config
}

// afterRefusal makes the attempts alternate between the proven secrets and those that the record has now.
func (c *secretChooser) afterRefusal() {
	if !sameCHAP(c.config.chap, c.proven) {
		c.config.chap = c.proven
		return
	}
	// A stale or foreign record must not let an impostor off proving itself.
	stored := c.storedCHAP()
	if !stored.Enabled() || c.proven.Mutual() && !stored.Mutual() || sameCHAP(stored, c.proven) {
		return
	}
	if !sameCHAP(stored, c.announced) {
		c.log.Warn("authentication failed; also trying the CHAP settings that the record has now", "sid", c.id.SID)
	}
	c.config.chap, c.announced = stored, stored
}

// storedCHAP is empty if the record is missing, faulty or slow. A slow read is taken up by the next call.
func (s *session) storedCHAP() chap.Config {
	if s.reading == nil {
		reading := make(chan chap.Config, 1)
		s.reading = reading
		go func(tpgt int) { reading <- s.machine.storedCHAP(s.node, tpgt) }(s.recordTPGT)
	}
	select {
	case stored := <-s.reading:
		s.reading = nil
		return stored
	case <-time.After(recordPatience):
		return chap.Config{}
	}
}

func sameCHAP(a, b chap.Config) bool {
	return a.Initiator == b.Initiator && a.Target == b.Target && slices.Equal(a.Algorithms, b.Algorithms)
}
