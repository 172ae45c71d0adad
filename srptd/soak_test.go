package main

import (
	"testing"

	"rdmastor/internal/testkit/soak"
)

func TestSoak(t *testing.T) { soak.Run(t, soak.SRP) }
