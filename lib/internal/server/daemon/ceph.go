package daemon

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"rdmastor/internal/server/config"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/store"
	"rdmastor/internal/store/gateway"
	"rdmastor/internal/store/rbd"
)

// suspendLimit is how long a restart waits for Ceph to take back its images.
const suspendLimit = 3 * time.Second

func (p Program) newCephClient(options config.Options, log *slog.Logger) *rbd.Client {
	host, _ := os.Hostname() // It is only a label.
	return rbd.NewClient(gateway.Info{Number: options.Gateway, Host: host, Daemon: p.Name}, log)
}

// imageSpec has as settings all that a host learns through one gateway, and then relies on at another.
func imageSpec(s *config.Store) rbd.Spec {
	flag := func(on bool) string { return cmp.Or(note(on, "1"), "0") }
	f := s.Features
	return rbd.Spec{Name: s.RBD, BlockSize: s.BlockSize, ReadOnly: s.ReadOnly, Settings: map[string]string{
		"wwn": cmp.Or(note(s.IdentityInStore, "derived from the image"), s.Identity.Serial),
		"vendor (RDMASTOR for a DISK, LIO-ORG in a file)": s.Identity.Vendor,
		"block_size":  fmt.Sprint(cmp.Or(s.BlockSize, store.DefaultBlockSize)),
		"emulate_tpu": flag(f.Unmap), "emulate_tpws": flag(f.WriteSameUnmap),
		"emulate_caw": flag(!f.NoCompareAndWrite), "emulate_3pc": flag(!f.NoCopy), "emulate_pr": flag(!f.NoReservations),
	}}
}

func (s *service) openStore(spec *config.Store, from *inheritedDisk) (store.Store, store.Info, error) {
	if spec.Kind != store.RBD {
		local := spec.Spec()
		local.Inherited = from.Held
		return s.open(local)
	}
	wanted := imageSpec(spec)
	wanted.Known = from.Image
	image, info, err := s.ceph.Open(wanted)
	if err != nil {
		return nil, info, err
	}
	return image, info, nil
}

// formatImagePath returns a survey path that two specs share only if they name the same image, and so must open in order.
func formatImagePath(spec *config.Store) string {
	return strings.TrimSpace(strings.ReplaceAll(spec.RBD.Key(), `"`, ""))
}

func checkStore(ceph *rbd.Client, spec *config.Store) (store.Info, error) {
	if spec.Kind == store.RBD {
		return ceph.Check(imageSpec(spec))
	}
	return store.Check(spec.Spec())
}

// identityOf is what hosts see. It is empty for a store that has its own, and has not opened.
func identityOf(spec *config.Store, info store.Info) (id config.Identity, wwid string) {
	if id = spec.Identity; spec.IdentityInStore {
		id.Serial = info.Serial
	}
	return id, note(id.Serial != "", id.WWID())
}

// unanswered says why a store has not opened yet.
func unanswered(spec *config.Store) error {
	if spec.Kind == store.RBD {
		return errCephUnanswered
	}
	return errUnanswered
}

// publishPortals has the other gateways list them in discovery, and in their status.
func (s *service) publishPortals() {
	var portals []gateway.Portal
	bound := s.server.Addrs()
	for target, tpg := range s.config.TPGs() {
		for _, portal := range tpg.Portals {
			want := portal.Addr
			i := slices.IndexFunc(bound, func(at netip.AddrPort) bool {
				return (at.Port() == want.Port() || want.Port() == 0) && (at.Addr() == want.Addr() || at.Addr().IsUnspecified())
			})
			if i >= 0 && tpg.Enabled && tpg.ClosedBy == "" && s.options.Fabric == config.ISCSI {
				portals = append(portals, gateway.Portal{Target: target.Name, Tag: tpg.Tag, Addr: netip.AddrPortFrom(want.Addr(), bound[i].Port())})
			}
		}
	}
	if s.options.Fabric == config.SRPT {
		for _, at := range bound {
			portals = append(portals, gateway.Portal{Addr: at})
		}
	}
	if s.options.Gateway != 0 {
		s.ceph.Publish(portals)
	}
}

func (s *service) othersPortals() (portals []gateway.Portal) {
	for _, g := range s.ceph.Gateways() {
		for _, portal := range g.Portals {
			if g.Number != s.options.Gateway && !slices.Contains(portals, portal) { // It may be in several pools.
				portals = append(portals, portal)
			}
		}
	}
	return portals
}

func (s *service) gateways() (shown []statetree.Gateway) {
	for _, g := range s.ceph.Gateways() {
		portals := []string{}
		for _, portal := range g.Portals {
			portals = append(portals, portal.Addr.String())
		}
		slices.Sort(portals)
		entry := statetree.Gateway{Pool: g.Pool, Number: g.Number, Health: g.Health, Host: g.Host, Daemon: g.Daemon, Portals: slices.Compact(portals)}
		entry.Access, entry.DifferingImages = s.compareAccess(g)
		shown = append(shown, entry)
	}
	return shown
}
