package scsi

import (
	"sync"
	"sync/atomic"
	"time"

	"rdmastor/internal/server/lunhistory"
	wire "rdmastor/pdu/scsi"
)

// maxScanDuration keeps an old sg_inq --only, followed by a rescan, from passing for the kernel's scan.
const maxScanDuration = 10 * time.Second

// A scanStep counts the commands of Linux's scan of a new device that have arrived in a row. The scan is a standard
// INQUIRY of 36 bytes, another of the full length, and a read of VPD page 00h (scsi_probe_lun and scsi_attach_vpd).
// A rescan of an existing device has only the third. sg_inq has all three, but asks for 252 bytes of the page.
type scanStep uint8

const (
	scanNotStarted scanStep = iota
	scanAfterShortInquiry
	scanAfterFullInquiry
)

// A staleCheck keeps an initiator that has another disk under a path's LUN from using the path's unit.
type staleCheck struct {
	binding *lunhistory.Binding
	// isVerified is set by the first medium access that is admitted. No later command is checked.
	isVerified atomic.Bool

	mu            sync.Mutex
	step          scanStep
	scanStartTime time.Time
	// isFromKernel is set for a Linux host that its login does not reveal, such as a guest behind QEMU's passthrough.
	isFromKernel bool
}

// needsDiscovery reports whether a command reads or changes the medium, its settings or its reservations.
func (c *command) needsDiscovery() bool {
	switch c.opcode() {
	case wire.PersistentReserveOut, wire.Reserve6, wire.Reserve10, wire.Release6, wire.Release10:
		return true
	}
	return c.class == writing || c.class == reading && !c.inStandby
}

// observeCommand tells the binding when cdb completes the discovery of a device.
func (s *staleCheck) observeCommand(cdb *[16]byte) {
	// Linux reads a page's header first since 5.19, and 255 bytes before.
	const shortInquiryLength, vpdHeaderLength, oldVPDLength = 36, 4, 255
	opcode, length := wire.Opcode(cdb[0]), be.Uint16(cdb[3:])
	isVPD := opcode == wire.Inquiry && cdb[1]&1 != 0
	isStandardInquiry := opcode == wire.Inquiry && !isVPD
	isReadCapacity := opcode == wire.ReadCapacity10 || opcode == wire.ServiceActionIn16 && cdb[1]&0x1f == wire.ActionReadCapacity16

	s.mu.Lock()
	previous := s.step
	s.step = scanNotStarted
	switch {
	case isStandardInquiry && length == shortInquiryLength:
		s.step, s.scanStartTime = scanAfterShortInquiry, time.Now()
	case isStandardInquiry && length == standardInquiryLength && previous == scanAfterShortInquiry:
		s.step = scanAfterFullInquiry
	case isVPD && length == vpdHeaderLength:
		s.isFromKernel = true
	}
	isScan := previous == scanAfterFullInquiry && isVPD && cdb[2] == 0 && (length == vpdHeaderLength || length == oldVPDLength) &&
		time.Since(s.scanStartTime) <= maxScanDuration
	isOpen := isReadCapacity && !s.isFromKernel
	s.mu.Unlock()

	if isScan {
		s.binding.RecordKernelScan()
	} else if isOpen {
		s.binding.RecordCapacityRead()
	}
}

// admitAccess reports whether the initiator may use the medium.
func (s *staleCheck) admitAccess() bool {
	if !s.isVerified.Load() && s.binding.AdmitAccess() {
		s.isVerified.Store(true)
	}
	return s.isVerified.Load()
}

// admitCommand takes every command for the path. c is nil for an unknown one.
func (s *staleCheck) admitCommand(cdb *[16]byte, c *command) bool {
	if s.isVerified.Load() {
		return true
	}
	s.observeCommand(cdb)
	switch {
	case c == nil:
		return true
	case c.opcode() == wire.TestUnitReady:
		return s.binding.AdmitReadinessTest()
	}
	return !c.needsDiscovery() || s.admitAccess()
}
