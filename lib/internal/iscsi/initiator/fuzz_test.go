package initiator

import (
	"bytes"
	"fmt"
	"net/url"
	"strings"
	"testing"
)

func FuzzURL(f *testing.F) {
	for _, seed := range []string{
		"iser://192.0.2.1", "ISCSI://[fe80::1%25eth0]:860/iqn.2026-01.test%3Aa/65535/", "iscsi://::1/t/0",
		"iscsi://user%se@cret@host/t/1?target_user=a&target_password=b",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		rest, _, err := CutCredentials(text)
		if err != nil {
			return
		}
		u, err := ParseURL(rest)
		if err != nil {
			return
		}
		if !isPrintable(u.Portal.Host) || u.Portal.Port == 0 || strings.Contains(u.Portal.Host, "@") {
			t.Errorf("the portal is %q", u.Portal)
		}
		if u.Target == "" {
			return
		}
		escaped := strings.ReplaceAll(url.PathEscape(u.Target), "@", "%40")
		if again, err := ParseURL(fmt.Sprintf("iser://host/%s/%d", escaped, u.LUN)); err != nil || again.Target != u.Target || again.LUN != u.LUN {
			t.Errorf("%+v is read back as %+v, %v", u, again, err)
		}
	})
}

func FuzzSendTargetsAnswer(f *testing.F) {
	f.Add([]byte("TargetName=a\x00TargetAddress=192.0.2.1:3260,1\x00TargetAddress=[::1],2\x00TargetName=b\x00"))
	f.Add([]byte("TargetAddress=host\x00SendTargets=Reject\x00"))
	f.Fuzz(func(t *testing.T, text []byte) {
		targets, _ := ParseTargets(text)
		for _, target := range targets {
			_, rest, found := bytes.Cut(text, []byte("TargetName="+target.Name))
			if !found {
				t.Fatalf("the text names no %q", target.Name)
			}
			for _, address := range target.Addresses {
				if _, rest, found = bytes.Cut(rest, []byte("TargetAddress="+address)); !found {
					t.Fatalf("%q does not follow %q", address, target.Name)
				}
			}
		}
	})
}
