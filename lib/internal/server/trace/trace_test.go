package trace

import (
	"bytes"
	"errors"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/pcapgo"

	"rdmastor/internal/testkit/tracetest"
	"rdmastor/pdu/iscsi"
)

var local, remote = netip.MustParseAddrPort("192.0.2.1:3260"), netip.MustParseAddrPort("[fe80::2%a/../b]:40000")

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestASecretIsLeftOutWhereverItsPDUsAreCut(t *testing.T) {
	text := []byte("InitiatorName=iqn.a\x00CHAP_N=SECRET\x00CHAP_R=0bSECRET==\x00CHAP_A=5\x00")
	for first := range text {
		for second := first; second < len(text); second++ {
			r := new(Tracer).NewRecorder(ISCSI, local, remote)
			var kept []byte
			for _, part := range [][]byte{text[:first], text[first:second], text[second:]} {
				kept = append(kept, r.publicKeys(Received, part)...)
			}
			for pair := range strings.SplitSeq(string(kept), "\x00") {
				switch pair {
				case "", "InitiatorName=iqn.a", "CHAP_N=(left out)", "CHAP_R=(left out)", "CHAP_A=5":
				default:
					t.Fatalf("cut at %d and %d, %q was kept", first, second, pair)
				}
			}
			if second == 0 && bytes.Count(kept, []byte{0}) != 4 {
				t.Fatalf("of a whole text only %q was kept", kept)
			}
		}
	}
}

func TestATraceStaysWithinItsLimit(t *testing.T) {
	f := &files{program: "test", dir: t.TempDir(), limit: 2*writeSize + 100<<10}
	running, err := f.start()
	must(t, err)
	e := event{flow: &flow{ISCSI, local, remote}, record: record{headLen: iscsi.HeaderLength}}
	noise := rand.NewChaCha8([32]byte{})
	for range 40000 {
		_, _ = noise.Read(e.head[:iscsi.HeaderLength])
		must(t, running.add(&e, 0))
	}
	must(t, errors.Join(running.write(), running.file.Close()))
	entries, err := os.ReadDir(f.dir)
	if err != nil || len(entries) != 2 {
		t.Fatalf("the files are %v: %v", entries, err)
	}
	for _, entry := range entries {
		info, err := entry.Info()
		must(t, err)
		_, comments := tracetest.Read(t, filepath.Join(f.dir, entry.Name()))
		if info.Size() > writeSize || info.Mode().Perm() != 0o600 || !strings.HasPrefix(comments, "iSCSI from") {
			t.Errorf("%s has %d bytes, mode %v and the comments %.40q", entry.Name(), info.Size(), info.Mode(), comments)
		}
	}
}

// Wireshark takes a later frame for uncompressed data, and calls the file corrupt.
func TestARunningTraceIsOneWholeFrame(t *testing.T) {
	f := &files{program: "test", dir: t.TempDir(), limit: maxTraceFile}
	running, err := f.start()
	must(t, err)
	defer running.file.Close()
	e := event{flow: &flow{SRP, local, remote}, record: record{headLen: 16, length: 16, head: [maxHead]byte{0x41}}}
	added := 0
	for _, count := range []int{0, 1, 2000, 1} {
		for range count {
			must(t, running.add(&e, 0))
		}
		added += count
		must(t, running.write())
		must(t, f.save(dropKind, []event{e})) // it shares the encoder
		_, comments := tracetest.Read(t, running.file.Name())
		compressed, err := os.ReadFile(running.file.Name())
		must(t, err)
		if frames, pdus := bytes.Count(compressed, compressed[:4]), strings.Count(comments, "SRP_CRED_RSP"); frames != 1 || pdus != added {
			t.Fatalf("%d frames hold %d of %d PDUs", frames, pdus, added)
		}
	}
}

func TestDataThatIsLeftOutShowsAsAPacketCutShort(t *testing.T) {
	for length, want := range map[int]struct{ declared, missing int }{0: {0, 0}, 37: {37, 40}, maxMissing + 1: {0, 0}} {
		var h iscsi.Header
		(&iscsi.DataIn{DataLength: length}).Encode(&h)
		r := new(Tracer).NewRecorder(ISCSI, local, remote)
		r.ISCSI(Sent, nil, &h, make([]byte, length))
		c, err := newCapture("test")
		must(t, err)
		must(t, errors.Join(c.add(&event{flow: r.flow, record: r.ring[0]}, 0), c.writer.Flush()))
		packets, err := pcapgo.NewNgReader(c, pcapgo.DefaultNgReaderOptions)
		must(t, err)
		var packet []byte
		var info gopacket.CaptureInfo
		for range 3 { // after the handshake
			packet, info, err = packets.ReadPacketData()
			must(t, err)
		}
		h = iscsi.Header(packet[len(packet)-iscsi.HeaderLength:])
		if missing := info.Length - len(packet); h.Opcode() != iscsi.OpDataIn || h.DataLength() != want.declared || missing != want.missing {
			t.Errorf("for %d bytes, a %v declares %d and lacks %d, want %+v", length, h.Opcode(), h.DataLength(), missing, want)
		}
	}
}

func TestRefusalsDoNotPushOutASessionsLastPDUs(t *testing.T) {
	dir := t.TempDir()
	tracer := Start("test", dir, slog.New(slog.DiscardHandler))
	end := func(pdus int, ending Ending) {
		r := tracer.NewRecorder(SRP, local, remote)
		for i := range pdus {
			r.SRP(Received, []byte{0x41, 15: byte(i)})
		}
		r.End(ending)
	}
	end(200, Ending{Cause: errors.New("lost\n\x1b[2J"), LoggedIn: true})
	end(1, Ending{LoggedIn: true})
	for range 100 {
		end(1, Ending{Cause: errors.New("refused")})
	}
	tracer.Close()
	drops, _ := filepath.Glob(dir + "/drop-*-fe80::2" + suffix)
	if refusals, _ := filepath.Glob(dir + "/refusal-*"); len(drops) != 1 || len(refusals) != keptRefusals {
		t.Fatalf("kept %v and %d refusals", drops, len(refusals))
	}
	_, comments := tracetest.Read(t, drops[0])
	if strings.Count(comments, "SRP_CRED_RSP") != keptPDUs || !strings.HasSuffix(comments, "tag=0xc7\nended: lost\\n\\x1b[2J") {
		t.Errorf("the comments are\n%s", comments)
	}
}

func TestEachEndingGetsAFileWhateverTheClockSays(t *testing.T) {
	f := &files{program: "test", dir: t.TempDir()}
	for _, step := range []struct {
		at          time.Duration
		cause, kept string
	}{
		{time.Hour, "first", "first"},
		{time.Hour, "simultaneous", "first simultaneous"},
		{time.Minute, "earlier", "earlier simultaneous"},
	} {
		end := event{flow: &flow{SRP, local, remote}, record: record{at: int64(step.at)}, ends: true, cause: step.cause}
		must(t, f.save(kind{"drop-", 2}, []event{end}))
		paths, err := filepath.Glob(f.dir + "/*")
		must(t, err)
		var causes []string
		for _, path := range paths {
			_, comments := tracetest.Read(t, path)
			_, cause, _ := strings.Cut(comments, "ended: ")
			causes = append(causes, cause)
		}
		if kept := strings.Join(causes, " "); kept != step.kept {
			t.Fatalf("after %q the files hold %q, want %q", step.cause, kept, step.kept)
		}
	}
}

func FuzzAnyMessageCanBeShown(f *testing.F) {
	f.Add([]byte{0x02, 5: 0x30, 51: 4, 99: 0})
	f.Add(append([]byte{0x10, 28: 0x43, 35: 8, 75: 0}, "a=b\x00c_d=e\x00"...))
	f.Fuzz(func(t *testing.T, message []byte) {
		c, err := newCapture("test")
		must(t, err)
		overSRP, overISER := new(Tracer).NewRecorder(SRP, local, remote), new(Tracer).NewRecorder(ISER, local, remote)
		overSRP.SRP(Received, message)
		if len(message) < 76 {
			overISER.Bare(Received, message)
		} else {
			overISER.ISCSI(Received, message[:28], (*iscsi.Header)(message[28:]), message[76:])
		}
		for _, r := range []*Recorder{overSRP, overISER} {
			must(t, c.add(&event{flow: r.flow, record: r.ring[0]}, 0))
		}
	})
}
