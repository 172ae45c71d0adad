package daemon

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"testing"

	"golang.org/x/sys/unix"

	"rdmastor/internal/cli/logging"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/gate"
	"rdmastor/internal/server/session"
	"rdmastor/internal/store"
)

type refusingServer struct{ fakeServer }

func (refusingServer) Reload(*config.Config) ([]<-chan struct{}, error) {
	return nil, errors.New("a portal is taken")
}

func TestAReloadThatFailsKeepsAnInheritedRAMDisk(t *testing.T) {
	spec := &config.Store{Kind: store.RAM, Size: 4096, Object: "ramdisk/r", FreshIdentity: true, Identity: config.Identity{Serial: rand.Text()}}
	memory, err := unix.MemfdCreate("inherited", unix.MFD_CLOEXEC)
	if err == nil {
		_, err = unix.Write(memory, []byte("data"))
	}
	if err != nil {
		t.Fatal(err)
	}
	s := newService(t, store.Open)
	s.log = &logging.Logger{Logger: slog.New(slog.DiscardHandler)}
	s.host, s.server = session.NewHost(s.log.Logger, gate.Limits{}), refusingServer{}
	s.inherited = map[string]*inheritedDisk{diskKey(spec): {Held: store.Held{Data: memory}}}
	if s.apply(context.Background(), &reload{config: &config.Config{Stores: []*config.Store{spec}}, added: []*config.Store{spec}}) == nil {
		t.Fatal("the reload has not failed")
	}
	kept := s.inherited[diskKey(spec)]
	if kept == nil || kept.RAMBytes() == 0 {
		t.Fatal("the data is lost")
	}
	kept.Close()
}
