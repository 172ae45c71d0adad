package iser

const (
	privateDataLength    = 4
	flagNoZeroBased      = 0x80
	flagNoSendInvalidate = 0x40
)

// PrivateData travels with an RDMA connection request or its acceptance. It is
// not in the RFC: it comes from InfiniBand's iSER annex, and Linux sends it on
// every fabric.
type PrivateData struct {
	// NoZeroBased says that buffers are named by virtual address.
	NoZeroBased bool
	// NoSendInvalidate says that Send with Invalidate must not be used.
	NoSendInvalidate bool
}

// ParsePrivateData decodes data. A peer that sends none, as tgt and illumos do,
// is taken to support neither feature.
func ParsePrivateData(data []byte) PrivateData {
	if len(data) == 0 {
		return PrivateData{NoZeroBased: true, NoSendInvalidate: true}
	}
	return PrivateData{
		NoZeroBased:      data[0]&flagNoZeroBased != 0,
		NoSendInvalidate: data[0]&flagNoSendInvalidate != 0,
	}
}

// Append appends the four wire bytes.
func (p PrivateData) Append(data []byte) []byte {
	wire := [privateDataLength]byte{bit(p.NoZeroBased, flagNoZeroBased) | bit(p.NoSendInvalidate, flagNoSendInvalidate)}
	return append(data, wire[:]...)
}
