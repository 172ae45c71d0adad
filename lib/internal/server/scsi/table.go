package scsi

import (
	"slices"

	wire "rdmastor/pdu/scsi"
)

func hasReservations(s *settings) bool { return !s.NoReservations }
func hasUnmap(s *settings) bool        { return s.Unmap }
func hasCopy(s *settings) bool         { return !s.NoCopy }
func hasCompare(s *settings) bool      { return !s.NoCompareAndWrite }
func servedAlone(s *settings) bool     { return !s.Gateway }
func hasGroups(s *settings) bool       { return len(s.groups) > 0 }

func hasExplicitGroups(s *settings) bool {
	return slices.ContainsFunc(s.groups, func(g PortGroup) bool { return g.Explicit })
}

var diskCommands = newTable([]command{
	{usage: cdb(wire.TestUnitReady, "00 000000 00"), class: harmless, plan: planNothing},
	{usage: cdb(wire.RezeroUnit, "00 000000 00"), class: reading, plan: planNothing},
	{usage: cdb(wire.RequestSense, "01 0000 ff 00"), class: always, plan: planRequestSense},
	{usage: cdb(wire.Read6, "1f ffff ff 00"), class: reading, plan: planRead},
	{usage: cdb(wire.Write6, "1f ffff ff 00"), class: writing, plan: planWrite, writes: true},
	{usage: cdb(wire.Seek6, "00 000000 00"), class: reading, plan: planNothing},
	{usage: cdb(wire.Inquiry, "01 ff ffff 00"), class: always, plan: planInquiry},
	{usage: cdb(wire.ModeSelect6, "11 0000 ff 00"), class: writing, plan: planModeSelect, inStandby: true},
	{usage: cdb(wire.Reserve6, "00 000000 00"), class: unreserved, plan: planReserveSPC2, on: hasReservations},
	{usage: cdb(wire.Release6, "00 000000 00"), class: unreserved, plan: planReleaseSPC2, on: hasReservations},
	{usage: cdb(wire.ModeSense6, "08 ff ff ff 00"), class: reading, plan: planModeSense, inStandby: true},
	{usage: cdb(wire.StartStopUnit, "01 0000 f7 00"), class: writing, plan: planStartStop},
	{usage: cdb(wire.ReadCapacity10, "00 00000000 000000 00"), class: unreserved, plan: planReadCapacity10, inStandby: true},
	{usage: cdb(wire.Read10, "18 ffffffff 00 ffff 00"), class: reading, plan: planRead},
	{usage: cdb(wire.Write10, "18 ffffffff 00 ffff 00"), class: writing, plan: planWrite, writes: true},
	{usage: cdb(wire.Seek10, "00 00000000 000000 00"), class: reading, plan: planNothing},
	{usage: cdb(wire.WriteAndVerify10, "12 ffffffff 00 ffff 00"), class: writing, plan: planWriteAndVerify, writes: true},
	{usage: cdb(wire.Verify10, "16 ffffffff 00 ffff 00"), class: reading, plan: planVerify},
	{usage: cdb(wire.PreFetch10, "02 ffffffff 00 ffff 00"), class: reading, plan: planPreFetch},
	{usage: cdb(wire.SynchronizeCache10, "02 ffffffff 00 ffff 00"), class: writing, plan: planSynchronize},
	{usage: cdb(wire.ReadDefectData10, "00 1f 00000000 ffff 00"), class: reading, plan: planReadDefects},
	{usage: cdb(wire.WriteSame10, "08 ffffffff 00 ffff 00"), class: writing, plan: planWriteSame, writes: true},
	{usage: cdb(wire.Unmap, "00 00000000 00 ffff 00"), class: writing, plan: planUnmap, on: hasUnmap, writes: true},
	{usage: cdb(wire.ModeSelect10, "11 0000000000 ffff 00"), class: writing, plan: planModeSelect, inStandby: true},
	{usage: cdb(wire.Reserve10, "00 00000000000000 00"), class: unreserved, plan: planReserveSPC2, on: hasReservations},
	{usage: cdb(wire.Release10, "00 00000000000000 00"), class: unreserved, plan: planReleaseSPC2, on: hasReservations},
	{usage: cdb(wire.ModeSense10, "18 ff ff 000000 ffff 00"), class: reading, plan: planModeSense, inStandby: true},
	{usage: cdb(wire.PersistentReserveIn, "00 0000000000 ffff 00"), class: unreserved, plan: planReserveIn, on: hasReservations, hasAction: true, inStandby: true},
	{usage: cdb(wire.PersistentReserveIn, "01 0000000000 ffff 00"), class: unreserved, plan: planReserveIn, on: hasReservations, hasAction: true, inStandby: true},
	{usage: cdb(wire.PersistentReserveIn, "02 0000000000 ffff 00"), class: unreserved, plan: planReserveIn, on: hasReservations, hasAction: true, inStandby: true},
	{usage: cdb(wire.PersistentReserveIn, "03 0000000000 ffff 00"), class: unreserved, plan: planReserveIn, on: hasReservations, hasAction: true, inStandby: true},
	{usage: cdb(wire.PersistentReserveOut, "00 ff 0000 ffffffff 00"), class: unreserved, plan: planReserveOut, on: hasReservations, hasAction: true, inStandby: true},
	{usage: cdb(wire.PersistentReserveOut, "01 ff 0000 ffffffff 00"), class: unreserved, plan: planReserveOut, on: hasReservations, hasAction: true, inStandby: true},
	{usage: cdb(wire.PersistentReserveOut, "02 ff 0000 ffffffff 00"), class: unreserved, plan: planReserveOut, on: hasReservations, hasAction: true, inStandby: true},
	{usage: cdb(wire.PersistentReserveOut, "03 ff 0000 ffffffff 00"), class: unreserved, plan: planReserveOut, on: hasReservations, hasAction: true, inStandby: true},
	{usage: cdb(wire.PersistentReserveOut, "04 ff 0000 ffffffff 00"), class: unreserved, plan: planReserveOut, on: hasReservations, hasAction: true, inStandby: true},
	{usage: cdb(wire.PersistentReserveOut, "05 ff 0000 ffffffff 00"), class: unreserved, plan: planReserveOut, on: hasReservations, hasAction: true, inStandby: true},
	{usage: cdb(wire.PersistentReserveOut, "06 ff 0000 ffffffff 00"), class: unreserved, plan: planReserveOut, on: hasReservations, hasAction: true, inStandby: true},
	{usage: cdb(wire.ExtendedCopy, "00 0000000000000000 ffffffff 0000"), class: writing, plan: planCopy, on: hasCopy, hasAction: true},
	{usage: cdb(wire.ReceiveCopyResults, "00 ff 00000000000000 ffffffff 0000"), class: reading, plan: planCopyStatus, on: hasCopy, hasAction: true},
	{usage: cdb(wire.ReceiveCopyResults, "03 0000000000000000 ffffffff 0000"), class: reading, plan: planCopyLimits, on: hasCopy, hasAction: true},
	{usage: cdb(wire.Read16, "18 ffffffffffffffff ffffffff 0000"), class: reading, plan: planRead},
	{usage: cdb(wire.CompareAndWrite, "18 ffffffffffffffff 000000ff 0000"), class: writing, plan: planCompareAndWrite, on: hasCompare, writes: true},
	{usage: cdb(wire.Write16, "18 ffffffffffffffff ffffffff 0000"), class: writing, plan: planWrite, writes: true},
	{usage: cdb(wire.ORWrite16, "18 ffffffffffffffff ffffffff 0000"), class: writing, plan: planORWrite, on: servedAlone, writes: true},
	{usage: cdb(wire.WriteAndVerify16, "12 ffffffffffffffff ffffffff 0000"), class: writing, plan: planWriteAndVerify, writes: true},
	{usage: cdb(wire.Verify16, "16 ffffffffffffffff ffffffff 0000"), class: reading, plan: planVerify},
	{usage: cdb(wire.PreFetch16, "02 ffffffffffffffff ffffffff 0000"), class: reading, plan: planPreFetch},
	{usage: cdb(wire.SynchronizeCache16, "02 ffffffffffffffff ffffffff 0000"), class: writing, plan: planSynchronize},
	{usage: cdb(wire.WriteSame16, "09 ffffffffffffffff ffffffff 0000"), class: writing, plan: planWriteSame, writes: true},
	{usage: cdb(wire.ServiceActionIn16, "10 0000000000000000 ffffffff 0000"), class: unreserved, plan: planReadCapacity16, hasAction: true, inStandby: true},
	{usage: cdb(wire.ServiceActionIn16, "12 ffffffffffffffff ffffffff 0000"), class: reading, plan: planLBAStatus, hasAction: true},
	{usage: cdb(wire.ReportLUNs, "00 ff 000000 ffffffff 0000"), class: always, plan: planReportLUNs},
	{usage: cdb(wire.MaintenanceIn, "2a 00000000 ffffffff 0000"), class: unreserved, plan: planReportGroups, on: hasGroups, hasAction: true, inStandby: true},
	{usage: cdb(wire.MaintenanceIn, "0c 87 ff ffff ffffffff 0000"), class: harmless, plan: planReportOpcodes, hasAction: true, inStandby: true},
	{usage: cdb(wire.MaintenanceOut, "0a 00000000 ffffffff 0000"), class: writing, plan: planSetGroups, on: hasExplicitGroups, hasAction: true, inStandby: true},
	{usage: cdb(wire.Read12, "18 ffffffff ffffffff 0000"), class: reading, plan: planRead},
	{usage: cdb(wire.Write12, "18 ffffffff ffffffff 0000"), class: writing, plan: planWrite, writes: true},
	{usage: cdb(wire.WriteAndVerify12, "12 ffffffff ffffffff 0000"), class: writing, plan: planWriteAndVerify, writes: true},
	{usage: cdb(wire.Verify12, "16 ffffffff ffffffff 0000"), class: reading, plan: planVerify},
	{usage: cdb(wire.ReadDefectData12, "1f 00000000 ffffffff 0000"), class: reading, plan: planReadDefects},
})
