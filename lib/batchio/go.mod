module rdmastor/internal/batchio

go 1.27.0

require golang.org/x/sys v0.51.0
