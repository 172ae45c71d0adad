//go:build rdmacore

package rdmacore

import (
	"math/bits"
	"os"
	"strconv"
	"strings"
)

// Vendors, as Linux's drivers report them.
const (
	vendorMellanox = 0x02c9
	vendorChelsio  = 0x1425
	vendorAlibaba  = 0x1ded
	vendorIntel    = 0x8086
	vendorSIW      = 0x626d74
	vendorRXE      = 0xffffff
)

// unstatedReads is how many Reads a dialler is taken to answer at once where
// the driver does not say. It is what ib_srp offers, the least of Linux's initiators.
const unstatedReads = 4

// inlineSizes are asked for in turn, since no query tells a device's limit.
// The first holds an iSER response, and the second, all that Intel's X722 has,
// an SRP response.
var inlineSizes = [...]int{80, 48, 0}

// A driver holds what a device's attributes do not tell.
type driver struct {
	iwarp, siw bool
	// sendsInvalidate goes by vendor because the device's flag is for the kernel:
	// bnxt_re has the flag, and its library in rdma-core 44 lacks the operation.
	sendsInvalidate bool
	// hidesOffer is for irdma and erdma, whose connection requests carry the
	// device's own limits on Reads in place of the dialler's.
	hidesOffer bool
}

func describeDriver(vendor uint32, iwarp, memoryExtensions bool) driver {
	d := driver{iwarp: iwarp, siw: iwarp && vendor == vendorSIW, hidesOffer: iwarp && (vendor == vendorIntel || vendor == vendorAlibaba)}
	switch vendor {
	case vendorMellanox, vendorChelsio, vendorIntel, vendorSIW, vendorRXE:
		d.sendsInvalidate = memoryExtensions
	}
	return d
}

// offeredReads returns the most Reads that an acceptor may have in flight, and need answer.
func (d driver) offeredReads(offer event) (outbound, inbound int) {
	if d.hidesOffer {
		return unstatedReads, maxReads
	}
	return offer.outboundReads, offer.inboundReads
}

// nearVectors returns how many of a device's completion vectors interrupt CPUs
// of its own NUMA node. mlx5 gives those CPUs its first vectors.
func nearVectors(sysfsDir string, vectors int) int {
	mask, _ := os.ReadFile(sysfsDir + "/device/local_cpus") // software devices have none
	cpus := 0
	for word := range strings.SplitSeq(strings.TrimSpace(string(mask)), ",") {
		set, _ := strconv.ParseUint(word, 16, 32)
		cpus += bits.OnesCount64(set)
	}
	if cpus == 0 {
		return max(vectors, 1)
	}
	return max(min(vectors, cpus), 1)
}
