// Srpbench loads LUN 0 of an SRP target over software iWARP, for make bench. Its
// flags and output are those of iscsiadm -m io -o bench --json. It destroys data.
package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"rdmastor/internal/cli"
	"rdmastor/internal/sys/buffer"
	"rdmastor/internal/testkit/srpclient"
	wire "rdmastor/pdu/scsi"
	"rdmastor/pdu/srp"
	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

const (
	blockSize = 512
	// sampleEvery keeps the list of latencies short.
	sampleEvery = 16
	patience    = 30 * time.Second
)

type options struct {
	Portal netip.AddrPort `required:""`
	GUID   uint64         `name:"guid" required:""`
	Length cli.Size       `required:"" help:"The size of the disk."`
	RW     string         `name:"rw" enum:"read,write,randread,randwrite" required:""`
	BS     cli.Size       `name:"bs" required:""`
	Depth  int            `required:""`
	Time   time.Duration  `help:"Without it, go over the disk once."`
}

type load struct {
	options
	channel   *srpclient.Channel
	memory    []byte
	exposed   srp.Descriptor
	submitted []time.Time // by tag
	issued    int64
	scratch   []byte
}

func main() {
	var l load
	kong.Parse(&l.options)
	if err := l.run(); err != nil {
		fmt.Fprintln(os.Stderr, "srpbench:", err)
		os.Exit(1)
	}
}

func (l *load) connect() (err error) {
	var target srp.PortID
	binary.BigEndian.PutUint64(target[:], l.GUID)
	binary.BigEndian.PutUint64(target[8:], l.GUID)
	login := srpclient.LinuxLogin(srp.PortID{15: 1}, target)
	if l.channel, err = srpclient.Dial(context.Background(), iwarp.Provider{}, verbs.Addr{IP: l.Portal}, login); err != nil {
		return err
	}
	if l.memory, err = buffer.Map(l.Depth * int(l.BS)); err != nil {
		return err
	}
	_, _ = rand.NewChaCha8([32]byte{}).Read(l.memory)
	l.exposed, err = l.channel.Expose(l.memory)
	return err
}

func (l *load) run() error {
	if err := l.connect(); err != nil {
		return err
	}
	defer l.channel.Close()
	start := time.Now()
	now := start
	l.submitted = make([]time.Time, l.Depth)
	for tag := range l.Depth {
		l.submit(tag, now)
	}
	var latencies []time.Duration
	deadline := start.Add(l.Time + patience)
	for done := int64(0); done < l.issued; {
		responses, err := l.channel.Exchange(deadline)
		if now = time.Now(); err != nil || now.After(deadline) {
			return errors.Join(err, errors.New("the target has stopped answering"))
		}
		for _, r := range responses {
			if wire.Status(r.Status) != wire.Good {
				return fmt.Errorf("a command ended in %v", wire.Status(r.Status))
			}
			if done++; done%sampleEvery == 1 {
				latencies = append(latencies, now.Sub(l.submitted[r.Tag]))
			}
			if now.Sub(start) < l.Time || l.Time == 0 && l.issued < int64(l.Length/l.BS) {
				l.submit(int(r.Tag), now)
			}
		}
	}
	slices.Sort(latencies)
	seconds := now.Sub(start).Seconds()
	_, err := fmt.Printf(`{"ios": %d, "seconds": %f, "mib_per_s": %f, "latency_us": {"p99": %d}}`+"\n",
		l.issued, seconds, float64(l.issued*int64(l.BS))/(1<<20)/seconds, latencies[len(latencies)*99/100].Microseconds())
	return err
}

// submit sends what Linux would: immediate data if it fits, else a direct descriptor.
func (l *load) submit(tag int, now time.Time) {
	size, places := int(l.BS), int64(l.Length/l.BS)
	place := l.issued % places
	if strings.HasPrefix(l.RW, "rand") {
		place = rand.Int64N(places)
	}
	l.issued++
	l.submitted[tag] = now
	l.scratch = srp.Descriptor{Addr: l.exposed.Addr + uint64(tag*size), Key: l.exposed.Key, Len: uint32(size)}.Append(l.scratch[:0])
	data := srp.Buffer{Format: srp.FormatDirect, Length: uint32(size), Inline: l.scratch}

	command := srp.Command{Tag: uint64(tag)}
	binary.BigEndian.PutUint64(command.CDB[2:], uint64(place*int64(size)/blockSize))
	binary.BigEndian.PutUint32(command.CDB[10:], uint32(size/blockSize))
	switch {
	case strings.HasSuffix(l.RW, "read"):
		command.CDB[0], command.In = byte(wire.Read16), data
	case srpclient.ImmediateOffset+size <= int(l.channel.Login.MaxInitiatorIU):
		command.CDB[0] = byte(wire.Write16)
		command.Out = srp.Buffer{Format: srp.FormatImmediate, Length: uint32(size), Data: l.memory[tag*size:][:size]}
	default:
		command.CDB[0], command.Out = byte(wire.Write16), data
	}
	l.channel.Command(&command)
}
