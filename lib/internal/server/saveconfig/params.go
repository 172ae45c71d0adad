package saveconfig

import (
	"errors"
	"slices"
	"strings"

	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/internal/server/config"
)

// lioParams are those of a TPG that nobody has tuned.
func lioParams() negotiate.Params {
	p := negotiate.Defaults()
	p.HeaderDigest, p.DataDigest = negotiate.DigestCRC32COrNone, negotiate.DigestCRC32COrNone
	p.MaxXmitDataSegmentLength = 256 << 10
	p.InitiatorRecvDataSegmentLength = 256 << 10
	return p
}

// fastParams let a write of up to 256 KiB arrive with its command, and almost
// any other in one burst.
func fastParams() negotiate.Params {
	p := lioParams()
	p.InitialR2T = false
	p.MaxRecvDataSegmentLength = 256 << 10
	p.FirstBurstLength = 256 << 10
	p.MaxBurstLength = 16<<20 - 1<<10
	return p
}

// readParameters reports whether AuthMethod lacks CHAP. That parameter can require
// CHAP, so a mistake in its value or its name closes the TPG.
func readParameters(parameters object, tpg *config.TPG, closed *closedBy) (noCHAP bool) {
	tpg.Alias = "LIO Target"
	for _, n := range parameters.members {
		if n.key() == "authmethod" {
			noCHAP = !slices.Contains(readAuthMethods(n), "chap")
			continue
		} else if guardOf(n.key(), guardsNothing) == guardsLogins {
			closed.take(n, guardsLogins)
			continue
		}
		n.tuning(func() {
			switch text, ok := n.text(); {
			case !ok:
			case n.key() != "targetalias":
				setParameter(n, &tpg.Params)
			case len(text) > 255 || strings.ContainsRune(text, 0):
				n.errorf("must have at most 255 bytes, none of them NUL")
			default:
				tpg.Alias = text
			}
		})
	}
	return noCHAP
}

// readAuthMethods returns the items of AuthMethod in lower case.
func readAuthMethods(n node) (methods []string) {
	text, ok := n.text()
	if !ok {
		return []string{"chap", "none"}
	}
	for item := range strings.SplitSeq(text, ",") {
		item = strings.TrimSpace(item)
		if !slices.Contains([]string{"none", "chap", "krb5", "spkm1", "spkm2", "srp"}, config.Fold(item)) {
			n.errorf("%s is not None or CHAP or KRB5 or SPKM1 or SPKM2 or SRP", config.Quote(item))
		}
		methods = append(methods, config.Fold(item))
	}
	return methods
}

// setParameter leaves out a wish for more than a target here can do. A login
// could always have settled on less, so no initiator depends on one.
func setParameter(n node, params *negotiate.Params) {
	wish := *params
	switch err := wish.Set(n.key(), n.value.text); {
	case errors.Is(err, negotiate.ErrUnknownKey):
		n.warnf("is not a known parameter and has no effect")
	case err != nil:
		n.errorf("%v", err)
	case wish.MaxConnections > 1:
		n.warnf("has no effect: a session has one connection")
	case wish.ErrorRecoveryLevel > 0:
		n.warnf("has no effect: only level 0 is supported")
	case !wish.DataPDUInOrder || !wish.DataSequenceInOrder:
		n.warnf("has no effect: data always moves in order")
	case wish.RDMAExtensions:
		n.warnf("has no effect: a portal's iser key turns iSER on")
	default:
		*params = wish
	}
}

func defaultSRPSettings() config.SRPSettings {
	return config.SRPSettings{SendDepth: 4096, MaxResponse: 256, MaxRDMA: 65536}
}

// readSRPSettings has ib_srpt's ranges.
func readSRPSettings(attributes object) config.SRPSettings {
	s := defaultSRPSettings()
	s.SendDepth = int(attributes.get("srp_sq_size").integerOr(int64(s.SendDepth), 16, 65535))
	s.MaxResponse = int(attributes.get("srp_max_rsp_size").integerOr(int64(s.MaxResponse), 40, 1024))
	s.MaxRDMA = int(attributes.get("srp_max_rdma_size").integerOr(int64(s.MaxRDMA), 65536, 1<<24))
	return s
}
