//go:build rdmacore

package rdma

import (
	"log/slog"

	"rdmastor/verbs"
	"rdmastor/verbs/rdmacore"
)

// Adapter returns the provider for RDMA adapters, if it is built in.
// log, which may be nil, is told of the adapters' events.
func Adapter(log *slog.Logger) (verbs.Provider, bool) { return rdmacore.Provider{Log: log}, true }
