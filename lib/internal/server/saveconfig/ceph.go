package saveconfig

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
	"rdmastor/internal/store/rbd"
)

// readUser reads an object of tcmu-runner's. It reports false for another handler than rbd.
func readUser(o object, s *config.Store) bool {
	n := o.get("config").required()
	text, ok := n.text()
	handler, image, _ := strings.Cut(strings.TrimSpace(text), "/")
	if ok && config.Fold(handler) != "rbd" {
		o.get("plugin").omitDiskf("%s is left out: of plugin user, only the handler rbd is supported, not %s", config.Quote(s.Name), config.Quote(handler))
		return false
	}
	if err := parseImage(s, image, ";"); ok && err != nil {
		n.errorf("%s is not rbd/POOL/IMAGE[;id=USER][;conf=FILE]: %v", config.Quote(text), err)
	}
	return true
}

func parseImage(s *config.Store, text, separator string) (err error) {
	s.Kind, s.NonRotational = store.RBD, true
	s.RBD, err = rbd.ParseName(text, separator)
	return err
}

// standInSerial tells images apart until Ceph has been asked for their own.
func standInSerial(s *config.Store) string {
	s.IdentityInStore = true
	sum := sha256.Sum256([]byte(s.RBD.Key()))
	return store.SerialOf([16]byte(sum[:]))
}

// sharedTargetName is the same at every gateway that is given the same first image.
func sharedTargetName(stores []*config.Store) string {
	for _, s := range stores {
		if s.Kind == store.RBD {
			sum := sha256.Sum256([]byte(s.RBD.String()))
			return fmt.Sprintf("iqn.2026-12.invalid.rdmastor:rbd-%x", sum[:6])
		}
	}
	return ""
}

// becomeGateway applies --gateway and --single-owner.
func (l *loader) becomeGateway(c *config.Config, singleOwner bool) {
	if c.Gateway = l.gateway; l.gateway == 0 {
		return
	}
	if c.File == "" && sharedTargetName(c.Stores) == "" && !l.HasErrors() {
		l.Errorf("--gateway", "only a Ceph image, given as rbd:POOL/IMAGE, can have several gateways")
	}
	for _, s := range c.Stores {
		s.Features.SingleOwner = singleOwner
		if s.Features.Gateway = s.Kind == store.RBD; !s.Features.Gateway {
			l.Warnf(s.Origin, "%q is not a Ceph image, so no other gateway may serve it", s.Name)
		}
	}
	count := 0
	for _, tpg := range c.TPGs() {
		if count++; count == config.PortsPerGateway {
			l.Errorf("--gateway", "a gateway can have at most %d TPGs in all its targets, since each needs one of its relative port IDs", config.PortsPerGateway-1)
		} else if tpg.Tag >= config.PortsPerGateway {
			l.Errorf(tpg.Origin+".tag", "with --gateway a tag must be under %d", config.PortsPerGateway)
		}
		tpg.Tag += uint16(l.gateway * config.PortsPerGateway)
	}
}
