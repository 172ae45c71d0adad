package divert

// The TestCall tests run twice: on plain TCP, which shows that they expect what Linux does, and over SDP.

import (
	"errors"
	"net/netip"
	"os"
	"os/signal"
	"reflect"
	"regexp"
	"runtime"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestOverSDP(t *testing.T) {
	for _, ruleText := range []string{"", "use sdp server * *:*\nuse sdp client * *:*"} {
		log := underSupervisor(t, ruleText, "^TestCall")
		if !regexp.MustCompile(`accept from .*: SDP on software iWARP`).MatchString(log) || regexp.MustCompile(`accept from .*: TCP`).MatchString(log) {
			t.Errorf("with the rules %q, a connection was not SDP:\n%s", ruleText, log)
		}
	}
}

func TestCallAddresses(t *testing.T) {
	for _, c := range []struct {
		listenFamily, dialFamily int
		listen, dial             string
	}{
		{unix.AF_INET, unix.AF_INET, "127.0.0.7", "127.0.0.7"},
		{unix.AF_INET, unix.AF_INET6, "0.0.0.0", "127.0.0.8"},
		{unix.AF_INET6, unix.AF_INET, "::", "127.0.0.9"},
		{unix.AF_INET6, unix.AF_INET6, "::1", "::1"},
	} {
		t.Run(c.listen, func(t *testing.T) {
			if probe, err := newSocket(unix.AF_INET6); err != nil || probe.bind(netip.MustParseAddrPort("[::1]:0")) != nil {
				t.Skip("loopback has no IPv6")
			} else {
				probe.close()
			}
			l, client := open(t, c.listenFamily, 0), open(t, c.dialFamily, 0)
			check(t, l.bind(netip.AddrPortFrom(netip.MustParseAddr(c.listen), 0)))
			before := l.local()
			check(t, errors.Join(unix.Listen(l.fd(), 1), unix.Listen(l.fd(), 2)))
			addr := netip.AddrPortFrom(netip.MustParseAddr(c.dial), before.Port())
			check(t, client.connect(addr))
			server, from := l.accept(0)
			serversPeer, _ := unix.Getpeername(server.fd())
			clientsPeer, _ := unix.Getpeername(client.fd())
			got := []any{l.local(), server.local(), clientsPeer, serversPeer, from}
			caller := sockaddr(c.listenFamily, client.local())
			if want := []any{before, addr, sockaddr(c.dialFamily, addr), caller, caller}; !reflect.DeepEqual(got, want) {
				t.Errorf("got %+v, want %+v", got, want)
			}
			_, err := unix.Getpeername(l.fd())
			wantError(t, "getpeername of a listener", err, unix.ENOTCONN)
			wantError(t, "a second connect", client.connect(addr), unix.EISCONN)
			wantError(t, "connect of a listener", l.connect(addr), unix.EISCONN)
		})
	}
}

func TestCallEpollFromBeforeListenAndConnect(t *testing.T) {
	l, client := bound(t, unix.SOCK_NONBLOCK), open(t, unix.AF_INET, unix.SOCK_NONBLOCK)
	fd, err := unix.Dup(l.fd())
	duplicate := own(t, fd, err)
	acceptable, writable := l.watch(unix.EPOLLIN), client.watch(unix.EPOLLOUT|unix.EPOLLET)
	check(t, unix.Listen(l.fd(), 1))
	_, _, err = unix.Accept(l.fd())
	wantError(t, "accept with no client", err, unix.EAGAIN)
	wantError(t, "connect", client.connect(l.local()), unix.EINPROGRESS)
	if got := [2]uint32{writable(), acceptable()}; got != [2]uint32{unix.EPOLLOUT, unix.EPOLLIN} {
		t.Fatalf("the events are %#x", got)
	}
	server, _ := duplicate.accept(unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC)
	if flags, _ := unix.FcntlInt(uintptr(server.fd()), unix.F_GETFD, 0); flags != unix.FD_CLOEXEC || server.blocking() || client.blocking() {
		t.Error("a flag was lost")
	}
	if l.poll(unix.POLLIN, 0) != 0 {
		t.Error("the listener is still readable")
	}
	server.send("!")
	client.expect("!")
}

func TestCallOptions(t *testing.T) {
	l := bound(t, 0)
	buffer, noDelay := option{unix.SOL_SOCKET, unix.SO_RCVBUF}, option{unix.IPPROTO_TCP, unix.TCP_NODELAY}
	keepAlive, accepts := option{unix.SOL_SOCKET, unix.SO_KEEPALIVE}, option{unix.SOL_SOCKET, unix.SO_ACCEPTCONN}
	l.set(buffer, 50000)
	check(t, unix.Listen(l.fd(), 1))
	l.set(keepAlive, 1)
	client := open(t, unix.AF_INET, 0)
	client.set(noDelay, 1)
	check(t, client.connect(l.local()))
	server, _ := l.accept(0)
	got := []int{server.get(buffer), server.get(keepAlive), server.get(noDelay), server.get(accepts), client.get(noDelay), l.get(accepts), l.get(reuseAddr)}
	if want := []int{100000, 1, 0, 0, 1, 1, 0}; !reflect.DeepEqual(got, want) || !server.blocking() || !client.blocking() {
		t.Errorf("got %v, want %v, and blocking sockets", got, want)
	}
}

func TestCallHalfClose(t *testing.T) {
	client, server := pair(t)
	name := server.local()
	client.send("question")
	check(t, unix.Shutdown(client.fd(), unix.SHUT_WR))
	server.expect("question")
	server.expect("")
	server.send("answer")
	check(t, unix.Shutdown(server.fd(), unix.SHUT_WR))
	client.expect("answer")
	client.expect("")
	if server.local() != name {
		t.Errorf("after the end the name is %v, want %v", server.local(), name)
	}
}

func TestCallReset(t *testing.T) {
	client, server := pair(t)
	check(t, unix.SetsockoptLinger(server.fd(), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
	server.close()
	_, err := unix.Read(client.fd(), make([]byte, 1))
	wantError(t, "read", err, unix.ECONNRESET)
}

func TestCallClosedListenerFreesItsPortAtOnce(t *testing.T) {
	l := listening(t, 0)
	addr := l.local()
	for range 50 {
		l.close()
		l = open(t, unix.AF_INET, 0)
		check(t, l.bind(addr))
		check(t, unix.Listen(l.fd(), 1))
	}
	wantError(t, "bind beside a listener", open(t, unix.AF_INET, 0).bind(addr), unix.EADDRINUSE)
	l.close()
	wantError(t, "connect", open(t, unix.AF_INET, 0).connect(addr), unix.ECONNREFUSED)
}

func TestCallListenFromManyThreads(t *testing.T) {
	for range 10 {
		l := bound(t, 0)
		var threads sync.WaitGroup
		for range 4 {
			threads.Go(func() {
				if err := unix.Listen(l.fd(), 1); err != nil {
					t.Error(err)
				}
			})
		}
		threads.Wait()
		l.close()
	}
}

// blockInAccept returns once a thread is in accept, or on its way there.
func blockInAccept(l *testSocket) (thread int, result <-chan error) {
	threads, results := make(chan int), make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		threads <- unix.Gettid()
		fd, _, err := unix.Accept(l.fd())
		socket(fd).close()
		results <- err
	}()
	thread = <-threads
	time.Sleep(20 * time.Millisecond)
	return thread, results
}

func TestCallSignalDuringAccept(t *testing.T) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGUSR1)
	defer signal.Stop(signals)
	l := listening(t, 0)
	thread, result := blockInAccept(l)
	check(t, unix.Tgkill(os.Getpid(), thread, unix.SIGUSR1))
	<-signals // the handler ran on that thread, and Go's handlers restart calls
	dialled(t, l.local())
	check(t, <-result)

	check(t, unix.SetsockoptTimeval(l.fd(), unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 3600}))
	for thread, result = blockInAccept(l); len(result) == 0; time.Sleep(20 * time.Millisecond) {
		_ = unix.Tgkill(os.Getpid(), thread, unix.SIGUSR1)
	}
	wantError(t, "a signalled accept with a timeout", <-result, unix.EINTR)
}

func TestCallAcceptEnds(t *testing.T) {
	l := listening(t, 0)
	_, result := blockInAccept(l)
	check(t, unix.Shutdown(l.fd(), unix.SHUT_RD))
	wantError(t, "accept at a shutdown", <-result, unix.EINVAL)

	l = listening(t, 0)
	check(t, unix.SetsockoptTimeval(l.fd(), unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Usec: 10000}))
	_, result = blockInAccept(l)
	wantError(t, "accept at its timeout", <-result, unix.EAGAIN)
}

func TestCallAcceptWithoutRoomKeepsTheClient(t *testing.T) {
	l := listening(t, 0)
	dialled(t, l.local()).send("kept")
	l.poll(unix.POLLIN, patience)
	var limit unix.Rlimit
	check(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}))
	_, _, err := unix.Accept(l.fd())
	check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	wantError(t, "accept", err, unix.EMFILE)
	server, _ := l.accept(0)
	server.expect("kept")
}

func TestCallsUnderAStormOfSignals(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread := unix.Gettid()
	var storm sync.WaitGroup
	t.Cleanup(storm.Wait)
	storm.Go(func() {
		for t.Context().Err() == nil {
			_ = unix.Tgkill(os.Getpid(), thread, unix.SIGURG)
			time.Sleep(100 * time.Microsecond)
		}
	})
	for range 40 {
		client, server := pair(t)
		client.send("x")
		server.expect("x")
		client.close()
		server.close()
	}
}

func TestCallOtherSocketsAreLeftAlone(t *testing.T) {
	l := listening(t, 0)
	datagrams := func() *testSocket {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
		return own(t, fd, err)
	}
	receiver, sender := datagrams(), datagrams()
	check(t, errors.Join(receiver.bind(l.local()), sender.connect(l.local())))
	dialled(t, l.local())
	sender.send("the first datagram")
	receiver.expect("the first datagram")

	path := &unix.SockaddrUnix{Name: t.TempDir() + "/s"}
	local, client := open(t, unix.AF_UNIX, 0), open(t, unix.AF_UNIX, 0)
	check(t, errors.Join(unix.Bind(local.fd(), path), unix.Listen(local.fd(), 1), unix.Connect(client.fd(), path)))
	server, _ := local.accept(0)
	if peer, err := unix.GetsockoptUcred(server.fd(), unix.SOL_SOCKET, unix.SO_PEERCRED); err != nil || int(peer.Pid) != os.Getpid() {
		t.Errorf("the peer is %+v, %v", peer, err)
	}
	wantError(t, "listen on no socket", unix.Listen(-1, 1), unix.EBADF)
}

func TestCallListenAgainRightAfterAccept(t *testing.T) {
	addr := netip.AddrPortFrom(serverIP, 0)
	for range 100 {
		l := open(t, unix.AF_INET, 0)
		l.set(reuseAddr, 1)
		check(t, l.bind(addr))
		check(t, unix.Listen(l.fd(), 1))
		addr = l.local()
		client := dialled(t, addr)
		server, _ := l.accept(0)
		l.close()
		client.close()
		server.close()
	}
}

func TestCallBlockedAcceptIgnoresAReusedNumber(t *testing.T) {
	first, second := listening(t, 0), open(t, unix.AF_INET, 0)
	check(t, second.bind(netip.MustParseAddrPort("127.0.0.8:0"))) // at one address, the two might need the same UDP port
	check(t, unix.Listen(second.fd(), 1))
	fd, err := unix.Dup(first.fd())
	reused := own(t, fd, err)
	_, result := blockInAccept(reused)
	time.Sleep(50 * time.Millisecond) // it must be in accept by now
	check(t, unix.Dup3(second.fd(), fd, unix.O_CLOEXEC))
	dialled(t, second.local())
	time.Sleep(lastSignalCheck)
	if second.poll(unix.POLLIN, 1000) == 0 {
		t.Error("an accept on one listener took the client of another")
	}
	check(t, unix.Shutdown(first.fd(), unix.SHUT_RD))
	if err := <-result; err == nil {
		t.Error("accept succeeded on a listener that had no client and was shut down")
	}
}

func TestCallUDPOnAListenersHighPort(t *testing.T) {
	l := open(t, unix.AF_INET, 0)
	for port := uint16(62000); l.bind(netip.AddrPortFrom(serverIP, port)) != nil; port++ {
	}
	check(t, unix.Listen(l.fd(), 1))
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	check(t, own(t, fd, err).bind(l.local()))
	dialled(t, l.local())
	l.accept(0)
}

func TestCallLeastTTLKeepsClientsOut(t *testing.T) {
	l, client := bound(t, 0), open(t, unix.AF_INET, unix.SOCK_NONBLOCK)
	l.set(option{unix.IPPROTO_IP, unix.IP_MINTTL}, 10)
	err := unix.Listen(l.fd(), 1)
	if supervised() && errors.Is(err, unix.EOPNOTSUPP) { // under the rule sdp
		return
	}
	check(t, err)
	client.set(option{unix.IPPROTO_IP, unix.IP_TTL}, 5)
	wantError(t, "connect", client.connect(l.local()), unix.EINPROGRESS)
	if client.poll(unix.POLLOUT, 30) != 0 {
		t.Error("a client with too low a TTL got in")
	}
}

func TestCallNameWhileConnecting(t *testing.T) {
	l := listening(t, 0)
	for range 60 {
		client := open(t, unix.AF_INET, unix.SOCK_NONBLOCK)
		began := time.Now()
		wantError(t, "connect", client.connect(l.local()), unix.EINPROGRESS)
		name, prompt := client.local(), time.Since(began) < holdTime
		if _, from := l.accept(0); prompt && !reflect.DeepEqual(from, sockaddr(unix.AF_INET, name)) {
			t.Fatalf("the client calls itself %v, and the server sees %+v", name, from)
		}
	}
}
