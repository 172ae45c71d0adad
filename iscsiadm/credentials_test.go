package main

import (
	"strings"
	"testing"
)

func TestBadCredentialsAreRefusedAndNotRepeated(t *testing.T) {
	for url, words := range map[string]string{
		"iscsi://me@127.0.0.1/t/0":                                "set LIBISCSI_CHAP_PASSWORD",
		"iscsi://%hush@127.0.0.1/t/0":                             "no user name",
		"iscsi://me%hush@127.0.0.1/t/0?target_user=you":           "set LIBISCSI_CHAP_TARGET_PASSWORD",
		"iscsi://me%hush@127.0.0.1/t/0?target_password=hush":      "different password",
		"iscsi://127.0.0.1/t/0?target_password=hush":              "initiator too",
		"iscsi://127.0.0.1/t/0 iscsi://me%hush@127.0.0.1/extra/0": "extra",
	} {
		if o := iscsiadm(nil, "-m io -o info %s", url).want(t, 7, words); strings.Contains(o.err, "hush") {
			t.Errorf("the password is in %q", o.err)
		}
	}
}
