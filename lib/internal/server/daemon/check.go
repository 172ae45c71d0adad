package daemon

import (
	"cmp"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"strings"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/saveconfig"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/store"
	"rdmastor/internal/store/rbd"
	"rdmastor/internal/sys/threads"
)

// planVersion numbers the JSON form of a plan.
const planVersion = 1

// A plan is what serve would do. It is built field by field, so that no secret
// of the configuration can find its way in.
type plan struct {
	Version  int             `json:"version"`
	OK       bool            `json:"ok"`
	File     string          `json:"file,omitempty"`
	GUID     string          `json:"guid,omitempty"`
	UIDs     []uint32        `json:"allowed_uids,omitempty"`
	Stores   []plannedStore  `json:"stores"`
	Targets  []plannedTarget `json:"targets"`
	Problems config.Problems `json:"problems"`
	Unused   []string        `json:"unused,omitempty"`
}

type plannedStore struct {
	Name      string     `json:"name"`
	Kind      store.Kind `json:"kind"`
	Path      string     `json:"path,omitempty"`
	WWID      string     `json:"wwid"`
	State     string     `json:"state"`
	Size      int64      `json:"size"`
	BlockSize int        `json:"block_size"`
	ReadOnly  bool       `json:"read_only"`
	WriteBack bool       `json:"write_back"`
	Direct    bool       `json:"direct"`
}

type plannedTarget struct {
	Name string       `json:"name"`
	TPGs []plannedTPG `json:"tpgs"`
}

type plannedTPG struct {
	Tag      uint16          `json:"tag"`
	Enabled  bool            `json:"enabled"`
	Portals  []plannedPortal `json:"portals"`
	Networks []netip.Prefix  `json:"networks,omitempty"`
	Access   []access        `json:"access"`
}

type plannedPortal struct {
	Address netip.AddrPort `json:"address"`
	ISER    bool           `json:"iser"`
}

// anyInitiator stands for those that have no ACL.
const anyInitiator = "any"

type access struct {
	Initiator string       `json:"initiator"`
	CHAP      string       `json:"chap,omitempty"` // "required" or "optional"
	Refused   string       `json:"refused,omitempty"`
	LUNs      []plannedLUN `json:"luns"`
}

type plannedLUN struct {
	LUN      uint16 `json:"lun"`
	Store    string `json:"store"`
	ReadOnly bool   `json:"read_only"`
}

// CheckFlags are for check.
type CheckFlags struct {
	OutputFlags
	Strict bool `help:"Fail on warnings too."`
}

// Check shows what would be served, to whom, and every problem. It changes
// nothing, and returns 0 unless there is an error or a disk is left out.
func (p Program) Check(options config.Options, output CheckFlags) int {
	cfg, problems := saveconfig.Load(options)
	plan := makePlan(cfg, append(problems, unsavedChanges(options)...), options.DataDir, p.newCephClient(options, slog.New(slog.DiscardHandler)))
	isPrintable := !plan.Problems.HasErrors()
	for i, problem := range plan.Problems {
		if problem.OmitsDisk {
			plan.Problems[i].Severity = config.Error
		}
	}
	plan.OK = cfg != nil && !plan.Problems.HasErrors() && (!output.Strict || len(plan.Problems) == 0)
	p.print(plan.Problems)
	var err error
	if output.JSON {
		err = writeJSON(p.Stdout, plan)
	} else if isPrintable {
		_, err = io.WriteString(p.Stdout, plan.String())
	}
	if err != nil {
		return p.Fail(cli.ExitFailure, err)
	}
	if !plan.OK {
		return cli.ExitFailure
	}
	return 0
}

func makePlan(cfg *config.Config, problems config.Problems, dataDir string, ceph *rbd.Client) plan {
	p := plan{
		Version: planVersion, Stores: []plannedStore{}, Targets: []plannedTarget{},
		Problems: append(config.Problems{}, problems...),
	}
	if cfg == nil {
		return p
	}
	p.File, p.Unused = cfg.File, cfg.Unused
	p.UIDs = cfg.AllowedUIDs
	if cfg.GUID != 0 {
		p.GUID = fmt.Sprintf("%016x", cfg.GUID)
	}
	infos, storeProblems := checkStores(cfg, cfg.Stores, dataDir, ceph)
	p.Problems = append(p.Problems, storeProblems...)
	for _, spec := range cfg.Stores {
		info, opens := infos[spec]
		state := cmp.Or(note(opens, statetree.StoreReady), statetree.StoreFailed)
		_, wwid := identityOf(spec, info)
		p.Stores = append(p.Stores, plannedStore{
			Name: spec.Name, Kind: spec.Kind, Path: cmp.Or(spec.Path, spec.Image, spec.RBD.String()), WWID: wwid, State: state,
			Size: info.Size, BlockSize: info.BlockSize, ReadOnly: info.ReadOnly, WriteBack: info.WriteBack, Direct: info.Direct,
		})
	}
	for _, target := range cfg.Targets {
		planned := plannedTarget{Name: target.Name, TPGs: []plannedTPG{}}
		for _, tpg := range target.TPGs {
			planned.TPGs = append(planned.TPGs, planTPG(tpg, infos))
		}
		p.Targets = append(p.Targets, planned)
	}
	return p
}

// checkStores returns the infos of those that would open.
func checkStores(cfg *config.Config, specs []*config.Store, dataDir string, ceph *rbd.Client) (_ map[*config.Store]store.Info, problems config.Problems) {
	type result struct {
		done <-chan struct{}
		info store.Info
		err  error
	}
	var survey threads.Survey
	results, infos := make([]result, len(specs)), map[*config.Store]store.Info{}
	for i, spec := range specs {
		r := &results[i]
		r.done = survey.Go(surveyPath(spec), func() {
			marker := readMarker(dataDir, spec)
			r.info, r.err = checkStore(ceph, spec)
			if isMissing(spec.Path) {
				r.err = cmp.Or(marker.checkMayCreate(spec), r.err)
			} else if r.err == nil {
				r.info.Size, r.err = marker.chooseSize(spec, r.info)
				r.err = cmp.Or(r.err, checkDiskFormat(dataDir, spec, r.info))
			}
		})
		if cfg.File == "" && spec.Kind != store.RBD { // as a start does
			<-r.done
		}
	}
	survey.Wait(storePatience)
	for i, spec := range specs {
		switch r := &results[i]; {
		case !threads.Returned(r.done):
			problems = append(problems, storeProblem(cfg, spec, unanswered(spec)))
		case r.err != nil:
			problems = append(problems, storeProblem(cfg, spec, r.err))
		default:
			infos[spec], problems = r.info, append(problems, surprises(cfg, spec, r.info)...)
		}
	}
	return infos, problems
}

// unmetWishes names what a file asks of a disk in vain.
func unmetWishes(cfg *config.Config, spec *config.Store, info store.Info) (problems config.Problems) {
	warn := func(applies bool, key, why string) {
		if applies && cfg.File != "" {
			problems = append(problems, config.Problem{
				Severity: config.Warning, Path: spec.Origin + "." + key, Message: "has no effect: " + why,
			})
		}
	}
	warn(spec.Features.Unmap && info.Thick, "attributes.emulate_tpu", "the device cannot discard")
	warn(spec.Features.WriteSameUnmap && (info.Thick || info.DiscardLeavesData), "attributes.emulate_tpws", "the device cannot discard to zeros")
	warn(spec.Kind == store.File && spec.Direct && !info.Direct, "aio", "there is no direct I/O for this file in blocks of that size")
	return problems
}

func planTPG(tpg *config.TPG, infos map[*config.Store]store.Info) plannedTPG {
	planned := plannedTPG{
		Tag: tpg.Tag, Enabled: tpg.Enabled, Networks: tpg.Networks, Portals: []plannedPortal{}, Access: []access{},
	}
	for _, portal := range tpg.Portals {
		planned.Portals = append(planned.Portals, plannedPortal{portal.Addr, portal.ISER})
	}
	for _, acl := range tpg.ACLs {
		planned.Access = append(planned.Access, planAccess(tpg, acl.Initiator, infos))
	}
	if tpg.DemoMode {
		planned.Access = append(planned.Access, planAccess(tpg, anyInitiator, infos))
	}
	return planned
}

// planAccess asks the question that a login asks, so the two cannot disagree.
func planAccess(tpg *config.TPG, initiator string, infos map[*config.Store]store.Info) access {
	a := access{Initiator: initiator, LUNs: []plannedLUN{}}
	mappings, err := tpg.Admit(initiator, tpg.SomeAddress())
	if err != nil {
		a.Refused = err.Error()
	} else if auth := tpg.Auth(initiator); auth.CHAP.Enabled() {
		a.CHAP = cmp.Or(note(auth.Required, "required"), "optional")
	}
	for _, m := range mappings {
		if info, opens := infos[m.Store]; opens {
			a.LUNs = append(a.LUNs, plannedLUN{m.LUN, m.Store.Name, m.ReadOnly || info.ReadOnly})
		}
	}
	return a
}

// An outline is indented text in which no value can start a line.
type outline struct{ strings.Builder }

func (o *outline) add(depth int, format string, args ...any) {
	o.WriteString(strings.Repeat("  ", depth) + cli.Printable(fmt.Sprintf(format, args...)) + "\n")
}

func (p plan) String() string {
	var out outline
	if p.File != "" {
		out.add(0, "configuration %s", p.File)
	}
	if p.GUID != "" {
		out.add(0, "id_ext and ioc_guid %s", p.GUID)
	}
	for _, uid := range p.UIDs {
		out.add(0, "admits the local user with uid %d", uid)
	}
	for _, s := range p.Stores {
		source := strings.TrimSpace(string(s.Kind) + " " + s.Path)
		if s.State == statetree.StoreFailed {
			out.add(0, "store %s: %s, failed", s.Name, source)
			continue
		}
		out.add(0, "store %s: %s, %s in blocks of %d%s%s%s, WWID %s", s.Name, source, cli.FormatSize(s.Size), s.BlockSize,
			note(s.ReadOnly, ", read-only"), note(s.WriteBack, ", write-back"), note(s.Direct, ", direct I/O"), s.WWID)
	}
	for _, target := range p.Targets {
		out.add(0, "target %s", target.Name)
		for _, tpg := range target.TPGs {
			tpg.describe(&out)
		}
	}
	for _, path := range p.Unused {
		out.add(0, "no effect: %s", path)
	}
	return out.String()
}

func (t plannedTPG) describe(out *outline) {
	out.add(1, "tpg %d%s", t.Tag, note(!t.Enabled, ", disabled"))
	for _, portal := range t.Portals {
		out.add(2, "portal %v%s", portal.Address, note(portal.ISER, ", with iSER"))
	}
	for _, network := range t.Networks {
		out.add(2, "from %v", network)
	}
	if len(t.Access) == 0 {
		out.add(2, "no initiator is admitted")
	}
	for _, a := range t.Access {
		out.add(2, "initiator %s%s", a.Initiator, note(a.CHAP != "", ", CHAP "+a.CHAP))
		if a.Refused != "" {
			out.add(3, "refused: %s", a.Refused)
		}
		for _, lun := range a.LUNs {
			out.add(3, "LUN %d: %s%s", lun.LUN, lun.Store, note(lun.ReadOnly, ", read-only"))
		}
	}
}

func note(applies bool, text string) string {
	if applies {
		return text
	}
	return ""
}
