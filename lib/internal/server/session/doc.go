// Package session is what iserd and srptd both do around a connection: they admit
// it, run its loop, watch it, let a new login replace it, and stop it.
//
// A [Host] has a daemon's sessions. A session is an I_T nexus and its connections:
// one in iSCSI, one for each channel in SRP. A [Conn] has one goroutine at a time. While it
// serves, it waits only for input. Its [Link] moves bytes, and its [Protocol] gives them meaning.
//
// # A connection's life
//
//	accepting -> logging in -> serving -> closing -> stopped -> freed
//	Host.Admit   Conn.Join     Conn.Start Conn.Finish
//
// An error, or [Conn.End], leads from any state to stopped. Each turn of the loop is:
//
//  1. [Link.Receive] waits for input. The protocol parses it, and gives each command
//     and its data to the connection's [scsi.Queue]. A write goes on in package scsi.
//     A store that finishes a command ends the wait with [Link.Wake]. While a fast disk
//     is about to answer, the loop does not wait, but polls.
//  2. [scsi.Queue.Start] hands the new transfers to the kernel. If a disk blocks that
//     call, a new goroutine takes over the loop within 20 ms.
//  3. [scsi.Queue.Poll] takes what the stores have finished, and has the protocol
//     add the replies to the link's batch. Commands for RAM were answered in step 1.
//  4. [Link.Flush] sends the batch.
//
// # The order of stopping
//
// A host that loses a connection sends its writes again on a new one. The old
// copies must not land after newer data, so a connection stops in this order:
//
//  1. The link closes. No more data can come, and an RDMA adapter can touch no buffer.
//  2. The queue stops. A write that has not reached the store never will. One
//     that has makes its LUN answer BUSY, to everyone, until the store returns it.
//  3. The connection leaves its session. Only now can a login that replaces it go on.
//  4. The queue waits for the store, however long, and frees the buffers.
//
// Before a restart, [Host.Drain] lets each queue answer the commands that it has begun,
// and begin no more. The connections then stop in the same order.
//
// # Locks
//
// The Host's session lock comes first. Then come those of package gate, which counts
// connections, of package lunhistory, or of package scsi. The lock of last_errors is last. Neither of the
// Host's is held while waiting for a peer or a store.
package session
