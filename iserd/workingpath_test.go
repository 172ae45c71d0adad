package main

import (
	"strings"
	"testing"
)

func TestRelativeLinesFailAfterAFailedPathChange(t *testing.T) {
	const createACL = "acls/ create iqn.2026-01.com.example:"
	for name, lines := range map[string]string{
		"cd":                   "cd /iscsi/iqn.2026-01.test:missing/tpg1",
		"relative cd":          "cd ../tpg2\ncd .\ncd path=.",
		"cd after a path":      "/iscsi/iqn.2026-01.test:missing cd tpg1",
		"cd with extra values": "cd /iscsi tpg1",
		"bare path":            "/iscsi/iqn.2026-01.test:missing/tpg1",
		"misspelled cd":        "dc /iscsi",
		"syntax error":         "cd '/iscsi",
		"create with auto cd":  "set global auto_cd_after_create=true\n/iscsi create " + targetName + "\nset global auto_cd_after_create=false",
		"deleted path":         "/iscsi/" + targetName + " delete 1\n/iscsi/" + targetName + " create 1",
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t).save().start()
			s.pipe(strings.Join([]string{
				"cd " + tpgPath, lines, createACL + "relative", tpgPath + "/" + createACL + "absolute", "cd " + tpgPath, createACL + "recovered",
			}, "\n"))
			saved := s.saved()
			expect(t, !strings.Contains(saved, "example:relative"), "a relative line ran in the previous working path")
			expect(t, strings.Contains(saved, "example:absolute"), "a line with an absolute path failed")
			expect(t, strings.Contains(saved, "example:recovered"), "cd to an absolute path did not restore the working path")
		})
	}
}

func TestOtherFailuresKeepTheWorkingPath(t *testing.T) {
	s := newSite(t).save().start()
	s.pipe("cd "+tpgPath+"\nacls/ create invalid\nls missing\nacls/ delete iqn.2026-01.test:b", "Deleted Node ACL")
	s.pipe("nonsense\nsessions", "no open sessions")
}
