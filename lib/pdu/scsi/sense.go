package scsi

import (
	"encoding/binary"
	"fmt"
)

// SenseKey is the class of a failure (SPC-4 4.5.6).
type SenseKey uint8

// Sense keys.
const (
	NoSense        SenseKey = 0x0
	RecoveredError SenseKey = 0x1
	NotReady       SenseKey = 0x2
	MediumError    SenseKey = 0x3
	HardwareError  SenseKey = 0x4
	IllegalRequest SenseKey = 0x5
	UnitAttention  SenseKey = 0x6
	DataProtect    SenseKey = 0x7
	CopyAborted    SenseKey = 0xa
	AbortedCommand SenseKey = 0xb
	Miscompare     SenseKey = 0xe
)

var senseKeyNames = map[SenseKey]string{
	NoSense: "no sense", RecoveredError: "recovered error", NotReady: "not ready", MediumError: "medium error",
	HardwareError: "hardware error", IllegalRequest: "illegal request", UnitAttention: "unit attention",
	DataProtect: "data protect", CopyAborted: "copy aborted", AbortedCommand: "aborted command", Miscompare: "miscompare",
}

func (k SenseKey) String() string {
	if name, ok := senseKeyNames[k]; ok {
		return name
	}
	return fmt.Sprintf("sense key 0x%x", uint8(k))
}

// SenseCode is an additional sense code in its high byte and the qualifier in
// its low one.
type SenseCode uint16

// Additional sense codes.
const (
	PortInTransition         SenseCode = 0x040a
	PortInStandby            SenseCode = 0x040b
	PortUnavailable          SenseCode = 0x040c
	LUNOffline               SenseCode = 0x0412
	CommunicationFailure     SenseCode = 0x0800
	UnreachableCopyTarget    SenseCode = 0x0804
	WriteError               SenseCode = 0x0c00
	CopyTargetNotReachable   SenseCode = 0x0d02
	InvalidFieldInCommand    SenseCode = 0x0e03
	UnrecoveredReadError     SenseCode = 0x1100
	ParameterListLength      SenseCode = 0x1a00
	MiscompareDuringVerify   SenseCode = 0x1d00
	InvalidOpcode            SenseCode = 0x2000
	LBAOutOfRange            SenseCode = 0x2100
	InvalidFieldInCDB        SenseCode = 0x2400
	LUNNotSupported          SenseCode = 0x2500
	InvalidFieldInParameters SenseCode = 0x2600
	InvalidRelease           SenseCode = 0x2604
	TooManyCopyTargets       SenseCode = 0x2606
	UnsupportedCopyTarget    SenseCode = 0x2607
	TooManySegments          SenseCode = 0x2608
	UnsupportedSegment       SenseCode = 0x2609
	WriteProtected           SenseCode = 0x2700
	SoftwareWriteProtected   SenseCode = 0x2702
	SpaceAllocationFailed    SenseCode = 0x2707
	PowerOnOrReset           SenseCode = 0x2900
	DeviceResetOccurred      SenseCode = 0x2903
	ModeParametersChanged    SenseCode = 0x2a01
	ReservationsPreempted    SenseCode = 0x2a03
	ReservationsReleased     SenseCode = 0x2a04
	RegistrationsPreempted   SenseCode = 0x2a05
	AccessStateChanged       SenseCode = 0x2a06
	CapacityChanged          SenseCode = 0x2a09
	SavingNotSupported       SenseCode = 0x3900
	InquiryDataChanged       SenseCode = 0x3f03
	LUNsChanged              SenseCode = 0x3f0e
	InternalTargetFailure    SenseCode = 0x4400
	ProtocolCRCError         SenseCode = 0x4705
	TooManyRegistrations     SenseCode = 0x5504
)

var senseCodeNames = map[SenseCode]string{
	PortInTransition:         "the port is changing its state",
	PortInStandby:            "the port is in standby",
	PortUnavailable:          "the port is unavailable",
	LUNOffline:               "the logical unit is offline",
	CommunicationFailure:     "the target cannot reach its disk",
	UnreachableCopyTarget:    "unreachable copy target",
	WriteError:               "write error",
	CopyTargetNotReachable:   "a disk of the copy is not known here",
	InvalidFieldInCommand:    "invalid field in the command information unit",
	UnrecoveredReadError:     "unrecovered read error",
	ParameterListLength:      "parameter list length error",
	MiscompareDuringVerify:   "miscompare during verify",
	InvalidOpcode:            "invalid operation code",
	LBAOutOfRange:            "block address out of range",
	InvalidFieldInCDB:        "invalid field in the CDB",
	LUNNotSupported:          "no such LUN",
	InvalidFieldInParameters: "invalid field in the parameter list",
	InvalidRelease:           "invalid release of a persistent reservation",
	TooManyCopyTargets:       "too many target descriptors",
	UnsupportedCopyTarget:    "unsupported target descriptor type",
	TooManySegments:          "too many segment descriptors",
	UnsupportedSegment:       "unsupported segment descriptor type",
	WriteProtected:           "write protected",
	SoftwareWriteProtected:   "software write protected",
	SpaceAllocationFailed:    "space allocation failed",
	PowerOnOrReset:           "power on or reset occurred",
	DeviceResetOccurred:      "the logical unit was reset",
	ModeParametersChanged:    "mode parameters changed",
	ReservationsPreempted:    "reservations preempted",
	ReservationsReleased:     "reservations released",
	RegistrationsPreempted:   "registrations preempted",
	AccessStateChanged:       "asymmetric access state changed",
	CapacityChanged:          "the capacity changed",
	SavingNotSupported:       "saving parameters is not supported",
	InquiryDataChanged:       "inquiry data changed",
	LUNsChanged:              "the list of LUNs changed",
	InternalTargetFailure:    "internal target failure",
	ProtocolCRCError:         "protocol service CRC error",
	TooManyRegistrations:     "insufficient registration resources",
}

func (c SenseCode) String() string {
	numbers := fmt.Sprintf("%02X/%02X", uint8(c>>8), uint8(c))
	if name, ok := senseCodeNames[c]; ok {
		return name + " (" + numbers + ")"
	}
	return "additional sense " + numbers
}

// Sense says why a command ended in [CheckCondition].
type Sense struct {
	Key  SenseKey
	Code SenseCode
	// Information, if HasInformation, is such as the offset of a miscompare.
	Information    uint32
	HasInformation bool
	// BadByte, unless 0, is the index of the byte of the CDB that is invalid.
	BadByte uint16
}

func (s Sense) String() string { return s.Key.String() + ": " + s.Code.String() }

const (
	valid         = 0x80 // the information field
	pointsIntoCDB = 0xc0
)

// FixedSenseLength is how many bytes [Sense.AppendFixed] adds.
const FixedSenseLength = 18

// AppendFixed appends s as a current error in fixed format (SPC-4 4.5.3).
func (s Sense) AppendFixed(b []byte) []byte {
	data := [FixedSenseLength]byte{0: 0x70, 2: byte(s.Key), 7: FixedSenseLength - 8, 12: byte(s.Code >> 8), 13: byte(s.Code)}
	if s.HasInformation {
		data[0] |= valid
		binary.BigEndian.PutUint32(data[3:], s.Information)
	}
	if s.BadByte != 0 {
		data[15] = pointsIntoCDB
		binary.BigEndian.PutUint16(data[16:], s.BadByte)
	}
	return append(b, data[:]...)
}

// AppendDescriptor appends s as a current error in descriptor format (SPC-4 4.5.2),
// without Information and BadByte.
func (s Sense) AppendDescriptor(b []byte) []byte {
	return append(b, 0x72, byte(s.Key), byte(s.Code>>8), byte(s.Code), 0, 0, 0, 0)
}

// ParseSense reads sense data in either format, with every field in the fixed one.
func ParseSense(b []byte) (Sense, error) {
	if len(b) < 4 {
		return Sense{}, fmt.Errorf("scsi: sense data has %d bytes, need 4", len(b))
	}
	switch format := b[0] & 0x7f; format {
	case 0x70, 0x71:
		s := Sense{Key: SenseKey(b[2] & 0x0f)}
		if len(b) >= 14 {
			s.Code = SenseCode(b[12])<<8 | SenseCode(b[13])
			if s.HasInformation = b[0]&valid != 0; s.HasInformation {
				s.Information = binary.BigEndian.Uint32(b[3:])
			}
		}
		if len(b) >= FixedSenseLength && s.Key == IllegalRequest && b[15]&pointsIntoCDB == pointsIntoCDB {
			s.BadByte = binary.BigEndian.Uint16(b[16:])
		}
		return s, nil
	case 0x72, 0x73:
		return Sense{Key: SenseKey(b[1] & 0x0f), Code: SenseCode(b[2])<<8 | SenseCode(b[3])}, nil
	default:
		return Sense{}, fmt.Errorf("scsi: unknown sense format 0x%02x", format)
	}
}
