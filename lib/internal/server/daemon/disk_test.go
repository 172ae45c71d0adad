package daemon

import (
	"testing"

	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
)

// A reload gives a new spec to what was opened under the old one.
func TestRotationFollowsTheLatestSpecAndTheDevice(t *testing.T) {
	for _, c := range []struct{ atStart, now, device, want bool }{
		{atStart: true}, {now: true, want: true}, {device: true, want: true},
	} {
		info, err := store.Check((&config.Store{Kind: store.Null, Size: 512, NonRotational: c.atStart}).Spec())
		if err != nil {
			t.Fatal(err)
		}
		info.NonRotational = info.NonRotational || c.device
		d := &disk{spec: &config.Store{NonRotational: c.now}, opened: &opened{info: info}}
		if got := d.unitConfig(nil).NonRotational; got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}
