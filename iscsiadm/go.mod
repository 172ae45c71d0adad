module rdmastor/iscsiadm

go 1.27.0

replace rdmastor/internal/batchio => ../lib/batchio

replace rdmastor/verbs => ../lib/verbs

replace rdmastor/pdu => ../lib/pdu

require (
	github.com/HdrHistogram/hdrhistogram-go v1.4.0
	github.com/alecthomas/kong v1.17.0
	github.com/cheggaaa/pb/v3 v3.3.0
	github.com/coreos/go-systemd/v22 v22.8.0
	golang.org/x/sys v0.51.0
	rdmastor/internal v0.0.0
	rdmastor/pdu v0.0.0
	rdmastor/verbs v0.0.0
)

require (
	github.com/VividCortex/ewma v1.2.0 // indirect
	github.com/clipperhouse/uax29/v2 v2.7.1 // indirect
	github.com/fatih/color v1.19.0 // indirect
	github.com/mattn/go-colorable v0.1.17 // indirect
	github.com/mattn/go-isatty v0.0.24 // indirect
	github.com/mattn/go-runewidth v0.0.35 // indirect
	rdmastor/internal/batchio v0.0.0 // indirect
)

replace rdmastor/internal => ../lib/internal
