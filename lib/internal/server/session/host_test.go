package session

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/gate"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/statetree"
)

func quietHost() *Host {
	return NewHost(slog.New(slog.DiscardHandler), gate.Limits{Anonymous: 4, LoggedIn: 4})
}

func TestRepeatedReportsDoNotPushOutOthers(t *testing.T) {
	host := quietHost()
	host.Report("192.0.2.1:1", "login", errors.New("rare"))
	for port := range 1000 {
		host.Report(fmt.Sprint("192.0.2.2:", port), "login", errors.New("common"))
	}
	reports := host.Reports()
	if len(reports) != 2 || reports[0].Cause != "rare" || reports[1].Count != 1000 || reports[1].Peer != "192.0.2.2:999" {
		t.Errorf("reports: %+v", reports)
	}
	if got := host.Snapshot().ReportCount; got != 1001 {
		t.Errorf("counted %d", got)
	}
}

func TestReportsAreBounded(t *testing.T) {
	host := quietHost()
	for i := range 100 {
		host.Report("peer", "login", fmt.Errorf("%d %s", i, strings.Repeat("x", 10_000)))
	}
	reports := host.Reports()
	last := reports[len(reports)-1].Cause
	if len(reports) != maxReports || !strings.HasPrefix(last, "99 ") || len(last) > statetree.MaxValue {
		t.Errorf("%d reports, the last of %d bytes: %.10q", len(reports), len(last), last)
	}
}

func TestDisconnect(t *testing.T) {
	host := quietHost()
	logIn := func(name string, end func(*Conn)) {
		c := &Conn{Host: host}
		c.End = func(error) { go end(c) }
		c.pass, _ = host.Gate.Enter(netip.Addr{}, nil)
		login := Login{ID: ID{Initiator: scsi.Initiator{Name: name}}, Route: func() (Grant, error) { return Grant{TPG: &config.TPG{}}, nil }}
		if _, err := c.Join(login); err != nil {
			t.Fatal(err)
		}
		c.Start(nil, scsi.QueueConfig{}, statetree.Session{Initiator: name})
	}
	logIn("willing", (*Conn).leave)
	logIn("stuck", func(*Conn) {})

	if err := host.Disconnect(t.Context(), 1); err != nil {
		t.Error(err)
	}
	if err := host.Disconnect(t.Context(), 1); err == nil || err.Error() != "there is no session 1" {
		t.Errorf("a second time: %v", err)
	}
	expired, cancel := context.WithCancel(t.Context())
	cancel()
	if err := host.Disconnect(expired, 2); err == nil || !strings.Contains(err.Error(), "has not yet") {
		t.Errorf("a stuck session: %v", err)
	}
	if sessions := host.Sessions(); len(sessions) != 1 || sessions[0].ID != 2 || sessions[0].Initiator != "stuck" {
		t.Errorf("sessions: %+v", sessions)
	}
}
