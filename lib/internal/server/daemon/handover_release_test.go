package daemon

import (
	"encoding/json"
	"os"
	"testing"
)

// The release served a file and a RAM disk, each with a reservation, after its first target had been deleted.
func TestHandoverOfReleaseIsReadWhole(t *testing.T) {
	file, err := os.Open("testdata/handover-81c1b36.json")
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	decoder := json.NewDecoder(file)
	decoder.DisallowUnknownFields()
	var h handover
	if err := decoder.Decode(&h); err != nil {
		t.Fatal(err)
	}
	if h.Version != handoverVersion || h.Ports["iqn.2026-01.test.lab:disks,t,0x0001"] != 2 || h.History.LastSession != 2 ||
		!json.Valid(h.Config) || len(h.descriptors()) != 8 {
		t.Errorf("the hand-over was read as %+v", h)
	}
	for _, key := range []string{"file-3600140581c1b36f00000000000000000", "ram-3600140581c1b36a00000000000000000"} {
		if state := h.Disks[key].State.state(); state.Vet() != nil || !state.Holds(0) || state.Registrations[0].Key != 0xa1 || state.Generation != 1 {
			t.Errorf("%s has the reservations %+v", key, state)
		}
	}
}
