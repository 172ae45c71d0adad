package daemontest

import "rdmastor/pdu/scsi"

// KernelScan has the CDBs with which Linux begins to create a device: two standard INQUIRYs, and the header of VPD page 00h.
var KernelScan = [][16]byte{{byte(scsi.Inquiry), 4: 36}, {byte(scsi.Inquiry), 4: 96}, {byte(scsi.Inquiry), 1, 4: 4}}
