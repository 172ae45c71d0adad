package lab_test

// The recipes for a target that is in service. It runs on the host, without systemd.

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"rdmastor/lab"
)

const noSystemd = "systemctl() { :; }\n"

// The guest is the recipes' host1.
var host1IsTheGuest = []string{"iqn.2026-01.com.example:host1", lab.GuestInitiator}

// maskedTarget starts iserd as its unit would, and runs the target's part of the masking recipe.
func maskedTarget(t *testing.T, l *lab.Lab, e *examples) terminal {
	t.Helper()
	lab.Install(t, "python3-rtslib-fb") // for its folder in /etc, which the terminal hides
	target := openTerminal(t, l, l.Host, "iserd", "iscsiadm")
	target.prelude += "export TARGETCLI_HOME=/srv/targetcli\n"
	target.leave(t, "iserd --start-empty --config /etc/rtslib-fb-target/saveconfig.json --data-dir /srv/data", iserdRuns)
	target.shows(t, noSystemd+e.take("disk1.img"), "Configuration saved")
	return target
}

// as returns the arguments with which iscsiadm -m io reaches a LUN as one of the recipes' hosts.
func as(name, credentials string, lun int) string {
	return fmt.Sprintf(" --initiator-name %s iser://%s127.0.0.1/iqn.2026-01.com.example:store/%d\n", name, credentials, lun)
}

const (
	host2       = "iqn.2026-01.com.example:host2"
	host2Secret = "host2%secret-of-host2@"
)

func followLUNRecipes(t *testing.T, blocks []string) {
	const info = "iscsiadm -m io -o info"
	l, e := siwLab(t), examplesFrom(t, blocks, host1IsTheGuest...)
	target := maskedTarget(t, l, e)
	host := terminal{Machine: l.Initiator(t, lab.Ours).Guest}
	defer host.Try(t, "iscsiadm -m node --logout")
	hostHas := func(gibibytes string) {
		t.Helper()
		host.Until(t, `[[ $(for file in /sys/block/sd*/size; do echo $(($(<$file) >> 21)); done | sort -n | xargs) == "$1" ]]`, gibibytes)
	}

	t.Log("masking and CHAP")
	host.shows(t, e.take("--login"))
	hostHas("10")
	target.shows(t, info+as(host2, host2Secret, 0), "21474836480")
	target.shows(t, mustFail(info+as(host2, "", 0)), "(?i)auth")
	target.shows(t, mustFail(info+as(host2, "host1%secret-of-host1@", 0)), "(?i)auth")

	t.Log("adding, growing and removing")
	target.shows(t, e.take("create disk3"))
	listing := host.shows(t, e.take("--rescan"))
	hostHas("10 30")
	target.shows(t, mustFail(info+as(host2, host2Secret, 1)+info+as(host2, host2Secret, 3)), "LUN")
	target.shows(t, e.take("resize"))
	host.shows(t, e.take("--rescan"))
	hostHas("10 40")
	added := regexp.MustCompile(`Lun: 1\s+Attached scsi disk (sd\w+)`).FindStringSubmatch(listing)
	if added == nil {
		t.Fatalf("LUN 1 has no disk in\n%s", listing)
	}
	host.shows(t, strings.ReplaceAll(e.take("sdX"), "sdX", added[1]))
	target.shows(t, e.take("delete lun3")+`[[ -s disk3.img && $(</etc/rtslib-fb-target/saveconfig.json) != *disk3* ]]`)
	hostHas("10")

	t.Log("changing a secret")
	withOld, withNew := info+as(lab.GuestInitiator, "host1%secret-of-host1@", 0), info+as(lab.GuestInitiator, "host1%new-secret-of-host1@", 0)
	target.shows(t, e.take("second_password=new")+withOld+withNew)
	host.shows(t, e.take("-v new-secret"))
	target.shows(t, e.take("auth password=new")+withNew+mustFail(withOld))
	target.shows(t, `iserd status | awk '$1 == "session" {print $2}' | while read -r id; do iserd disconnect "$id" || true; done`)
	host.Until(t, `grep -x new-secret-of-host1 /sys/class/iscsi_session/*/password && grep -x LOGGED_IN /sys/class/iscsi_session/*/state`)
}

// maskingExamples is for a test that only starts from that recipe.
func maskingExamples(t *testing.T) *examples {
	return &examples{t, codeBlocks(t, recipesPage, "### "+maskingRecipe), strings.NewReplacer(host1IsTheGuest...)}
}

func findSlowHost(t *testing.T, blocks []string) {
	e := examplesFrom(t, blocks)
	target := maskedTarget(t, hostLab(t), maskingExamples(t))
	target.shows(t, e.take("max_iops=500"))
	// The fields are IOPS, READ, WRITE, MEAN, DISK, P99, CMDS and HELD.
	target.shows(t, "iscsiadm -m io -o bench --time 20 "+strings.TrimSpace(as(host2, host2Secret, 0))+" >/dev/null &\n"+e.take("iserd top"),
		`(?m)^host\t`+host2+`\t[1-5]\d\d(\.\d+)?(\t\S+){6}\t[1-9]`)
}

func useTwoPaths(t *testing.T, blocks []string) {
	needFull(t, "TestMultipath covers the target's part")
	const secondIP = "192.0.2.3"
	l, setup, e := siwLab(t), maskingExamples(t), examplesFrom(t, blocks, "198.51.100.1", secondIP)
	l.Host.Run(t, `ip addr add "$1/24" dev data`, secondIP)
	t.Cleanup(func() { l.Host.Run(t, `ip addr del "$1/24" dev data`, secondIP) })
	prepareMultipath(t, l)
	target := maskedTarget(t, l, setup)
	host := terminal{Machine: l.Initiator(t, lab.Ours).Guest}
	t.Cleanup(func() { host.Try(t, "iscsiadm -m node --logout") })

	host.shows(t, setup.take("--login")+e.take("--login"))
	startMultipathd(t, l, noSystemd+e.take("multipath.conf"))
	listing := host.Until(t, "listing=$("+e.take("multipath -ll")+`); [[ $(grep -c 'active ready' <<<"$listing") == 2 ]]; echo "$listing"`)
	host.Until(t, `echo through the map | dd of="/dev/mapper/$1" conv=nocreat,sync,fsync oflag=direct`, strings.Fields(listing)[0])
	target.shows(t, "head -c 16 disk1.img", "through the map")
}

const prometheusConfig = `
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [iserd.yml]
scrape_configs: [{job_name: node, static_configs: [{targets: ["127.0.0.1:9100"]}]}]
`

func alertWithPrometheus(t *testing.T, blocks []string) {
	needFull(t, "it installs Prometheus")
	lab.Install(t, "prometheus", "prometheus-node-exporter")
	l, e := hostLab(t), examplesFrom(t, blocks, "/var/lib/prometheus/node-exporter", "/srv", "/etc/prometheus", "/srv")
	root := openTerminal(t, l, l.Host, "iserd", "iscsiadm")
	stop := root.leave(t, "truncate -s 1M disk; iserd disk --data-dir /srv/data --name "+targetName, iserdRuns)
	rules := e.take("groups:")
	root.WriteFile(t, "/srv/iserd.yml", []byte(rules))
	root.WriteFile(t, "/srv/prometheus.yml", []byte(prometheusConfig))
	root.shows(t, e.take("ln -s")+e.take("promtool"), "SUCCESS")
	root.Start(t, "exec prometheus-node-exporter --web.listen-address 127.0.0.1:9100 "+
		"--collector.disable-defaults --collector.textfile --collector.textfile.directory /srv")
	root.Start(t, "exec prometheus --web.listen-address 127.0.0.1:9090 --config.file /srv/prometheus.yml --storage.tsdb.path /srv/tsdb")
	const query = "promtool query instant http://127.0.0.1:9090 "
	await := func(series string) { t.Helper(); root.Until(t, query+`"$1" | grep '=>'`, series) }

	const read = "iscsiadm -m io -o read --timeout 1 iscsi://127.0.0.1/" + targetName + "/0 >/dev/null\n"
	root.shows(t, read)
	for _, metric := range regexp.MustCompile(`iserd_\w+`).FindAllString(rules, -1) {
		await(metric)
	}
	root.shows(t, query+"ALERTS", `^\s*$`)

	root.shows(t, "truncate -s 0 disk\n"+mustFail(read)+"\nfor _ in {1..8}; do\n"+
		mustFail("iscsiadm -m io -o info iscsi://127.0.0.1/iqn.2026-01.test.lab:unknown/0\n")+"\ndone")
	for _, alert := range []string{"DiskNotReady", "DiskErrors", "LoginsFailing"} {
		await(`ALERTS{alertname="` + alert + `"}`)
	}
	stop()
	await(`ALERTS{alertname="IserdStopped"}`)
}
