//go:build rdmacore

package rdmacore

// #include <rdma/rdma_cma.h>
import "C"

import (
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"

	"rdmastor/verbs"
)

const (
	statusSuccess        = C.IBV_WC_SUCCESS
	statusOperationError = C.IBV_WC_LOC_QP_OP_ERR
	statusFlushed        = C.IBV_WC_WR_FLUSH_ERR
)

// Reasons in an InfiniBand or RoCE rejection (enum ib_cm_rej_reason in Linux).
const (
	rejectTimeout         = 4
	rejectNoSuchService   = 8
	rejectStaleConnection = 10
	rejectByProgram       = 28
)

var errFlushed = errors.New("the RDMA device stopped the connection and gave no reason; " +
	"the peer may have broken an access rule, or the link may be down")

var errNoReason = errors.New("the driver gave no reason")

var errAddressMoved = errors.New("the local address has left its RDMA port, as when a bond fails over")

func explainCompletion(op verbs.Op, size int, device string, status, vendorCode uint32) error {
	return fmt.Errorf("%v of %d bytes failed on %s: %s (status %d, vendor code %#x): %s",
		op, size, device, C.GoString(C.ibv_wc_status_str(status)), status, vendorCode, likelyCause(op, status))
}

func likelyCause(op verbs.Op, status uint32) string {
	// Drivers differ on the status of a receive that was too small.
	if op == verbs.OpReceive && (status == C.IBV_WC_LOC_LEN_ERR || status == C.IBV_WC_LOC_QP_OP_ERR || status == C.IBV_WC_REM_INV_REQ_ERR) {
		return "the peer probably sent more than the buffer holds"
	}
	switch status {
	case C.IBV_WC_LOC_LEN_ERR:
		return "the message is longer than the device or the buffer allows"
	case C.IBV_WC_LOC_PROT_ERR:
		return "the local buffer is not inside the region of its key, or that region is read-only or gone"
	case C.IBV_WC_LOC_QP_OP_ERR:
		return "the device found the work request inconsistent with its queue pair"
	case C.IBV_WC_LOC_ACCESS_ERR:
		return "the peer wrote to memory to which it has no right"
	case C.IBV_WC_BAD_RESP_ERR:
		return "the peer's device sent an answer that does not match the request"
	case C.IBV_WC_REM_INV_REQ_ERR:
		return "the peer's receive buffer is too small, or it does not allow this operation or this many RDMA Reads"
	case C.IBV_WC_REM_ACCESS_ERR:
		return "the peer refused the key, address or length; it may have freed the buffer after a time-out"
	case C.IBV_WC_REM_OP_ERR:
		return "the peer could not carry it out; its own log should say why"
	case C.IBV_WC_RETRY_EXC_ERR, C.IBV_WC_RESP_TIMEOUT_ERR:
		return "the peer stopped answering: it or the link is down, or the network drops RDMA packets (check MTU and flow control)"
	case C.IBV_WC_RNR_RETRY_EXC_ERR:
		return "the peer had no receive posted for several seconds"
	}
	return "the device or its driver failed; see the kernel log"
}

// explainFault returns nil for an event that is not the failure of a queue pair.
func explainFault(kind C.enum_ibv_event_type) error {
	var cause string
	switch kind {
	case C.IBV_EVENT_QP_ACCESS_ERR:
		cause = "an RDMA operation used a key, address or length to which it has no right"
	case C.IBV_EVENT_QP_REQ_ERR:
		cause = "a request was invalid, such as too long a Send or too many RDMA Reads at once"
	case C.IBV_EVENT_QP_FATAL:
		cause = "one end broke the protocol or sent without a receive to fill, or the device failed; see the kernel log"
	default:
		return nil
	}
	return fmt.Errorf("the RDMA device stopped the connection: %s (event %d): %s", C.GoString(C.ibv_event_type_str(kind)), kind, cause)
}

// explainEvent describes an event that ends a connection or its set-up.
func explainEvent(e event) error {
	status := errno(C.int(e.status))
	switch e.kind {
	case C.RDMA_CM_EVENT_ADDR_ERROR:
		return noDeviceReaches(status)
	case C.RDMA_CM_EVENT_ROUTE_ERROR:
		return fmt.Errorf("no route through the fabric (is the port active, and on InfiniBand a subnet manager running?): %w", status)
	case C.RDMA_CM_EVENT_UNREACHABLE:
		return fmt.Errorf("the peer does not answer RDMA connection messages (it may have no RDMA device of this kind): %w", status)
	case C.RDMA_CM_EVENT_CONNECT_ERROR:
		return fmt.Errorf("set-up failed (the peer may not speak this kind of RDMA; see the kernel log): %w", status)
	case C.RDMA_CM_EVENT_REJECTED:
		return explainRejection(e.status, e.privateData)
	case C.RDMA_CM_EVENT_DISCONNECTED:
		return fmt.Errorf("the peer disconnected during set-up: %w", syscall.ECONNRESET)
	case C.RDMA_CM_EVENT_ADDR_CHANGE:
		return errAddressMoved
	case C.RDMA_CM_EVENT_DEVICE_REMOVAL:
		return verbs.ErrDeviceRemoved
	}
	return fmt.Errorf("unexpected %s with status %d", C.GoString(C.rdma_event_str(e.kind)), e.status)
}

// explainRejection takes a reason code or, from iWARP, a negative errno.
func explainRejection(status int, privateData []byte) error {
	switch {
	case status == rejectNoSuchService, status == -int(syscall.ECONNREFUSED) && len(privateData) == 0:
		return fmt.Errorf("nothing accepts RDMA connections there: %w", syscall.ECONNREFUSED)
	case status == rejectByProgram, status < 0:
		return &verbs.RejectedError{PrivateData: privateData}
	case status == rejectTimeout:
		return fmt.Errorf("the peer gave up waiting: %w", syscall.ECONNRESET)
	case status == rejectStaleConnection:
		return fmt.Errorf("the peer still remembers an earlier connection; try again: %w", syscall.ECONNRESET)
	}
	return fmt.Errorf("the peer's connection manager refused with InfiniBand reason %d: %w", status, syscall.ECONNREFUSED)
}

func noDeviceReaches(cause error) error {
	return fmt.Errorf("%w reaches the address (%w)", verbs.ErrNoDevice, cause)
}

// explainOpen describes a failure to open the connection manager.
func explainOpen(err error) error {
	switch {
	case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE), errors.Is(err, syscall.ENOMEM):
		return fmt.Errorf("cannot open the RDMA connection manager: %w", err)
	case errors.Is(err, syscall.ENODEV):
		return fmt.Errorf("%w on this machine", verbs.ErrNoDevice)
	}
	return fmt.Errorf("%w is usable: cannot open /dev/infiniband/rdma_cm (%w); is the rdma_ucm module loaded?", verbs.ErrNoDevice, err)
}

func explainBind(err error) error {
	switch {
	case errors.Is(err, syscall.ENODEV), errors.Is(err, syscall.EADDRNOTAVAIL):
		return fmt.Errorf("%w has the address (%w)", verbs.ErrNoDevice, err)
	case errors.Is(err, syscall.EPROTONOSUPPORT):
		return fmt.Errorf("the kernel binds only the service IDs 0x13fxxxx and 0x106xxxx: %w", err)
	}
	return err
}

// explainAllocation names the limit that a device's object usually runs into.
func explainAllocation(err error) error {
	if err == nil {
		return errNoReason
	}
	var limit unix.Rlimit
	if (errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM)) &&
		unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur != unix.RLIM_INFINITY {
		return fmt.Errorf("%w; locked memory is limited to %d KiB: raise it with ulimit -l, or LimitMEMLOCK= in a systemd unit", err, limit.Cur>>10)
	}
	return err
}
