package lab_test

import (
	"testing"

	"rdmastor/lab"
)

var (
	sharedHost = lab.Shared{Kind: lab.HostOnly}
	sharedSIW  = lab.Shared{Kind: lab.SIW}
	sharedRXE  = lab.Shared{Kind: lab.RXE}
)

func hostLab(t *testing.T) *lab.Lab { t.Helper(); return sharedHost.Get(t) }
func siwLab(t *testing.T) *lab.Lab  { t.Helper(); return sharedSIW.Get(t) }
func rxeLab(t *testing.T) *lab.Lab  { t.Helper(); return sharedRXE.Get(t) }

func TestMain(m *testing.M) {
	defer sharedHost.Close()
	defer sharedSIW.Close()
	defer sharedRXE.Close()
	m.Run()
}
