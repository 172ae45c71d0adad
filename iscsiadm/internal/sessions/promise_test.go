package sessions

import (
	"testing"

	"rdmastor/internal/testkit/promise"
)

func TestPromisedJSON(t *testing.T) {
	f := newFixture(t)
	f.add(1, "tcp", "iqn.a", "192.0.2.2")
	// These have keys that are left out when empty.
	f.write("class/iscsi_host/host6", "hwaddress=02:00:00:00:00:01 netdev=eth0 initiatorname=iqn.me")
	f.write("class/iscsi_session/session1", "username_in=bob password_in=quiet")
	keys := func(command string, o options) []string {
		o.JSON, o.ShowSecrets = true, true
		out, _, _ := f.run(o)
		return promise.Keys(t, command, out)
	}
	promise.Check(t, "json", keys("session", options{}), keys("session -s", options{Stats: true}), keys("host", options{Mode: "host"}))
}
