package lab

import (
	_ "embed"
	"fmt"
	"strings"
	"testing"
)

//go:embed scripts/strict-adapter.c
var strictAdapter string

// A Profile holds the limits of a kind of adapter.
type Profile struct {
	Name string
	// Over is the driver that does the work, and so the transport.
	Over   Kind
	Vendor int
	// MaxWR is for each queue of a pair, and MaxCQE for a completion queue.
	MaxWR, MaxCQE, MaxInline int
	// MaxIRD and MaxORD are the Reads that it answers, and has in flight, at once.
	MaxIRD, MaxORD int
	// MaxRegion, unless it is 0, is the most bytes of one registration.
	MaxRegion int
	// HidesOffer has a connection request carry MaxIRD, and 0, in place of the dialler's limits.
	HidesOffer bool
}

// Profiles are from the drivers in Linux 6.12 and rdma-core. Mellanox's leave the
// queues' and Reads' limits to the firmware, so those are assumed.
var Profiles = []Profile{
	// providers/mlx4/verbs.c has the inline limit.
	{Name: "mlx4", Over: RXE, Vendor: 0x02c9, MaxWR: 16351, MaxCQE: 4194303, MaxInline: 1024, MaxIRD: 16, MaxORD: 128},
	{Name: "mlx5", Over: RXE, Vendor: 0x02c9, MaxWR: 8192, MaxCQE: 4194303, MaxInline: 512, MaxIRD: 16, MaxORD: 16},
	// The X722, which has the lower limits: hw/irdma/i40iw_hw.h, and irdma_send_cm_event.
	{Name: "irdma", Over: SIW, Vendor: 0x8086, MaxWR: 895, MaxCQE: 1048574, MaxInline: 48, MaxIRD: 63, MaxORD: 127, HidesOffer: true},
	// hw/cxgb4/device.c and cm.c, and providers/cxgb4/t4.h.
	{Name: "cxgb4", Over: SIW, Vendor: 0x1425, MaxWR: 8189, MaxCQE: 65518, MaxInline: 280, MaxIRD: 32, MaxORD: 32},
}

// A StrictAdapter is the guest's device as some programs see it. Beyond its
// profile's limits, it frees a send slot only when a signalled completion is
// polled, lets no queue overflow, takes no empty segment, retries no Send that
// finds no receive, reports a connection late, and hides what is peculiar to siw.
// It does not have an adapter's timing, DMA or firmware.
type StrictAdapter struct {
	// Guest is the guest, on which the programs that are started see the adapter.
	Guest *Machine
	lab   *Lab
	dir   string
}

// AdapterCounts are what all the programs on a StrictAdapter have asked of it.
// Invalidations are among the Sends, and Relaxed among the Registrations.
type AdapterCounts struct{ Sends, Invalidations, Inline, Writes, Reads, Registrations, Relaxed int }

// StrictAdapter needs a lab of the profile's kind.
func (l *Lab) StrictAdapter(t testing.TB, p Profile) *StrictAdapter {
	t.Helper()
	const library = "/run/strict-adapter.so"
	if _, built := l.programs[library]; !built {
		shared := l.TempDir(t) + "/library"
		l.Host.Run(t, `gcc -O2 -Wall -Werror -shared -fPIC -o "$2" -x c - <<<"$1"`, strictAdapter, shared)
		l.Guest.Run(t, `cp "$1" "$2"`, shared, library)
		l.programs[library] = library
	}
	guest := *l.Guest
	a := &StrictAdapter{Guest: &guest, lab: l, dir: l.Guest.TempDir(t)}
	l.Guest.Run(t, `: >"$1/counts"`, a.dir)
	hidesOffer := 0
	if p.HidesOffer {
		hidesOffer = 1
	}
	guest.prelude += fmt.Sprintf("export LD_PRELOAD=%s STRICT_COUNTS=%s/counts STRICT_EVENT=%[2]s/fatal STRICT_VENDOR=%d "+
		"STRICT_MAX_WR=%d STRICT_MAX_CQE=%d STRICT_MAX_INLINE=%d STRICT_MAX_IRD=%d STRICT_MAX_ORD=%d STRICT_MAX_REGION=%d STRICT_HIDES_OFFER=%d; ",
		library, a.dir, p.Vendor, p.MaxWR, p.MaxCQE, p.MaxInline, p.MaxIRD, p.MaxORD, p.MaxRegion, hidesOffer)
	return a
}

// Count returns what was asked of the adapter while work ran.
func (a *StrictAdapter) Count(t testing.TB, work func()) (c AdapterCounts) {
	t.Helper()
	fields := []*int{&c.Sends, &c.Invalidations, &c.Inline, &c.Writes, &c.Reads, &c.Registrations, &c.Relaxed}
	add := func(sign int) {
		for i, text := range strings.Fields(a.lab.Guest.Run(t, `od -v -A n -t u8 "$1/counts"`, a.dir)) {
			var n int
			_, err := fmt.Sscan(text, &n)
			check(t, err)
			*fields[i] += sign * n
		}
	}
	add(-1)
	work()
	add(1)
	return c
}

// Fail has the device report a fatal error, to one of its programs.
func (a *StrictAdapter) Fail(t testing.TB) {
	t.Helper()
	a.lab.Guest.Run(t, `: >"$1/fatal"`, a.dir)
}
