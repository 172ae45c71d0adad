// Package scsi holds the SCSI codes and formats that initiators and targets
// share (SAM-5, SPC-4, SBC-3). It does no I/O.
package scsi

import "fmt"

// Opcode is the first byte of a command descriptor block.
type Opcode uint8

// Operation codes.
const (
	TestUnitReady        Opcode = 0x00
	RezeroUnit           Opcode = 0x01
	RequestSense         Opcode = 0x03
	Read6                Opcode = 0x08
	Write6               Opcode = 0x0a
	Seek6                Opcode = 0x0b
	Inquiry              Opcode = 0x12
	ModeSelect6          Opcode = 0x15
	Reserve6             Opcode = 0x16
	Release6             Opcode = 0x17
	ModeSense6           Opcode = 0x1a
	StartStopUnit        Opcode = 0x1b
	ReadCapacity10       Opcode = 0x25
	Read10               Opcode = 0x28
	Write10              Opcode = 0x2a
	Seek10               Opcode = 0x2b
	WriteAndVerify10     Opcode = 0x2e
	Verify10             Opcode = 0x2f
	PreFetch10           Opcode = 0x34
	SynchronizeCache10   Opcode = 0x35
	ReadDefectData10     Opcode = 0x37
	WriteSame10          Opcode = 0x41
	Unmap                Opcode = 0x42
	ModeSelect10         Opcode = 0x55
	Reserve10            Opcode = 0x56
	Release10            Opcode = 0x57
	ModeSense10          Opcode = 0x5a
	PersistentReserveIn  Opcode = 0x5e
	PersistentReserveOut Opcode = 0x5f
	ExtendedCopy         Opcode = 0x83
	ReceiveCopyResults   Opcode = 0x84
	Read16               Opcode = 0x88
	CompareAndWrite      Opcode = 0x89
	Write16              Opcode = 0x8a
	ORWrite16            Opcode = 0x8b
	WriteAndVerify16     Opcode = 0x8e
	Verify16             Opcode = 0x8f
	PreFetch16           Opcode = 0x90
	SynchronizeCache16   Opcode = 0x91
	WriteSame16          Opcode = 0x93
	ServiceActionIn16    Opcode = 0x9e
	ReportLUNs           Opcode = 0xa0
	MaintenanceIn        Opcode = 0xa3
	MaintenanceOut       Opcode = 0xa4
	Read12               Opcode = 0xa8
	Write12              Opcode = 0xaa
	WriteAndVerify12     Opcode = 0xae
	Verify12             Opcode = 0xaf
	ReadDefectData12     Opcode = 0xb7
)

// Service actions, in the low five bits of a command's second byte.
const (
	ActionReadCapacity16         = 0x10 // of ServiceActionIn16
	ActionGetLBAStatus           = 0x12 // likewise
	ActionTargetPortGroups       = 0x0a // of MaintenanceIn and MaintenanceOut
	ActionReportSupportedOpcodes = 0x0c // of MaintenanceIn
)

// Status is the outcome of a command (SAM-5 5.3).
type Status uint8

// Status codes.
const (
	Good                Status = 0x00
	CheckCondition      Status = 0x02
	Busy                Status = 0x08
	ReservationConflict Status = 0x18
	TaskSetFull         Status = 0x28
	TaskAborted         Status = 0x40
)

func (s Status) String() string {
	switch s {
	case Good:
		return "GOOD"
	case CheckCondition:
		return "CHECK CONDITION"
	case Busy:
		return "BUSY"
	case ReservationConflict:
		return "RESERVATION CONFLICT"
	case TaskSetFull:
		return "TASK SET FULL"
	case TaskAborted:
		return "TASK ABORTED"
	}
	return fmt.Sprintf("status 0x%02x", uint8(s))
}
