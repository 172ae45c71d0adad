// Package accessdigest summarizes who can use each Ceph image, so that gateways can compare
// their ACLs and secrets through a record that every user of the pool can read.
//
// Gateways of different releases compare these digests. A change to what is hashed needs a new formatVersion.
package accessdigest

import (
	"crypto/pbkdf2"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"maps"
	"slices"
	"strings"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
)

const (
	formatVersion = "1"
	// kdfIterations is the cost of PBKDF2-HMAC-SHA256, which a gateway pays once for each secret.
	kdfIterations = 200_000
	// hashLength is in base64 characters. Its 48 bits are to detect mistakes, not forgeries.
	hashLength = 8
	// noAccess is the digest of an image that is configured, but that no initiator can use.
	noAccess = "........"
)

// UnknownImage stands for one that only the other gateway exports through a common target. Digests do not give its name.
const UnknownImage = "(another image)"

// A Summary describes one configuration. It is not modified once it has been computed.
type Summary struct {
	fabric config.Fabric
	// digests are by POOL/IMAGE.
	digests map[string]string
	// targets has the images that each target exports, by its hashed name.
	targets map[string][]string
}

// A Hasher caches derived keys between configurations. The zero value is ready. It is not safe for concurrent use.
type Hasher struct{ keys, previousKeys map[saltedSecret][]byte }

type saltedSecret struct{ salt, secret string }

func computeHash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return base64.RawURLEncoding.EncodeToString(sum[:])[:hashLength]
}

// formatSet ignores the order and the repetition of items, which it sorts in place.
func formatSet(items []string) string {
	slices.Sort(items)
	return fmt.Sprintf("%q", slices.Compact(items))
}

// Summarize takes tens of milliseconds for each secret that the previous configuration did not have.
func (h *Hasher) Summarize(cfg *config.Config, fabric config.Fabric) *Summary {
	h.previousKeys, h.keys = h.keys, map[saltedSecret][]byte{}
	s := &Summary{fabric: fabric, digests: map[string]string{}, targets: map[string][]string{}}
	grants := map[string][]string{} // by image
	for target, tpg := range cfg.TPGs() {
		if !tpg.Enabled || tpg.ClosedBy != "" {
			continue
		}
		var targetName string // That of an SRP target is a port's GID, which differs between gateways.
		if fabric == config.ISCSI {
			targetName = target.Name
		}
		targetHash := computeHash(targetName)
		var networks, listedInitiators []string
		for _, network := range tpg.Networks {
			networks = append(networks, network.Masked().String())
		}
		scope := fmt.Sprintf("%q %s %t %s", targetName, formatSet(networks), len(cfg.AllowedUIDs) > 0, h.formatAuth("discovery", cfg.DiscoveryAuth))
		addGrants := func(principal, saltName string, auth config.Auth, mappings []config.Mapping, isReadOnly bool) {
			if auth.Check() != nil || !slices.ContainsFunc(mappings, func(m config.Mapping) bool { return m.Store.Kind == store.RBD }) {
				return
			}
			rule := sha256.Sum256([]byte(scope + principal + h.formatAuth(saltName, auth)))
			for _, m := range mappings {
				if image := m.Store.RBD.String(); m.Store.Kind == store.RBD {
					s.targets[targetHash] = append(s.targets[targetHash], image)
					grants[image] = append(grants[image], fmt.Sprintf("%x %d %t", rule, m.LUN, isReadOnly || m.ReadOnly || m.Store.ReadOnly))
				}
			}
		}
		for _, acl := range tpg.ACLs {
			if listedInitiators = append(listedInitiators, acl.Initiator); acl.ClosedBy == "" {
				addGrants(fmt.Sprintf(" only %q ", acl.Initiator), acl.Initiator, acl.Auth, acl.LUNs, false)
			}
		}
		if tpg.DemoMode && tpg.DemoClosedBy == "" {
			addGrants(" all except "+formatSet(listedInitiators), targetName, tpg.DemoAuth, tpg.LUNs, tpg.DemoWriteProtect)
		}
	}
	for _, spec := range slices.Concat(cfg.Stores, cfg.Unmapped) {
		if spec.Kind == store.RBD {
			s.digests[spec.RBD.String()] = noAccess
		}
	}
	for image, imageGrants := range grants {
		s.digests[image] = computeHash(fmt.Sprintf("%q %s", image, formatSet(imageGrants)))
	}
	h.previousKeys = nil
	return s
}

func (h *Hasher) formatAuth(saltName string, auth config.Auth) string {
	accepted := []string{h.formatCredential(saltName, auth.CHAP.Initiator)}
	for _, credential := range auth.CHAP.Alternatives {
		accepted = append(accepted, h.formatCredential(saltName, credential))
	}
	return fmt.Sprintf("%t %s %s", auth.Required, formatSet(accepted), h.formatCredential(saltName, auth.CHAP.Target))
}

// formatCredential salts with names, since every gateway must derive the same key without a shared random value.
func (h *Hasher) formatCredential(saltName string, credential chap.Credential) string {
	if credential.Secret == "" {
		return ""
	}
	input := saltedSecret{fmt.Sprintf("rdmastor access digest %q %q", saltName, credential.Name), credential.Secret}
	if h.keys[input] == nil {
		h.keys[input] = h.previousKeys[input]
	}
	if h.keys[input] == nil {
		// The only error is a short secret under GODEBUG=fips140=only, which hashing it first rules out.
		secretHash := sha256.Sum256([]byte(input.secret))
		h.keys[input], _ = pbkdf2.Key(sha256.New, string(secretHash[:]), []byte(input.salt), kdfIterations, sha256.Size)
	}
	return fmt.Sprintf("%q %x", credential.Name, h.keys[input])
}

func (s *Summary) formatKey(field string) string {
	return formatVersion + "/" + string(s.fabric) + "/" + field
}

// Encode returns the value for gateway.Info.Access. It takes 16 bytes for each image and for each target.
func (s *Summary) Encode() map[string]string {
	var images, targets strings.Builder
	for _, targetHash := range slices.Sorted(maps.Keys(s.targets)) {
		targets.WriteString(targetHash + s.hashImagesOf(targetHash))
	}
	for _, image := range slices.Sorted(maps.Keys(s.digests)) {
		images.WriteString(computeHash(image) + s.digests[image])
	}
	return map[string]string{
		s.formatKey("images"):  images.String(),
		s.formatKey("targets"): targets.String(),
	}
}

func (s *Summary) hashImagesOf(targetHash string) string {
	return computeHash(formatSet(slices.Clone(s.targets[targetHash])))
}

// decodeField returns the digests in a field of Encode's result, by hashed name.
func (s *Summary) decodeField(encoded map[string]string, field string) map[string]string {
	digests := map[string]string{}
	for text := encoded[s.formatKey(field)]; len(text) >= 2*hashLength; text = text[2*hashLength:] {
		digests[text[:hashLength]] = text[hashLength : 2*hashLength]
	}
	return digests
}

// IncludeRemovedImages returns a copy of s in which the images that only previous has are inaccessible.
func (s *Summary) IncludeRemovedImages(previous *Summary) *Summary {
	extended := &Summary{fabric: s.fabric, digests: map[string]string{}, targets: s.targets}
	for image := range previous.digests {
		extended.digests[image] = noAccess
	}
	maps.Copy(extended.digests, s.digests)
	return extended
}

// Compare returns, in order, the images of pool to which another gateway gives other access. encoded is that
// gateway's result of Encode. isCompared is false if there is no image to compare: the gateway has published
// nothing, has another fabric or other images, or exports them only through targets with other names.
func (s *Summary) Compare(pool string, encoded map[string]string) (differingImages []string, isCompared bool) {
	otherDigests := s.decodeField(encoded, "images")
	sharesTarget, ofDifferingTargets := false, map[string]bool{}
	for targetHash, otherImages := range s.decodeField(encoded, "targets") {
		images := s.targets[targetHash]
		sharesTarget = sharesTarget || images != nil
		if otherImages != s.hashImagesOf(targetHash) {
			for _, image := range images {
				ofDifferingTargets[image] = true
			}
		}
	}
	hasDifferingTarget := false
	for image, digest := range s.digests {
		if !strings.HasPrefix(image, pool+"/") {
			continue
		}
		otherDigest, isShared := otherDigests[computeHash(image)]
		switch {
		case !isShared && ofDifferingTargets[image]:
			differingImages = append(differingImages, image)
		case isShared && (sharesTarget || digest == noAccess || otherDigest == noAccess):
			isCompared, hasDifferingTarget = true, hasDifferingTarget || ofDifferingTargets[image]
			if digest != otherDigest {
				differingImages = append(differingImages, image)
			}
		}
	}
	switch {
	case !isCompared:
		return nil, false
	case hasDifferingTarget && len(differingImages) == 0:
		return []string{UnknownImage}, true
	}
	slices.Sort(differingImages)
	return differingImages, true
}
