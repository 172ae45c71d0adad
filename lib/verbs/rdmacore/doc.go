// Package rdmacore implements package verbs on InfiniBand, RoCE and iWARP
// adapters, through libibverbs and librdmacm. It needs cgo and the build tag
// "rdmacore"; without the tag the package is empty. It has been run on Linux's
// software devices, rxe and siw, and on no hardware.
//
// A connection has its own protection domain, completion queue and queue pair,
// four descriptors and one sleeping goroutine. Registered memory is locked, and
// counts against RLIMIT_MEMLOCK. There is no verbs.Work.Inline and no
// verbs.RemoteInvalidate, but short messages go to the device inline all the same.
//
// # Listening
//
// Listen needs at least one RDMA device. A wildcard listener then also serves
// devices that appear later, and outlives those that vanish; one on a single
// address ends with its device, or when the address leaves that port. Loopback addresses are refused, because Linux
// would accept connections from every adapter on them. On siw, the IPv6 wildcard
// does not admit IPv4 peers, as it does on RoCE.
//
// # iWARP adapters
//
// An iWARP Read Response is placed like an RDMA Write, so its destination needs
// remote-write access. A region has that from the start with verbs.ReadSink;
// otherwise its first Read registers it a second time. The peer learns the key from
// the Read, and can write to the whole region until it is deregistered: keep
// what the peer must not change out of regions that Reads fill. Other regions
// are not exposed, and none is on InfiniBand, RoCE or siw.
//
// Intel's and Alibaba's drivers do not tell an acceptor how many Reads the
// dialler answers at once, so it keeps to four.
//
// # Events, and removing a device
//
// librdmacm keeps a device open from its first use. This package checks each
// such device once a second. It logs the events of its ports, and ends its
// connections if it has failed. On its removal it frees the connections, ends a
// waiting Next and closes the device, so that the kernel can finish.
//
// # siw
//
// siw makes its TCP connection inside one system call, which Dial's context
// cannot interrupt. An acceptor's work waits for the dialler's first Send, or
// for half a second. A peer's Terminate ends a connection with io.EOF; only the
// kernel log has its reason.
package rdmacore
