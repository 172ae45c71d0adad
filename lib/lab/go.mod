module rdmastor/lab

go 1.27.0

require (
	golang.org/x/sys v0.51.0
	rdmastor/internal v0.0.0
	rdmastor/pdu v0.0.0
	rdmastor/verbs v0.0.0
)

require rdmastor/internal/batchio v0.0.0 // indirect

replace rdmastor/verbs => ../verbs

replace rdmastor/internal/batchio => ../batchio

replace rdmastor/pdu => ../pdu

replace rdmastor/internal => ../internal
