package session

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/store"
	"rdmastor/internal/store/gateway"
	"rdmastor/internal/testkit/storetest"
)

// A faultyStore has only the methods of [store.Shared] that an idle unit calls.
type faultyStore struct {
	*storetest.Store
	unimplementedShared
	fault error
	state string
}

type unimplementedShared struct{ sharedInterface }

type sharedInterface struct{ store.Shared }

func (s *faultyStore) Fault() error { return s.fault }

func (s *faultyStore) Follow(f func(gateway.Update, bool)) {
	f(gateway.Update{State: []byte(s.state)}, false)
}

func TestSessionEndsAndLoginFailsOnlyIfEveryLUNHasLostCeph(t *testing.T) {
	newSharedUnit := func(isGateway bool, fault error, state string) Unit {
		return Unit{Unit: scsi.NewUnit(&faultyStore{Store: storetest.New(4096), fault: fault, state: state}, scsi.UnitConfig{Gateway: isGateway})}
	}
	errCutOff := errors.New("no answer from Ceph")
	lost, healthy := newSharedUnit(true, errCutOff, ""), newSharedUnit(true, nil, "")
	for name, test := range map[string]struct {
		units       []Unit
		expectedErr error
	}{
		"all lost":             {[]Unit{lost, lost}, ErrClusterUnavailable},
		"opening too long":     {[]Unit{lost, {OpenStartTime: time.Now().Add(-scsi.OpenTimeout)}}, ErrClusterUnavailable},
		"one healthy":          {[]Unit{lost, healthy}, nil},
		"one opening":          {[]Unit{lost, {OpenStartTime: time.Now()}}, nil},
		"no gateway":           {[]Unit{newSharedUnit(false, errCutOff, "")}, nil},
		"damaged reservations": {[]Unit{newSharedUnit(true, nil, "not JSON")}, nil},
		"no LUN":               {nil, nil},
	} {
		t.Run(name, func(t *testing.T) {
			host, grant := quietHost(), Grant{TPG: &config.TPG{}}
			before, after := Units{}, Units{}
			for i, unit := range test.units {
				spec := &config.Store{Features: config.Features{Gateway: true}}
				grant.LUNs = append(grant.LUNs, config.Mapping{LUN: uint16(i), Store: spec})
				before[spec], after[spec] = healthy, unit
			}
			var endCause error
			logIn := func(initiator string) error {
				c := &Conn{Host: host, End: func(cause error) { endCause = cause }}
				c.pass, _ = host.Gate.Enter(netip.Addr{}, nil)
				_, err := c.Join(Login{ID: ID{Initiator: scsi.Initiator{Name: initiator}}, Route: func() (Grant, error) { return grant, nil }})
				return err
			}
			host.Offer(before)
			if err := logIn("first"); err != nil {
				t.Fatal(err)
			}
			host.Offer(after)
			host.EndSessionsWithoutCluster()
			if err := logIn("second"); !errors.Is(err, test.expectedErr) || !errors.Is(endCause, test.expectedErr) {
				t.Errorf("the login returned %v and the session ended with %v, expected %v for both", err, endCause, test.expectedErr)
			}
		})
	}
}
