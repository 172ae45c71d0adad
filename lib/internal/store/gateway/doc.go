// Package gateway lets several processes serve the images of one Ceph pool, all at
// once. It keeps a write that a host has abandoned on one connection from overwriting
// newer data, and it keeps a little state for each image. It knows nothing of SCSI or
// of librados, and starts no goroutine: a test can run it under any schedule.
//
// # The record
//
// One object in the pool lists the members and, for each image, its users, its owners and
// its state. Every change is a compare-and-set that raises one sequence number. A [Member]
// is one Ceph client. The members are those in the record, never those who watch the object.
//
// # Rounds
//
// A member notifies the object twice a second, and whenever it waits for the others.
// Every member answers once it has read the record up to the sender's sequence number.
//
// # No late write
//
// A member writes for a host only under a claim on that host's key. The record orders the
// claims, and a claim supersedes every older one that conflicts with it.
//
//  1. [Image.Acquire] grants a claim once every other user has applied it and holds no older
//     conflicting claim. A member holds a superseded claim until the writes under it have finished.
//  2. [Image.Admit] admits a write only if its host confirmed the connection after the grant.
//  3. It also requires a confirmation after each overlapping write from another connection.
//
// Suppose that a host abandons a connection with a write on it, and retries elsewhere. By rule 2 the
// old write is admitted, if ever, under a claim that was granted before the retry was sent. At another
// member, by rule 1, the retry then waits until that claim has ended with all its writes. At the same
// member, by rule 3, the old write is admitted before the retry or never. No rule reads a clock.
//
// # Expelling
//
// A peer that is silent for five seconds of rounds is blocklisted, and then removed from the record,
// which ends its claims. Any member may do both, or repeat them. A member fetches the latest OSD map
// before it applies a change of members, so that its requests make each OSD learn of the blocklist first.
//
// # Changing an image's state
//
// [Image.Change] returns once every user has applied the change, and has finished the
// writes that it admitted before, or has been expelled. It also waits so for the change
// before, whose maker may have died. That is why one event is all that the record keeps.
package gateway

import (
	"errors"
	"time"
)

const (
	// RoundInterval is how often a member asks the others, and AnswerTime how long they have.
	// An OSD does not obey a shorter time-out.
	RoundInterval, AnswerTime = 500 * time.Millisecond, time.Second

	expelAfter = 5 * time.Second
	// A member is cut off once no round of its own has ended for so long.
	cutOffAfter = 4 * time.Second
)

var (
	// ErrCutOff means that a host should try another gateway.
	ErrCutOff = errors.New("the Ceph cluster does not answer this gateway")
	// ErrNotOwner refuses a write until [Image.Acquire] has returned.
	ErrNotOwner = errors.New("this gateway does not own the host's writes")
	// ErrUnconfirmed refuses a write until [Connection.Confirm] has been given a new stamp.
	ErrUnconfirmed = errors.New("the host has not confirmed that it still uses the connection")
	// ErrOlderRelease refuses to join until the members of record version 1 have stopped.
	ErrOlderRelease = errors.New("an older release cannot share a pool with this one")

	errExpelled = errors.New("another gateway has expelled this one")
	errResigned = errors.New("this gateway has left")
)

// A Cluster is one Ceph client's way to the record. Any call but Now may block for any time.
type Cluster interface {
	// Read returns the entries after a sequence number, in order. The last is the latest change.
	Read(after uint64) ([]Entry, error)
	// Append adds e and deletes the entries in deleted, unless the record has changed since e.Seq-1.
	Append(e Entry, deleted []uint64) (won bool, err error)
	// Notify has every watcher call [Member.Answer], and returns the answers that come in AnswerTime.
	Notify(seq uint64) ([][]byte, error)
	Blocklist(address string) error
	// AwaitMap fetches the latest OSD map.
	AwaitMap() error
	Now() time.Duration
	Sleep(time.Duration)
}
