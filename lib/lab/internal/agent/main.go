// Agent runs the scripts that a test sends it, on one machine of a lab. It
// asks for no credentials, so it must listen only where the lab alone can reach
// it. It exits when its standard input ends.
//
//	agent unix|tcp ADDRESS
package main

import (
	"encoding/gob"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"rdmastor/lab/internal/remote"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: agent unix|tcp ADDRESS")
	}
	listener, err := net.Listen(os.Args[1], os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	for {
		conn, err := listener.Accept()
		if err != nil {
			log.Fatal(err)
		}
		go serve(conn)
	}
}

func serve(conn net.Conn) {
	defer conn.Close()
	in := gob.NewDecoder(conn)
	var request remote.Request
	if in.Decode(&request) != nil {
		return
	}
	out := &events{encoder: gob.NewEncoder(conn)}
	cmd := exec.Command("bash", append([]string{"-euo", "pipefail", "-c", request.Script, "lab"}, request.Args...)...)
	cmd.Stdout = writer(func(b []byte) { out.send(remote.Event{Stdout: b}) })
	cmd.Stderr = writer(func(b []byte) { out.send(remote.Event{Stderr: b}) })
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.WaitDelay = 10 * time.Second // a child left in the background may hold the pipes
	if err := cmd.Start(); err != nil {
		out.send(remote.Event{Stderr: []byte(err.Error()), Exited: true, Status: 127})
		return
	}
	out.send(remote.Event{PID: cmd.Process.Pid})
	go func() {
		var signal remote.Signal
		for in.Decode(&signal) == nil {
			_ = syscall.Kill(-cmd.Process.Pid, syscall.Signal(signal.Number))
		}
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
	}()
	_ = cmd.Wait() // the status says it all
	status := cmd.ProcessState.ExitCode()
	if wait := cmd.ProcessState.Sys().(syscall.WaitStatus); wait.Signaled() {
		status = 128 + int(wait.Signal())
	}
	out.send(remote.Event{Exited: true, Status: status})
}

type events struct {
	mu      sync.Mutex
	encoder *gob.Encoder
}

// send ignores errors: the reader of signals sees a lost connection too.
func (e *events) send(event remote.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	_ = e.encoder.Encode(event)
}

type writer func([]byte)

func (w writer) Write(b []byte) (int, error) {
	w(b)
	return len(b), nil
}
