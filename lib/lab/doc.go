// Package lab tests the tools against peers that others wrote, on one machine
// with no RDMA hardware.
//
// A [Lab] is two machines joined by a cable:
//
//	Host  192.0.2.1  this machine at full speed, in private network, PID and mount namespaces
//	Guest 192.0.2.2  Debian's Linux 6.12 under QEMU's emulation, with Soft-iWARP (siw0) or Soft-RoCE (rxe0)
//
// With "make test-lab KERNEL=5.10" the guest boots Debian 11's Linux instead.
//
// The guest sees this machine's files under a RAM overlay: it can run any
// installed program and changes nothing outside. Each machine has its own /run
// and /dev/shm, and both see [Lab.Dir] live, under the same path. Nothing in a
// lab can reach another network, several labs can run at once, and all of a
// lab ends with the process that started it, even after kill -9.
//
//	To test                         Run it on   Against
//	a target on software iWARP      Host        SIW: OpenISCSI, rping -c
//	a target on rdma-core           Guest       RXE: the same
//	an initiator on software iWARP  Host        SIW: StartTgt, rping -s
//	an initiator on rdma-core       Guest       RXE: StartLIO, StartTgt
//
// # Writing a test
//
// A boot is slow, so the tests in this directory share one lab of each kind,
// from siwLab, rxeLab and hostLab in main_test.go. They run one at a time and
// undo what they change; the helpers do so through t.Cleanup.
//
//	func TestExample(t *testing.T) {
//		l := siwLab(t)
//		server := l.Guest.Start(t, `exec rping -s -a "$1" -p 7174 -C 1`, lab.GuestIP)
//		l.Guest.WaitListening(t, 7174)
//		l.Host.Run(t, `"$1" "$2:7174"`, l.Build(t, "rdmastor/some/client"), lab.GuestIP)
//		server.Wait(t)
//	}
//
// Scripts run under bash -euo pipefail, with their arguments as $1, $2 and so on.
// An Oops or a script that does not end fails the test and shows the guest's
// console; the next test gets a new lab. Emulation is slow, so speeds in the
// guest count only as ratios within one boot.
//
// # Requirements
//
// Root on Debian 12. The first run installs the peers from Debian's packages,
// naming them, and prepares the kernel in /var/cache/rdmastor-lab. Elsewhere
// the tests skip and say why, or fail if CI=true.
package lab
