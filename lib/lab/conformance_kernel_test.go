package lab_test

// The suite's SCSI family on /dev/sg, which takes it over iSER and SRP.

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"rdmastor/lab"
)

// conformanceDisks are a disk of 4096-byte blocks and one of 512-byte blocks.
func conformanceDisks() (disks []storageObject) {
	for _, size := range []int{4096, 512} {
		disks = append(disks, storageObject{
			Plugin: "ramdisk", Name: fmt.Sprint("blocks", size), Size: 256 * mib,
			Attributes: storageAttributes{BlockSize: size, Unmap: 1, WriteSameUnmap: 1},
		})
	}
	return disks
}

// On /dev/sg most suites try every length up to 120 KiB, so large blocks save seven eighths
// of the emulation. These move a number of blocks whatever their size, and get the small ones.
var unclampedSuites = []string{"SCSI.ExtendedCopy", "SCSI.GetLBAStatus", "SCSI.Unmap", "SCSI.WriteSame10", "SCSI.WriteSame16"}

func genericDevices(t *testing.T, l *lab.Lab, disks ...string) []string {
	t.Helper()
	return strings.Fields(l.Guest.Run(t, `for disk; do echo "/dev/$(ls "/sys/block/${disk#/dev/}/device/scsi_generic")"; done`, disks...))
}

func TestConformanceThroughLinux(t *testing.T) {
	if !lab.Full() {
		t.Skip("takes minutes; make test-full runs it")
	}
	iser, srp := overIWARP.prepare(t), prepareSRP(t, overIWARP)
	l := iser.Lab
	l.JumboFrames(t)
	// Some tests read up to 1 MiB at once, which SG_IO refuses at the drivers' default of 512 KiB.
	const maxSectors = `echo "$1" >/sys/module/ib_iser/parameters/max_sectors`
	l.Guest.Run(t, maxSectors, "4096")
	t.Cleanup(func() { l.Guest.Run(t, maxSectors, "1024") })
	iserd := l.Host.StartDaemon(t, "iserd", "--data-dir", iser.dir, "--config", saveconfig(t, l, []string{targetName}, conformanceDisks()...))
	session := iser.login(t, iserd, l.OpenISCSI(t))
	srp.serve(t, srp.saveconfig(t, map[string][]storageObject{srp.initiatorAt(srp.ports[0]): conformanceDisks()}))
	devices := map[string][]string{
		"iser": genericDevices(t, l, session.Disk(t, 0), session.Disk(t, 1)),
		"srp":  genericDevices(t, l, srp.login(t, srp.ports[0], lab.SRPLogin{Options: largeCommands}).host.Disks(t, 2)...),
	}

	cases, suites := conformanceCases(t, l, "SCSI")
	output := map[string]string{}
	for _, suite := range suites { // together they would outlast the lab's patience
		lun := 0
		if slices.Contains(unclampedSuites, suite) {
			lun = 1
		}
		t.Run(suite, func(t *testing.T) {
			runs := map[string]*lab.Process{}
			for transport := range devices {
				runs[transport] = l.Guest.Start(t, runSuites, suite, devices[transport][lun])
			}
			for transport, run := range runs {
				output[transport] += run.Wait(t)
			}
		})
	}
	t.Run("iser", func(t *testing.T) {
		excuses := maps.Clone(wrongCases)
		excuses["SCSI.ExtendedCopy.Simple"] = excuse{
			"Failed to send READ16 command: SG_IO ioctl failed",
			"the guest refuses to send its read of 1 MiB, since ib_iser on siw can register only 255 pages for a command",
		}
		checkConformance(t, cases, output["iser"], 153, excuses)
	})
	t.Run("srp", func(t *testing.T) { checkConformance(t, cases, output["srp"], 154, wrongCases) })
	srp.checkNothingBroke(t)
}
