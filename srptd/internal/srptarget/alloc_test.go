package srptarget_test

import (
	"testing"
	"time"

	"rdmastor/internal/testkit/storetest"
	wire "rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
)

func TestIODoesNotAllocate(t *testing.T) {
	const commands, depth, size = 5000, 32, 4096
	p, data := newRig(t).login(), noise(1, size)
	for name, command := range map[string]srp.Command{
		"read":            {CDB: blockCDB(wire.Read16, 0, size), In: p.direct(data)},
		"write":           {CDB: blockCDB(wire.Write16, 0, size), Out: p.direct(data)},
		"immediate write": {CDB: blockCDB(wire.Write16, 0, size), Out: immediate(data)},
	} {
		for _, lun := range []uint16{ramLUN, slowLUN} {
			command.LUN = wire.EncodeLUN(lun)
			allocations := testing.AllocsPerRun(1, func() {
				for sent, done := 0, 0; done < commands; {
					for ; sent < min(commands, done+depth); sent++ {
						command.Tag++
						p.Command(&command)
					}
					responses, err := p.Exchange(time.Now().Add(storetest.Patience))
					if done += len(responses); err != nil || len(responses) > 0 && responses[0].Status != 0 {
						t.Fatalf("%s: %v, %+v", name, err, responses)
					}
				}
			})
			if allocations > commands/20 {
				t.Errorf("%s on LUN %d: %v allocations in %d commands", name, lun, allocations, commands)
			}
		}
	}
}
