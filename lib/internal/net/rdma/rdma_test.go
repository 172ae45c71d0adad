package rdma

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"rdmastor/verbs"
)

// failingProvider answers every Dial with its error.
type failingProvider struct {
	verbs.Provider
	err error
}

func (p failingProvider) Dial(context.Context, verbs.Addr, verbs.Config) (verbs.Conn, error) {
	return nil, p.err
}

func TestDialChoosesProvider(t *testing.T) {
	viaAdapter, viaSoftware := errors.New("adapter"), errors.New("software")
	adapter := failingProvider{err: viaAdapter}
	noDevice := failingProvider{err: fmt.Errorf("dial: %w", verbs.ErrNoDevice)}
	ip := func(s string) verbs.Addr { return verbs.Addr{IP: netip.MustParseAddrPort(s)} }
	remote, native := ip("192.0.2.1:3260"), verbs.Addr{IB: verbs.IBAddr{ServiceID: 1}}

	for _, tc := range []struct {
		name    string
		mode    Mode
		adapter verbs.Provider
		addr    verbs.Addr
		want    error
	}{
		{"auto prefers a device", Auto, adapter, remote, viaAdapter},
		{"auto without a device", Auto, noDevice, remote, viaSoftware},
		{"auto without the provider", Auto, nil, remote, viaSoftware},
		{"auto on loopback", Auto, adapter, ip("127.0.0.2:3260"), viaSoftware},
		{"auto on IPv6 loopback", Auto, adapter, ip("[::1]:3260"), viaSoftware},
		{"auto on mapped loopback", Auto, adapter, ip("[::ffff:127.0.0.1]:3260"), viaSoftware},
		{"auto on the wildcard", Auto, adapter, ip("0.0.0.0:3260"), viaSoftware},
		{"auto on native InfiniBand", Auto, noDevice, native, verbs.ErrNoDevice},
		{"verbs", Verbs, adapter, remote, viaAdapter},
		{"verbs never falls back", Verbs, noDevice, remote, verbs.ErrNoDevice},
		{"verbs without the provider", Verbs, nil, remote, ErrNotBuiltIn},
		{"iwarp", IWARP, adapter, remote, viaSoftware},
	} {
		_, err := dial(t.Context(), tc.mode, tc.adapter, failingProvider{err: viaSoftware}, tc.addr, verbs.Config{})
		if !errors.Is(err, tc.want) {
			t.Errorf("%s: got %v, want %v", tc.name, err, tc.want)
		}
	}
}

func TestDialRefusesOtherModes(t *testing.T) {
	for _, mode := range []Mode{Off, "roce"} {
		_, err := dial(t.Context(), mode, nil, nil, verbs.Addr{}, verbs.Config{})
		if err == nil || !strings.Contains(err.Error(), string(mode)) {
			t.Errorf("mode %s: got %v, want an error that names it", mode, err)
		}
	}
}

func TestProviders(t *testing.T) {
	want := []string{"iwarp"}
	if _, ok := Adapter(nil); ok {
		want = append(want, "rdmacore")
	}
	if got := Providers(); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestAnUnansweredDialNamesTheLikelyCause(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	addr := verbs.Addr{IP: listener.Addr().(*net.TCPAddr).AddrPort()}
	check := func(cause error, wantHint bool, words string) {
		t.Helper()
		ctx, cancel := context.WithTimeout(t.Context(), 0)
		defer cancel()
		_, err := dial(ctx, Verbs, failingProvider{err: cause}, nil, addr, verbs.Config{})
		if text := err.Error(); !errors.Is(err, cause) || strings.Contains(text, "--rdma iwarp") != wantHint ||
			!strings.Contains(text, words) || strings.Contains(text, "context") {
			t.Errorf("for %v: %v", cause, err)
		}
	}
	check(context.DeadlineExceeded, true, "nothing at "+addr.String()+" answered")
	check(syscall.ECONNREFUSED, true, "refused")
	check(&verbs.RejectedError{}, false, "rejected")
	listener.Close()
	check(context.DeadlineExceeded, false, "may be down")
	check(syscall.ETIMEDOUT, false, "may be down")
}
