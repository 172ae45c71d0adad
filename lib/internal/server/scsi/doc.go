// Package scsi is the disk that iserd and srptd serve (SAM-5, SPC-4, SBC-3). It
// knows no transport and does no network I/O. A command that fails has a status
// and sense data; a Go error means that the connection cannot go on.
//
// A [Unit] is a disk, and owns its store. A [Nexus] is what one initiator sees
// through one target port; it has a path to each of its units. A [Queue] owns the
// tasks and buffers of one connection, and runs on that connection's goroutine.
//
// # A task's states
//
//	free -> waiting -> admitted -> fetching -> storing -> replying -> free
//
// A task skips the states that it does not need. An aborted one is not answered.
//
//   - [Queue.Submit] looks the command up, checks it, and notes what it needs.
//   - It is waiting for a limit, a buffer, older ORDERED tasks or a congested
//     transport. Data that comes meanwhile is kept aside. One that waits for a
//     limit is throttled: it is in its path's line, and lends out its place in the window.
//   - It is admitted once it has its buffer, which unsolicited data fills.
//   - It is fetching while the [Transport] gets the rest of its data-out.
//   - It is storing while the store has its buffer. A plain READ or WRITE for direct
//     I/O joins the queue's batch, which [Queue.Start] hands to the kernel. Any other
//     command gets a worker goroutine, and a thread from package threads. Whoever sees
//     the end calls Transport.Wake, and [Queue.Poll] takes the task back.
//   - It is replying until the transport has sent it and calls [Queue.Release].
//
// Each unit has a guard, where a write waits in line behind older ones that overlap
// it. A store in memory needs no worker and no line. The write locks its part of the
// guard and is done at once, from the transport's own buffer if it came whole.
//
// # No late write
//
// Three rules keep an old write from landing on newer data.
//
//   - Writes that overlap reach the store in the order in which their data
//     arrived, whoever sent them.
//   - An abort, a reset or a preemption is answered only when the writes that it
//     covers have left the store.
//   - While an aborted write is still in the store, its unit answers BUSY.
//
// # Stale initiators
//
// Until a path's first medium access, each command is shown to package lunhistory, which knows
// whether the initiator still has another disk under that LUN. If so, medium access fails
// until the commands show that the initiator has discovered the device again.
//
// # Several gateways
//
// A unit on a [store.Shared] keeps its reservations, and its write protection, in that store.
// Commands are checked against a copy. One that changes them runs on a worker, and is answered
// when every gateway has the change. A write must also pass the gate of package gateway.
// It stays admitted there until its host has answered a recent ping.
//
// # Locks
//
// The order is: a unit's reservations or its shared store's, a nexus, a unit's paths, the guard's parts
// (shards) in ascending order, a queue. Only the first is held across a wait, which is
// for the file of reservations. A plain read or write takes only the last two.
// No other lock is taken under a limiter's or a meter's.
package scsi
