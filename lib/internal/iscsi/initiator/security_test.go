package initiator

import (
	"errors"
	"strings"
	"testing"

	"rdmastor/internal/iscsi/chap"
	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/pdu/iscsi"
)

var (
	oneWay = chap.Config{Initiator: chap.Credential{Name: "me", Secret: "b"}}
	mutual = chap.Config{Initiator: oneWay.Initiator, Target: chap.Credential{Name: "you", Secret: "other"}}

	staySecure  = iscsi.LoginResponse{CurrentStage: iscsi.StageSecurity}
	endSecurity = iscsi.LoginResponse{Transit: true, CurrentStage: iscsi.StageSecurity, NextStage: iscsi.StageOperational}
)

// With the secret "b" this asks for the MD5 of "abc".
const challenge = "CHAP_A=5|CHAP_I=97|CHAP_C=0x63|"

func TestLoginWithCHAPAndDigests(t *testing.T) {
	config := LoginConfig{InitiatorName: "i", InitiatorAlias: "a", ExpStatSN: 77, Wishes: wishes(false), CHAP: oneWay}
	config.Wishes.HeaderDigest = negotiate.DigestCRC32COrNone
	l := NewLogin(config)
	for i, round := range []struct {
		transit  bool
		request  string
		response iscsi.LoginResponse
		text     string
	}{
		{true, "InitiatorName=i|InitiatorAlias=a|SessionType=Discovery|AuthMethod=CHAP,None|", staySecure, "TargetPortalGroupTag=7|AuthMethod=CHAP|"},
		{false, "CHAP_A=5,8,7,6|", staySecure, challenge},
		{true, "CHAP_N=me|CHAP_R=0x900150983cd24fb0d6963f7d28e17f72|", endSecurity, ""},
		{true, "HeaderDigest=CRC32C,None|DataDigest=None|", endOperational, "HeaderDigest=CRC32C|DataDigest=None|"},
	} {
		var h iscsi.Header
		text := strings.ReplaceAll(string(l.Request(&h)), "\x00", "|")
		r := iscsi.ParseLoginRequest(&h)
		if !strings.HasPrefix(text, round.request) || r.Transit != round.transit || r.CurrentStage != round.response.CurrentStage || i == 0 && r.ExpStatSN != 77 {
			t.Fatalf("round %d: sent %+v with %q", i, r, text)
		}
		round.response.Encode(&h)
		if done, err := l.Response(&h, []byte(strings.ReplaceAll(round.text, "|", "\x00"))); err != nil || done != (i == 3) {
			t.Fatalf("round %d: done %v, error %v", i, done, err)
		}
	}
	if r := l.Result(); r.PortalGroupTag != 7 || r.Params.HeaderDigest != negotiate.DigestCRC32C || r.Params.DataDigest != negotiate.DigestNone {
		t.Errorf("the result is %+v", r)
	}
}

func TestTargetThatCutsSecurityShort(t *testing.T) {
	const method = "AuthMethod=CHAP|"
	for _, test := range []struct {
		config chap.Config
		texts  []string
		last   iscsi.LoginResponse
		want   error
	}{
		{oneWay, []string{""}, endSecurity, nil},
		{oneWay, []string{"AuthMethod=None|"}, endSecurity, nil},
		{oneWay, []string{"AuthMethod=Reject|"}, staySecure, ErrAuthentication},
		{oneWay, []string{challenge}, staySecure, ErrProtocol},
		{oneWay, []string{method, challenge}, endSecurity, ErrProtocol},
		{mutual, []string{""}, endSecurity, ErrAuthentication},
		{mutual, []string{""}, endOperational, ErrAuthentication},
		{mutual, []string{"AuthMethod=None|"}, staySecure, ErrAuthentication},
		{mutual, []string{method}, endSecurity, ErrAuthentication},
		{mutual, []string{method, "AuthMethod=None|"}, endSecurity, ErrProtocol},
		{mutual, []string{method, challenge, ""}, endSecurity, ErrAuthentication},
		{mutual, []string{method, challenge, "CHAP_N=you|CHAP_R=0x900150983cd24fb0d6963f7d28e17f72|"}, endSecurity, ErrAuthentication},
	} {
		l := NewLogin(LoginConfig{InitiatorName: "i", TargetName: "t", Wishes: wishes(false), CHAP: test.config})
		for i, text := range test.texts {
			response, want := staySecure, error(nil)
			if i == len(test.texts)-1 {
				response, want = test.last, test.want
			}
			if _, done, err := respond(l, response, text); done || !errors.Is(err, want) {
				t.Errorf("mutual %v, %q: response %d gave %v, want %v", test.config.Mutual(), test.texts, i, err, want)
			}
		}
	}
}

func TestLoginInsistsOnItsDigest(t *testing.T) {
	config := LoginConfig{InitiatorName: "i", TargetName: "t", Wishes: wishes(false)}
	config.Wishes.DataDigest = negotiate.DigestCRC32C
	_, _, err := respond(NewLogin(config), endOperational, "DataDigest=Reject|")
	wantError(t, err, nil, "did not agree to DataDigest=CRC32C")
}

func TestCutCredentials(t *testing.T) {
	for text, want := range map[string][4]string{
		"iscsi://h/t/0":               {},
		"iscsi://me@h/t/0":            {"me"},
		"iscsi://me:pw@h/t/0":         {"me", "pw"},
		"iscsi://iqn.a:b%p/@%w@h/t/0": {"iqn.a:b", "p/@%w"},
		"iscsi://me%pw@h/t/0?target_user=u&target_password=@=p": {"me", "pw", "u", "@=p"},
	} {
		rest, c, err := CutCredentials(text)
		if got := [4]string{c.Initiator.Name, c.Initiator.Secret, c.Target.Name, c.Target.Secret}; got != want || rest != "iscsi://h/t/0" || err != nil {
			t.Errorf("%s: got %s, %q, %v", text, rest, got, err)
		}
	}
	_, _, err := CutCredentials("iscsi://h/t/0?target_password=half&hidden")
	if err == nil || strings.Contains(err.Error(), "hidden") {
		t.Errorf("got %v", err)
	}
}
