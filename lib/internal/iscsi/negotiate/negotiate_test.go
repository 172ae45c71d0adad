package negotiate

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"rdmastor/pdu/iscsi"
)

// receive passes n space-separated pairs, and returns its replies likewise.
func receive(n *Negotiation, text string) (replies string, err error) {
	var out []string
	for pair := range strings.FieldsSeq(text) {
		key, value, _ := strings.Cut(pair, "=")
		reply, failure := n.Receive(key, value)
		if reply != "" {
			out = append(out, key+"="+reply)
		}
		err = errors.Join(err, failure)
	}
	return strings.Join(out, " "), err
}

func TestAnswersLinuxAsTgtDoes(t *testing.T) {
	limits := Defaults()
	limits.RDMAExtensions, limits.ImmediateData, limits.InitiatorRecvDataSegmentLength = true, false, 262144
	n := New(limits)
	const before = "DefaultTime2Wait=2 DefaultTime2Retain=0 IFMarker=No OFMarker=No ErrorRecoveryLevel=0 "
	const after = " MaxOutstandingR2T=1 MaxConnections=1 DataPDUInOrder=Yes DataSequenceInOrder=Yes " +
		"InitiatorRecvDataSegmentLength=262144 TargetRecvDataSegmentLength=8192 RDMAExtensions=Yes"
	got, err := receive(n, before+"InitialR2T=No ImmediateData=Yes MaxBurstLength=16776192 FirstBurstLength=262144"+after)
	if want := before + "InitialR2T=Yes ImmediateData=No MaxBurstLength=262144 FirstBurstLength=65536" + after; got != want || err != nil {
		t.Errorf("got  %s, %v\nwant %s", got, err, want)
	}
	limits.DefaultTime2Retain = 0
	if n.Result() != limits || n.Declarations() != nil {
		t.Errorf("the result is %+v", n.Result())
	}
}

func TestAnswers(t *testing.T) {
	for _, test := range []struct {
		offer, reply string
		explained    bool
	}{
		{"HeaderDigest=CRC32C,None", "HeaderDigest=None", false},
		{"DataDigest=CRC32C", "DataDigest=Reject", true},
		{"OFMarker=Yes OFMarkInt=1~2", "OFMarker=No OFMarkInt=Reject", false},
		{"DefaultTime2Wait=0 ErrorRecoveryLevel=2", "DefaultTime2Wait=2 ErrorRecoveryLevel=0", false},
		{"MaxBurstLength=0X400 FirstBurstLength=4096", "MaxBurstLength=1024 FirstBurstLength=1024", false},
		{"MaxBurstLength=511", "MaxBurstLength=Reject", true},
		{"MaxBurstLength=16777216", "MaxBurstLength=Reject", true},
		{"MaxBurstLength=4294967808", "MaxBurstLength=Reject", true},
		{"MaxConnections=-1", "MaxConnections=Reject", true},
		{"MaxRecvDataSegmentLength=0", "MaxRecvDataSegmentLength=Reject", true},
		{"ImmediateData=1", "ImmediateData=Reject", true},
		{"RDMAExtensions=Yes", "RDMAExtensions=No", false},
		{"MaxXmitDataSegmentLength=512", "MaxXmitDataSegmentLength=NotUnderstood", true},
		{"maxburstlength=512", "maxburstlength=NotUnderstood", true},
		{"Other=NotUnderstood MaxAHSLength=0 iSERHelloRequired=Yes", "", false},
	} {
		n := New(Defaults())
		if got, err := receive(n, test.offer); got != test.reply || (err != nil) != test.explained {
			t.Errorf("%s: got %q, %v; want %q", test.offer, got, err, test.reply)
		}
		if test.explained && n.Result() != Defaults() {
			t.Errorf("%s was refused, yet changed the result", test.offer)
		}
	}
}

func TestTaggedBufferDeclaration(t *testing.T) {
	for text, want := range map[string][2]bool{
		"":                                     {false, false},
		keyTaggedBuffer + "=No":                {true, false},
		keyTaggedBuffer + "=Yes":               {true, true},
		keyTaggedBuffer + "=NotUnderstood":     {false, false},
		keyTaggedBuffer + "=something-unheard": {false, false},
	} {
		n := New(Defaults())
		_, _ = receive(n, text)
		if r := n.Result(); [2]bool{r.TaggedBufferDeclared, r.TaggedBufferForSolicitedDataOnly} != want {
			t.Errorf("%q: the result is %+v", text, r)
		}
	}
}

func TestChecksAnswers(t *testing.T) {
	for answer, want := range map[string]error{
		"MaxBurstLength=512 DefaultTime2Wait=9 ImmediateData=No": nil,
		"MaxBurstLength=Irrelevant HeaderDigest=Reject":          nil,
		"MaxBurstLength=262145":                                  ErrBadAnswer,
		"MaxBurstLength=0":                                       ErrBadAnswer,
		"DefaultTime2Wait=1":                                     ErrBadAnswer,
		"InitialR2T=No":                                          ErrBadAnswer,
		"DataDigest=CRC32C":                                      ErrBadAnswer,
		"ImmediateData=No ImmediateData=No":                      ErrRepeatedKey,
	} {
		n := New(Defaults())
		n.Offers(false)
		if replies, err := receive(n, answer); replies != "" || !errors.Is(err, want) {
			t.Errorf("%s: got %q, %v; want %v", answer, replies, err, want)
		}
	}
}

func TestDiscoveryOffersNoSessionKeys(t *testing.T) {
	wishes := Defaults()
	wishes.RDMAExtensions = true
	var got []string
	for _, pair := range New(wishes).Offers(true) {
		got = append(got, pair.Key)
	}
	if want := "HeaderDigest DataDigest DefaultTime2Wait DefaultTime2Retain ErrorRecoveryLevel " + keyMaxRecv; strings.Join(got, " ") != want {
		t.Errorf("offered %v", got)
	}
}

func drawWishes(random *rand.Rand) Params {
	var p Params
	for i := range keys {
		k := &keys[i]
		k.set(&p, k.low+uint32(random.Uint64N(uint64(max(k.high, 1)-k.low)+1)))
	}
	// Any two of these have a value in common.
	digests := []Digest{DigestNone, DigestNoneOrCRC32C, DigestCRC32COrNone}
	p.HeaderDigest, p.DataDigest = digests[random.IntN(3)], digests[random.IntN(3)]
	return p
}

func TestBothEndsAgree(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		initiator, target := New(drawWishes(random)), New(drawWishes(random))
		var answers []iscsi.Pair
		for _, offer := range initiator.Offers(false) {
			reply, err := target.Receive(offer.Key, offer.Value)
			if err != nil {
				t.Fatal(err)
			}
			if reply != "" {
				answers = append(answers, iscsi.Pair{Key: offer.Key, Value: reply})
			}
		}
		for _, answer := range append(answers, target.Declarations()...) {
			if reply, err := initiator.Receive(answer.Key, answer.Value); reply != "" || err != nil {
				t.Fatalf("%v drew %q, %v", answer, reply, err)
			}
		}
		a, b := initiator.Result(), target.Result()
		if a.MaxXmitDataSegmentLength > b.MaxRecvDataSegmentLength || b.MaxXmitDataSegmentLength > a.MaxRecvDataSegmentLength {
			t.Errorf("one end may send more than the other takes: %+v and %+v", a, b)
		}
		for i := range keys {
			if k := &keys[i]; k.rule != local && (k.rule != declared || k.flag != nil) && k.get(&a) != k.get(&b) {
				t.Errorf("%s is %d at one end and %d at the other", k.name, k.get(&a), k.get(&b))
			}
		}
	}
}

func TestDigests(t *testing.T) {
	for _, test := range []struct {
		offer, limit Digest
		answer       string
	}{
		{DigestCRC32COrNone, DigestNoneOrCRC32C, "CRC32C"},
		{DigestNoneOrCRC32C, DigestCRC32COrNone, "None"},
		{DigestNoneOrCRC32C, DigestCRC32C, "CRC32C"},
		{DigestCRC32COrNone, DigestNone, "None"},
		{DigestCRC32C, DigestNone, "Reject"},
		{DigestNone, DigestCRC32C, "Reject"},
	} {
		initiator, target := New(Params{HeaderDigest: test.offer}), New(Params{HeaderDigest: test.limit})
		offer := initiator.Offers(false)[0]
		answer, _ := target.Receive(offer.Key, offer.Value)
		if _, err := initiator.Receive(offer.Key, answer); answer != test.answer || err != nil {
			t.Errorf("%v drew %s from %v: %v", offer, answer, test.limit, err)
		}
		for _, end := range []*Negotiation{initiator, target} {
			on, insists := end.Result().HeaderDigest == DigestCRC32C, end.wishes.HeaderDigest == DigestCRC32C
			if err := end.CheckDigests(); on != (answer == "CRC32C") || (err != nil) != (insists && !on) {
				t.Errorf("%+v: the end that wished %v has %v: %v", test, end.wishes.HeaderDigest, end.Result().HeaderDigest, err)
			}
		}
	}
}

func TestSet(t *testing.T) {
	p := Defaults()
	for key, value := range map[string]string{
		"HeaderDigest": "CRC32C,None", "IFMarkInt": "2048~65535", "OFMarker": "No",
		"initialr2t": " no\r", "MaxXmitDataSegmentLength": "262144",
	} {
		if err := p.Set(key, value); err != nil {
			t.Errorf("%s: %v", key, err)
		}
	}
	for _, bad := range []iscsi.Pair{{Key: "DataDigest", Value: "MD5"}, {Key: "MaxBurstLength", Value: "1"}, {Key: "ImmediateData"}} {
		if err := p.Set(bad.Key, bad.Value); err == nil || errors.Is(err, ErrUnknownKey) {
			t.Errorf("%v: got %v", bad, err)
		}
	}
	if err := p.Set("TargetAlias", "x"); !errors.Is(err, ErrUnknownKey) {
		t.Errorf("TargetAlias: got %v", err)
	}
	want := Defaults()
	want.HeaderDigest, want.InitialR2T, want.MaxXmitDataSegmentLength = DigestCRC32COrNone, false, 262144
	if p != want || !slices.Contains(p.Pairs(), iscsi.Pair{Key: "InitialR2T", Value: "No"}) {
		t.Errorf("got %+v", p)
	}
}

func FuzzReceive(f *testing.F) {
	f.Add("MaxBurstLength=0x200 FirstBurstLength=99999 MaxRecvDataSegmentLength=1 x")
	f.Fuzz(func(t *testing.T, text string) {
		n := New(Defaults())
		_, _ = receive(n, text)
		result := n.Result()
		for i := range keys {
			if k := &keys[i]; k.number != nil && (k.get(&result) < k.low || k.get(&result) > k.high) {
				t.Errorf("%s became %d", k.name, k.get(&result))
			}
		}
	})
}
