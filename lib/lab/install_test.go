package lab_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"rdmastor/lab"
)

// onThisMachine runs a script outside the lab, where Go and its caches are, and returns all that it printed.
func onThisMachine(t *testing.T, dir, script string, args ...string) string {
	t.Helper()
	cmd := exec.Command("bash", append([]string{"-euo", "pipefail", "-c", "unset MAKEFLAGS MAKELEVEL\n" + script, "test"}, args...)...)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "GIT_CONFIG_GLOBAL=/dev/null", "LC_ALL=C.UTF-8",
		"GIT_AUTHOR_NAME=Lab Test", "GIT_AUTHOR_EMAIL=lab@example.org", "GIT_COMMITTER_NAME=Lab Test", "GIT_COMMITTER_EMAIL=lab@example.org")
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s\n%v:\n%s", script, err, out)
	}
	return string(out)
}

// freshClone commits the working tree as it is, and clones that from a local URL.
func freshClone(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	onThisMachine(t, "../..", `
		mkdir "$1/origin"
		tar -c --exclude ./.git --exclude ./bin --exclude ./dist . | tar -x --no-same-owner -C "$1/origin"
		cd "$1/origin"
		git init -q; git add .; git commit -qm all
		git clone -q "file://$1/origin" "$1/clone"
		rm -rf "$1/origin"`, dir)
	return dir + "/clone"
}

func TestVersionFromGit(t *testing.T) {
	lab.Install(t, "git")
	dir, script := t.TempDir(), must(filepath.Abs("../packaging/version.sh"))(t)
	const commit = "git commit -q --allow-empty -m next"
	previous := "0"
	for _, step := range []struct{ do, want string }{
		{"git init -q; echo >file; git add file; " + commit, `0\.0\.0\+1\.g[0-9a-f]+`},
		{commit + "; git tag other", `0\.0\.0\+2\.g[0-9a-f]+`},
		{commit + "; git tag v1.2.0-rc1", `1\.2\.0~rc1`},
		{commit + "; git tag v1.2.0", `1\.2\.0`},
		{"echo >>file", `1\.2\.0\+0\.g[0-9a-f]+\.dirty`},
		{commit + " -a", `1\.2\.0\+1\.g[0-9a-f]+`},
	} {
		got := strings.TrimSpace(onThisMachine(t, dir, step.do+`; "$1"`, script))
		if !regexp.MustCompile("^" + step.want + "$").MatchString(got) {
			t.Errorf("after %s the version is %q, want %s", step.do, got, step.want)
		}
		onThisMachine(t, dir, `dpkg --compare-versions "$1" lt "$2" || { echo "$1 is not before $2"; false; }`, previous, got)
		previous = got
	}
	if got := onThisMachine(t, t.TempDir(), `"$1"`, script); got != "0.0.0+unknown\n" {
		t.Errorf("outside a clone the version is %q", got)
	}
}

// completeInBash prints what bash would offer for the words $2 and so on.
const completeInBash = `
source "$1/share/bash-completion/completions/$2.bash"
PATH=$1/bin:$PATH COMP_WORDS=("${@:2}") COMP_CWORD=$(($# - 2))
read -r _ _ _ _ function _ < <(complete -p "$2")
"$function" "$2"
echo "${COMPREPLY[@]}"`

func TestMakeInstall(t *testing.T) {
	lab.Install(t, "git", "make", "mandoc", "systemd", "kmod")
	l := hostLab(t)
	clone, prefix, staged := freshClone(t), l.TempDir(t)+"/a prefix", l.TempDir(t)
	onThisMachine(t, clone, `
		make install PREFIX="$1"
		make -o all install PREFIX=/usr DESTDIR="$2" LOGIN_UNIT=iscsi TARGETCLI=yes
		[[ -x bin/targetcli && ! -e $1/bin/targetcli && $("$2/usr/bin/targetcli" version) == *rdmastor* ]]
		cd /; rm -rf "$3"`, prefix, staged, clone)

	t.Run("tools", func(t *testing.T) {
		state := l.Host.TempDir(t) + "/state"
		l.Host.Start(t, `exec "$1/bin/iserd" ram:1M --listen 127.0.0.1:3260 --name "$2" --state-dir "$3"`, prefix, targetName, state).
			Until(t, `grep -qx running "$1/state"`, state)
		l.Host.Run(t, `
			PATH=$1/bin:$PATH
			echo installed | iscsiadm -m io -o write "$2"
			[[ $(iscsiadm -m io -o read --length 9 "$2") == installed ]]
			srptd check ram:1M
			sdpperf stream -l 0.1
			for name in srpdm ibsrpdm srp_daemon run_srp_daemon; do
				[[ $($name --version) == "$name (rdmastor) 0.0.0+1.g"* ]]
			done
			[[ $(ibstat --version 2>&1) == *"ibstat (rdmastor) 0.0.0+1.g"* ]]
			[[ $(iscsid --help) == *"Log the kernel's"* ]]`, prefix, "iser://127.0.0.1/"+targetName+"/0")
	})

	t.Run("manuals", func(t *testing.T) {
		l.Host.Run(t, `
			for source in "$2"/*.md; do
				page=$(basename "$source" .md)
				mandoc -Tlint "$1/share/man/man${page##*.}/$page"
			done
			[[ $(mandoc "$1/share/man/man8/srp_daemon.8") == SRPDM* ]]`, prefix, must(filepath.Abs("../../man"))(t))
	})

	t.Run("units", func(t *testing.T) {
		if complaints := l.Host.Run(t, `
			cd "$1/lib/systemd/system"
			[[ $(echo *) == "iscsid.service iscsid.socket iserd.service open-iscsi.service srp_daemon.service srp_daemon_port@.service srpdm.service srptd.service" ]]
			systemd-analyze verify --man=no --recursive-errors=no ./* 2>&1`, prefix); complaints != "" {
			t.Errorf("systemd-analyze verify says:\n%s", complaints)
		}
	})

	t.Run("DESTDIR", func(t *testing.T) {
		l.Host.Run(t, `
			cd "$1/usr"
			grep -x 'ExecStart="/usr/bin/iserd" serve --start-empty $ISERD_OPTIONS' lib/systemd/system/iserd.service
			grep -x Alias=open-iscsi.service lib/systemd/system/iscsi.service
			[[ $(readlink bin/iscsid) == iscsiadm ]]
			! grep -rIE "$1|@[A-Z_]+@" .`, staged)
	})

	t.Run("completion", func(t *testing.T) {
		for line, want := range map[string]string{
			"iserd st":                 "status",
			"iserd --rdma ":            "auto verbs iwarp off",
			"iserd trace o":            "on off",
			"srptd serve --gu":         "--guid",
			"sdpperf sweep --pl":       "--plot",
			"iscsiadm -m disc":         "discovery discoverydb",
			"iscsiadm -m node --login": "--login --loginall",
			"iscsiadm -m io -o ":       "info read write bench",
			"iscsid --fore":            "--foreground",
			"srpdm --ke":               "--keep",
			"srp_daemon --sys":         "--systemd",
			"ibstat --min":             "--min-rate",
			"iserd --config ":          "",
		} {
			got := l.Host.Run(t, completeInBash, append([]string{prefix}, strings.Split(line, " ")...)...)
			if got = strings.TrimSpace(got); got != want {
				t.Errorf("%q completes to %q, want %q", line, got, want)
			}
		}
	})
}
