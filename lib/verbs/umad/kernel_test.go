package umad

import (
	"bytes"
	"errors"
	"net"
	"os"
	"testing"
	"time"
)

const patience = time.Minute

// openRoCE opens the Soft-RoCE device that the lab names, and returns its own address.
func openRoCE(t *testing.T, options Options) (*kernelConn, Addr, error) {
	t.Helper()
	adapter := os.Getenv("RDMASTOR_TEST_UMAD")
	if adapter == "" {
		t.Skip("needs a Soft-RoCE device named in RDMASTOR_TEST_UMAD; the lab runs it")
	}
	path, err := Path(adapter, 1)
	must(t, err)
	conn, err := Open(path, options)
	if err != nil {
		return nil, Addr{}, err
	}
	t.Cleanup(func() { must(t, conn.Close()) })
	port, err := conn.Port()
	if err != nil || !port.Active || port.InfiniBand {
		t.Fatalf("the port is %+v, %v", port, err)
	}
	kernel, _ := conn.(*kernelConn)
	return kernel, Addr{GID: port.GID}, nil
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func receive(t *testing.T, c Conn) ([]byte, Addr) {
	t.Helper()
	packet, from, err := c.Receive(time.Now().Add(patience))
	must(t, err)
	return packet, from
}

func getProfile(tid byte) []byte {
	return (&[packetLength]byte{1, classDM, 1, 0x01, 15: tid, 17: 0x11, 23: 1})[:]
}

// TestKernelWithSRPT needs ib_srpt loaded. The lab checks the profile that it logs.
func TestKernelWithSRPT(t *testing.T) {
	if _, _, err := openRoCE(t, Options{ServeDM: true}); !errors.Is(err, ErrTaken) {
		t.Errorf("serving beside ib_srpt: %v", err)
	}
	c, self, err := openRoCE(t, Options{Reports: true})
	must(t, err)
	must(t, c.Send(getProfile(7), self, patience))
	packet, _ := receive(t, c)
	t.Logf("response %x", packet)
}

// TestKernelAlone needs ib_srpt unloaded.
func TestKernelAlone(t *testing.T) {
	server, self, err := openRoCE(t, Options{ServeDM: true})
	must(t, err)
	client, _, err := openRoCE(t, Options{})
	must(t, err)

	// A request that times out comes back from the kernel, and is no response.
	must(t, client.Send(getProfile(1), self, time.Millisecond))
	receive(t, server)
	if packet, _, err := client.Receive(time.Now().Add(200 * time.Millisecond)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("with no response: %x, %v", packet, err)
	}

	// RoCE refuses a datagram without a global route header by the same check as a virtual function.
	if client.Send(getProfile(2), Addr{}, patience) == nil {
		t.Error("the port sent a datagram without a GID")
	}
	must(t, client.Send(getProfile(2), Addr{FallbackGID: self.GID}, patience))
	response, from := receive(t, server)
	response[3], response[255] = 0x81, 0xee
	must(t, server.Send(response, from, 0))
	if got, _ := receive(t, client); !bytes.Equal(got, response) {
		t.Errorf("got %x\nwant %x", got, response)
	}

	// The server plays an SA, whose table the kernel segments and joins.
	const getTable = 0x12
	sa := registration{qp: agentQP, class: classSA, classVersion: 2, rmppVersion: 1}
	sa.receive(getTable)
	must(t, server.ioctl(ioctlRegisterAgent, &sa))
	must(t, client.Send((&[packetLength]byte{1, classSA, 2, getTable, 15: 3})[:], self, patience))
	table, from := receive(t, server)
	records := bytes.Repeat([]byte("abcdefg"), 150)
	table = append(table[:saHeaderLength], records...)
	table[3], table[24], table[25], table[rmppFlags] = 0x80|getTable, 1, 1, rmppActive
	_, err = server.file.Write(append(userHeader(sa.id, from, 0), table...))
	must(t, err)
	if got, _ := receive(t, client); !bytes.Equal(got[saHeaderLength:], records) {
		t.Errorf("the table is %q", got[saHeaderLength:])
	}

	woken := make(chan error)
	go func() {
		_, _, err := client.Receive(time.Time{})
		woken <- err
	}()
	must(t, client.Close())
	if err := <-woken; !errors.Is(err, net.ErrClosed) {
		t.Errorf("after Close: %v", err)
	}
}
