// Package bench compares the tools with stock peers, in one run on one machine.
// It holds only benchmarks; make bench runs them. They need root and two idle CPUs.
//
// The target has one CPU and the client another. Contenders take turns, round
// after round, so that a disturbance falls on all alike.
package bench
