package main

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/initiator"
	"rdmastor/internal/net/rdma"
	"rdmastor/internal/server/saveconfig"
	"rdmastor/internal/testkit/daemontest"
)

const nobodyUID = 65534

func (s served) buildURL(iser bool) initiator.URL {
	return initiator.URL{Portal: initiator.Portal{Host: s.Addr.Addr().String(), Port: s.Addr.Port()}, Target: targetName, ISER: iser}
}

func buildLoginOptions(hostName string) initiator.Options {
	return initiator.Options{InitiatorName: "iqn.2026-01.test.example:" + hostName, Depth: 1, RDMA: rdma.IWARP, Timeout: patience}
}

func TestDiskWithoutAllowRefusesOtherUsers(t *testing.T) {
	for name, test := range map[string]struct {
		flags    []string
		uid      int
		admitted bool
	}{
		"root":                {nil, 0, true},
		"nobody":              {nil, nobodyUID, false},
		"nobody with --allow": {[]string{"--allow", "127.0.0.1"}, nobodyUID, true},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			path := s.dir + "/disk"
			must(t, os.WriteFile(path, make([]byte, mib), 0o600))
			s.Process = daemontest.Start(t, s.dir, exec.Command("iserd", append(test.flags, path, "--name", targetName)...))
			for _, iser := range []bool{false, true} {
				var session *initiator.Session
				var loginErr, discoveryErr error
				daemontest.RunAsUser(t, test.uid, func() {
					session, loginErr = initiator.Dial(s.buildURL(iser), buildLoginOptions("a"))
					_, _, discoveryErr = initiator.Discover(s.buildURL(iser), buildLoginOptions("a"))
				})
				if loginErr == nil {
					must(t, host{session, t}.write(0, 1))
					session.Close()
				}
				if (loginErr == nil) != test.admitted || (discoveryErr == nil) != test.admitted {
					t.Errorf("iSER %v: login returned %v and discovery %v, expected admitted=%v", iser, loginErr, discoveryErr, test.admitted)
				}
			}
			contents, err := os.ReadFile(path)
			must(t, err)
			if modified := !bytes.Equal(contents, make([]byte, mib)); modified != test.admitted {
				t.Fatalf("file modified=%v, expected %v", modified, test.admitted)
			}
			if !test.admitted {
				const expected = "uid 65534 is neither root nor the daemon's user; add --allow 127.0.0.1"
				s.Eventually("the refusal in last_errors and the log", func() bool {
					return strings.Contains(s.State("last_errors"), expected) && strings.Contains(s.Log(), expected)
				})
			}
		})
	}
}

const setSecret = " set auth userid=alice password=secret-of-alice"

// listAdmittedHosts tries the hosts a and b, which have ACLs, and c, which has none.
// It lists one as "a" if it needs no secret, and as "a:chap" if it needs the secret.
func (s *site) listAdmittedHosts() string {
	var admitted []string
	for _, name := range []string{"a", "b", "c"} {
		options := buildLoginOptions(name)
		for _, label := range []string{name, name + ":chap"} {
			if session, err := initiator.Dial(s.buildURL(false), options); err == nil {
				session.Close()
				admitted = append(admitted, label)
				break
			}
			options.CHAP.Initiator = chap.Credential{Name: "alice", Secret: "secret-of-alice"}
		}
	}
	return strings.Join(admitted, " ")
}

// getSavedAuthentication returns the attribute authentication of the TPG and of each ACL, as the kernel's target would read them.
func (s *site) getSavedAuthentication() string {
	root, err := saveconfig.Parse([]byte(s.saved()))
	must(s.t, err)
	tpg := root.Items("targets")[0].Items("tpgs")[0]
	var values []int64
	for _, item := range append([]*saveconfig.Value{tpg}, tpg.Items("node_acls")...) {
		values = append(values, item.Get("attributes").Get("authentication").Int())
	}
	return fmt.Sprint(values)
}

func TestSecretSetThroughCLIRequiresCHAP(t *testing.T) {
	const (
		aclA, aclB = "acls/iqn.2026-01.test.example:a", "acls/iqn.2026-01.test.example:b"
		secretA    = aclA + setSecret + "\n"
		demoMode   = "set attribute generate_node_acls=1\n"
		zero       = "set attribute authentication=0\n"
	)
	for name, test := range map[string]struct {
		script, admitted string
		// The attribute authentication of the TPG and both ACLs. An empty saved means the same as reported.
		reported, saved string
		summary         string
	}{
		"no secret":           {"", "a b", "[0 -1 -1]", "", "[no-gen-acls, no-auth]"},
		"ACL secret":          {secretA, "a:chap b", "[1 -1 0]", "", "[no-auth, Mapped LUNs: 0]"},
		"ACL created later":   {secretA + "acls/ delete iqn.2026-01.test.example:b\nacls/ create iqn.2026-01.test.example:b", "a:chap b", "[1 -1 0]", "", "auth per-acl"},
		"two ACL secrets":     {secretA + aclB + setSecret, "a:chap b:chap", "[1 -1 -1]", "", "[1-way auth, Mapped"},
		"secret removed":      {secretA + aclA + " set auth userid= password=", "a b", "[0 -1 -1]", "", "no-auth]"},
		"only a user name":    {aclA + " set auth userid=alice", "b", "[1 -1 0]", "", "auth per-acl"},
		"only a password":     {aclA + " set auth password=secret-of-alice", "b", "[1 -1 0]", "", "auth per-acl"},
		"only a mutual one":   {aclA + " set auth mutual_userid=t mutual_password=secret-of-t", "b", "[1 -1 0]", "", "auth per-acl"},
		"demo secret":         {demoMode + setSecret, "c:chap", "[1 -1 -1]", "", "[gen-acls, tpg-auth, 1-way auth]"},
		"TPG secret":          {setSecret, "", "[1 -1 -1]", "", "auth per-acl"},
		"TPG and ACL secrets": {secretA + setSecret, "a:chap", "[1 -1 -1]", "", "auth per-acl"},
		"TPG secret removed":  {secretA + setSecret + "\nset auth userid= password=", "a:chap b", "[1 -1 0]", "", "auth per-acl"},
		"ACL secret in demo":  {secretA + demoMode, "a:chap b c", "[0 1 -1]", "", "[gen-acls, auth per-acl]"},
		"explicit 0 before":   {zero + secretA, "a b", "[0 -1 -1]", "", "no-auth]"},
		"explicit 0 after":    {demoMode + secretA + zero, "a b c", "[0 -1 -1]", "", "no-auth]"},
		"explicit 0 on ACL":   {aclB + setSecret + "\n" + aclA + " " + zero + secretA, "a b:chap", "[1 0 -1]", "", "auth per-acl"},
		"explicit 1":          {secretA + "set attribute authentication=1", "a:chap", "[1 -1 -1]", "", "auth per-acl"},
		"AuthMethod=CHAP":     {zero + secretA + "set parameter AuthMethod=CHAP", "a:chap", "[1 -1 -1]", "[0 -1 -1]", "auth per-acl"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t).save().start()
			// TPG 2 keeps the port bound while the CLI replaces TPG 1.
			s.pipe("cd /iscsi/"+targetName+"\ncreate 2\ndelete 1\ncreate 1\ndelete 2\ncd "+tpgPath+
				"\nacls/ create iqn.2026-01.test.example:a\nacls/ create iqn.2026-01.test.example:b\n"+test.script+"\n", "Configuration saved")
			if got := s.listAdmittedHosts(); got != test.admitted {
				t.Errorf("admitted %q, expected %q", got, test.admitted)
			}
			for i, path := range []string{"", aclA, aclB} {
				expected := strings.Fields(strings.Trim(test.reported, "[]"))[i]
				s.cli(tpgPath+"/"+path+" get attribute authentication", 0, "authentication="+expected+" ")
			}
			if got, expected := s.getSavedAuthentication(), cmp.Or(test.saved, test.reported); got != expected {
				t.Errorf("saved %s, expected %s", got, expected)
			}
			s.cli(tpgPath+" ls", 0, test.summary)
			plan := s.run("check --data-dir "+s.dir+"/data --config "+s.file(), 0)
			if got, expected := strings.Count(plan, ", CHAP required"), strings.Count(test.admitted, ":chap"); got != expected {
				t.Errorf("check lists %d hosts with CHAP required, expected %d:\n%s", got, expected, plan)
			}
		})
	}
}

func TestCLIAndCheckWarnOfIncompleteCHAP(t *testing.T) {
	for warning, test := range map[string]struct{ script, secretPath string }{
		"admits nobody": {"", ""},
		"admits any initiator name that has no ACL without CHAP": {"set attribute generate_node_acls=1", "/acls/iqn.2026-01.test.example:a"},
	} {
		t.Run(warning, func(t *testing.T) {
			s := newSite(t).save().start()
			s.pipe("cd /iscsi/"+targetName+"\ncreate 2\ndelete 1\ncreate 1\ndelete 2\ncd "+tpgPath+
				"\nacls/ create iqn.2026-01.test.example:a\n"+test.script+"\n", "Configuration saved")
			s.finish(s.cliCommand("--json", tpgPath+test.secretPath+setSecret), 0, warning)
			s.cli("saveconfig", 0)
			s.run("check --data-dir "+s.dir+"/data --config "+s.file(), 0, warning)
		})
	}
}

func TestDiscoverySecretSetThroughCLIRequiresCHAP(t *testing.T) {
	s := newSite(t).save().start()
	for _, step := range []struct {
		settings string
		required bool
	}{
		{"userid=alice", true},
		{"password=secret-of-alice", true},
		{"userid= password=", false},
		{"enable=0 userid=alice password=secret-of-alice", false},
		{"enable=1", true},
	} {
		s.pipe("/iscsi set discovery_auth "+step.settings+"\n", "Configuration saved")
		if _, _, err := initiator.Discover(s.buildURL(false), buildLoginOptions("a")); (err != nil) != step.required {
			t.Errorf("after %s: discovery without a secret returned %v", step.settings, err)
		}
		s.cli("/iscsi get discovery_auth enable", 0, map[bool]string{false: "enable=0", true: "enable=1"}[step.required])
		if expected := fmt.Sprintf(`"discovery_enable_auth": %v`, step.required); !strings.Contains(s.saved(), expected) {
			t.Errorf("after %s: the file lacks %s", step.settings, expected)
		}
	}
}
