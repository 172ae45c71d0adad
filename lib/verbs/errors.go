package verbs

import "errors"

var (
	// ErrNoDevice means that no RDMA device has, or reaches, the address.
	ErrNoDevice = errors.New("no RDMA device")
	// ErrDeviceRemoved ends the connections and listeners of a vanished device.
	ErrDeviceRemoved = errors.New("the RDMA device was removed")
)

// RejectedError reports that the peer's program refused a connection.
type RejectedError struct {
	// PrivateData is the peer's answer. Some fabrics pad it with zeros.
	PrivateData []byte
}

func (*RejectedError) Error() string { return "the peer rejected the RDMA connection" }
