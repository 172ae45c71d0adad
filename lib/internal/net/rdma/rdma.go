// Package rdma chooses between the RDMA providers, the same way in every tool.
package rdma

import (
	"context"
	"errors"
	"fmt"

	"rdmastor/verbs"
	"rdmastor/verbs/iwarp"
)

// Mode is the value of --rdma. In a kong struct, tag it enum:"auto,verbs,iwarp"
// and add "off" where the tool can work without RDMA.
type Mode string

// The modes.
const (
	// Auto uses adapters where there are any, and software iWARP too.
	Auto Mode = "auto"
	// Verbs uses adapters only, through rdma-core.
	Verbs Mode = "verbs"
	// IWARP uses software iWARP only.
	IWARP Mode = "iwarp"
	// Off uses no RDMA.
	Off Mode = "off"
)

// ErrNotBuiltIn is the answer to [Verbs] where [Adapter] has no provider.
var ErrNotBuiltIn = errors.New("--rdma verbs needs the rdmacore provider, which this build lacks: " +
	"install a C compiler and the libibverbs and librdmacm headers " +
	"(libibverbs-dev and librdmacm-dev, or rdma-core-devel) and run make again, or use --rdma iwarp")

// Providers names the providers built in.
func Providers() []string {
	names := []string{iwarp.Provider{}.Name()}
	if adapter, ok := Adapter(nil); ok {
		names = append(names, adapter.Name())
	}
	return names
}

// Dial connects to addr. [Auto] goes through an RDMA device if one reaches the
// address, and otherwise by software iWARP, which asks for MPA's CRC if crc is set.
func Dial(ctx context.Context, mode Mode, crc bool, addr verbs.Addr, config verbs.Config) (verbs.Conn, error) {
	adapter, _ := Adapter(nil)
	return dial(ctx, mode, adapter, iwarp.Provider{CRC: crc}, addr, config)
}

// dial takes a nil adapter when that provider is not built in.
func dial(ctx context.Context, mode Mode, adapter, software verbs.Provider, addr verbs.Addr, config verbs.Config) (verbs.Conn, error) {
	switch mode {
	case Auto:
		// RDMA/CM would send a loopback address to some adapter of its own choice.
		ip := addr.IP.Addr().Unmap()
		if adapter != nil && !ip.IsLoopback() && !ip.IsUnspecified() {
			conn, err := dialAdapter(ctx, adapter, addr, config)
			if !errors.Is(err, verbs.ErrNoDevice) || !ip.IsValid() {
				return conn, err
			}
		}
		return software.Dial(ctx, addr, config)
	case Verbs:
		if adapter == nil {
			return nil, ErrNotBuiltIn
		}
		return dialAdapter(ctx, adapter, addr, config)
	case IWARP:
		return software.Dial(ctx, addr, config)
	case Off:
		return nil, fmt.Errorf("cannot reach %s over RDMA with --rdma off", addr)
	}
	return nil, fmt.Errorf("unknown RDMA mode %q: use auto, verbs or iwarp", string(mode))
}
