// Demo serves a RAM disk on loopback, writes it over iSER, reads it back,
// compares, and prints the speed of iSER and of TCP. It needs no privileges.
//
//	demo DIRECTORY-WITH-THE-TOOLS
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

const (
	targetName = "iqn.2026-12.invalid.rdmastor:demo"
	diskMiB    = 64
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: demo DIRECTORY-WITH-THE-TOOLS")
		os.Exit(2)
	}
	if err := run(tools(os.Args[1])); err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func run(bin tools) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	stateDir, err := os.MkdirTemp("", "rdmastor-demo-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(stateDir)

	iserd := bin.command(ctx, "iserd", fmt.Sprintf("ram:%dM", diskMiB), "--listen", "127.0.0.1:0", "--name", targetName, "--state-dir", stateDir)
	if err := iserd.Start(); err != nil {
		return err
	}
	ctx, ended := context.WithCancelCause(ctx)
	exit := make(chan error, 1)
	go func() {
		exit <- iserd.Wait()
		ended(errors.New("iserd has ended"))
	}()
	defer func() {
		_ = iserd.Process.Signal(syscall.SIGTERM) // it may have ended already
		if exitErr := <-exit; exitErr != nil && !errors.Is(exitErr, context.Canceled) {
			err = errors.Join(err, fmt.Errorf("iserd: %w", exitErr))
		}
	}()

	portal, err := awaitPortal(ctx, stateDir)
	if err != nil {
		return err
	}
	disk := "://" + portal + "/" + targetName + "/0"
	if err := bin.writeAndCompare(ctx, "iser"+disk); err != nil {
		return err
	}
	return bin.printSpeeds(ctx, disk)
}

func awaitPortal(ctx context.Context, stateDir string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for ctx.Err() == nil {
		if state, _ := os.ReadFile(filepath.Join(stateDir, "state")); string(state) == "running\n" {
			portals, err := os.ReadFile(filepath.Join(stateDir, "portals"))
			first, _, _ := strings.Cut(string(portals), "\n")
			return first, err
		}
		time.Sleep(10 * time.Millisecond)
	}
	return "", fmt.Errorf("waiting for iserd to serve: %w", context.Cause(ctx))
}

// tools is the directory with iserd and iscsiadm.
type tools string

// command also shows the command line, for the reader to try.
func (bin tools) command(ctx context.Context, tool string, args ...string) *exec.Cmd {
	path := string(bin) + "/" + tool
	fmt.Println("$", path, strings.Join(args, " "))
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Stderr = os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 10 * time.Second
	return cmd
}

func (bin tools) io(ctx context.Context, input []byte, args ...string) ([]byte, error) {
	cmd := bin.command(ctx, "iscsiadm", append([]string{"-m", "io", "-o"}, args...)...)
	cmd.Stdin = bytes.NewReader(input)
	output, err := cmd.Output()
	if err != nil {
		return nil, errors.Join(fmt.Errorf("iscsiadm -o %s: %w", args[0], err), context.Cause(ctx))
	}
	return output, nil
}

func (bin tools) writeAndCompare(ctx context.Context, url string) error {
	written := make([]byte, diskMiB<<20)
	_, _ = rand.Read(written) // it never fails
	if _, err := bin.io(ctx, written, "write", url); err != nil {
		return err
	}
	read, err := bin.io(ctx, nil, "read", url)
	if err != nil {
		return err
	}
	if !bytes.Equal(read, written) {
		return fmt.Errorf("the %d bytes read differ from the %d written", len(read), len(written))
	}
	fmt.Printf("Wrote %d MiB of random data over iSER and read it back: identical.\n\n", diskMiB)
	return nil
}

type speed struct {
	IOPS    float64 `json:"iops"`
	MiBPerS float64 `json:"mib_per_s"`
}

func (bin tools) bench(ctx context.Context, url string, workload ...string) (speed, error) {
	var result speed
	output, err := bin.io(ctx, nil, append([]string{"bench", url, "--time", "1s", "--json"}, workload...)...)
	if err == nil {
		err = json.Unmarshal(output, &result)
	}
	return result, err
}

// printSpeeds takes a URL without its scheme.
func (bin tools) printSpeeds(ctx context.Context, disk string) error {
	const layout = "%-22s %20s %14s\n"
	table := fmt.Sprintf(layout, "On loopback", "4 KiB random reads", "1 MiB reads")
	for _, transport := range []struct{ scheme, name string }{{"iser", "iSER (software iWARP)"}, {"iscsi", "iSCSI (TCP)"}} {
		small, err := bin.bench(ctx, transport.scheme+disk)
		if err != nil {
			return err
		}
		large, err := bin.bench(ctx, transport.scheme+disk, "--rw", "read", "--bs", "1M", "--depth", "8")
		if err != nil {
			return err
		}
		table += fmt.Sprintf(layout, transport.name, fmt.Sprintf("%.0f IOPS", small.IOPS), fmt.Sprintf("%.0f MiB/s", large.MiBPerS))
	}
	fmt.Print("\n", table)
	return nil
}
