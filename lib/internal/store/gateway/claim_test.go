package gateway

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"
)

func acquireAndAdmit(image *Image, write *Ticket, key string) error {
	connection := &Connection{}
	if err := image.Acquire(connection, key, noLock{}); err != nil {
		return err
	}
	connection.Confirm(NewStamp())
	return image.Admit(write, connection, key, 0, 512)
}

func TestOwnersAreBounded(t *testing.T) {
	e := imageEntry{Users: []uint64{1}}
	for seq := range uint64(maxOwners + 2) {
		e.setOwner(fmt.Sprint(seq), owner{1, seq + 1})
	}
	if _, hasOldest := e.Owners["1"]; len(e.Owners) != maxOwners || hasOldest {
		t.Errorf("got %d owners, expected the newest %d", len(e.Owners), maxOwners)
	}
}

// The first gateway reaches the record, but its write never reaches the data.
func TestStuckWriteDelaysOnlyItsHostAndEndsInBlocklisting(t *testing.T) {
	runScenario(t, func(w *world) {
		first, firstImage := w.startMember(t, Info{Number: 1, Process: "one"}, "image")
		_, secondImage := w.startMember(t, Info{Number: 2, Process: "two"}, "image")
		w.spawn(&process{}, func() { w.await(func() bool { return first.Lost(true) != nil }) })
		startTime := w.now
		err := errors.Join(acquireAndAdmit(firstImage, &Ticket{}, "stuck"), acquireAndAdmit(secondImage, &Ticket{}, "other"))
		if err != nil || w.now-startTime > RoundInterval {
			t.Errorf("another host's write got %v after %v", err, w.now-startTime)
		}
		if err := acquireAndAdmit(secondImage, &Ticket{}, "stuck"); err != nil || w.now-startTime < drainTimeout || !slices.Contains(w.blocklist, first.address) {
			t.Errorf("the retry got %v after %v, with the blocklist %q", err, w.now-startTime, w.blocklist)
		}
	})
}

func TestFenceBehindStuckWriteEndsInBlocklisting(t *testing.T) {
	runScenario(t, func(w *world) {
		first, firstImage := w.startMember(t, Info{Number: 1, Process: "one"}, "image")
		_, secondImage := w.startMember(t, Info{Number: 2, Process: "two"}, "image")
		w.spawn(&process{}, func() { w.await(func() bool { return first.Lost(true) != nil }) })
		err := errors.Join(acquireAndAdmit(firstImage, &Ticket{}, "stuck"),
			secondImage.Change(func(Update) (state, event []byte) { return []byte("1"), nil }))
		if err != nil || !slices.Contains(w.blocklist, first.address) {
			t.Errorf("the change got %v, with the blocklist %q", err, w.blocklist)
		}
	})
}

func TestOnlyGatewayWaitsForStuckWrite(t *testing.T) {
	runScenario(t, func(w *world) {
		m, image := w.startMember(t, Info{Number: 1, Process: "one"}, "image")
		err := acquireAndAdmit(image, &Ticket{}, "stuck")
		w.spawn(&process{}, func() { _ = image.Change(func(Update) (state, event []byte) { return []byte("1"), nil }) })
		w.Sleep(2 * drainTimeout)
		if err = errors.Join(err, m.Lost(true)); err != nil {
			t.Errorf("got %v, expected the gateway to wait", err)
		}
	})
}

// startWriter writes one block until the world ends, and counts the writes.
func (w *world) startWriter(image *Image, pingTime time.Duration, block int64) (writeCount *int) {
	writeCount = new(int)
	w.spawn(&process{}, func() {
		for connection, write := new(Connection), new(Ticket); ; {
			switch err := image.Admit(write, connection, AllHosts, block, block+1); {
			case errors.Is(err, ErrNotOwner):
				_ = image.Acquire(connection, AllHosts, noLock{}) // A failure shows in the count.
			case errors.Is(err, ErrUnconfirmed):
				sent := NewStamp()
				w.Sleep(pingTime)
				connection.Confirm(sent)
			default:
				*writeCount++
				w.Sleep(time.Millisecond)
				write.Finish()
			}
		}
	})
	return writeCount
}

func TestSlowConnectionIsNotStarved(t *testing.T) {
	for _, contention := range []string{"one block", "two gateways"} {
		t.Run(contention, func(t *testing.T) {
			runScenario(t, func(w *world) {
				_, firstImage := w.startMember(t, Info{Number: 1, Process: "one"}, "image")
				_, secondImage := w.startMember(t, Info{Number: 2, Process: "two"}, "image")
				slowBlock := int64(0)
				if contention == "two gateways" {
					w.startWriter(secondImage, time.Millisecond, 1)
					slowBlock = 2
				}
				fast, slow := w.startWriter(firstImage, time.Millisecond/10, 0), w.startWriter(firstImage, 20*time.Millisecond, slowBlock)
				if w.Sleep(5 * time.Second); min(*fast, *slow) < 50 {
					t.Errorf("the connections wrote %d and %d times, expected at least 50 each", *fast, *slow)
				}
			})
		})
	}
}

func TestConcurrentAcquisitionsShareRounds(t *testing.T) {
	const hostCount = 50
	runScenario(t, func(w *world) {
		_, image := w.startMember(t, Info{Number: 1, Process: "one"}, "image")
		w.startMember(t, Info{Number: 2, Process: "two"}, "image")
		w.clients[1].process.killed = true
		admittedCount := 0
		for host := range hostCount {
			w.spawn(&process{}, func() {
				if acquireAndAdmit(image, &Ticket{}, fmt.Sprint(host)) == nil {
					admittedCount++
				}
			})
		}
		if w.Sleep(3 * expelAfter); admittedCount != hostCount || w.clients[0].notifyCount > hostCount {
			t.Errorf("%d writes were admitted after %d rounds, expected %d writes and fewer rounds", admittedCount, w.clients[0].notifyCount, hostCount)
		}
	})
}
