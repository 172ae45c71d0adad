package daemon

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"rdmastor/internal/server/accessdigest"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/store"
	"rdmastor/internal/store/rbd"
)

// A command waits digestTimeout for the digests of new secrets, and publishTimeout for Ceph to store them.
const digestTimeout, publishTimeout = 5 * time.Second, 2 * time.Second

// accessState is what a gateway has published about its ACLs and secrets.
type accessState struct {
	summary atomic.Pointer[accessdigest.Summary] // nil until the first has been computed

	mu        sync.Mutex // held to compute a summary
	hasher    accessdigest.Hasher
	config    *config.Config  // of summary
	published <-chan struct{} // closed once Ceph has summary
}

// publishAccess computes the summary of the current configuration, unless that has been done.
// The channel is closed once Ceph has stored it.
func (s *service) publishAccess() <-chan struct{} {
	a := &s.access
	a.mu.Lock()
	defer a.mu.Unlock()
	s.mu.Lock()
	cfg := s.config
	s.mu.Unlock()
	if cfg != a.config {
		summary := a.hasher.Summarize(cfg, s.options.Fabric)
		a.summary.Store(summary)
		a.config, a.published = cfg, s.ceph.PublishAccess(summary.Encode())
		s.host.Changed()
	}
	return a.published
}

// startAccessComparison follows a start or a reload. The gateway stays in the pools of images that
// have no LUN, so that deleting its last target does not hide that another gateway still has it.
func (s *service) startAccessComparison() {
	if s.options.Gateway == 0 {
		return
	}
	var unmapped []rbd.Name
	for _, spec := range s.config.Unmapped {
		if spec.Kind == store.RBD {
			unmapped = append(unmapped, spec.RBD)
		}
	}
	s.ceph.RetainPools(unmapped)
	go s.publishAccess()
}

// An accessBaseline is the state before a command. The command may make the gateway leave a pool, and lose sight of its gateways.
type accessBaseline struct {
	summary  *accessdigest.Summary
	gateways []rbd.Gateway
}

func (s *service) getAccessBaseline() accessBaseline {
	return accessBaseline{s.access.summary.Load(), s.ceph.Gateways()}
}

// reportAccessDifferences follows a command that has applied a configuration, and warns of each gateway that
// gives other access. With onlyIfChanged it does so only if the command has changed this gateway's.
func (s *service) reportAccessDifferences(before accessBaseline, onlyIfChanged bool) (problems config.Problems) {
	if s.options.Gateway == 0 {
		return nil
	}
	computed := make(chan (<-chan struct{}), 1)
	go func() { computed <- s.publishAccess() }()
	var published <-chan struct{}
	select {
	case published = <-computed:
	case <-time.After(digestTimeout):
		problems.Warnf("", "the digests of the secrets were not ready within %v; see status for gateways whose ACLs or secrets differ", digestTimeout)
		return problems
	}
	summary := s.access.summary.Load()
	if before.summary != nil {
		if onlyIfChanged && maps.Equal(summary.Encode(), before.summary.Encode()) {
			return nil
		}
		summary = summary.IncludeRemovedImages(before.summary)
	}
	select {
	case <-published: // Writing the record has also read the other gateways' latest digests.
	case <-time.After(publishTimeout):
		problems.Warnf("", "Ceph has not answered within %v, so the comparison of ACLs and secrets with other gateways may be out of date", publishTimeout)
	}
	current := s.ceph.Gateways()
	ofLeftPools := slices.DeleteFunc(before.gateways, func(old rbd.Gateway) bool {
		return slices.ContainsFunc(current, func(g rbd.Gateway) bool { return g.Pool == old.Pool })
	})
	for _, g := range slices.Concat(current, ofLeftPools) {
		if images, _ := summary.Compare(g.Pool, g.Access); len(images) > 0 && g.Number != s.options.Gateway {
			problems.Warnf("", "%v has other targets, ACLs or secrets for %s; make the same change at every gateway", g.Info, formatImageList(images))
		}
	}
	return problems
}

// compareAccess returns the fields Access and DifferingImages of [statetree.Gateway].
func (s *service) compareAccess(g rbd.Gateway) (access, differingImages string) {
	summary := s.access.summary.Load()
	if summary == nil || g.Number == s.options.Gateway {
		return "", ""
	}
	images, isCompared := summary.Compare(g.Pool, g.Access)
	if len(images) > 0 {
		return statetree.AccessDiffers, formatImageList(images)
	}
	return note(isCompared, statetree.AccessSame), ""
}

func formatImageList(images []string) string {
	const maxListed = 4
	if len(images) <= maxListed {
		return strings.Join(images, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(images[:maxListed], ", "), len(images)-maxListed)
}
