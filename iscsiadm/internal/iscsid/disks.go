package iscsid

import (
	"errors"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/sysfs"
)

// tendDisks does the work that sends SCSI commands. That blocks while the
// connection is down, so the goroutine that would recover it must not do it, nor
// wait for it. Destroying the session releases it.
func (s *session) tendDisks() {
	for {
		select {
		case <-s.ctx.Done():
			return
		case <-s.scan:
			s.scanDisks()
		case <-s.refresh:
			s.eachDisk("refresh the disks", s.refreshDisk)
		}
	}
}

// refreshDisk brings a disk online and rescans it. The rescan reads VPD page 83h through
// the kernel's connection, which detects a replacement that the WWID query has missed.
func (s *session) refreshDisk(disk sysfs.Device) error {
	if replaced, err := s.removeIfReplaced(disk, nil); replaced {
		return err
	}
	if disk.State == "offline" {
		if err := disk.SetRunning(); err != nil {
			return err
		}
	}
	if err := disk.Rescan(); err != nil {
		return err
	}
	_, err := s.removeIfReplaced(disk, initiator.ParseDeviceID(disk.ReadIdentificationPage()))
	return err
}

func (s *session) scanDisks() {
	if !s.config.autoScan || s.ctx.Err() != nil {
		return
	}
	if err := s.machine.Scan(s.id.Host); err != nil && s.ctx.Err() == nil {
		s.log.Warn("cannot scan for LUNs", "sid", s.id.SID, "cause", err)
	}
	s.recordWWIDs()
	s.eachDisk("set the queue depth", func(disk sysfs.Device) error { return disk.SetQueueDepth(int(s.config.queueDepth)) })
}

func (s *session) eachDisk(what string, do func(sysfs.Device) error) {
	disks, err := s.machine.Devices(s.id.SID)
	for _, disk := range disks {
		err = errors.Join(err, do(disk))
	}
	if err != nil && s.ctx.Err() == nil {
		s.log.Warn("cannot "+what, "sid", s.id.SID, "cause", err)
	}
}
