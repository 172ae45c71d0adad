package srptarget_test

import (
	"testing"

	"go.uber.org/goleak"

	"rdmastor/internal/net/rdma"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/daemon"
	"rdmastor/internal/server/session"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/srptd/internal/srptarget"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	guid            = "0002c90300001678"
	diskSize        = daemontest.DiskSize
	slowLUN, ramLUN = daemontest.SlowLUN, daemontest.RAMLUN
)

var must, noise, blockCDB = daemontest.Must, daemontest.Noise, daemontest.BlockCDB

type rig struct{ *daemontest.Rig }

func newRig(t testing.TB, changes ...func(*config.Config)) *rig {
	t.Helper()
	return newRigOn(t, func(*session.Host) {}, changes...)
}

// newRigOn lets prepare set the daemon's limits.
func newRigOn(t testing.TB, prepare func(*session.Host), changes ...func(*config.Config)) *rig {
	t.Helper()
	start := func(cfg *config.Config, host *session.Host) (daemon.Server, error) {
		prepare(host)
		return srptarget.Start(cfg, host, srptarget.Options{RDMA: rdma.Auto})
	}
	return &rig{daemontest.New(t, config.Options{Fabric: config.SRPT, GUID: guid}, start, changes...)}
}
