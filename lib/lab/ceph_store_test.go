package lab_test

// The store of a Ceph image: deletion and shrinking, full pools, and discards.

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/lab"
	"rdmastor/pdu/scsi"
)

// shortWatchTimeoutConfig has watches expire after 5 seconds, and clients ping them every second.
const shortWatchTimeoutConfig = `[osd.0]
osd client watch timeout = 5
[client]
objecter tick interval = 1
ms max backoff = 1
`

func startCephWithConfig(t *testing.T, extraConfig string) *cephRig {
	t.Helper()
	l := hostLab(t)
	ceph := l.StartCeph(t, extraConfig)
	return &cephRig{Lab: l, Ceph: ceph, machines: [2]lab.Gateway{ceph.Gateway(t, 1), ceph.Gateway(t, 2)}}
}

// newBlockCommand returns a READ(16) or WRITE(16) of data at a byte offset.
func newBlockCommand(opcode scsi.Opcode, offset int, data []byte) *initiator.Command {
	command := &initiator.Command{CDB: [16]byte{0: byte(opcode)}, Write: opcode == scsi.Write16, Data: data}
	binary.BigEndian.PutUint64(command.CDB[2:], uint64(offset/512))
	binary.BigEndian.PutUint32(command.CDB[10:], uint32(len(data)/512))
	return command
}

// A lunClient sends its commands to one LUN.
type lunClient struct {
	client
	lun uint16
}

func (c lunClient) Do(command *initiator.Command) error {
	command.LUN = c.lun
	return c.client.Do(command)
}

// loginToLUN returns a session whose unit attention has been cleared.
func (r *cephRig) loginToLUN(t *testing.T, g *gateway, lun int, name string) lunClient {
	t.Helper()
	c := lunClient{r.login(t, g, lab.TCP, name), uint16(lun)}
	expectGood(t, "the first read", c.Do(newBlockCommand(scsi.Read16, 0, make([]byte, 512))))
	return c
}

func expectGood(t *testing.T, description string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: expected GOOD, got %v", description, err)
	}
}

func expectSense(t *testing.T, description string, err error, key scsi.SenseKey, code scsi.SenseCode) {
	t.Helper()
	if status, ok := errors.AsType[*initiator.StatusError](err); !ok || status.Sense.Key != key || status.Sense.Code != code {
		t.Errorf("%s: expected %v, got %v", description, scsi.Sense{Key: key, Code: code}, err)
	}
}

func (r *cephRig) waitForStoreError(t *testing.T, g *gateway, index int, state, text string) {
	t.Helper()
	r.Eventually(t, func() error {
		if store := g.Status(t).Stores[index]; store.State != state || !strings.Contains(store.Error, text) {
			return fmt.Errorf("store %d: expected state %s and error %q, got %+v", index, state, text, store)
		}
		return nil
	})
}

func TestCephImageChangedAfterWatchExpiry(t *testing.T) {
	r := startCephWithConfig(t, shortWatchTimeoutConfig)
	t.Run("stopped process", func(t *testing.T) {
		r.testWatchExpiry(t, "stopped", func(g *gateway) func() {
			g.Signal(syscall.SIGSTOP) // Delivery is asynchronous.
			g.Until(t, `! grep -h '^State' /proc/"$1"/task/*/status | grep -v stopped`, strconv.Itoa(g.PID(t)))
			return func() { g.Signal(syscall.SIGCONT) }
		})
	})
	t.Run("network partition", func(t *testing.T) {
		r.testWatchExpiry(t, "partitioned", func(g *gateway) func() { return g.machine.CutOff(t) })
	})
}

// testWatchExpiry deletes and shrinks images between the call of disconnect and that of its result.
func (r *cephRig) testWatchExpiry(t *testing.T, prefix string, disconnect func(*gateway) (reconnect func())) {
	const offset = 6 << 20 // past the end of the shrunk image
	const deletedLUN, shrunkLUN, unchangedLUN, idleLUN = 0, 1, 2, 3
	var disks []string
	for lun := range idleLUN + 1 {
		disks = append(disks, r.Create(t, prefix+strconv.Itoa(lun), "8M"))
	}
	g := r.serve(t, 0, disks...)
	g.AwaitReady(t)
	var readers, writers [idleLUN]lunClient
	var reads, writes [idleLUN]*initiator.Command
	for lun := range readers {
		writers[lun] = r.loginToLUN(t, g, lun, fmt.Sprint("writer", lun))
		expectGood(t, "the first write", writers[lun].Do(newBlockCommand(scsi.Write16, offset, bytes.Repeat([]byte{1}, 512))))
	}
	for lun := range readers {
		readers[lun] = r.loginToLUN(t, g, lun, fmt.Sprint("reader", lun))
		reads[lun], writes[lun] = newBlockCommand(scsi.Read16, offset, make([]byte, 512)), newBlockCommand(scsi.Write16, offset+512, make([]byte, 512))
	}
	// runCommands returns a channel that receives once for each completed command.
	runCommands := func(clients []lunClient, commands []*initiator.Command) chan struct{} {
		completions := make(chan struct{}, len(clients))
		for lun, c := range clients {
			go func() {
				commands[lun].Err = c.Do(commands[lun])
				completions <- struct{}{}
			}()
		}
		return completions
	}

	reconnect := disconnect(g)
	readCompletions := runCommands(readers[:], reads[:]) // In a partition, these reach librbd before the lease expires.
	r.Admin.Until(t, `for lun in 0 1 2 3; do rbd status "rbd/$1$lun" | grep 'Watchers: none'; done`, prefix)
	r.Admin.Run(t, `rbd rm "rbd/${1}0"; rbd resize --allow-shrink --size 4M "rbd/${1}1"; rbd rm "rbd/${1}3"`, prefix)
	const listObjects = "rados -p rbd ls | grep rbd_data | sort"
	expectedObjects := r.Admin.Run(t, listObjects)
	writeCompletions := runCommands(writers[:], writes[:])
	time.Sleep(200 * time.Millisecond) // for the writes to reach the gateway
	reconnect()
	for range readers {
		<-readCompletions
		<-writeCompletions
	}

	for _, lun := range []int{deletedLUN, shrunkLUN} {
		expectSense(t, fmt.Sprint("read of LUN ", lun), reads[lun].Err, scsi.MediumError, scsi.UnrecoveredReadError)
		expectSense(t, fmt.Sprint("write to LUN ", lun), writes[lun].Err, scsi.MediumError, scsi.WriteError)
	}
	expectGood(t, "I/O to the unchanged image", errors.Join(reads[unchangedLUN].Err, writes[unchangedLUN].Err))
	if objects := r.Admin.Run(t, listObjects); objects != expectedObjects {
		t.Errorf("expected the data objects\n%sgot\n%s", expectedObjects, objects)
	}
	if t.Failed() {
		return
	}
	r.waitForStoreError(t, g, deletedLUN, "failed", "has been deleted")
	r.waitForStoreError(t, g, shrunkLUN, "failed", "has shrunk")
	r.waitForStoreError(t, g, unchangedLUN, "ready", "")
	r.waitForStoreError(t, g, idleLUN, "failed", "has been deleted")
}

// frequentStatisticsConfig has the monitor learn of an OSD's and a pool's usage within seconds.
const frequentStatisticsConfig = `[osd.0]
osd heartbeat interval = 1
[mon.a]
mon tick interval = 1
[mgr]
mgr tick period = 1
mgr stats period = 1
`

func newUnmapCommand(offset, length int) *initiator.Command {
	parameters := make([]byte, 24)
	parameters[1], parameters[3] = 22, 16
	binary.BigEndian.PutUint64(parameters[8:], uint64(offset/512))
	binary.BigEndian.PutUint32(parameters[16:], uint32(length/512))
	return &initiator.Command{CDB: [16]byte{0: byte(scsi.Unmap), 8: byte(len(parameters))}, Write: true, Data: parameters}
}

// newRegisterCommand returns a PERSISTENT RESERVE OUT with the action REGISTER AND IGNORE EXISTING KEY.
func newRegisterCommand(key byte) *initiator.Command {
	parameters := make([]byte, 24)
	parameters[15] = key
	return &initiator.Command{CDB: [16]byte{0: byte(scsi.PersistentReserveOut), 1: 6, 8: byte(len(parameters))}, Write: true, Data: parameters}
}

func TestCephFullPool(t *testing.T) {
	r := startCephWithConfig(t, frequentStatisticsConfig)
	setFullRatio := func(t *testing.T, ratio string) {
		r.Admin.Run(t, `printf "osd set-%s-ratio %s\n" nearfull "$1" backfillfull "$1" full "$1" | ceph`, ratio)
	}
	setQuota := func(t *testing.T, byteCount string) {
		r.Admin.Run(t, `ceph osd pool set-quota rbd max_bytes "$1"`, byteCount)
	}
	t.Run("full OSD", func(t *testing.T) {
		g := r.serve(t, 0, "--gateway", "1", r.Create(t, "osd", "16M"))
		r.testFullPool(t, g, "full OSD", func() { setFullRatio(t, "0.0001") }, func() { setFullRatio(t, "0.9") })
	})
	t.Run("exclusive lock and object map", func(t *testing.T) {
		r.Admin.Run(t, "rbd create --size 16M rbd/locked")
		g := r.serve(t, 0, "rbd:rbd/locked:id=gateway")
		r.testFullPool(t, g, "full OSD", func() { setFullRatio(t, "0.0001") }, func() { setFullRatio(t, "0.9") })
	})
	t.Run("quota", func(t *testing.T) {
		r.StartManager(t)
		g := r.serve(t, 0, "--gateway", "1", r.Create(t, "quota", "16M"))
		r.testFullPool(t, g, "reached its quota", func() { setQuota(t, "1") }, func() { setQuota(t, "0") })
	})
}

// testFullPool expects g to serve one image of 16 MiB.
func (r *cephRig) testFullPool(t *testing.T, g *gateway, expectedCause string, fillPool, freePool func()) {
	const objectSize, holeOffset, unallocatedOffset = 4 << 20, 1 << 20, 12 << 20
	const isFull = `ceph osd pool ls detail | grep "'rbd'.*flags.*full"`
	data := bytes.Repeat([]byte{1}, 512)
	g.AwaitReady(t)
	c := r.loginToLUN(t, g, 0, "before")
	for _, offset := range []int{0, objectSize - 512, objectSize, 2 * objectSize} {
		expectGood(t, "a write before the pool is full", c.Do(newBlockCommand(scsi.Write16, offset, data)))
	}
	fillPool()
	defer freePool()
	r.Admin.Until(t, isFull)

	checkCommands := func(phase string, unmapOffset int) {
		buffer := make([]byte, 512)
		expectGood(t, phase+", READ", c.Do(newBlockCommand(scsi.Read16, 0, buffer)))
		if !bytes.Equal(buffer, data) {
			t.Errorf("%s: READ returned %x", phase, buffer)
		}
		expectSense(t, phase+", WRITE", c.Do(newBlockCommand(scsi.Write16, unallocatedOffset, data)), scsi.DataProtect, scsi.SpaceAllocationFailed)
		r.waitForStoreError(t, g, 0, "ready", expectedCause)
		// Ceph itself accepts this write, although it allocates space.
		r.Eventually(t, func() error {
			if c.Do(newBlockCommand(scsi.Write16, holeOffset, data)) == nil {
				return errors.New("a write into a hole of an existing object succeeded")
			}
			return nil
		})
		expectGood(t, phase+", PERSISTENT RESERVE OUT", c.Do(newRegisterCommand(1)))
		if slices.Contains(g.args, "--gateway") { // Otherwise it is a read followed by a plain write.
			expectGood(t, phase+", COMPARE AND WRITE", c.send(scsi.CompareAndWrite, true, bytes.Repeat(data, 2)))
		}
		expectGood(t, phase+", UNMAP", errors.Join(c.Do(newUnmapCommand(unmapOffset, objectSize)), c.Do(newUnmapCommand(holeOffset, 64<<10))))
		expectGood(t, phase+", READ after UNMAP", c.Do(newBlockCommand(scsi.Read16, unmapOffset, buffer)))
		if !bytes.Equal(buffer, make([]byte, 512)) {
			t.Errorf("%s: READ after UNMAP returned %x", phase, buffer)
		}
	}
	checkCommands("in a full pool", objectSize)

	c.Close()
	g.Kill(t) // The next process must blocklist this one.
	g.start(t)
	g.AwaitReady(t)
	c = r.loginToLUN(t, g, 0, "restarted")
	checkCommands("after a crash", 2*objectSize)

	c.Close()
	g.Stop(t)
	r.Admin.Run(t, "timeout 20 rados -p rbd rm --force-full rdmastor.gateways")
	g.start(t)
	g.AwaitReady(t)
	c = r.loginToLUN(t, g, 0, "new")
	checkCommands("with a new record object", 2*objectSize)

	r.Admin.Run(t, isFull)
	freePool()
	r.Eventually(t, func() error { return c.Do(newBlockCommand(scsi.Write16, unallocatedOffset, data)) })
}

// blueStoreConfig includes an admin socket, without which an OSD does not answer ceph tell.
const blueStoreConfig = `[osd.0]
admin socket = DIR/osd.asok
osd objectstore = bluestore
bluestore block size = 1073741824
bluefs buffered io = true
`

func TestCephDiscardGranularity(t *testing.T) {
	const imageSize, expectedGranularity = 8 << 20, 64 << 10
	r := startCephWithConfig(t, blueStoreConfig)
	g := r.serve(t, 0, r.Create(t, "thin", strconv.Itoa(imageSize)+"B"))
	g.AwaitReady(t)
	c := r.loginToLUN(t, g, 0, "thin")
	blockLimits := make([]byte, 64)
	expectGood(t, "INQUIRY", c.Do(&initiator.Command{CDB: [16]byte{0: byte(scsi.Inquiry), 1: 1, 2: 0xb0, 4: byte(len(blockLimits))}, Data: blockLimits}))
	if granularity := binary.BigEndian.Uint32(blockLimits[28:]) * 512; granularity != expectedGranularity {
		t.Fatalf("expected an unmap granularity of %d bytes, got %d", expectedGranularity, granularity)
	}

	getAllocatedBytes := func() int {
		output := r.Admin.Run(t, `timeout 60 ceph tell osd.0 perf dump bluestore | grep -oP '"(bluestore_)?allocated": \K[0-9]+'`)
		return must(strconv.Atoi(strings.TrimSpace(output)))(t)
	}
	data := bytes.Repeat([]byte{1}, 1<<20)
	for offset := 0; offset < imageSize; offset += len(data) {
		expectGood(t, "WRITE", c.Do(newBlockCommand(scsi.Write16, offset, data)))
	}
	allocatedBytes := getAllocatedBytes()
	for offset := 0; offset < imageSize; offset += 2 * expectedGranularity { // None of these is at an object's end.
		expectGood(t, "UNMAP", c.Do(newUnmapCommand(offset, expectedGranularity)))
	}
	// The OSD also allocates a little for its own maps.
	freedBytes := allocatedBytes - getAllocatedBytes()
	if t.Logf("unmapping %d bytes freed %d", imageSize/2, freedBytes); freedBytes < imageSize/2*9/10 {
		t.Error("expected at least 90% of the unmapped bytes to be freed")
	}
}
