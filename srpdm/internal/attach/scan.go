package attach

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"rdmastor/pdu/mad"
	"rdmastor/srpdm/internal/kernel"
	"rdmastor/srpdm/internal/login"
	"rdmastor/srpdm/internal/subnet"
	"rdmastor/verbs/device"
	"rdmastor/verbs/umad"
)

const servicePrefix = "SRP.T10:"

// A Scanner discovers the targets that one local port can reach.
type Scanner struct {
	*Options
	Port kernel.Port
	// Label names the port in messages.
	Label string
	// Straggle is how long results wait for an earlier port, to keep their order.
	Straggle time.Duration
	// Simulated spares the subnet manager's port a probe: ibsim would hand it to
	// that program, and the simulator's library crashes on it.
	Simulated bool
}

// A finding is what one remote port said, by partition.
type finding struct {
	remote  subnet.Remote
	answers []answer
}

type answer struct {
	pkey   uint16
	unit   *subnet.Unit
	reason string
	err    error
	// noRoute says that err is the subnet manager's, not the port's.
	noRoute bool
}

// Once scans the subnet. It hands each report to emit in the SA's order, except
// that a port that keeps others waiting loses its place.
func (s *Scanner) Once(ctx context.Context, client *subnet.Client, emit func(Report)) error {
	local, err := client.Port()
	if err != nil {
		return err
	}
	view, err := client.View(ctx, local)
	if err != nil {
		return err
	}
	remotes, err := view.Ports(ctx, s.listsAll())
	if err != nil {
		return err
	}
	s.Console.Debugf("The subnet manager at LID %d lists %d ports to consider", local.SMLID, len(remotes))
	c, port := newConnector(s.Options), s.localPort(local)
	var incomplete error
	inOrder(len(remotes), s.Straggle, func(i int) finding { return s.ask(ctx, view, remotes[i]) }, func(f finding) {
		if slices.ContainsFunc(f.answers, func(a answer) bool { return a.noRoute && errors.Is(a.err, subnet.ErrSilent) }) {
			incomplete = errors.New("the subnet manager left queries unanswered, so targets may be missing")
		}
		if ctx.Err() == nil {
			for _, report := range s.judge(ctx, c, port, f) {
				emit(report)
			}
		}
	})
	return cmp.Or(ctx.Err(), incomplete)
}

// inOrder runs count jobs at once, and passes their results to use, one at a time.
func inOrder(count int, straggle time.Duration, job func(int) finding, use func(finding)) {
	results := make([]finding, count)
	finished := make(chan int, count)
	var group sync.WaitGroup
	defer group.Wait()
	for i := range count {
		group.Go(func() { results[i] = job(i); finished <- i })
	}
	var (
		held    []int
		next    int // results before it wait for no other
		overdue <-chan time.Time
	)
	for left := count; left > 0; {
		select {
		case i := <-finished:
			at, _ := slices.BinarySearch(held, i)
			held = slices.Insert(held, at, i)
		case <-overdue:
			if len(finished) == 0 { // else it was use that took the time
				next = count
			}
			overdue = nil
		}
		for ; len(held) > 0 && held[0] <= next; held, left = held[1:], left-1 {
			use(results[held[0]])
			next, overdue = max(next, held[0]+1), nil
		}
		if len(held) > 0 && overdue == nil {
			overdue = time.After(straggle)
		}
	}
}

func (s *Scanner) listsAll() bool {
	return s.Format == Explain || s.Rules.ProbeAll || len(s.Rules.Probe) > 0
}

func (s *Scanner) wants(r subnet.Remote) bool {
	return r.Advertises || s.Rules.ProbeAll || slices.Contains(s.Rules.Probe, r.GID())
}

func (s *Scanner) localPort(local umad.Port) localPort {
	status, _ := device.Inspect(s.Kernel.Devices(), s.Port.Device) // a simulated port is not in sysfs
	return localPort{s.Port, binary.BigEndian.Uint64(local.GID[8:]), status.NodeGUID}
}

// ask does all the waiting for one port. Any number may run at once.
func (s *Scanner) ask(ctx context.Context, view *subnet.View, r subnet.Remote) finding {
	if !s.wants(r) {
		return finding{r, []answer{{reason: "skipped: it does not advertise device management (--probe asks it anyway)"}}}
	}
	if s.Simulated && !r.Advertises && r.LID == view.Local.SMLID {
		return finding{r, []answer{{reason: "skipped: on ibsim, a probe would crash the subnet manager that runs there"}}}
	}
	var paths []subnet.Path
	r, err := view.Identify(ctx, r)
	if err == nil {
		paths, err = view.Paths(ctx, r)
	}
	if err == nil && len(paths) == 0 {
		return finding{r, []answer{{reason: "skipped: it shares no partition with this port"}}}
	}
	f := finding{r, make([]answer, len(paths))}
	if err != nil {
		f.answers = append(f.answers, answer{reason: "skipped: the subnet manager did not say how to reach it", err: err, noRoute: true})
	}
	var group sync.WaitGroup
	for i, path := range paths {
		group.Go(func() {
			a := answer{pkey: path.PKey}
			a.unit, a.err = view.Unit(ctx, r, path)
			switch {
			case a.unit != nil && r.Advertises:
				a.reason = "listed: it advertises device management, and answers"
			case a.unit != nil:
				a.reason = "listed: it does not advertise device management, but answers a probe"
			case r.Advertises:
				a.reason = "skipped: it advertises device management, but the query failed"
			default: // the usual outcome of a probe, and so no error
				a.reason, a.err = fmt.Sprintf("skipped: it does not advertise device management, and a probe found none (%v)", a.err), nil
			}
			f.answers[i] = a
		})
	}
	group.Wait()
	return f
}

// judge connects what should be connected of a finding, and says what is wrong.
func (s *Scanner) judge(ctx context.Context, c *connector, port localPort, f finding) []Report {
	var reports []Report
	var routing error
	for _, a := range f.answers {
		r := Report{Device: port.Device, Port: port.Number, LID: f.remote.LID, Advertises: f.remote.Advertises, Reason: a.reason, unit: a.unit}
		subject := fmt.Sprintf("%s: LID %d", s.Label, r.LID)
		if f.remote.GUID != 0 {
			r.Address = fmt.Sprintf("%x", f.remote.GID())
			subject += " (" + r.Address + ")"
		}
		if a.pkey != 0 {
			r.PKey = fmt.Sprintf("%04x", a.pkey)
			subject += ", P_Key " + r.PKey
		}
		s.Console.Debugf("%s: %s", subject, a.reason)
		if a.unit != nil {
			var unusable error
			r.Targets, unusable = s.targets(ctx, c, port, f.remote, a)
			if len(r.Targets) == 0 {
				r.Reason += ", but has no SRP service"
			}
			a.err = errors.Join(a.err, unusable)
			if !r.Advertises {
				s.Console.Trouble(subject+", probed", errUnadvertised)
			}
		}
		if a.err != nil {
			r.Error = a.err.Error()
		}
		if a.noRoute {
			routing = a.err
		} else {
			s.Console.Trouble(subject, a.err)
		}
		reports = append(reports, r)
	}
	s.Console.Trouble(fmt.Sprintf("%s: the way to LID %d", s.Label, f.remote.LID), routing)
	return reports
}

var errUnadvertised = errors.New("it answers but does not advertise device management, so only a probe finds it")

func (s *Scanner) targets(ctx context.Context, c *connector, port localPort, r subnet.Remote, a answer) (targets []Target, unusable error) {
	for _, controller := range a.unit.Controllers {
		for _, service := range controller.Services {
			id, isSRP := strings.CutPrefix(service.Name, servicePrefix)
			if !isSRP {
				continue
			}
			// The name is the peer's, and must not smuggle options into add_target.
			id, _, _ = strings.Cut(strings.TrimSpace(id), " ")
			item := login.Item{Key: "id_ext", Value: id[:min(len(id), 16)]}
			if _, err := item.Hex(16); err != nil {
				unusable = errors.Join(unusable, fmt.Errorf("controller %d, service %d: %w", controller.Slot, service.Index, err))
				continue
			}
			l := login.Login{IDExt: item.Value, IOCGUID: controller.Profile.GUID, DGID: r.GID(), PKey: a.pkey, ServiceID: service.ID}
			targets = append(targets, s.target(ctx, c, port, l, controller.Profile))
		}
	}
	return targets, unusable
}

func (s *Scanner) target(ctx context.Context, c *connector, port localPort, l login.Login, profile *mad.IOControllerProfile) Target {
	if profile.IOClass != login.ClassStandard {
		l = l.With(login.Item{Key: "io_class", Value: fmt.Sprintf("%04x", profile.IOClass)})
	}
	if s.InitiatorExt {
		l = l.With(extension(l.DGID))
	}
	if s.Kernel.ImmediateDataExceeds(profile.SendSize) {
		// Last, because an old kernel stops at an option that it does not know.
		return c.handle(ctx, port, l, login.Item{Key: "max_it_iu_size", Value: strconv.FormatUint(uint64(profile.SendSize), 10)})
	}
	return c.handle(ctx, port, l)
}
