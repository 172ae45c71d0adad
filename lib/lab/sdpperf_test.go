package lab_test

import (
	"encoding/json"
	"syscall"
	"testing"

	"rdmastor/lab"
)

// startSdpperf runs a command that listens, and expects it to stop cleanly when t ends.
func startSdpperf(t *testing.T, l *lab.Lab, m *lab.Machine, args ...string) {
	t.Helper()
	p := m.Start(t, `exec "$@"`, append([]string{l.Build(t, "rdmastor/sdpperf")}, args...)...)
	p.WaitOutput(t, "listening on ")
	t.Cleanup(func() {
		p.Signal(syscall.SIGTERM)
		p.Wait(t)
	})
}

func TestIperf3ThroughSDPRelays(t *testing.T) {
	lab.Install(t, "iperf3")
	l := hostLab(t)
	startSdpperf(t, l, l.Host, "relay", "sdp:5202", "tcp:5201")
	startSdpperf(t, l, l.Host, "relay", "tcp:5203", "sdp:5202")
	for _, options := range []string{"--parallel 4", "--reverse"} {
		server := l.Host.Start(t, `exec iperf3 --server --one-off --bind 127.0.0.1 --port 5201`)
		l.Host.WaitListening(t, 5201)
		output := l.Host.Run(t, `iperf3 --client 127.0.0.1 --port 5203 --bytes 256M --json $1`, options)
		server.Wait(t)
		var report struct {
			Error string `json:"error"`
			End   struct {
				Received struct {
					Bytes int `json:"bytes"`
				} `json:"sum_received"`
			} `json:"end"`
		}
		// iperf3 does not count what is still in the sockets when its sender has finished.
		if json.Unmarshal([]byte(output), &report) != nil || report.Error != "" || report.End.Received.Bytes < 64<<20 {
			t.Fatalf("iperf3 %s printed\n%s", options, output)
		}
		t.Logf("iperf3 %s received %d bytes", options, report.End.Received.Bytes)
	}
}

// TestSdpperfOnAdapters verifies both directions in every mode, with the client on the
// guest's driver. On siw the server is on software iWARP, across the cable, which
// shows a send buffer that is used again while the guest's TCP still refers to it.
func TestSdpperfOnAdapters(t *testing.T) {
	check := func(t *testing.T, l *lab.Lab, server, device string) {
		output := l.Guest.Run(t, `"$1" sweep -H "$2" --test rr --sizes 1,8197,1025K --repeats 1 -l 1ms --verify --json`,
			l.Build(t, "rdmastor/sdpperf"), server)
		var report struct {
			Device   string `json:"device"`
			Verified bool   `json:"verified"`
			Sizes    []struct {
				Modes map[string]struct {
					ZcopyShare float64 `json:"zcopy_share"`
				} `json:"modes"`
			} `json:"sizes"`
		}
		// An emulated reader can be late enough for some sizes to fall back to buffer copy.
		err, zeroCopied := json.Unmarshal([]byte(output), &report), 0.0
		for _, size := range report.Sizes {
			zeroCopied += size.Modes["zcopy"].ZcopyShare
		}
		if err != nil || report.Device != device || !report.Verified || len(report.Sizes) != 3 || zeroCopied == 0 {
			t.Errorf("sdpperf printed\n%s", output)
		}
	}
	t.Run("rxe", func(t *testing.T) {
		l := rxeLab(t)
		startSdpperf(t, l, l.Guest, "serve", "--listen", lab.GuestIP)
		check(t, l, lab.GuestIP, "rxe0")
	})
	t.Run("siw", func(t *testing.T) {
		l := siwLab(t)
		startSdpperf(t, l, l.Host, "serve", "--listen", lab.HostIP)
		check(t, l, lab.HostIP, "siw0")
	})
}
