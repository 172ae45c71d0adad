module rdmastor/sdpperf

go 1.27.0

replace rdmastor/internal/batchio => ../lib/batchio

replace rdmastor/verbs => ../lib/verbs

replace rdmastor/pdu => ../lib/pdu

require (
	github.com/HdrHistogram/hdrhistogram-go v1.4.0
	github.com/alecthomas/kong v1.17.0
	github.com/google/renameio/v2 v2.0.2
	github.com/rogpeppe/go-internal v1.16.0
	go.uber.org/goleak v1.3.0
	golang.org/x/net v0.65.0
	golang.org/x/sys v0.51.0
	golang.org/x/text v0.45.0
	gonum.org/v1/plot v0.17.0
	rdmastor/internal v0.0.0
	rdmastor/pdu v0.0.0
	rdmastor/verbs v0.0.0
)

require (
	codeberg.org/go-fonts/liberation v0.6.0 // indirect
	codeberg.org/go-latex/latex v0.3.0 // indirect
	codeberg.org/go-pdf/fpdf v0.12.0 // indirect
	git.sr.ht/~sbinet/gg v0.8.0 // indirect
	github.com/ajstarks/svgo v0.0.0-20211024235047-1546f124cd8b // indirect
	github.com/golang/freetype v0.0.0-20170609003504-e2365dfdc4a0 // indirect
	github.com/mattn/go-isatty v0.0.24 // indirect
	golang.org/x/image v0.49.0 // indirect
	golang.org/x/tools v0.54.0 // indirect
	rdmastor/internal/batchio v0.0.0 // indirect
)

replace rdmastor/internal => ../lib/internal
