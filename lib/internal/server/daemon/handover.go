package daemon

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"rdmastor/internal/cli"
	"rdmastor/internal/server/config"
	"rdmastor/internal/server/reservation"
	"rdmastor/internal/server/scsi"
	"rdmastor/internal/server/session"
	"rdmastor/internal/server/statetree"
	"rdmastor/internal/store"
	"rdmastor/internal/store/rbd"
)

// A hand-over crosses releases. Keys may be added; any other change needs a new version,
// and the new release must go on reading the old ones.
const (
	handoverVersion = 1
	// handoverVariable holds the descriptor of the JSON, or trialValue if that is on standard
	// input and only asks whether the program could take over.
	handoverVariable, trialValue = "RDMASTOR_HANDOVER", "trial"
)

// A handover is what a restart passes to the process's next program. Numbers that
// name descriptors mean nothing in a trial.
type handover struct {
	Version int `json:"version"`
	// Config is the text that is served, which the file may no longer have.
	Config     []byte                    `json:"config"`
	Disks      map[string]*inheritedDisk `json:"disks"` // by diskKey
	Ports      config.PortIDs            `json:"ports"`
	Listeners  []int                     `json:"listeners"`
	Tree       statetree.Inheritance     `json:"tree"`
	History    session.History           `json:"history"`
	DebugLevel string                    `json:"debug_level"`
	// The restart command's token, and what its reload has to say.
	Token   string             `json:"token"`
	Remarks []statetree.Remark `json:"remarks"`
}

type inheritedDisk struct {
	store.Held
	// Serial is set if it was drawn at random.
	Serial string `json:"serial,omitempty"`
	// Image is set for a Ceph image, whose name may lead to another by now.
	Image rbd.Identity `json:"image,omitzero"`
	// State is nil for a RAM disk that has not been served, or that systemd has kept.
	State *inheritedState `json:"state,omitempty"`
}

type inheritedState struct {
	reservation.State
	Generation uint32 `json:"generation"`
	APTPL      bool   `json:"aptpl"`
	perishables
	Attentions []scsi.Attention `json:"attentions,omitempty"`
}

func (s *inheritedState) state() *reservation.State {
	return &reservation.State{Registrations: s.Registrations, Type: s.Type, Generation: s.Generation, Persist: s.APTPL}
}

// diskKey is the same for a disk in every program that serves it.
func diskKey(spec *config.Store) string {
	if spec.FreshIdentity {
		sum := sha256.Sum256([]byte(spec.Object))
		return fmt.Sprintf("%s-%x", spec.Kind, sum[:16])
	}
	return string(spec.Kind) + "-" + spec.Identity.WWID()
}

func (h *handover) descriptors() []int {
	fds := append([]int{h.Tree.Lock, h.Tree.PID, h.Tree.Control}, h.Listeners...)
	for _, d := range h.Disks {
		fds = append(fds, d.Claim, d.Data)
	}
	return slices.DeleteFunc(fds, func(fd int) bool { return fd == 0 })
}

// receiveHandover returns an empty one at an ordinary start.
func receiveHandover() (h *handover, trial bool, err error) {
	value, source := os.Getenv(handoverVariable), os.Stdin
	if h, trial = (&handover{Disks: map[string]*inheritedDisk{}}), value == trialValue; value == "" {
		return h, false, nil
	}
	if err := os.Unsetenv(handoverVariable); err != nil {
		return nil, false, err
	}
	if !trial {
		fd, err := strconv.Atoi(value)
		if err != nil {
			return nil, false, fmt.Errorf("%s is for a restart, and %q is not a descriptor", handoverVariable, value)
		}
		source = os.NewFile(uintptr(fd), "hand-over")
		defer source.Close()
	}
	if err := json.NewDecoder(source).Decode(h); h.Version != handoverVersion && (err == nil || h.Version != 0) {
		return nil, false, fmt.Errorf("the hand-over's version is %d, and this release reads %d", h.Version, handoverVersion)
	} else if err != nil {
		return nil, false, fmt.Errorf("reading the hand-over: %w", err)
	}
	if !trial {
		for _, fd := range h.descriptors() {
			unix.CloseOnExec(fd)
		}
	}
	return h, trial, nil
}

// trialAnswer is all that a program which can take over prints.
func (p Program) trialAnswer() string {
	return fmt.Sprintf("%s takes hand-over %d\n", p.Name, handoverVersion)
}

// answerTrial says yes only if this program would serve every disk of the hand-over.
func (p Program) answerTrial(h *handover, cfg *config.Config) int {
	for _, spec := range cfg.Stores {
		delete(h.Disks, diskKey(spec))
	}
	for key := range h.Disks {
		return p.Fail(cli.ExitFailure, fmt.Errorf("this release would not serve the disk %s", key))
	}
	if _, err := io.WriteString(p.Stdout, p.trialAnswer()); err != nil {
		return p.Fail(cli.ExitFailure, err)
	}
	return 0
}

// inheritSerials gives RAM disks that were inherited the identities that hosts know.
func (s *service) inheritSerials(cfg *config.Config) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, spec := range cfg.Stores {
		if d := s.inherited[diskKey(spec)]; d != nil && spec.FreshIdentity {
			spec.Identity.Serial = d.Serial
		}
	}
}

// dropInherited frees what no store of cfg will take, now or when it has a LUN again. While the file has a mistake,
// RAM disks other than deletedKeys stay, so that correcting it brings their data back.
func (s *service) dropInherited(cfg *config.Config, deletedKeys []string) {
	wanted := map[string]bool{}
	for _, spec := range cfg.Stores {
		wanted[diskKey(spec)] = true
	}
	for _, spec := range cfg.Unmapped {
		if spec.Kind == store.RAM {
			wanted[diskKey(spec)] = true
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for key, d := range s.inherited {
		if wanted[key] || isRAMKey(key) && cfg.Problems.MayOmit() && !slices.Contains(deletedKeys, key) {
			continue
		}
		if delete(s.inherited, key); isRAMKey(key) {
			s.log.Warn("dropped the data of a RAM disk that is no longer configured", "disk", key, "bytes", d.RAMBytes())
			s.unstoreRAM(key, d.Serial)
		}
		d.Close()
	}
}

// keepInherited follows the moment from which a disk is served.
func (s *service) keepInherited(d *disk) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if from := s.inherited[diskKey(d.spec)]; from != nil && d.opened != nil {
		delete(s.inherited, diskKey(d.spec))
		from.Close()
	}
}

func isRAMKey(key string) bool { return strings.HasPrefix(key, string(store.RAM)+"-") }
