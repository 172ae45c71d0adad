package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"rdmastor/internal/cli"
	"rdmastor/internal/cli/logging"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/running"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/server/trace"
	"rdmastor/internal/store"
	"rdmastor/internal/store/rbd"
)

// commandWait is how long the daemon waits for the outcome of disconnect and clear-reservations.
const commandWait = 5 * time.Second

// A service is one run of a daemon.
type service struct {
	program     Program
	options     config.Options
	memory      int64 // what RAM disks may have by default
	ram         *store.Budget
	limits      LimitFlags
	startEmpty  bool
	dir         string
	installed   string // the program's path
	hangups     chan os.Signal
	stopSignals chan os.Signal  // keeps the first SIGTERM or SIGINT, for a restart to check
	started     chan struct{}   // closed once the stores are open and the portals listen
	stopping    <-chan struct{} // closed after either signal
	level       statetree.DebugLevel
	open        Opener
	start       StartFunc
	descriptors atomic.Int64 // that stores hold

	log  *logging.Logger
	host *session.Host
	tree *statetree.Tree
	ceph *rbd.Client

	access accessState

	// turn holds a token during the start, a reload or a restart. Its holder may read
	// the fields below without the lock, except for retired and inherited.
	turn chan struct{}
	// proposal belongs to the holder of the turn, and is set while that applies it.
	proposal *running.Config

	mu        sync.Mutex // held to change the fields below, and by other goroutines to read them
	server    Server     // nil until it has started
	config    *config.Config
	ports     config.PortIDs
	state     string
	portals   []string
	disks     []*disk
	retired   []*disk                   // by a reload, and not yet closed
	inherited map[string]*inheritedDisk // and not yet opened, by diskKey

	storeLoads []statetree.Load // of the last snapshot
}

// Serve runs the daemon until SIGTERM or SIGINT. It takes over the process's
// signals, and the caller must exit when it returns: a hung store is abandoned.
func (p Program) Serve(global GlobalFlags, flags ServeFlags, options config.Options, start StartFunc) int {
	s := &service{program: p, dir: global.stateDir(p.Name), open: p.Open, start: start, options: options, installed: installedPath()}
	from, trial, err := receiveHandover()
	if err != nil {
		return p.Fail(cli.ExitFailure, err)
	}
	s.limits = flags.LimitFlags
	if err := cmp.Or(s.limits.check(), s.level.Set(cmp.Or(from.DebugLevel, flags.DebugLevel))); err != nil {
		return p.Fail(cli.ExitUsage, err)
	}
	// Losing the reader of the log must not cost the final flush.
	signal.Ignore(syscall.SIGPIPE)
	s.hangups = make(chan os.Signal, 1)
	signal.Notify(s.hangups, syscall.SIGHUP)

	s.startEmpty = flags.StartEmpty
	receiveStoredRAM(from.Disks)
	var held int64
	for key, d := range from.Disks {
		if isRAMKey(key) {
			held += d.RAMBytes()
		}
	}
	// With nothing inherited there is nothing to flush or remove yet, and a signal may end a load that hangs.
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	catchSignals := sync.OnceFunc(func() {
		ctx, _ = signal.NotifyContext(ctx, syscall.SIGTERM, syscall.SIGINT)
		s.stopSignals = make(chan os.Signal, 1)
		signal.Notify(s.stopSignals, syscall.SIGTERM, syscall.SIGINT)
	})
	if from.Version != 0 && !trial {
		catchSignals()
	}
	if options.Text = from.Config; !s.loadFirst(ctx, options, held > 0) {
		return cli.ExitFailure
	} else if trial {
		return p.answerTrial(from, s.config)
	} else if s.config.Problems.HasErrors() && !isReachable(s.config) && len(from.Disks) == 0 { // Nothing is left to serve, or to keep.
		return cli.ExitFailure
	}
	s.memory = store.DefaultRAMLimit(held)
	s.ram = store.NewBudget(cmp.Or(int64(flags.RAMLimit), s.memory))
	catchSignals()
	return s.run(ctx, from)
}

// loadFirst waits for the configuration to be corrected if an exit would lose RAM disks' data.
func (s *service) loadFirst(ctx context.Context, options config.Options, holdsData bool) bool {
	var printed config.Problems
	for isFirst := true; isFirst || ctx.Err() == nil; time.Sleep(time.Second) {
		isFirst = false
		slow := time.AfterFunc(slowOpen, func() {
			s.program.say(string(config.Warning), "still waiting for the filesystem of the configuration, or of a DISK")
		})
		cfg, problems := s.readConfig(options.Text, false)
		slow.Stop()
		s.program.print(problems.Beyond(printed))
		if s.config = cfg; cfg != nil || !holdsData {
			return cfg != nil
		}
		if printed == nil {
			s.program.say(string(config.Warning), "waiting for that to be corrected, since an exit would lose the RAM disks' data")
		}
		printed = problems
	}
	return false
}

func isReachable(cfg *config.Config) bool {
	for _, tpg := range cfg.TPGs() {
		if len(tpg.Portals) > 0 || cfg.GUID != 0 { // SRP has no portals.
			return true
		}
	}
	return false
}

func (s *service) run(ctx context.Context, from *handover) int {
	s.stopping, s.started, s.log = ctx.Done(), make(chan struct{}), logging.New(s.program.Stderr, &s.level)
	s.program.Stderr = s.log
	s.host = session.NewHost(s.log.Logger, s.limits.limits(s.memory))
	s.ceph = s.program.newCephClient(s.options, s.log.Logger)
	s.host.Timeouts, s.host.OthersPortals = s.limits.timeouts(), s.othersPortals
	s.host.Tracer = trace.Start(s.program.Name, filepath.Join(s.dir, tracesDir), s.log.Logger)
	if s.host.Listeners.Inherit(from.Listeners); from.Version != 0 {
		s.host.Continue(from.History)
	}
	s.turn = make(chan struct{}, 1)
	s.turn <- struct{}{}
	s.state, s.ports, s.inherited = statetree.Starting, from.Ports, from.Disks

	// The tree comes first: a second daemon must fail before it touches a store.
	var err error
	s.tree, err = statetree.Open(statetree.Options{
		Dir: s.dir, Daemon: s.program.Name, Log: s.log.Logger, Level: &s.level, Snapshot: s.snapshot, Changed: s.host.Changes(),
		Reload: s.reload, Restart: s.restart, Trace: s.host.Tracer.Switch, Disconnect: s.disconnect, ClearReservations: s.clearReservations,
		Unblock: s.unblockStore, Configure: s.configure, ErrNotBegun: errStopping, Inherited: from.Tree,
	})
	if err != nil {
		defer s.log.Close(logLimit)
		s.host.Tracer.Close()
		return s.program.Fail(cli.ExitFailure, fmt.Errorf("%w; --state-dir chooses another", err))
	}

	s.loadLUNHistory(from.History.LUNRecords)
	ok := s.openDisks(ctx)
	if ok && ctx.Err() == nil {
		if ok = s.listen(ctx); ok {
			problems := s.begin(s.disks)
			s.program.print(problems)
			s.announce()
			s.finishRestart(from, problems)
			close(s.started)
			s.endTurn()
			s.await(ctx)
		}
	}
	began := time.Now()
	stopped := s.stop()
	s.closeTree(treeLimit - time.Since(began))
	s.log.Close(logLimit - time.Since(began))
	if !stopped || !ok {
		return cli.ExitFailure
	}
	return 0
}

// openDisks reports whether the daemon may go on. It gives up when ctx is done.
func (s *service) openDisks(ctx context.Context) bool {
	known := s.ports
	if known == nil {
		last, err := readRecord(s.recordPath(s.config))
		if known = last.Ports; err != nil {
			s.log.Warn("relative port IDs are counted anew", "cause", err)
		}
	}
	ports := s.config.NumberPorts(known)
	s.inheritSerials(s.config)
	s.dropInherited(s.config, nil)
	disks := s.openAll(s.config.Stores, storePatience)
	interrupted := s.config.File == "" && !s.awaitDiskArguments(ctx, disks)
	s.mu.Lock()
	s.ports, s.disks = ports, disks
	s.mu.Unlock()
	s.offer(disks)
	s.chargeRetainedRAM(nil)
	var problems config.Problems
	for _, d := range disks {
		problems = append(problems, d.problems(s.config)...)
	}
	if interrupted || !problems.Fatal() || s.host.Inherited {
		return true
	}
	s.program.print(problems)
	return false
}

// listen goes on trying after a restart, since giving up would lose the RAM disks.
func (s *service) listen(ctx context.Context) bool {
	server, err := s.start(s.config, s.host)
	for s.host.Listeners.CloseInherited(); err != nil && s.host.Inherited && ctx.Err() == nil; {
		s.log.Error("cannot listen after the restart; trying again", "cause", err)
		time.Sleep(time.Second)
		server, err = s.start(s.config, s.host)
	}
	if err != nil {
		s.program.Fail(cli.ExitFailure, err)
		for _, d := range s.disks {
			if err := d.uncreate(); err != nil {
				s.program.Fail(cli.ExitFailure, err)
			}
		}
		return false
	}
	portals := portalsOf(server)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.server, s.portals = server, portals
	return true
}

// begin follows a start or a reload that has added disks, and returns what is not served.
func (s *service) begin(added []*disk) (problems config.Problems) {
	for _, d := range added {
		s.keepInherited(d)
		if problems = append(problems, d.problems(s.config)...); d.opening != nil {
			s.host.Note(d.spec.Name, "store", unanswered(d.spec).Error())
			go s.awaitOpening(d.opening)
		}
	}
	for _, cause := range s.server.Unbound() {
		problems.Warnf("", "%v; the others are served, and a reload tries it again", cause)
		s.host.Note("-", "portal", cause.Error())
	}
	for _, problem := range s.config.Problems {
		if problem.Severity == config.Error {
			s.host.Note("-", "configuration", problem.WithEffect())
		}
	}
	problems = append(problems, s.config.CheckPortIDs()...)
	s.publishPortals()
	s.startAccessComparison()
	s.keepRecord()
	return problems
}

func (s *service) announce() {
	s.setState(statetree.Running)
	s.notify(systemd.SdNotifyReady)
	s.log.Info("running", "version", cli.Version(), "portals", s.portals, "state_dir", s.dir)
	if cli.IsTerminal(s.program.Stdout) && !s.host.Inherited {
		// A person is watching, and needs the target's name. The terminal may be paused.
		go s.program.Status(GlobalFlags{StateDir: Path(s.dir)}, OutputFlags{})
	}
}

// setState cannot undo a stop.
func (s *service) setState(state string) {
	s.mu.Lock()
	if s.state != statetree.Stopping {
		s.state = state
	}
	s.mu.Unlock()
	s.tree.Refresh()
}

func portalsOf(server Server) (portals []string) {
	for _, addr := range server.Addrs() {
		portals = append(portals, addr.String())
	}
	return portals
}

func (s *service) await(ctx context.Context) {
	go reclaim(ctx)
	go s.watchStores(ctx)
	for {
		select {
		case <-s.hangups:
			go func() {
				if _, err := s.reload(ctx, false); err != nil {
					s.log.Error("the reload failed", "cause", err)
				}
			}()
		case <-ctx.Done():
			s.log.Info("stopping", "cause", context.Cause(ctx))
			return
		}
	}
}

func (s *service) disconnect(ctx context.Context, id uint64) error {
	ctx, cancel := context.WithTimeout(ctx, commandWait)
	defer cancel()
	return s.host.Disconnect(ctx, id)
}

func (s *service) clearReservations(ctx context.Context, name string) error {
	d, _, err := s.findServedDisk(ctx, name)
	if err != nil {
		return err
	}
	outcome := make(chan error, 1)
	go func() { outcome <- d.unit.ClearReservations() }()
	select {
	case err := <-outcome:
		if err == nil {
			s.log.Warn("the operator has cleared a store's reservations", "store", name)
		}
		return err
	case <-time.After(commandWait):
		return errors.New("the data directory or the Ceph cluster does not answer; the reservations are cleared when it does")
	case <-ctx.Done():
		return errStopping
	}
}

func (s *service) snapshot() statetree.Snapshot {
	snapshot := s.host.Snapshot()
	snapshot.Gateways = s.gateways()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, target := range s.config.Targets {
		snapshot.Targets = append(snapshot.Targets, target.Name)
	}
	snapshot.State, snapshot.Portals = s.state, s.portals
	if s.server != nil {
		snapshot.Ports = s.server.Ports()
	}
	snapshot.Stores = make([]statetree.Store, len(s.disks))
	snapshot.StoreLoads = s.storeLoadsLocked()
	for i, d := range s.disks {
		snapshot.Stores[i] = d.snapshot()
	}
	return snapshot
}
