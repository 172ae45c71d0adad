package iscsid

import (
	"strings"
	"testing"
	"time"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/iscsiadm/internal/control"
	"rdmastor/iscsiadm/internal/netlink"
	"rdmastor/pdu/iscsi"
)

func TestRefusedRecoveryReadsTheRecord(t *testing.T) {
	old := chap.Config{Initiator: chap.Credential{Name: "me", Secret: "old"}, Target: chap.Credential{Secret: "its"}}
	changed, oneWay := old, old
	changed.Initiator.Secret = "new"
	oneWay.Initiator.Secret, oneWay.Target = "new", chap.Credential{}
	for name, c := range map[string]struct {
		record chap.Config
		answer iscsi.LoginStatus
		delay  time.Duration
		want   string
	}{
		"changed":           {changed, iscsi.LoginAuthenticationFailed, 0, "old new old new"},
		"missing":           {chap.Config{}, iscsi.LoginAuthenticationFailed, 0, "old old old old"},
		"without mutual":    {oneWay, iscsi.LoginAuthenticationFailed, 0, "old old old old"},
		"another refusal":   {changed, 0x0301, 0, "old old old old"},
		"on a blocked disk": {changed, iscsi.LoginAuthenticationFailed, 30 * time.Second, "old old old old"},
	} {
		inBubble(t, func(t *testing.T, f *fake) {
			f.record = func() chap.Config { time.Sleep(c.delay); return c.record }
			config := testSettings()
			config.reopenMax = 3
			if _, err := f.login(config, control.LoginOptions{}); err != nil {
				t.Fatal(err)
			}
			f.lookup(testSID).config.chap = old // The fake target knows no CHAP.
			f.with(func() { f.answers = []iscsi.LoginStatus{c.answer, c.answer, c.answer, c.answer} })
			f.raise(netlink.Event{Kind: netlink.ConnectionFailed})
			time.Sleep(time.Minute)
			f.with(func() {
				if got := strings.Join(f.passwords, " "); got != c.want {
					t.Errorf("%s: tried %q, want %q", name, got, c.want)
				}
			})
		})
	}
}
