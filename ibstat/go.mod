module rdmastor/ibstat

go 1.27.0

require (
	github.com/rogpeppe/go-internal v1.16.0
	rdmastor/internal v0.0.0
	rdmastor/verbs v0.0.0
)

require (
	github.com/alecthomas/kong v1.17.0 // indirect
	github.com/mattn/go-isatty v0.0.24 // indirect
	golang.org/x/sys v0.51.0 // indirect
	golang.org/x/tools v0.54.0 // indirect
)

replace rdmastor/internal => ../lib/internal

replace rdmastor/internal/batchio => ../lib/batchio

replace rdmastor/pdu => ../lib/pdu

replace rdmastor/verbs => ../lib/verbs
