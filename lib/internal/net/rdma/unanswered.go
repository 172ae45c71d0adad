package rdma

import (
	"context"
	"errors"
	"net"
	"syscall"
	"time"

	"rdmastor/verbs"
)

// knockTime bounds the look at a TCP port, which follows a dial that may have used all its time.
const knockTime = time.Second

// An explained error has other words than its cause.
type explained struct {
	words string
	cause error
}

func (e *explained) Error() string { return e.words }
func (e *explained) Unwrap() error { return e.cause }

// dialAdapter adds the likely cause to a dial that reached no listener.
func dialAdapter(ctx context.Context, adapter verbs.Provider, addr verbs.Addr, config verbs.Config) (verbs.Conn, error) {
	conn, err := adapter.Dial(ctx, addr, config)
	var words string
	switch {
	case err == nil, errors.Is(err, verbs.ErrNoDevice):
		return conn, err
	case errors.Is(err, context.DeadlineExceeded):
		words = "nothing at " + addr.String() + " answered the RDMA adapter"
	case errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, syscall.ECONNREFUSED):
		words = err.Error()
	default:
		return nil, err
	}
	if addr.IP.IsValid() && answersTCP(ctx, addr) {
		words += ", but the port answers TCP: if that machine has no RDMA adapter of this kind, try --rdma iwarp"
	} else if !errors.Is(err, syscall.ECONNREFUSED) {
		words += ": that machine may be down or have no RDMA adapter of this kind, or the network may drop RDMA packets"
	}
	return nil, &explained{words, err}
}

func answersTCP(ctx context.Context, addr verbs.Addr) bool {
	conn, err := (&net.Dialer{Timeout: knockTime}).DialContext(context.WithoutCancel(ctx), "tcp", addr.IP.String())
	if err == nil {
		conn.Close()
	}
	return err == nil
}
