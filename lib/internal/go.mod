module rdmastor/internal

go 1.27.0

replace rdmastor/internal/batchio => ../batchio

replace rdmastor/verbs => ../verbs

require (
	github.com/agnivade/levenshtein v1.2.2
	github.com/alecthomas/kong v1.17.0
	github.com/coreos/go-systemd/v22 v22.8.0
	github.com/google/renameio/v2 v2.0.2
	github.com/gopacket/gopacket v1.8.1
	github.com/klauspost/compress v1.21.1
	github.com/mattn/go-isatty v0.0.24
	github.com/rogpeppe/go-internal v1.16.0
	go.uber.org/goleak v1.3.0
	golang.org/x/sys v0.51.0
	golang.org/x/text v0.45.0
	rdmastor/internal/batchio v0.0.0
	rdmastor/pdu v0.0.0
	rdmastor/verbs v0.0.0
)

require (
	golang.org/x/net v0.65.0 // indirect
	golang.org/x/tools v0.54.0 // indirect
)

replace rdmastor/pdu => ../pdu
