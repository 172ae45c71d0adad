package accessdigest

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/server/config"
	"rdmastor/internal/store"
	"rdmastor/internal/store/rbd"
)

func newImage(name string) *config.Store {
	image, _ := rbd.ParseName("rbd/"+name, ":")
	return &config.Store{Kind: store.RBD, RBD: image}
}

// newConfig has one target for each name, which exports the image of that name to two initiators.
func newConfig(names ...string) *config.Config {
	cfg := &config.Config{}
	for _, name := range names {
		image := newImage(name)
		auth := config.Auth{Required: true, CHAP: chap.Config{Initiator: chap.Credential{Name: "user", Secret: "first secret"}}}
		tpg := &config.TPG{Tag: 1, Enabled: true, LUNs: []config.Mapping{{Store: image}}, ACLs: []config.ACL{
			{Initiator: "iqn.h1", LUNs: []config.Mapping{{Store: image}}, Auth: auth},
			{Initiator: "iqn.h2", LUNs: []config.Mapping{{Store: image}}},
		}}
		cfg.Stores, cfg.Targets = append(cfg.Stores, image), append(cfg.Targets, &config.Target{Name: "iqn." + name, TPGs: []*config.TPG{tpg}})
	}
	return cfg
}

func TestCompareFindsExactlyTheChangesToAccess(t *testing.T) {
	var hasher Hasher
	for name, test := range map[string]struct {
		edit        func(*config.Config, *config.TPG)
		isDifferent bool
	}{
		"order":             {func(c *config.Config, g *config.TPG) { slices.Reverse(g.ACLs); slices.Reverse(c.Targets) }, false},
		"tag and portals":   {func(_ *config.Config, g *config.TPG) { g.Tag, g.Portals = 513, []config.Portal{{ISER: true}} }, false},
		"identical TPG":     {func(c *config.Config, g *config.TPG) { c.Targets[0].TPGs = append(c.Targets[0].TPGs, g) }, false},
		"image not shared":  {func(c *config.Config, _ *config.TPG) { c.Targets, c.Stores = c.Targets[1:], c.Stores[1:] }, false},
		"disjoint targets":  {func(c *config.Config, _ *config.TPG) { c.Targets[0].Name, c.Targets[1].Name = "iqn.c", "iqn.d" }, false},
		"revoked initiator": {func(_ *config.Config, g *config.TPG) { g.ACLs = g.ACLs[:1] }, true},
		"closed ACL":        {func(_ *config.Config, g *config.TPG) { g.ACLs[1].ClosedBy = "path" }, true},
		"LUN number":        {func(_ *config.Config, g *config.TPG) { g.ACLs[0].LUNs[0].LUN = 1 }, true},
		"write protection":  {func(_ *config.Config, g *config.TPG) { g.ACLs[0].LUNs[0].ReadOnly = true }, true},
		"secret":            {func(_ *config.Config, g *config.TPG) { g.ACLs[0].Auth.CHAP.Initiator.Secret = "other" }, true},
		"mutual secret":     {func(_ *config.Config, g *config.TPG) { g.ACLs[0].Auth.CHAP.Target.Secret = "other" }, true},
		"optional CHAP":     {func(_ *config.Config, g *config.TPG) { g.ACLs[0].Auth.Required = false }, true},
		"demo mode":         {func(_ *config.Config, g *config.TPG) { g.DemoMode = true }, true},
		"disabled TPG":      {func(_ *config.Config, g *config.TPG) { g.Enabled = false }, true},
		"networks": {func(_ *config.Config, g *config.TPG) {
			g.Networks = []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}
		}, true},
		"deleted target": {func(c *config.Config, _ *config.TPG) {
			c.Targets, c.Stores, c.Unmapped = c.Targets[1:], c.Stores[1:], c.Stores[:1]
		}, true},
	} {
		edited := newConfig("a", "b")
		test.edit(edited, edited.Targets[0].TPGs[0])
		first, second := hasher.Summarize(newConfig("a", "b"), config.ISCSI), hasher.Summarize(edited, config.ISCSI)
		var expected []string
		if test.isDifferent {
			expected = []string{"rbd/a"}
		}
		atFirst, _ := first.Compare("rbd", second.Encode())
		atSecond, _ := second.Compare("rbd", first.Encode())
		if !slices.Equal(atFirst, expected) || !slices.Equal(atSecond, expected) {
			t.Errorf("%s: the gateways report %q and %q, expected %q", name, atFirst, atSecond, expected)
		}
	}
}

func TestCompareFindsImageDeletedFromCommonTarget(t *testing.T) {
	var hasher Hasher
	both := newConfig("a", "b")
	both.Targets[1].Name = both.Targets[0].Name
	complete, reduced := hasher.Summarize(both, config.ISCSI), hasher.Summarize(newConfig("a"), config.ISCSI)
	atComplete, _ := complete.Compare("rbd", reduced.Encode())
	atReduced, _ := reduced.Compare("rbd", complete.Encode())
	if !slices.Equal(atComplete, []string{"rbd/b"}) || !slices.Equal(atReduced, []string{UnknownImage}) {
		t.Errorf("the gateways report %q and %q, expected rbd/b and %s", atComplete, atReduced, UnknownImage)
	}
}

func TestCompareFindsDiscoverySecret(t *testing.T) {
	var hasher Hasher
	edited := newConfig("a")
	edited.DiscoveryAuth = edited.Targets[0].TPGs[0].ACLs[0].Auth
	if images, _ := hasher.Summarize(edited, config.ISCSI).Compare("rbd", hasher.Summarize(newConfig("a"), config.ISCSI).Encode()); len(images) != 1 {
		t.Errorf("the differing images are %q, expected rbd/a", images)
	}
}

func TestCompareSkipsOtherFabricsAndMalformedDigests(t *testing.T) {
	var hasher Hasher
	summary := hasher.Summarize(newConfig("a"), config.ISCSI)
	for _, encoded := range []map[string]string{nil, {"1/iscsi/images": "short", "1/iscsi/targets": "x"}, hasher.Summarize(newConfig("a"), config.SRPT).Encode()} {
		if images, isCompared := summary.Compare("rbd", encoded); isCompared {
			t.Errorf("%q was compared, with the result %q", encoded, images)
		}
	}
}

func TestEncodedSizeIsLinearAndKeysAreCached(t *testing.T) {
	names := make([]string, 2000)
	for i := range names {
		names[i] = fmt.Sprint("image", i)
	}
	var hasher Hasher
	text, _ := json.Marshal(hasher.Summarize(newConfig(names...), config.ISCSI).Encode())
	if len(text) > 32*len(names)+64 || len(hasher.keys) != 1 {
		t.Errorf("%d targets take %d bytes and %d derived keys", len(names), len(text), len(hasher.keys))
	}
	if hasher.Summarize(newConfig(), config.ISCSI); len(hasher.keys)+len(hasher.previousKeys) > 0 {
		t.Error("a secret that is no longer configured stays in the cache")
	}
}

// Gateways of different releases must compute the same digests.
func TestEncodingIsStable(t *testing.T) {
	const expected = "map[1/iscsi/images:ABD1HdX3_8OWZPNU 1/iscsi/targets:QT1DJSecrsfYLb8a]"
	if encoded := fmt.Sprint(new(Hasher).Summarize(newConfig("a"), config.ISCSI).Encode()); encoded != expected {
		t.Errorf("Encode returned %s, expected %s", encoded, expected)
	}
}
