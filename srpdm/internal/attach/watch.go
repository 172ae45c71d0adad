package attach

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"rdmastor/pdu/mad"
	"rdmastor/srpdm/internal/subnet"
	"rdmastor/verbs/umad"
)

// portsPerPoll is the size of subnet up to which work that grows with it is done
// at every poll. On a larger one it is spread out.
const portsPerPoll = 50

// Watch follows the subnet until ctx ends. Whenever the port fails, it is opened
// anew. Watch closes client, and those that open returns.
func (s *Scanner) Watch(ctx context.Context, client *subnet.Client, open func() (*subnet.Client, error)) {
	c := newConnector(s.Options)
	for {
		var err error
		if client == nil {
			client, err = open()
		}
		if err == nil {
			w := watcher{
				Scanner: s, client: client, connector: c,
				surveys: make(chan survey), findings: make(chan asked), ports: map[uint16]*knownPort{},
			}
			err = w.run(ctx)
			client.Close()
			client = nil
		}
		s.Console.Trouble(s.Label, err)
		select {
		case <-ctx.Done():
			return
		case <-time.After(s.Poll):
		}
	}
}

// A watcher's loop waits for no datagram: queries run beside it and report back.
type watcher struct {
	*Scanner
	client    *subnet.Client
	connector *connector
	queries   sync.WaitGroup
	surveys   chan survey
	findings  chan asked

	local umad.Port
	view  *subnet.View // nil until the SA has answered in this state of the port
	// abandon ends the survey that is under way, and is nil if there is none.
	abandon    context.CancelFunc
	again      bool // something happened after that survey began
	nextSurvey time.Time
	ports      map[uint16]*knownPort // by LID
}

type survey struct {
	local   umad.Port
	view    *subnet.View
	fresh   bool // the view is new
	remotes []subnet.Remote
	err     error
}

type asked struct {
	port *knownPort
	finding
}

type knownPort struct {
	listed subnet.Remote // as the SA's list has it
	gid    [16]byte
	asking bool
	due    time.Time // when to ask it again, or zero
	// reports is its last outcome. Unless it is to be printed anew, only a change is.
	reports []Report
	reprint bool
}

func (w *watcher) run(parent context.Context) error {
	ctx, cancel := context.WithCancel(parent)
	defer func() {
		cancel()
		w.queries.Wait()
		if w.view != nil {
			farewell, stop := context.WithTimeout(context.WithoutCancel(parent), time.Second)
			defer stop()
			_ = w.view.Subscribe(farewell, false) // a stale subscription costs the SA a few datagrams
		}
	}()
	poll, rescan, recheck := time.Tick(w.Poll), time.Tick(w.Rescan), time.Tick(w.Recheck)
	for err := w.poll(ctx); ; {
		if err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-poll:
			err = w.poll(ctx)
		case <-rescan:
			w.Console.Debugf("%s: periodic rescan", w.Label)
			w.view = nil
			w.survey(ctx)
		case <-recheck:
			w.recheck()
		case notice := <-w.client.Notices():
			w.notice(ctx, notice)
		case s := <-w.surveys:
			w.surveyed(ctx, s)
		case a := <-w.findings:
			w.found(ctx, a)
		}
	}
}

func (w *watcher) poll(ctx context.Context) error {
	local, err := w.client.Port()
	if err != nil {
		return err
	}
	if !reflect.DeepEqual(local, w.local) {
		if w.local.SMLID != 0 && local.SMLID != 0 && local.SMLID != w.local.SMLID {
			w.Console.Notef("%s: the subnet manager has moved from LID %d to LID %d", w.Label, w.local.SMLID, local.SMLID)
		}
		// Answers to queries of the old state are of no use, and may be long in failing.
		w.local, w.view, w.ports = local, nil, map[uint16]*knownPort{}
		if w.abandon != nil {
			w.abandon()
			w.again = true
		}
	}
	if w.abandon == nil && (w.view == nil || !time.Now().Before(w.nextSurvey)) {
		w.survey(ctx)
	}
	w.askDue(ctx)
	return nil
}

// survey fetches the SA's list of ports. Without a view, every port is then asked.
func (w *watcher) survey(ctx context.Context) {
	if w.again = w.abandon != nil; w.again {
		return
	}
	var query context.Context
	query, w.abandon = context.WithCancel(ctx)
	s := survey{local: w.local, view: w.view, fresh: w.view == nil}
	w.queries.Go(func() {
		if s.fresh {
			// Subscribing first leaves no moment in which a new port goes unseen.
			if s.view, s.err = w.client.View(query, s.local); s.err == nil {
				if err := s.view.Subscribe(query, true); err != nil {
					w.Console.Debugf("%s: no traps, so polling only: %v", w.Label, err)
				}
			}
		}
		if s.err == nil {
			s.remotes, s.err = s.view.Ports(query, w.listsAll())
		}
		select {
		case w.surveys <- s:
		case <-ctx.Done():
		}
	})
}

func (w *watcher) surveyed(ctx context.Context, s survey) {
	w.abandon()
	w.abandon = nil
	if ctx.Err() == nil && !errors.Is(s.err, context.Canceled) && reflect.DeepEqual(s.local, w.local) {
		w.Console.Trouble(w.Label, s.err)
		switch {
		case s.err != nil:
			w.view = nil // a subnet manager that comes back has forgotten the subscription
		case s.fresh || w.view != nil:
			w.view = s.view
			w.update(s.remotes, s.fresh)
			w.askDue(ctx)
		}
	}
	if w.again {
		w.survey(ctx)
	}
}

func (w *watcher) update(remotes []subnet.Remote, askAll bool) {
	now, before := time.Now(), w.ports
	w.ports = make(map[uint16]*knownPort, len(remotes))
	for _, r := range remotes {
		p := before[r.LID]
		if p == nil || p.listed != r {
			p = &knownPort{listed: r, gid: r.GID(), due: now}
		} else if askAll {
			p.due, p.reprint = now, true
		}
		w.ports[r.LID] = p
	}
	if w.listsAll() || !w.view.Filters {
		w.nextSurvey = now.Add(w.Poll * time.Duration(len(remotes)/portsPerPoll))
	}
}

func (w *watcher) notice(ctx context.Context, n mad.Notice) {
	w.Console.Debugf("%s: trap %d", w.Label, n.Trap)
	for _, p := range w.ports {
		if n.Trap == mad.TrapGIDInService && n.GID == p.gid || n.Trap == mad.TrapCapabilityChanged && n.LID == p.listed.LID {
			p.due = time.Now()
		}
	}
	w.survey(ctx)
}

// recheck finds the ports whose targets should be connected and are not.
func (w *watcher) recheck() {
	if !w.Connect {
		return
	}
	for _, p := range w.ports {
		for _, r := range p.reports {
			if slices.ContainsFunc(r.Targets, func(t Target) bool { return w.connector.lost(w.Port, t) }) {
				p.due = time.Now()
			}
		}
	}
}

func (w *watcher) askDue(ctx context.Context) {
	view := w.view
	for _, lid := range slices.Sorted(maps.Keys(w.ports)) {
		p := w.ports[lid]
		if view == nil || p.asking || p.due.IsZero() || time.Now().Before(p.due) {
			continue
		}
		p.asking, p.due = true, time.Time{}
		w.queries.Go(func() {
			select {
			case w.findings <- asked{p, w.ask(ctx, view, p.listed)}:
			case <-ctx.Done():
			}
		})
	}
}

func (w *watcher) found(ctx context.Context, a asked) {
	p := a.port
	if p.asking = false; w.ports[p.listed.LID] != p || ctx.Err() != nil {
		return
	}
	reports := w.judge(ctx, w.connector, w.localPort(w.local), a.finding)
	if ctx.Err() == nil && (p.reprint || !reflect.DeepEqual(reports, p.reports)) {
		w.Print(reports...)
	}
	p.gid, p.reports, p.reprint = a.remote.GID(), reports, false

	// A program that starts to answer, as a target in user space does, causes no trap.
	silent := slices.ContainsFunc(a.answers, func(a answer) bool { return a.unit == nil || a.err != nil })
	if silent && w.wants(p.listed) && p.due.IsZero() {
		p.due = time.Now().Add(w.Poll * time.Duration(len(w.ports)/portsPerPoll))
	}
}
