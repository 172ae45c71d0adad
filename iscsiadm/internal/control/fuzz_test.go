package control

import (
	"encoding/json"
	"testing"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/db"
)

// A countingDaemon also reads each record, as a real one would.
type countingDaemon struct{ calls int }

func (d *countingDaemon) Login(node *db.Record, _ LoginOptions) (int, error) {
	d.calls++
	return node.Port(), nil
}

func (d *countingDaemon) Discover(record, iface *db.Record) ([]initiator.Target, error) {
	d.calls++
	return []initiator.Target{{Name: iface.IfaceName(), Addresses: []string{record.Address()}}}, nil
}

func (d *countingDaemon) Identity() Identity           { d.calls++; return Identity{} }
func (d *countingDaemon) Logout(int) error             { d.calls++; return nil }
func (d *countingDaemon) State(int) (State, error)     { d.calls++; return State{}, nil }
func (d *countingDaemon) Stats(int) ([]Counter, error) { d.calls++; return nil, nil }

func FuzzRequestIsPerformedOrRefused(f *testing.F) {
	for _, op := range []operation{opLogin, opLogout, opState, opStats, opDiscover, opStop, "other"} {
		text, err := json.Marshal(request{Version: version, Operation: op, SID: 1, Record: db.New(db.Node), Iface: db.New(db.Iface)})
		if err != nil {
			f.Fatal(err)
		}
		f.Add(text)
	}
	f.Add([]byte(`{"version":1,"operation":"login","record":null}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		var daemon countingDaemon
		server := Server{Daemon: &daemon, Stop: func() { daemon.calls++ }}
		answer, err := server.perform(text)
		if (err == nil) != (daemon.calls == 1) || daemon.calls > 1 {
			t.Errorf("%d calls, and the error %v", daemon.calls, err)
		}
		if answer = outcome(answer, err); (answer.Code == 0) != (err == nil) {
			t.Errorf("the status is %d for the error %v", answer.Code, err)
		}
	})
}
