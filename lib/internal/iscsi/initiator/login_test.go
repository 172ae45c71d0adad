package initiator

import (
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"rdmastor/internal/testkit/targettest"
	"rdmastor/pdu/iscsi"
)

func newTestLogin(iser bool) *Login {
	return NewLogin(LoginConfig{InitiatorName: testName, TargetName: targettest.Name, Wishes: wishes(iser)})
}

// respond answers l's next request, with "|" for NUL, and returns that request too.
func respond(l *Login, r iscsi.LoginResponse, text string) (request string, done bool, err error) {
	var h iscsi.Header
	request = strings.ReplaceAll(string(l.Request(&h)), "\x00", "|")
	r.DataLength = len(text)
	r.Encode(&h)
	done, err = l.Response(&h, []byte(strings.ReplaceAll(text, "|", "\x00")))
	return request, done, err
}

var (
	goOn           = iscsi.LoginResponse{CurrentStage: iscsi.StageOperational}
	endOperational = iscsi.LoginResponse{Transit: true, CurrentStage: iscsi.StageOperational, NextStage: iscsi.StageFullFeature}
)

func TestLoginInManyRounds(t *testing.T) {
	l := newTestLogin(false)
	last := endOperational
	last.TSIH, last.Sequence = 5, iscsi.Sequence{StatSN: 40, ExpCmdSN: 1, MaxCmdSN: 32}
	rounds := []struct {
		request  string
		response iscsi.LoginResponse
		text     string
	}{
		{"InitiatorName=" + testName + "|SessionType=Normal|TargetName=" + targettest.Name + "|" +
			"HeaderDigest=None|DataDigest=None|DefaultTime2Wait=2|DefaultTime2Retain=0|ErrorRecoveryLevel=0|InitialR2T=No|" +
			"ImmediateData=Yes|MaxBurstLength=16776192|FirstBurstLength=262144|MaxOutstandingR2T=1|MaxConnections=1|" +
			"DataPDUInOrder=Yes|DataSequenceInOrder=Yes|MaxRecvDataSegmentLength=262144|",
			iscsi.LoginResponse{CurrentStage: iscsi.StageOperational, Continue: true}, "TargetAlias=a b|TargetPortalGroupTag=1|MaxBurstLength=1"},
		{"", goOn, "024|X-com.example.key=1|OFMarker=Yes|"},
		{"X-com.example.key=NotUnderstood|OFMarker=No|", last, "MaxRecvDataSegmentLength=512|"},
	}
	for i, round := range rounds {
		request, done, err := respond(l, round.response, round.text)
		if request != round.request || err != nil || done != (i == len(rounds)-1) {
			t.Fatalf("round %d: request %q, done %v, error %v", i, request, done, err)
		}
	}
	r := l.Result()
	if r.TSIH != 5 || r.TargetAlias != "a b" || r.CmdSN != 1 || r.MaxCmdSN != 32 || r.ExpStatSN != 41 ||
		r.Params.MaxBurstLength != 1024 || r.Params.FirstBurstLength != 1024 || r.Params.MaxXmitDataSegmentLength != 512 || !r.Params.InitialR2T {
		t.Errorf("the result is %+v", r)
	}
}

func TestLoginRefusesBadResponses(t *testing.T) {
	moved := iscsi.LoginResponse{Status: iscsi.LoginMovedTemporarily}
	for _, test := range []struct {
		response    iscsi.LoginResponse
		text, words string
	}{
		{endOperational, "", "did not agree to iSER"},
		{endOperational, "RDMAExtensions=Yes|InitialR2T=No|", "InitialR2T"},
		{endOperational, "HeaderDigest=CRC32C|", "was not offered"},
		{endOperational, "MaxConnections=1|MaxConnections=1|", "twice"},
		{endOperational, "MaxConnections", "NUL"},
		{iscsi.LoginResponse{}, "AuthMethod=CHAP|", "authentication failed"},
		{iscsi.LoginResponse{CurrentStage: iscsi.StageFullFeature}, "", "answered for full feature phase"},
		{iscsi.LoginResponse{Transit: true, CurrentStage: iscsi.StageOperational}, "", "moved to security negotiation"},
		{iscsi.LoginResponse{CurrentStage: iscsi.StageOperational, TaskTag: 3}, "", "task tag"},
		{iscsi.LoginResponse{CurrentStage: iscsi.StageOperational, Continue: true}, strings.Repeat("x", maxLoginText+1), "bytes of text"},
		{iscsi.LoginResponse{Status: iscsi.LoginTargetNotFound}, "", "target not found (status 0203)"},
		{moved, "", "without a TargetAddress"},
		{moved, "TargetAddress=::1:3260|", "needs brackets"},
	} {
		_, _, err := respond(newTestLogin(true), test.response, test.text)
		wantError(t, err, nil, test.words)
	}
}

func TestLoginThatNeverEnds(t *testing.T) {
	l := newTestLogin(false)
	var err error
	for i := 0; i <= maxLoginRounds && err == nil; i++ {
		_, _, err = respond(l, goOn, "")
	}
	wantError(t, err, ErrProtocol, "has not ended")
}

func FuzzLogin(f *testing.F) {
	f.Add(byte(0x87), uint16(0), []byte("MaxBurstLength=512\x00Unknown=1\x00"))
	f.Add(byte(0), uint16(0x101), []byte("TargetAddress=[::1]:3260,1\x00"))
	f.Fuzz(func(t *testing.T, flags byte, status uint16, text []byte) {
		l := newTestLogin(false)
		h := iscsi.Header{byte(iscsi.OpLoginResponse), flags, 36: byte(status >> 8), 37: byte(status)}
		l.Request(new(iscsi.Header))
		done, err := l.Response(&h, text)
		if p := l.Result().Params; done && (err != nil || p.MaxXmitDataSegmentLength < 512 || p.FirstBurstLength > p.MaxBurstLength) {
			t.Fatalf("logged in with %+v and error %v", p, err)
		}
		if len(l.Request(&h)) > loginSegment {
			t.Fatal("the next request is too long")
		}
	})
}

func redirectTo(address func() string) func(*targettest.Conn, targettest.PDU) bool {
	return func(c *targettest.Conn, _ targettest.PDU) bool {
		text := iscsi.AppendPair(nil, "TargetAddress", address()+",1")
		c.Send(&iscsi.LoginResponse{Status: iscsi.LoginMovedTemporarily, DataLength: len(text)}, text)
		return true
	}
}

func TestRedirects(t *testing.T) {
	bothTransports(t, func(t *testing.T, iser bool) {
		home := targettest.Start(t, targettest.Config{ISER: iser})
		front := targettest.Start(t, targettest.Config{ISER: iser, Intercept: redirectTo(func() string { return home.Addr })})
		s, err := dial(t, front.URL(), 1)
		if err != nil || s.Info().Portal.String() != home.Addr {
			t.Fatalf("did not end up at %s: %v", home.Addr, err)
		}

		self := make(chan string, maxRedirects+1)
		loop := targettest.Start(t, targettest.Config{ISER: iser, Intercept: redirectTo(func() string { return <-self })})
		for range cap(self) {
			self <- loop.Addr
		}
		_, err = dial(t, loop.URL(), 1)
		wantError(t, err, ErrLogin, "redirected more than 8 times")
	})
}

func TestISERLogsInAgainIfItsFirstRequestCameTooSoon(t *testing.T) {
	var hangUps atomic.Int32
	hangUps.Store(1)
	open(t, targettest.Config{ISER: true, Intercept: func(c *targettest.Conn, p targettest.PDU) bool {
		if p.Header.Opcode() != iscsi.OpSCSICommand || hangUps.Add(-1) < 0 {
			return false
		}
		c.Close()
		return true
	}}, 1)
}

func TestDialOnADevice(t *testing.T) {
	u, _ := ParseURL(targettest.Start(t, targettest.Config{}).URL())
	s, err := Dial(u, Options{InitiatorName: testName, Device: "lo"})
	if err != nil {
		t.Fatal(err)
	}
	s.Close()
	_, err = Dial(u, Options{InitiatorName: testName, Device: "absent0"})
	wantError(t, err, ErrConnect, `interface "absent0"`)
}

func TestSilentPortalTimesOut(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	bothTransports(t, func(t *testing.T, iser bool) {
		portal, _ := parsePortal(listener.Addr().String())
		_, err := Dial(URL{ISER: iser, Portal: portal}, Options{InitiatorName: testName, Timeout: 50 * time.Millisecond})
		if !errors.Is(err, ErrTimeout) {
			t.Errorf("got %v, want a timeout", err)
		}
	})
}
