package relay

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"

	"rdmastor/sdpperf/internal/link"
)

const maxConnections = 512

// Forward joins each connection that comes to a new one with target, until ctx ends.
func Forward(ctx context.Context, listener *link.Listener, target link.Target, log *slog.Logger) {
	var open atomic.Int64
	listener.Serve(ctx, func(caller link.Conn) {
		defer open.Add(-1)
		err := fmt.Errorf("the relay already has its limit of %d connections", maxConnections)
		if open.Add(1) <= maxConnections {
			err = To(ctx, caller, target)
		}
		if err != nil {
			caller.Abort()
			if ctx.Err() == nil {
				link.LogDrop(log, caller.RemoteAddr().String(), err)
			}
		}
	})
}

// To joins end to a new connection with target.
func To(ctx context.Context, end End, target link.Target) error {
	conn, _, err := target.Dial(ctx)
	if err != nil {
		return err
	}
	return Join(ctx, end, conn)
}

// First joins end to the first connection that comes, and admits no other.
func First(ctx context.Context, listener *link.Listener, end End) error {
	listening, stop := context.WithCancel(ctx)
	defer stop()
	var taken atomic.Bool
	var err error
	listener.Serve(listening, func(caller link.Conn) {
		if taken.Swap(true) {
			caller.Abort()
			return
		}
		stop()
		err = Join(ctx, caller, end)
	})
	if !taken.Load() {
		return context.Cause(ctx)
	}
	return err
}
