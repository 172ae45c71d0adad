package iscsitarget

import (
	"bytes"

	"rdmastor/internal/iscsi/negotiate"
	"rdmastor/pdu/iscsi"
	"rdmastor/pdu/iser"
)

// A dialect is what is known of an initiator's kind of iSER.
type dialect struct {
	// linuxLike says that the connection's private data was what Linux sends.
	linuxLike bool
	// invalidates says that a SCSI Response may revoke its command's STag.
	invalidates bool
}

// newDialect takes private data, which some fabrics pad.
func newDialect(privateData []byte) dialect {
	offer := iser.ParsePrivateData(privateData)
	linuxLike := offer.NoZeroBased && bytes.HasPrefix(privateData, offer.Append(nil))
	return dialect{linuxLike: linuxLike, invalidates: linuxLike && !offer.NoSendInvalidate}
}

// limitUnsolicited allows unsolicited data only to initiators that declare an
// addressConvention or connect as Linux does. The convention is measured regardless.
func (d *dialect) limitUnsolicited(wishes *negotiate.Params, offers []iscsi.Pair) {
	declared := lookUp(offers, "TaggedBufferForSolicitedDataOnly")
	if declared == "Yes" || declared == "No" {
		return
	}
	wishes.InitialR2T = true
	if !d.linuxLike || declared != "" || lookUp(offers, "RDMAExtensions") != "Yes" {
		wishes.ImmediateData = false
	}
}

// revocable returns the STag that the response to a command may invalidate
// (RFC 7145 7.3.2).
func (d *dialect) revocable(control *iser.Control) (stag uint32, ok bool) {
	if control.ReadValid {
		return control.ReadSTag, d.invalidates
	}
	return control.WriteSTag, d.invalidates && control.WriteValid
}
