package main

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"rdmastor/internal/cli"
	"rdmastor/internal/iscsi/initiator"
	"rdmastor/iscsiadm/internal/diskio"
)

const (
	// compareRuns makes it rare, at under 1%, that equal transports have runs that do not overlap.
	compareRuns = 5
	compareTime = 500 * time.Millisecond
)

// A comparison measures one disk over TCP and over iSER.
type comparison struct {
	*commandLine
	options initiator.Options
	// identity is what every login must find, and largest is the most that a command may move on both transports.
	identity string
	largest  int64
	block    int64
}

func (c *commandLine) compare(options initiator.Options, std stdio) error {
	k := comparison{commandLine: c, options: options}
	r := compareReport{Version: jsonVersion, RW: c.RW, Runs: compareRuns, RunSeconds: time.Duration(c.Time).Seconds()}
	var err error
	if r.TCP, err = k.survey(false); err != nil {
		return err
	}
	if r.ISER, err = k.survey(true); err != nil {
		return err
	}
	for _, size := range k.sizes() {
		for _, depth := range c.depths {
			row, err := k.measure(size, depth)
			if err != nil {
				return err
			}
			if r.Rows = append(r.Rows, row); c.JSON {
				continue
			}
			if _, err := fmt.Fprint(std.out, r.latestRow()); err != nil {
				return err
			}
		}
	}
	if r.Conclusion = r.conclude(); c.JSON {
		return printJSON(std.out, r)
	}
	_, err = fmt.Fprintf(std.out, "\n%s\n", cli.Wrap(r.Conclusion))
	return err
}

// withDisk logs in anew each time, so that no session lies idle and misses the target's pings.
func (k *comparison) withDisk(iser bool, use func(disk *initiator.Disk, offset, length int64) error) (err error) {
	url, transport := k.url, "TCP"
	if url.ISER = iser; iser {
		transport = "iSER"
	}
	defer func() {
		if err != nil {
			err = fmt.Errorf("over %s: %w", transport, err)
		}
	}()
	session, err := initiator.Dial(url, k.options)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, session.Logout()) }()
	disk, err := session.OpenDisk(url.LUN)
	if err != nil {
		return err
	}
	identity := fmt.Sprintf("%q of %d bytes", cmp.Or(disk.WWID, disk.Serial), disk.Size)
	if k.identity = cmp.Or(k.identity, identity); identity != k.identity {
		return fmt.Errorf("the disk is %s, but the first login found %s", identity, k.identity)
	}
	offset, length, err := k.extent(disk.Size)
	if err != nil {
		return err
	}
	return use(disk, offset, length)
}

// survey finds out, before anything is measured, that a transport works and what it allows.
func (k *comparison) survey(iser bool) (r report, err error) {
	err = k.withDisk(iser, func(disk *initiator.Disk, _, length int64) error {
		limit := min(int64(disk.MaxTransfer), length)
		r, k.block, k.largest = newReport(disk.Info()), int64(disk.BlockSize), min(limit, cmp.Or(k.largest, limit))
		return nil
	})
	return r, err
}

// sizes returns --bs, or else three sizes that are cut to suit the disk.
func (k *comparison) sizes() (sizes []cli.Size) {
	if k.bsGiven {
		return []cli.Size{k.BS}
	}
	for _, size := range []int64{4 << 10, 64 << 10, 1 << 20} {
		sizes = append(sizes, cli.Size(max(1, min(size, k.largest)/k.block)*k.block))
	}
	return slices.Compact(sizes)
}

// measure lets the transports take turns, also at going first, so that a disturbance falls on both alike.
func (k *comparison) measure(size cli.Size, depth int) (compareRow, error) {
	k.options.Depth = depth
	runs := map[bool][]figures{}
	for round := range compareRuns {
		for _, iser := range []bool{round%2 == 1, round%2 == 0} {
			err := k.withDisk(iser, func(disk *initiator.Disk, offset, length int64) error {
				workload, err := k.workload(disk, size, depth, offset, length)
				if err != nil {
					return err
				}
				result, err := diskio.Bench(disk, workload)
				if err == nil {
					runs[iser] = append(runs[iser], newFigures(size, result))
				}
				return err
			})
			if err != nil {
				return compareRow{}, err
			}
		}
	}
	return newCompareRow(size, depth, runs[false], runs[true]), nil
}
