package lab_test

// Hosts that retry a write at another gateway, and hosts that answer no ping.

import (
	"fmt"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/lab"
	"rdmastor/pdu/scsi"
)

var failoverDelays = []time.Duration{0, 500 * time.Millisecond, 2 * time.Second}

func newBlockWrite(lba int, text string) *initiator.Command {
	return &initiator.Command{CDB: [16]byte{0: byte(scsi.Write16), 9: byte(lba), 13: 1}, Write: true, Data: fmt.Appendf(nil, "%-512s", text)}
}

// sendAndAbandon closes the connection as soon as the command has left.
func (c client) sendAndAbandon(command *initiator.Command) error {
	defer c.Close()
	c.Submit(command)
	c.Wake()
	_, err := c.Wait()
	return err
}

func (r *cephRig) freezeGateway(t testing.TB, g *gateway) (thaw func()) {
	t.Helper()
	g.Signal(syscall.SIGSTOP)
	r.Host.Until(t, `! grep -h '^State' /proc/"$1"/task/*/status | grep -v stopped`, strconv.Itoa(g.PID(t)))
	return func() { g.Signal(syscall.SIGCONT) }
}

func (r *cephRig) testFailoverLosesNoWrite(t *testing.T) {
	disk := r.Create(t, "failover", "8M")
	t.Run("two names with --single-owner", func(t *testing.T) {
		pair := r.servePair(t, "--single-owner", disk)
		r.checkFailover(t, pair, pair[0].machine.CutOff, time.Second, "-second", 0)
	})
	pair := r.servePair(t, disk)
	for name, startFault := range map[string]func(testing.TB) (endFault func()){
		"frozen":          func(t testing.TB) func() { return r.freezeGateway(t, pair[0]) },
		"packets dropped": pair[0].machine.CutOff,
	} {
		t.Run(name+" until expelled", func(t *testing.T) { r.checkFailover(t, pair, startFault, time.Minute, "", failoverDelays...) })
		for _, delay := range failoverDelays {
			t.Run(fmt.Sprint(name, " briefly, with a delay of ", delay), func(t *testing.T) { r.checkFailover(t, pair, startFault, delay+time.Second, "", delay) })
		}
	}
}

// checkFailover has one host for each delay and transport, and each writes a block of its own.
// The fault ends when the hosts have written, or after maxDuration. nameSuffix is added to the initiator name on its second path.
func (r *cephRig) checkFailover(t *testing.T, pair [2]*gateway, startFault func(testing.TB) func(), maxDuration time.Duration, nameSuffix string, delays ...time.Duration) {
	var failovers []func()
	for _, delay := range delays {
		for _, transport := range []lab.Transport{lab.TCP, lab.ISER} {
			lba := len(failovers)
			first, second := r.login(t, pair[0], transport, strconv.Itoa(lba)), r.login(t, pair[1], transport, strconv.Itoa(lba)+nameSuffix)
			if err := first.Do(newBlockWrite(lba, "initial")); err != nil {
				t.Fatal(err)
			}
			failovers = append(failovers, func() {
				err := first.sendAndAbandon(newBlockWrite(lba, "old"))
				time.Sleep(delay)
				for _, text := range []string{"old", "new"} {
					if err == nil {
						err = second.Do(newBlockWrite(lba, text))
					}
				}
				if err != nil {
					t.Errorf("%s with a delay of %v: %v", transport, delay, err)
				}
			})
		}
	}
	endFault := startFault(t)
	var hosts sync.WaitGroup
	for _, failover := range failovers {
		hosts.Go(failover)
	}
	finished := make(chan struct{})
	go func() {
		hosts.Wait()
		close(finished)
	}()
	select {
	case <-finished:
	case <-time.After(maxDuration):
	}
	endFault()
	<-finished

	// Once the first gateway writes again and has no session left, it holds no old write.
	r.awaitHealth(t, pair[0], "1 self, 2 up")
	pair[0].AwaitReady(t)
	last := r.login(t, pair[0], lab.TCP, "last")
	if err := last.sendAndWaitForLogout(newBlockWrite(len(failovers), "last")); err != nil {
		t.Fatal(err)
	}
	r.Eventually(t, func() error {
		if sessions := pair[0].Status(t).Sessions; len(sessions) > 0 {
			return fmt.Errorf("gateway 1 still has the sessions %v", sessions)
		}
		return nil
	})
	r.expectImage(t, "failover", strings.Repeat(fmt.Sprintf("%-512s", "new"), len(failovers)))
}

func (c client) sendAndWaitForLogout(command *initiator.Command) error {
	if err := c.Do(command); err != nil {
		return err
	}
	return c.Logout()
}

// writingBootSector has the BIOS copy the disk's second sector to its third, and ends QEMU.
const writingBootSector = "\x31\xc0\x8e\xd8\x8e\xc0" + // ds = es = 0
	"\xb8\x01\x02\xb9\x02\x00\xb6\x00\xbb\x00\x7e\xcd\x13" + // int 13h: read sector 2 to 7e00
	"\x52\xb4\x86\xb9\x20\x00\x31\xd2\xcd\x15\x5a" + // int 15h: wait 2 seconds
	"\xb8\x01\x03\xb9\x03\x00\xb6\x00\xbb\x00\x7e\xcd\x13" + // int 13h: write it to sector 3
	"\xe6\xf4" // isa-debug-exit

// iPXE answers no ping. It logs in again when a command times out, so one session shows that its write did not stall.
func (r *cephRig) testBootFirmwareWrites(t *testing.T) {
	lab.Install(t, "qemu-system-x86", "ipxe-qemu")
	directory := r.TempDir(t)
	r.Host.WriteFile(t, directory+"/script", []byte("#!ipxe\nsanboot iscsi:10.0.2.2::3261::"+targetName+"\n"))
	serveFiles(t, r.Lab, directory)
	sector := fmt.Sprintf("%-512s", "copied")
	contents := writingBootSector + strings.Repeat("\x00", 510-len(writingBootSector)) + "\x55\xaa" + sector
	r.Host.WriteFile(t, directory+"/disk", []byte(contents))
	for i, options := range [][]string{nil, {"--gateway", "1"}} {
		name := fmt.Sprint("boot", i)
		r.Admin.Run(t, `truncate -s 16M "$1"; rbd import --no-progress --image-feature layering "$1" "rbd/$2"`, directory+"/disk", name)
		iserd := r.Admin.StartDaemon(t, "iserd", append(options, "--listen", "127.0.0.1:3261", "--allow", "any", "--rdma", "off",
			"--name", targetName, "--data-dir", r.Host.TempDir(t), "rbd:rbd/"+name)...)
		iserd.AwaitReady(t)
		r.Host.Run(t, `echo 1 >"$1/debug_level"`, iserd.StateDir)
		r.Host.Try(t, bootGuest, "-device", "isa-debug-exit,iobase=0xf4")
		r.expectImage(t, name, contents+sector)
		if sessionCount := strings.Count(iserd.Output(), "session began"); sessionCount != 1 {
			t.Errorf("with the options %q iPXE had %d sessions, expected 1:\n%s", options, sessionCount, iserd.Output())
		}
		iserd.Stop(t)
	}
}

// testRecord has one gateway with two Ceph users, and a record with the entry of a deleted image.
func (r *cephRig) testRecord(t *testing.T) {
	const printRecord = `for key in $(rados -p rbd listomapkeys rdmastor.gateways); do rados -p rbd getomapval rdmastor.gateways "$key" /dev/stdout; done`
	disk := r.Create(t, "kept", "8M")
	g := r.serve(t, 0, "--gateway", "1", disk, strings.Replace(r.Create(t, "deleted", "8M"), "id=gateway", "id=admin", 1))
	g.AwaitReady(t)
	r.awaitHealth(t, g, "1 self")
	g.Stop(t)
	id := strings.TrimSpace(r.Admin.Run(t, `rbd info rbd/deleted | awk '$1 == "id:" { print $2 }'`))
	r.Admin.Run(t, `record=$(`+printRecord+`); [[ $record == *"$1"* ]]; rbd rm --no-progress rbd/deleted`, id)
	r.serve(t, 0, "--gateway", "1", disk).AwaitReady(t)
	r.Admin.Until(t, `record=$(`+printRecord+`); [[ $record != *"$1"* && $record == *'"image"'* ]]`, id)
}

func TestCephFailover(t *testing.T) {
	r := prepareCeph(t, hostLab(t))
	t.Run("no write is lost", r.testFailoverLosesNoWrite)
	t.Run("record", r.testRecord)
	t.Run("boot firmware writes", r.testBootFirmwareWrites)
}

// addOSD starts OSD number id.
func (r *cephRig) addOSD(t *testing.T, id int) *lab.Process {
	t.Helper()
	options := []string{r.Home, strconv.Itoa(id)}
	r.Admin.Run(t, `cd "$1"; mkdir "osd$2"; ceph osd create
		ceph auth get-or-create "osd.$2" mon 'allow profile osd' osd 'allow *' >>keyring
		ceph-osd --mkfs -i "$2" --osd-data "$1/osd$2" --no-mon-config`, options...)
	return r.Admin.Start(t, `exec ceph-osd -f -i "$2" --osd-data "$1/osd$2"`, options...)
}

func TestGatewaysSurviveLossOfOneOfThreeOSDs(t *testing.T) {
	needFull(t, "TestCephFailover has one OSD")
	const writeCount = 200
	r := prepareCeph(t, hostLab(t))
	osds := []*lab.Process{r.OSD, r.addOSD(t, 1), r.addOSD(t, 2)}
	r.Admin.Run(t, "ceph osd pool set rbd size 3; ceph osd pool set rbd min_size 2")
	r.Admin.Until(t, `ceph osd stat | grep '3 up'`)
	pair := r.servePair(t, r.Create(t, "replicated", "8M"))
	primary := must(strconv.Atoi(strings.TrimSpace(r.Admin.Run(t, `ceph osd map rbd rdmastor.gateways | sed 's/.* p\([0-9]*\))$/\1/'`))))(t)

	// One host alternates between the gateways, so the record changes all the time.
	paths := [2]client{r.login(t, pair[0], lab.ISER, "host"), r.login(t, pair[1], lab.ISER, "host")}
	var expected strings.Builder
	for i := range writeCount {
		if i == writeCount/2 {
			osds[primary].Signal(syscall.SIGKILL)
		}
		command := newBlockWrite(i, strconv.Itoa(i))
		if expected.Write(command.Data); paths[i%2].Do(command) != nil {
			t.Fatalf("write %d: %v", i, command.Err)
		}
	}
	r.Admin.Until(t, `ceph osd stat | grep '2 up'`)
	r.expectImage(t, "replicated", expected.String())
	r.awaitHealth(t, pair[0], "1 self, 2 up")
}
