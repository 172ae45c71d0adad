module rdmastor/srptd

go 1.27.0

replace rdmastor/internal/batchio => ../lib/batchio

replace rdmastor/verbs => ../lib/verbs

replace rdmastor/pdu => ../lib/pdu

require (
	github.com/rogpeppe/go-internal v1.16.0
	go.uber.org/goleak v1.3.0
	rdmastor/internal v0.0.0
	rdmastor/pdu v0.0.0
	rdmastor/verbs v0.0.0
)

require (
	github.com/agnivade/levenshtein v1.2.2 // indirect
	github.com/alecthomas/kong v1.17.0 // indirect
	github.com/coreos/go-systemd/v22 v22.8.0 // indirect
	github.com/google/renameio/v2 v2.0.2 // indirect
	github.com/gopacket/gopacket v1.8.1 // indirect
	github.com/klauspost/compress v1.21.1 // indirect
	github.com/mattn/go-isatty v0.0.24 // indirect
	golang.org/x/net v0.65.0 // indirect
	golang.org/x/sys v0.51.0 // indirect
	golang.org/x/text v0.45.0 // indirect
	golang.org/x/tools v0.54.0 // indirect
	rdmastor/internal/batchio v0.0.0 // indirect
)

replace rdmastor/internal => ../lib/internal
