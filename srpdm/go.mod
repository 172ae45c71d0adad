module rdmastor/srpdm

go 1.27.0

replace rdmastor/verbs => ../lib/verbs

replace rdmastor/pdu => ../lib/pdu

require (
	github.com/alecthomas/kong v1.17.0
	github.com/rogpeppe/go-internal v1.16.0
	golang.org/x/sys v0.51.0
	golang.org/x/text v0.45.0
	rdmastor/internal v0.0.0
	rdmastor/pdu v0.0.0
	rdmastor/verbs v0.0.0
)

require (
	github.com/mattn/go-isatty v0.0.24 // indirect
	golang.org/x/tools v0.54.0 // indirect
)

replace rdmastor/internal => ../lib/internal
