package iscsitarget_test

import (
	"testing"

	"go.uber.org/goleak"

	"rdmastor/internal/net/rdma"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/daemon"
	"rdmastor/internal/server/session"
	"rdmastor/internal/testkit/daemontest"
	"rdmastor/iserd/internal/iscsitarget"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	targetName      = "iqn.2026-01.test:disk"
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
	prepared := func(cfg *config.Config, host *session.Host) (daemon.Server, error) {
		prepare(host)
		return start(cfg, host)
	}
	return &rig{daemontest.New(t, config.Options{Fabric: config.ISCSI, Name: targetName}, prepared, changes...)}
}

func start(cfg *config.Config, host *session.Host) (daemon.Server, error) {
	return iscsitarget.Start(cfg, host, iscsitarget.Options{RDMA: rdma.Auto})
}

// onBoth runs a test over each transport.
func onBoth(t *testing.T, test func(t *testing.T, via transport)) {
	for _, via := range []transport{overTCP, overISER} {
		t.Run(string(via), func(t *testing.T) { test(t, via) })
	}
}
