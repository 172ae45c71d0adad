package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"rdmastor/srpdm/internal/attach"
	"rdmastor/srpdm/internal/login"
)

// pipePatience is how long a pipe may be silent before it is taken for one that
// was merely inherited, as from ssh.
const pipePatience = 3 * time.Second

// offeredLogins reads standard input, though no "-" asked for it, if it is a file
// or a pipe that has something to say.
func (j *job) offeredLogins(ctx context.Context) ([]login.Login, error) {
	info, err := os.Stdin.Stat()
	if err != nil || !info.Mode().IsRegular() && info.Mode()&(fs.ModeNamedPipe|fs.ModeSocket) == 0 {
		return nil, nil
	}
	if !awaitStdin() {
		j.Console.Notef("standard input was silent for %v, so it is not read (to wait for it: %s -)", pipePatience, j.Console.Name)
		return nil, nil
	}
	return readStdin(ctx)
}

func awaitStdin() bool {
	for deadline := time.Now().Add(pipePatience); ; {
		ready, err := unix.Poll([]unix.PollFd{{Fd: 0, Events: unix.POLLIN}}, int(max(time.Until(deadline).Milliseconds(), 0)))
		if !errors.Is(err, unix.EINTR) {
			return ready > 0
		}
	}
}

var errInterrupted = errors.New("interrupted")

// interruptibly stops waiting for read when ctx ends: a pipe may never speak.
func interruptibly[T any](ctx context.Context, read func() (T, error)) (T, error) {
	var result, none T
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return result, err
	case <-ctx.Done():
		return none, errInterrupted
	}
}

func readStdin(ctx context.Context) ([]login.Login, error) {
	return interruptibly(ctx, func() ([]login.Login, error) { return login.Read("standard input", os.Stdin) })
}

func readTargets(ctx context.Context, path string) ([]login.Login, error) {
	return interruptibly(ctx, func() ([]login.Login, error) {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		return login.Read(path, file)
	})
}

// runNamed handles --dest, --targets and "-".
func (j *job) runNamed(ctx context.Context) error {
	if j.flags.Dest != nil {
		l, err := j.flags.destLogin()
		if err != nil {
			return err
		}
		return j.connect(ctx, []login.Login{l})
	}
	var logins []login.Login
	var err error
	source := string(j.flags.Targets)
	if source != "" {
		logins, err = readTargets(ctx, source)
	} else {
		source = "standard input"
		logins, err = readStdin(ctx)
	}
	if err != nil {
		return err
	}
	if len(logins) == 0 {
		return fmt.Errorf("%s has no login_info line", source)
	}
	return j.connect(ctx, logins)
}

func (j *job) connect(ctx context.Context, logins []login.Login) error {
	const maxLogins = 1024
	if len(logins) > maxLogins {
		return fmt.Errorf("%d login_info lines are more than the limit of %d", len(logins), maxLogins)
	}
	j.Connect = j.Connect || !j.flags.Logins
	j.chooseFormat(false)
	given := attach.Given{Options: &j.Options, Logins: logins, From: j.flags.namedPort()}
	if j.stay && j.Connect {
		given.Keep(ctx)
		return nil
	}
	reports := given.Once(ctx)
	if ctx.Err() != nil {
		return errInterrupted
	}
	j.Print(reports...)
	for _, r := range reports {
		if t := r.Targets[0]; j.Format == attach.Silent && (t.State == attach.Existing || t.State == attach.Denied) {
			j.Console.Notef("%s: %s", r.Address, t.Reason)
		}
	}
	return outcome(reports)
}

// outcome fails if a target could not be connected.
func outcome(reports []attach.Report) error {
	for _, r := range reports {
		if slices.ContainsFunc(r.Targets, func(t attach.Target) bool { return t.State == attach.Failed }) {
			return errReported
		}
	}
	return nil
}
