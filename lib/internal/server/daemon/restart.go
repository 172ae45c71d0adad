package daemon

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"golang.org/x/sys/unix"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/store"
	"rdmastor/internal/store/rbd"
	"rdmastor/internal/sys/threads"
)

const (
	trialLimit = 10 * time.Second
	// closingWait is how long a restart waits for the trace and the log.
	closingWait = 500 * time.Millisecond
	// earlyFlushTimeout bounds the flush that a restart makes while initiators are still served.
	earlyFlushTimeout = 20 * time.Second
	// suspendTimeout is how long a restart waits for earlier commands to be answered.
	suspendTimeout = 15 * time.Second
)

// errStopSignal ends a restart that has begun. Unlike errStopping, it does not defer the command.
var errStopSignal = errors.New("the daemon has received SIGTERM or SIGINT")

// installedPath returns the path by which the process was started. It keeps a link,
// which an upgrade may point elsewhere.
func installedPath() string {
	running, _ := os.Stat("/proc/self/exe")
	path, _ := exec.LookPath(os.Args[0])
	if found, err := os.Stat(path); err == nil && os.SameFile(running, found) {
		if path, err := filepath.Abs(path); err == nil {
			return path
		}
	}
	path, _ = os.Executable() // Without it, a restart fails and says so.
	return path
}

// restart reloads, and then has the process run the installed program. It returns only if it fails.
func (s *service) restart(ctx context.Context, token string) (remarks []statetree.Remark, err error) {
	if err := s.takeTurn(ctx); err != nil {
		return nil, err
	}
	defer s.endTurn()
	r, err := s.planReload()
	if err != nil {
		return r.remarks(), err
	}
	r.restarting = true
	tried, err := s.try(ctx, r)
	if err != nil {
		return r.remarks(), fmt.Errorf("nothing was changed: %w", err)
	}
	baseline := s.getAccessBaseline()
	if err = s.apply(ctx, r); err == nil {
		err = s.settle(r)
		r.problems = append(r.problems, s.reportAccessDifferences(baseline, true)...)
	}
	if remarks = r.remarks(); err != nil {
		return remarks, fmt.Errorf("it has not restarted: %w", err)
	}
	if err = s.obstacle(nil); err == nil {
		err = s.handOver(ctx, &handover{Token: token, Remarks: remarks}, tried)
	}
	return remarks, fmt.Errorf("it has reloaded, but not restarted: %w", err)
}

// obstacle names a store that stands in the way, other than those that are leaving. Linux
// would wait for its hung calls with every host cut off, and a new program would forget its failure.
func (s *service) obstacle(leaving map[string]*disk) error {
	if paths := threads.Unanswered(); len(paths) > 0 {
		return fmt.Errorf("%q does not answer", paths[0])
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.retired) > 0 {
		return fmt.Errorf("the removed store %q is still busy", s.retired[0].spec.Name)
	}
	for _, d := range s.disks {
		if d.opening != nil {
			return fmt.Errorf("the store %q is still being opened", d.spec.Name)
		} else if d.opened == nil || leaving[d.spec.Identity.WWID()] != nil {
			continue
		}
		if state, cause := d.state(); state != statetree.StoreReady {
			return fmt.Errorf("the store %q is %s: %s", d.spec.Name, state, cause)
		}
		if _, ok := d.store.(store.Heritable); !ok && d.spec.Kind != store.RBD {
			return fmt.Errorf("the store %q cannot be handed over", d.spec.Name)
		}
	}
	return nil
}

// try asks the installed program whether it can take over, and returns which file that was.
func (s *service) try(ctx context.Context, r *reload) (os.FileInfo, error) {
	if err := s.obstacle(r.removed); err != nil {
		return nil, err
	}
	trial := handover{Version: handoverVersion, Config: r.config.Text, Disks: map[string]*inheritedDisk{}}
	for _, spec := range r.config.Stores {
		trial.Disks[diskKey(spec)] = &inheritedDisk{}
	}
	text, err := json.Marshal(trial)
	if err != nil {
		return nil, err
	}
	tried, err := os.Stat(s.installed)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, trialLimit)
	defer cancel()
	cmd := exec.CommandContext(ctx, s.installed)
	var stderr bytes.Buffer
	cmd.Args, cmd.Stdin, cmd.Stderr, cmd.WaitDelay = os.Args, bytes.NewReader(text), &stderr, time.Second
	cmd.Env = append(os.Environ(), handoverVariable+"="+trialValue, "NOTIFY_SOCKET=")
	out, err := cmd.Output()
	if err == nil && string(out) == s.program.trialAnswer() {
		return tried, nil
	}
	lines := strings.Split(strings.TrimSpace(stderr.String()), "\n")
	return nil, fmt.Errorf("%q cannot take over (%w), and may be older than the restart command or another program; it said %q",
		s.installed, cmp.Or(err, errors.New("no answer")), cli.Clip(lines[len(lines)-1], 512))
}

// handOver drains the sessions, flushes the stores and runs the program. If that fails, hosts can log in again.
//
// The Go runtime unblocks SIGTERM and SIGINT before main can catch them, so either may kill
// the new program as it starts. By then, everything that a stop makes durable must be durable.
func (s *service) handOver(ctx context.Context, h *handover, tried os.FileInfo) error {
	opened := slices.DeleteFunc(slices.Clone(s.disks), func(d *disk) bool { return d.opened == nil })
	if err := flushDisks(opened, earlyFlushTimeout); err != nil { // This keeps the second flush short.
		return err
	}
	resumeCommands, err := s.tree.Suspend(suspendTimeout)
	if err != nil {
		return err
	}
	defer resumeCommands()
	s.log.Info("restarting", "program", s.installed)
	s.notify(systemd.SdNotifyReloading)
	s.setState(statetree.Starting)
	var notes sync.WaitGroup
	// These are taken while the hosts are still there.
	states := map[*disk]*inheritedState{}
	for _, d := range opened {
		states[d] = &inheritedState{perishables: d.perishables(), Attentions: d.unit.Attentions()}
		if d.notePerishables() {
			notes.Go(d.keeper.saveNote)
		}
	}
	h.Listeners = s.host.Listeners.Pause()
	defer func() {
		for _, d := range opened {
			if d.unit.Owe(states[d].Attentions); states[d].Settings && !d.unit.HasVolatileSettings() {
				d.unit.AnnounceLoss()
			}
		}
		s.host.Resume()
		s.host.Listeners.Resume()
		s.setState(statetree.Running)
		s.notify(systemd.SdNotifyReady)
	}()
	if !s.host.Drain() {
		return errors.New("a store has not answered its commands; hosts were asked to reconnect")
	}
	if err := flushDisks(opened, flushLimit); err != nil {
		return fmt.Errorf("%w; hosts were asked to reconnect", err)
	}
	if err := threads.Run(s.options.DataDir, flushLimit, func(context.Context) error { notes.Wait(); return nil }); err != nil {
		return fmt.Errorf("%w; hosts were asked to reconnect", err)
	}
	defer s.ceph.Suspend(suspendLimit)()
	closing, cancel := context.WithTimeout(context.WithoutCancel(ctx), closingWait)
	defer cancel()
	_ = s.host.Tracer.Switch(closing, false) // A trace that is cut short can still be read.
	s.log.Flush(closingWait)

	var unlockTree func()
	h.Tree, unlockTree = s.tree.Bequeath()
	defer unlockTree()
	s.mu.Lock() // From here on, a signal cannot begin to close the stores.
	defer s.mu.Unlock()
	if s.state == statetree.Stopping {
		return errStopSignal
	}
	h.Version, h.Config, h.Ports, h.Disks = handoverVersion, s.config.Text, s.ports, maps.Clone(s.inherited)
	h.History, h.DebugLevel = s.host.History(), s.level.String()
	for _, d := range opened {
		state, _ := d.unit.Reservations()
		states[d].State, states[d].Generation, states[d].APTPL = *state, state.Generation, state.Persist
		h.Disks[diskKey(d.spec)] = &inheritedDisk{Serial: d.randomSerial(), State: states[d]}
		if heritable, ok := d.store.(store.Heritable); ok {
			h.Disks[diskKey(d.spec)].Held = heritable.Held()
		} else {
			h.Disks[diskKey(d.spec)].Image = d.store.(*rbd.Store).Identity()
		}
	}
	if now, err := os.Stat(s.installed); err != nil || !os.SameFile(now, tried) || !now.ModTime().Equal(tried.ModTime()) {
		return fmt.Errorf("%q has changed meanwhile", s.installed)
	}
	return s.execute(h)
}

func (s *service) execute(h *handover) error {
	fd, err := unix.MemfdCreate("rdmastor-handover", 0)
	if err != nil {
		return os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "hand-over")
	defer file.Close()
	if err := json.NewEncoder(io.NewOffsetWriter(file, 0)).Encode(h); err != nil {
		return err
	}
	for _, fd := range h.descriptors() {
		if _, err := unix.FcntlInt(uintptr(fd), unix.F_SETFD, 0); err != nil {
			return os.NewSyscallError("fcntl", err)
		}
		defer unix.CloseOnExec(fd)
	}
	// Until the program has its handlers, SIGHUP would end the process.
	signal.Ignore(syscall.SIGHUP)
	defer signal.Notify(s.hangups, syscall.SIGHUP)
	// From here on, these signals kill the process. Earlier ones have reached stopSignals once Stop returns.
	defer threads.RemoveSignalHandlers(time.Second, syscall.SIGTERM, syscall.SIGINT)()
	signal.Stop(s.stopSignals)
	defer signal.Notify(s.stopSignals, syscall.SIGTERM, syscall.SIGINT)
	if len(s.stopSignals) > 0 || threads.Returned(s.stopping) {
		return errStopSignal
	}
	return fmt.Errorf("running %q: %w", s.installed, syscall.Exec(s.installed, os.Args, append(os.Environ(), fmt.Sprint(handoverVariable, "=", fd))))
}

// finishRestart answers the commands that the earlier program could not.
func (s *service) finishRestart(h *handover, problems config.Problems) {
	for _, token := range h.Tree.Unanswered {
		if token != h.Token {
			s.tree.Answer(token, nil, errors.New("a restart came in between; give the command again"))
		}
	}
	for _, remark := range remarksOn(problems) {
		if !slices.Contains(h.Remarks, remark) {
			h.Remarks = append(h.Remarks, remark)
		}
	}
	// SIGHUP is ignored during the exec, and a reload that it had queued is not handed over.
	if place, err := s.locateConfig(); err == nil && h.Version != 0 && !isConfigStored(place, s.config.Text) {
		select {
		case s.hangups <- syscall.SIGHUP:
		default:
		}
	}
	s.tree.Answer(h.Token, h.Remarks, nil)
}
