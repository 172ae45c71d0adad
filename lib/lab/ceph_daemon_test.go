package lab_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"rdmastor/internal/iscsi/initiator"
	"rdmastor/lab"
	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/scsi"
)

func TestCephDaemon(t *testing.T) {
	r := prepareCeph(t, hostLab(t))
	t.Run("restart with many images", r.testRestartWithManyImages)
	t.Run("opening LUN", r.testOpeningLUN)
	t.Run("access comparison", r.testAccessComparison)
	t.Run("lost cluster", r.testLostCluster)
}

func readFirstBlock(c client, lun int) error {
	return c.Do(&initiator.Command{LUN: uint16(lun), CDB: [16]byte{0: byte(scsi.Read16), 13: 1}, Data: make([]byte, 512)})
}

func (r *cephRig) testRestartWithManyImages(t *testing.T) {
	imageCount := 20
	if lab.Full() {
		imageCount = 200
	}
	args := []string{"--gateway", "1"}
	for i := range imageCount {
		args = append(args, r.Create(t, fmt.Sprint("many", i), "4M"))
	}
	g := r.serve(t, 0, args...)
	g.AwaitReady(t)
	startTime := time.Now()
	g.Restart(t)
	c := r.login(t, g, lab.TCP, "")
	for lun := imageCount - 1; lun >= 0; lun-- {
		if err := readFirstBlock(c, lun); err != nil {
			t.Errorf("LUN %d: %v", lun, err)
		}
	}
	t.Logf("%d LUNs were read %v after the restart began", imageCount, time.Since(startTime))
}

func (r *cephRig) testOpeningLUN(t *testing.T) {
	disk, reconnect := r.Create(t, "opening", "4M"), r.machines[0].CutOff(t)
	c := r.login(t, r.serve(t, 0, disk), lab.TCP, "")
	result := make(chan error, 1)
	go func() { result <- readFirstBlock(c, 0) }()
	time.Sleep(time.Second)
	reconnect()
	if err := <-result; err != nil {
		t.Errorf("a read that began before the image had opened: %v", err)
	}
}

// waitForAccess waits until g's status has the expected access and differing images for the other gateway.
func (r *cephRig) waitForAccess(t *testing.T, g *gateway, expectedAccess, expectedImages string) {
	t.Helper()
	r.Eventually(t, func() error {
		var status struct {
			Gateways []struct {
				Health          string `json:"health"`
				Access          string `json:"access"`
				DifferingImages string `json:"differing_images"`
			} `json:"gateways"`
		}
		if err := json.Unmarshal([]byte(g.Command(t, "status", "--json").Stdout), &status); err != nil {
			return err
		}
		for _, other := range status.Gateways {
			if other.Health != "self" && other.Access == expectedAccess && other.DifferingImages == expectedImages {
				return nil
			}
		}
		return fmt.Errorf("the gateways are %+v, expected access %q for %q", status.Gateways, expectedAccess, expectedImages)
	})
}

func (r *cephRig) testAccessComparison(t *testing.T) {
	const tpg, acl = "/iscsi/" + targetName + "/tpg1", "/iscsi/" + targetName + "/tpg1/acls/iqn.2026-01.com.example:host"
	r.Create(t, "compared", "4M")
	runCLI := func(g *gateway, line string) (warnings string) {
		t.Helper()
		result := g.Command(t, append([]string{"cli"}, strings.Fields(line)...)...)
		if result.Status != 0 {
			t.Fatal(result)
		}
		return result.Stderr
	}
	var pair [2]*gateway
	for i, machine := range r.machines {
		directory := r.Host.TempDir(t)
		pair[i] = &gateway{machine: machine, args: []string{"--gateway", strconv.Itoa(i + 1), "--start-empty", "--config", directory + "/saved.json", "--data-dir", directory}}
		pair[i].start(t)
		for _, line := range []string{
			"/backstores/user:rbd create disk 4M rbd/compared;id=gateway", "/iscsi create " + targetName,
			tpg + "/luns create /backstores/user:rbd/disk", tpg + "/acls create iqn.2026-01.com.example:host",
			acl + " set auth userid=user password=first-password",
		} {
			runCLI(pair[i], line)
		}
	}
	r.waitForAccess(t, pair[0], "same", "")

	for _, line := range []string{acl + " set auth password=second-password", "/iscsi delete " + targetName} {
		if warnings := runCLI(pair[0], line); !strings.Contains(warnings, "gateway 2 (") || !strings.Contains(warnings, "rbd/compared") {
			t.Errorf("%s: expected a warning about gateway 2, got %q", line, warnings)
		}
		if result := pair[0].Command(t, "reload"); result.Status != 0 || !strings.Contains(result.Stdout+result.Stderr, "gateway 2 (") {
			t.Errorf("reload: expected a warning about gateway 2, got %v", result)
		}
		for _, g := range pair {
			r.waitForAccess(t, g, "differs", "rbd/compared")
		}
		if text := pair[1].Command(t, "status").Stdout; !strings.Contains(text, "\tdiffers\trbd/compared\n") {
			t.Errorf("status does not show the difference:\n%s", text)
		}
		if warnings := runCLI(pair[1], line); strings.Contains(warnings, "gateway 1 (") {
			t.Errorf("%s: the gateways are equal again, but got %q", line, warnings)
		}
		r.waitForAccess(t, pair[0], "same", "")
	}
	pair[1].Stop(t) // It has no open image, and must still leave the pool.
	r.awaitHealth(t, pair[0], "1 self")
}

func (r *cephRig) testLostCluster(t *testing.T) {
	pair := r.servePair(t, r.Create(t, "lost", "4M"))
	r.awaitHealth(t, pair[0], "1 self, 2 up")
	r.login(t, pair[0], lab.TCP, "tcp")
	r.login(t, pair[0], lab.ISER, "iser")
	reconnect := r.machines[0].CutOff(t)
	r.Eventually(t, func() error {
		if sessions := pair[0].Status(t).Sessions; len(sessions) > 0 {
			return fmt.Errorf("the gateway still has the sessions %+v", sessions)
		}
		return nil
	})
	if reports := fmt.Sprint(pair[0].Status(t).Errors); !strings.Contains(reports, "has lost Ceph") { // A ping timeout also ends them.
		t.Errorf("the sessions ended for another cause: %s", reports)
	}
	url := must(initiator.ParseURL(pair[0].target.URL(lab.TCP)))(t)
	err := r.OnHostNetwork(func() error {
		session, err := initiator.Dial(url, initiator.Options{InitiatorName: lab.GuestInitiator, Timeout: 5 * time.Second})
		if err == nil {
			session.Close()
		}
		return err
	})
	if refusal, ok := errors.AsType[*initiator.LoginError](err); !ok || refusal.Status != iscsi.LoginServiceUnavailable {
		t.Errorf("a login without Ceph returned %v, expected %v", err, iscsi.LoginServiceUnavailable)
	}
	reconnect()
	pair[0].AwaitReady(t)
	r.write(t, pair[0], "after the outage")
}

func TestLinuxWaitsForAnOpeningLUN(t *testing.T) {
	r := prepareCeph(t, siwLab(t))
	disk, host := r.Create(t, "scanned", "4M"), r.OpenISCSI(t)
	reconnect := r.machines[0].CutOff(t)
	g := r.serve(t, 0, disk)
	waitForBusyAnswers := func() {
		t.Helper()
		g.Until(t, `"$1" status --json --state-dir "$2" | grep -E '"errors": *[0-9]{2}'`, r.Build(t, "rdmastor/iserd"), g.StateDir)
	}

	t.Log("a scan")
	var reconnecting sync.WaitGroup
	defer reconnecting.Wait()
	reconnecting.Go(func() { // iscsiadm returns only after the scan.
		waitForBusyAnswers()
		reconnect()
	})
	session := host.Login(t, lab.ISER, g.target)
	reconnecting.Wait()
	device := session.Disk(t, 0)

	t.Log("a write across a start")
	g.Stop(t)
	writer := r.Guest.Start(t, `echo after the start | dd of="$1" conv=nocreat,sync,fsync oflag=direct`, device)
	reconnect = r.machines[0].CutOff(t)
	g.start(t)
	waitForBusyAnswers()
	reconnect()
	writer.Wait(t)
	r.expectImage(t, "scanned", "after the start")
	host.Guest.Run(t, "iscsiadm -m node --logout") // The cleanup would stop the target first, and wait for replacement_timeout.
}
