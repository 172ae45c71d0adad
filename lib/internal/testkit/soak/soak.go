// Package soak puts a daemon through seeded faults under verified writes.
//
// A rig is a daemon in a process of its own that serves a file, a proxy that can
// break the connection, and one initiator. A ledger knows what each block may
// hold, and after every fault the whole disk is read and held to it. Before a
// daemon is ended, it must have given back all that its sessions took.
//
// The seed fixes the faults and their order, but not the scheduling.
package soak

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"rdmastor/internal/testkit/daemontest"
)

// A Transport is a way to reach the daemon.
type Transport string

// The transports.
const (
	TCP  Transport = "tcp"
	ISER Transport = "iser"
	SRP  Transport = "srp"

	transportCount = 3
)

// rigCount rigs of each transport run side by side, since much of a fault is waiting.
const rigCount = 4

func setting(t *testing.T, name string, otherwise int) int {
	text := os.Getenv(name)
	if text == "" {
		return otherwise
	}
	number, err := strconv.ParseUint(text, 10, 31)
	daemontest.Must(t, err)
	return int(number)
}

// Run gives each transport a third of RDMASTOR_SOAK_FAULTS, or else every kind
// of fault once. The test binary must run [Serve] under the name [Command].
func Run(t *testing.T, transports ...Transport) {
	kinds := faults()
	each := (setting(t, "RDMASTOR_SOAK_FAULTS", transportCount*len(kinds)) + transportCount - 1) / transportCount
	seed := uint64(setting(t, "RDMASTOR_SOAK_SEED", 1))
	var (
		all    sync.WaitGroup
		mu     sync.Mutex
		totals = tally{}
	)
	for _, transport := range transports {
		random := rand.New(rand.NewPCG(seed, uint64(transport[0])))
		for i, plan := range deal(kinds, each, random) {
			own := rand.New(rand.NewPCG(random.Uint64(), 0))
			// Not t.Parallel, which would allow only one for each processor.
			all.Go(func() {
				t.Run(fmt.Sprintf("%s-%d", transport, i), func(t *testing.T) {
					counts := newRig(t, transport, own).survive(plan)
					mu.Lock()
					defer mu.Unlock()
					for name, count := range counts {
						totals[name] += count
					}
				})
			})
		}
	}
	all.Wait()
	t.Logf("seed %d over %v:\n%v", seed, transports, totals)
}

// deal shares count faults among the rigs. Every other rig has those that end
// its daemon last, so that a slow leak has time to show.
func deal(kinds []fault, count int, random *rand.Rand) (plans [rigCount][]fault) {
	for i, kind := range random.Perm(count) {
		plans[i%rigCount] = append(plans[i%rigCount], kinds[kind%len(kinds)])
	}
	for i := 0; i < rigCount; i += 2 {
		mild := slices.DeleteFunc(slices.Clone(plans[i]), func(f fault) bool { return f.endsDaemon })
		plans[i] = append(mild, slices.DeleteFunc(plans[i], func(f fault) bool { return !f.endsDaemon })...)
	}
	return plans
}

// A tally counts what has happened, by name.
type tally map[string]int

func (t tally) String() string {
	var text strings.Builder
	for _, name := range slices.Sorted(maps.Keys(t)) {
		fmt.Fprintf(&text, "%9d  %s\n", t[name], name)
	}
	return text.String()
}
