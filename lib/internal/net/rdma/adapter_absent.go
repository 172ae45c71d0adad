//go:build !rdmacore

package rdma

import (
	"log/slog"

	"rdmastor/verbs"
)

// Adapter returns the provider for RDMA adapters, if it is built in.
func Adapter(*slog.Logger) (verbs.Provider, bool) { return nil, false }
