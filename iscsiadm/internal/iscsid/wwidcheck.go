package iscsid

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/iscsiadm/internal/sysfs"
)

const (
	// The kernel answers no ping during a WWID query, so these are shorter than a target's ping timeout.
	wwidConnectTimeout = 2 * time.Second
	wwidCommandTimeout = 5 * time.Second
	wwidQueryTimeout   = 10 * time.Second
	// maxWWIDQueries limits the consecutive successful queries after which the kernel's connection fails at once,
	// as it does if the target allows only one session for each initiator name.
	maxWWIDQueries = 3
)

// removeReplacedDevices removes each device whose LUN is now another logical unit.
// It runs after the kernel's connection has logged in and before it starts, while the kernel
// still blocks all I/O. After an error the connection must not start.
func (s *session) removeReplacedDevices(ctx context.Context, negotiated negotiate.Params) error {
	s.wwidQuerySucceeded = false
	devices := s.recordWWIDs()
	if len(devices) == 0 {
		return nil
	}
	ids, err := s.queryWWIDs(ctx, devices, negotiated)
	s.wwidQuerySucceeded = err == nil
	if ctx.Err() != nil {
		return fmt.Errorf("cannot compare the WWIDs: %w", context.Cause(ctx))
	} else if err != nil {
		s.log.Warn("cannot read the WWIDs before I/O resumes; comparing them afterwards", "sid", s.id.SID, "cause", err)
	}
	// A removal waits for any scan of the host, which in turn waits for the connection or for replacement_timeout.
	result := make(chan error, 1)
	go func() {
		var err error
		for _, device := range devices {
			var current initiator.DeviceID
			if device.LUN <= math.MaxUint16 {
				current = ids[uint16(device.LUN)]
			}
			_, removalErr := s.removeIfReplaced(device, current)
			err = errors.Join(err, removalErr)
		}
		result <- err
	}()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return fmt.Errorf("cannot remove a device whose WWID has changed: %w", context.Cause(ctx))
	}
}

// recordImmediateDrop counts a drop of the kernel's connection that a WWID query may have caused.
// A drop after a failed or skipped query has another cause, and resets the count.
func (s *session) recordImmediateDrop() {
	if s.wwidQuerySucceeded {
		s.dropsAfterWWIDQuery++
	} else {
		s.dropsAfterWWIDQuery = 0
	}
}

// queryWWIDs uses a second session, since the kernel passes no SCSI command on a connection that
// has not started. That session has a random ISID, so it does not reinstate the kernel's.
func (s *session) queryWWIDs(ctx context.Context, devices []sysfs.Device, negotiated negotiate.Params) (map[uint16]initiator.DeviceID, error) {
	if s.dropsAfterWWIDQuery >= maxWWIDQueries {
		return nil, fmt.Errorf("the connection failed immediately after each of the last %d queries", maxWWIDQueries)
	}
	var luns []uint16
	for _, device := range devices {
		if device.LUN <= math.MaxUint16 {
			luns = append(luns, uint16(device.LUN))
		}
	}
	url := initiator.URL{Portal: initiator.Portal{Host: s.peer.Addr().String(), Port: s.peer.Port()}, Target: s.config.target}
	options := initiator.Options{
		InitiatorName: s.config.initiatorName, CHAP: s.config.chap, Timeout: wwidCommandTimeout, ConnectTimeout: wwidConnectTimeout,
		HeaderDigest: negotiated.HeaderDigest == negotiate.DigestCRC32C, DataDigest: negotiated.DataDigest == negotiate.DigestCRC32C,
	}
	iser := s.config.transport == transportISER
	if !iser {
		var err error
		if options.Device, err = s.config.boundNetdev(); err != nil {
			return nil, err
		}
		if options.Device == "" {
			options.SourceAddress = s.config.sourceAddress
		}
	}
	type response struct {
		ids map[uint16]initiator.DeviceID
		err error
	}
	result := make(chan response, 1)
	go func() {
		// TCP comes first for an iSER session too: it needs no RDMA provider in user space.
		ids, err := s.machine.readDeviceIDs(url, options, luns)
		if err != nil && iser && len(ids) == 0 {
			tcpErr := err
			url.ISER = true
			if ids, err = s.machine.readDeviceIDs(url, options, luns); err != nil {
				err = fmt.Errorf("over TCP: %w; over iSER: %w", tcpErr, err)
			}
		}
		result <- response{ids, err}
	}()
	select {
	case r := <-result:
		return r.ids, r.err
	case <-time.After(wwidQueryTimeout):
		return nil, fmt.Errorf("no response within %v", wwidQueryTimeout)
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// removeIfReplaced deletes a device if current, or an earlier comparison, shows another logical unit at its LUN.
// The state "offline" is no substitute: the kernel refuses it for a blocked device, and clears it at the next recovery.
func (s *session) removeIfReplaced(device sysfs.Device, current initiator.DeviceID) (replaced bool, err error) {
	entry, replaced := s.compareWWID(device, current)
	if !replaced {
		return false, nil
	}
	if err := s.machine.RemoveDevice(device); err != nil {
		return true, fmt.Errorf("cannot remove the device of LUN %d, whose WWID has changed: %w", device.LUN, err)
	}
	s.log.Error(fmt.Sprintf("the LUN is now a different disk, so its device was removed; "+
		"unmount what used the device, then attach the new disk with: iscsiadm -m session -r %d --rescan", s.id.SID),
		"sid", s.id.SID, "lun", device.LUN, "device", device.Disk, "old_wwid", entry.ID[0], "new_wwid", entry.Replacement[0])
	return true, nil
}
