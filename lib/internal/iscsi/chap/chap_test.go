package chap

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"rdmastor/pdu/iscsi"
)

var (
	alice = Credential{"alice", "secret-of-alice"}
	disks = Credential{"disks", "secret-of-disks"}
)

func pairs(text string) []iscsi.Pair {
	var list []iscsi.Pair
	for field := range strings.FieldsSeq(text) {
		key, value, _ := strings.Cut(field, "=")
		list = append(list, iscsi.Pair{Key: key, Value: value})
	}
	return list
}

func ends(t testing.TB, initiator, target Config) (*Initiator, *Target) {
	t.Helper()
	i, err := NewInitiator(initiator)
	tg, other := NewTarget(target)
	if err != nil || other != nil {
		t.Fatal(err, other)
	}
	return i, tg
}

// converse runs an exchange, in which tamper may change the initiator's response.
func converse(i *Initiator, t *Target, tamper func(challenge, response []iscsi.Pair)) error {
	challenge, err := t.Receive([]iscsi.Pair{i.Offer()})
	if err != nil {
		return err
	}
	response, err := i.Receive(challenge)
	if err != nil {
		return err
	}
	if tamper != nil {
		tamper(challenge, response)
	}
	proof, err := t.Receive(response)
	if err == nil {
		_, err = i.Receive(proof)
	}
	return err
}

// The identifier, secret and challenge spell "abc", whose hashes the standards give.
func TestKnownResponses(t *testing.T) {
	for algorithm, want := range map[Algorithm]string{
		5: "900150983cd24fb0d6963f7d28e17f72",
		6: "a9993e364706816aba3e25717850c26c9cd0d89d",
		7: "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
		8: "3a985da74fe225b2045c172d6bd390bd855f086e3e9d525b46bfe24511431532",
	} {
		for _, keys := range []string{"CHAP_I=97 CHAP_C=0x63", "CHAP_C=0bYw== CHAP_I=0X61 Other=1", "CHAP_I=97 CHAP_C=0BYw"} {
			i, _ := NewInitiator(Config{Initiator: Credential{"me", "b"}})
			got, err := i.Receive(pairs(fmt.Sprintf("CHAP_A=%d %s", algorithm, keys)))
			if fmt.Sprint(got) != fmt.Sprint(pairs("CHAP_N=me CHAP_R=0x"+want)) || !i.Done() {
				t.Errorf("%v with %s: %v, %v", algorithm, keys, got, err)
			}
		}
	}
}

func TestBothRoles(t *testing.T) {
	oneWay, mutual := Config{Initiator: alice}, Config{Initiator: alice, Target: disks}
	for _, algorithm := range Algorithms() {
		for _, test := range []struct {
			initiator, target Config
			refusal           string
		}{
			{oneWay, oneWay, ""},
			{oneWay, mutual, ""},
			{mutual, mutual, ""},
			{Config{Initiator: alice, Target: Credential{Secret: disks.Secret}}, mutual, ""},
			{mutual, oneWay, "wants mutual CHAP"},
			{Config{Initiator: Credential{"alice", "secret-guessed"}}, oneWay, `password for "alice"`},
			{Config{Initiator: Credential{"bob", alice.Secret}}, oneWay, `user name "bob"`},
			{mutual, Config{Initiator: alice, Target: Credential{"disks", "secret-guessed"}}, `password for "disks"`},
			{mutual, Config{Initiator: alice, Target: Credential{"other", disks.Secret}}, `user name "other"`},
		} {
			test.target.Algorithms = []Algorithm{algorithm}
			i, target := ends(t, test.initiator, test.target)
			err := converse(i, target, nil)
			if finished := i.Done() && target.Done(); finished != (test.refusal == "") || finished != (err == nil) {
				t.Fatalf("%+v: done is %v, with error %v", test, finished, err)
			}
			if text := fmt.Sprintf("%v %+v %#v", err, test.initiator, test.target); err != nil &&
				(!errors.Is(err, ErrFailed) || !strings.Contains(err.Error(), test.refusal) || strings.Contains(text, "secret-")) {
				t.Errorf("got %s", text)
			}
		}
	}
}

func TestTargetRefusesItsOwnChallenge(t *testing.T) {
	config := Config{Initiator: alice, Target: disks}
	i, target := ends(t, config, config)
	err := converse(i, target, func(challenge, response []iscsi.Pair) { response[3].Value = strings.ToUpper(challenge[2].Value) })
	if !errors.Is(err, ErrFailed) || !strings.Contains(err.Error(), "own challenge") || target.Done() {
		t.Errorf("got %v", err)
	}
	if _, err := target.Receive(nil); err == nil {
		t.Error("the exchange went on after it had failed")
	}
}

func TestBadKeys(t *testing.T) {
	config := Config{Initiator: alice, Algorithms: []Algorithm{MD5}}
	for keys, words := range map[string]string{
		"CHAP_A=7 CHAP_I=1 CHAP_C=0x01":                             `answered "7"`,
		"CHAP_A=Reject":                                             `answered "Reject"`,
		"CHAP_A=5 CHAP_I=1":                                         "CHAP_C is missing",
		"CHAP_A=5 CHAP_I=256 CHAP_C=0x01":                           "0 to 255",
		"CHAP_A=5 CHAP_I=1 CHAP_C=0x":                               "1 to 1024 bytes",
		"CHAP_A=5 CHAP_I=1 CHAP_C=0x01zz":                           "1 to 1024 bytes",
		"CHAP_A=5 CHAP_I=1 CHAP_C=0x1" + strings.Repeat("00", 1024): "1 to 1024 bytes",
		"CHAP_A=5 CHAP_I=1 CHAP_I=1 CHAP_C=0x01":                    "twice",
		"CHAP_A=5 CHAP_I=1 CHAP_C=0x01 CHAP_R=0x01":                 "out of turn",
	} {
		i, target := ends(t, config, config)
		if _, err := i.Receive(pairs(keys)); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("%.50s: got %v, want %q", keys, err, words)
		}
		if _, err := target.Receive(pairs(keys)); err == nil {
			t.Errorf("%.50s: the target took it", keys)
		}
	}
}

func TestATargetTakesASecondSecret(t *testing.T) {
	second := Credential{alice.Name, "the next secret"}
	for credential, admitted := range map[Credential]bool{alice: true, second: true, {alice.Name, "a third"}: false, {"eve", second.Secret}: false} {
		initiator, target := ends(t, Config{Initiator: credential}, Config{Initiator: alice, Alternatives: []Credential{second}})
		if err := converse(initiator, target, func(_, _ []iscsi.Pair) {}); (err == nil) != admitted {
			t.Errorf("%s with %q: %v", credential.Name, credential.Secret, err)
		}
	}
}

func TestConfig(t *testing.T) {
	for words, config := range map[string]Config{
		"no credentials":     {},
		"initiator too":      {Target: disks},
		"no user name":       {Initiator: Credential{Secret: "x"}},
		"different password": {Initiator: alice, Target: alice},
		"limit of 255":       {Initiator: Credential{"a", strings.Repeat("x", 256)}},
		"NUL":                {Initiator: Credential{"a\x00Key=1", "x"}},
		"algorithm 9":        {Initiator: alice, Algorithms: []Algorithm{9}},
	} {
		if _, err := NewInitiator(config); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v, want %q", err, words)
		}
		if _, err := NewTarget(config); (err == nil) != (words == "different password") {
			t.Errorf("%s: a target gets %v", words, err)
		}
	}
	if got, err := ParseAlgorithms("sha3-256, MD5,MD5"); !slices.Equal(got, []Algorithm{SHA3256, MD5}) {
		t.Errorf("got %v, %v", got, err)
	}
	if _, err := ParseAlgorithms("MD5,MD4"); err == nil {
		t.Error("MD4 was accepted")
	}
}

func FuzzTargetAdmitsNobodyWithoutTheSecret(f *testing.F) {
	f.Add("CHAP_A=5", "CHAP_N=alice CHAP_R=0x00 CHAP_I=1 CHAP_C=0bYw==")
	f.Fuzz(func(t *testing.T, first, second string) {
		target, _ := NewTarget(Config{Initiator: alice, Target: disks})
		for _, keys := range []string{first, second} {
			if reply, _ := target.Receive(pairs(keys)); target.Done() || strings.Contains(fmt.Sprint(reply), keyResponse) {
				t.Fatalf("%q drew %v", keys, reply)
			}
		}
	})
}

// FuzzValues checks that what a challenge's keys decode to survives encoding.
func FuzzValues(f *testing.F) {
	f.Add("1", "0x0a1")
	f.Add("0XfF", "0bYw==")
	f.Add("256", "0B")
	f.Fuzz(func(t *testing.T, identifier, value string) {
		first, err := message{keyIdentifier: identifier, keyChallenge: value}.challenge(MD5)
		if err != nil {
			return
		}
		encoded, _ := parseMessage(first.pairs())
		second, err := encoded.challenge(MD5)
		if err != nil || second.identifier != first.identifier || !slices.Equal(second.value, first.value) {
			t.Errorf("%v came back as %v, %v", first, second, err)
		}
	})
}

func FuzzInitiatorTrustsNoTargetWithoutTheSecret(f *testing.F) {
	f.Add("CHAP_A=5 CHAP_I=1 CHAP_C=0x00112233445566778899aabbccddeeff", "CHAP_N=disks CHAP_R=0bYw==")
	f.Fuzz(func(t *testing.T, first, second string) {
		initiator, _ := NewInitiator(Config{Initiator: alice, Target: disks})
		for _, keys := range []string{first, second} {
			if _, _ = initiator.Receive(pairs(keys)); initiator.Done() {
				t.Fatalf("%q was believed", keys)
			}
		}
	})
}
