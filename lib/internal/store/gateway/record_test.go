package gateway

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
)

// attachTo has a new gateway join a record, and returns what it is told of the image.
func attachTo(t *testing.T, imageID, deadAddress string, values ...string) (state string, err error) {
	t.Helper()
	w := &world{Rand: rand.New(rand.NewPCG(1, 0)), now: time.Hour, seq: uint64(len(values))}
	defer w.close()
	for i, value := range values {
		w.record = append(w.record, Entry{uint64(i + 1), []byte(value)})
	}
	p := &process{}
	w.spawn(p, func() {
		m := w.newClient(p).member
		if err = m.Join(Info{Number: 1, Process: "new"}, ""); err == nil {
			_, err = m.Attach(imageID, map[string]string{"block_size": "512"}, func(u Update) { state = string(u.State) })
		}
	})
	w.runUntil(w.now + time.Minute)
	if err == nil && (len(w.blocklist) != 1 || w.blocklist[0] != deadAddress) {
		t.Errorf("the blocklist is %q, want the dead gateway 1", w.blocklist)
	}
	return state, err
}

// These are version 1, and every later release must read them.
const (
	firstMembers = `{"version":1,"members":[{"id":1,"address":"192.0.2.1:0/7","number":1,"host":"a","daemon":"iserd",` +
		`"portals":[{"target":"iqn.2026-01.com.example:t","tag":257,"address":"192.0.2.1:3260"}]}]}`
	firstImage = `{"version":1,"image":"10a3","users":[1],"settings":{"block_size":"4096"},"changed":2,"state":{"type":5},"event":{"reset":true}}`
)

func TestAnImagesStateOutlivesItsGateways(t *testing.T) {
	if state, err := attachTo(t, "10a3", "192.0.2.1:0/7", firstMembers, firstImage); err != nil || state != `{"type":5}` {
		t.Errorf("the state is %q, with %v", state, err)
	}
}

// The fixture has the omap's keys and values after gateway 1 was killed, with one reservation on its image.
func TestRecordOfReleaseOpens(t *testing.T) {
	text, err := os.ReadFile("testdata/record-81c1b36.txt")
	if err != nil {
		t.Fatal(err)
	}
	var values []string
	for line := range strings.Lines(string(text)) {
		_, value, _ := strings.Cut(line, " ")
		values = append(values, value)
	}
	state, err := attachTo(t, "1008e2116998", "127.0.0.1:0/3569159048", values...)
	if err != nil || !strings.Contains(string(text), `"state":`+state+`,"event"`) {
		t.Errorf("the state is %q, with %v", state, err)
	}
}

func TestARecordThatCannotBeReadIsRefused(t *testing.T) {
	for value, want := range map[string]string{`{"version":3,"members":{}}`: "its version is 3", `{"version":1,"ima`: "entry 2 of the gateways' record"} {
		if _, err := attachTo(t, "10a3", "192.0.2.1:0/7", firstMembers, value); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q for %s, have %v", want, value, err)
		}
	}
}

// The others would stop waiting for its write, which no blocklist entry would keep from landing.
func TestAMemberDoesNotLeaveWhileItWrites(t *testing.T) {
	w := &world{Rand: rand.New(rand.NewPCG(1, 0)), now: time.Hour}
	defer w.close()
	p, done := &process{}, false
	w.spawn(p, func() {
		m, write := w.newClient(p).member, &Ticket{}
		var image *Image
		err := m.Join(Info{Number: 1}, "")
		if err == nil {
			image, err = m.Attach("10a3", nil, func(Update) {})
		}
		if err == nil {
			err = acquireAndAdmit(image, write, "host")
		}
		if err != nil {
			t.Error(err)
		} else if m.Leave() == nil || len(m.Gateways()) != 1 {
			t.Error("it has left")
		}
		write.Finish()
		done = m.Leave() == nil && len(m.Gateways()) == 0
	})
	if w.runUntil(w.now + time.Minute); !done {
		t.Error("it has not left after its write")
	}
}

func TestAMemberThatLeavesHoldsNobodyUp(t *testing.T) {
	for seed := range uint64(50) {
		w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), now: time.Hour}
		defer w.close()
		var members [2]*Member
		var images [2]*Image
		for i := range members {
			p := &process{}
			w.spawn(p, func() {
				members[i] = w.newClient(p).member
				err := members[i].Join(Info{Number: i + 1, Process: fmt.Sprint(i)}, "")
				if err == nil {
					w.spawn(p, members[i].Ask)
					w.spawn(p, members[i].Tend)
					images[i], err = members[i].Attach("10a3", nil, func(Update) {})
				}
				if err != nil {
					t.Error(err)
				}
			})
			w.runUntil(w.now + 2*time.Second + w.upTo(time.Second))
		}
		w.spawn(&process{}, func() { _ = members[1].Leave() })
		err := errors.New("the write has not been admitted")
		w.spawn(&process{}, func() { err = acquireAndAdmit(images[0], &Ticket{}, "host") })
		if w.runUntil(w.now + 2*AnswerTime); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		w.runUntil(w.now + 2*expelAfter)
		if left := members[0].Gateways(); len(left) != 1 || len(w.blocklist) > 0 {
			t.Fatalf("seed %d: the gateways are %v, and the blocklist has %q", seed, left, w.blocklist)
		}
	}
}

// runScenario runs scenario in a simulated process, for at most an hour.
func runScenario(t *testing.T, scenario func(w *world)) {
	t.Helper()
	w, isFinished := &world{Rand: rand.New(rand.NewPCG(1, 0)), now: time.Hour}, false
	defer w.close()
	w.spawn(&process{}, func() {
		scenario(w)
		isFinished = true
	})
	for end := w.now + time.Hour; !isFinished && w.now < end; {
		w.runUntil(w.now + time.Second)
	}
	if !isFinished {
		t.Error("the scenario has not finished")
	}
}

// startMember joins, makes rounds, and attaches one image.
func (w *world) startMember(t *testing.T, info Info, imageID string) (*Member, *Image) {
	t.Helper()
	p := &process{}
	m := w.newClient(p).member
	if err := m.Join(info, ""); err != nil {
		t.Fatal(err)
	}
	w.spawn(p, m.Ask)
	w.spawn(p, m.Tend)
	image, err := m.Attach(imageID, nil, func(Update) {})
	if err != nil {
		t.Fatal(err)
	}
	return m, image
}

func TestJoinIsRefusedWhileVersion1MemberRuns(t *testing.T) {
	runScenario(t, func(w *world) {
		older := w.newClient(&process{})
		older.editAnswer = func(a *answer) { a.Address = "192.0.2.1:0/7" }
		withDeadMember := strings.Replace(firstMembers, `[{"id":1`, `[{"id":0,"address":"dead","number":3},{"id":1`, 1)
		w.record, w.seq = []Entry{{1, []byte(withDeadMember)}}, 1
		m := w.newClient(&process{}).member
		if err := m.Join(Info{Number: 2, Process: "new"}, ""); !errors.Is(err, ErrOlderRelease) {
			t.Errorf("got %v, expected ErrOlderRelease", err)
		}
		if value := string(w.record[0].Value); len(w.record) != 1 || !strings.HasPrefix(value, `{"version":1,`) {
			t.Errorf("the record has %s, expected version 1", value)
		}
		older.process.killed = true
		if err := m.Join(Info{Number: 2, Process: "new"}, ""); err != nil || !strings.HasPrefix(string(w.record[0].Value), `{"version":2,`) {
			t.Errorf("got %v and %s, expected version 2", err, w.record[0].Value)
		}
	})
}

func TestTwoCephUsersOfOneProcessAreOneGateway(t *testing.T) {
	runScenario(t, func(w *world) {
		info := Info{Number: 1, Process: "one"}
		w.startMember(t, info, "first")
		m, _ := w.startMember(t, info, "second")
		if listed := m.Gateways(); len(listed) != 1 || listed[0].Health != Self {
			t.Errorf("the gateways are %v, expected only this one", listed)
		}
		if _, err := m.Attach("first", nil, func(Update) {}); err == nil {
			t.Error("the process has attached one image twice")
		}
	})
}

func TestPruneDeletesOnlyUnusedMissingImages(t *testing.T) {
	runScenario(t, func(w *world) {
		m, _ := w.startMember(t, Info{Number: 1, Process: "one"}, "used")
		for _, id := range []string{"deleted", "existing"} {
			image, err := m.Attach(id, nil, func(Update) {})
			if err != nil || image.Detach() != nil {
				t.Fatalf("attaching and detaching %s: %v", id, err)
			}
		}
		err := m.Prune(func(id string) (bool, error) { return id == "existing", nil })
		isDeleted := func(e Entry) bool { return strings.Contains(string(e.Value), `"deleted"`) }
		if err != nil || len(w.record) != 3 || slices.ContainsFunc(w.record, isDeleted) || len(m.entries) != 2 {
			t.Errorf("got %v and %d entries, expected the members and two images", err, len(w.record))
		}
	})
}
