module rdmastor/verbs

go 1.27.0

require (
	go.uber.org/goleak v1.3.0
	golang.org/x/sys v0.51.0
	rdmastor/internal/batchio v0.0.0
)

replace rdmastor/internal/batchio => ../batchio
