package buffer_test

import (
	"errors"
	"testing"

	"rdmastor/internal/sys/buffer"
)

// hoard takes buffers of a size until it is refused.
func hoard(t *testing.T, account *buffer.Account, size int) (pool *buffer.Pool, taken []buffer.Buffer, refusal error) {
	pool = buffer.NewPool(1<<30, nil, account)
	t.Cleanup(pool.Close)
	for {
		b, err := pool.Get(size)
		if err != nil {
			return pool, taken, err
		}
		taken = append(taken, b)
	}
}

func TestAGreedyHostLeavesRoomForOthers(t *testing.T) {
	const limit = 256 << 20
	budget := buffer.NewBudget(limit)
	greedy := budget.NewAccount()
	var last error
	for range 300 {
		_, _, last = hoard(t, greedy, 1<<20)
	}
	if !errors.Is(last, buffer.ErrNoBudget) || budget.Used() > limit*81/100 {
		t.Errorf("300 connections of one host hold %d bytes, and the last was told %v", budget.Used(), last)
	}
	if _, taken, _ := hoard(t, budget.NewAccount(), buffer.MaxSize); len(taken) == 0 {
		t.Error("another host got no room for the largest command")
	}
	if _, taken, _ := hoard(t, greedy, 4096); len(taken) == 0 {
		t.Error("the greedy host cannot run a small command")
	}
}

func TestManySmallConnectionsStarveNoOtherHost(t *testing.T) {
	budget := buffer.NewBudget(buffer.MinBudget)
	crowded, modest := budget.NewAccount(), budget.NewAccount()
	for budget.Used() <= buffer.MinBudget {
		_, _, _ = hoard(t, crowded, 64<<10)
	}
	if _, taken, _ := hoard(t, modest, 1<<20); len(taken) != 4 {
		t.Errorf("another host got %d buffers of 1 MiB", len(taken))
	}
	if !crowded.Overdrawn() || modest.Overdrawn() {
		t.Errorf("overdrawn: the crowded host %v, the other %v", crowded.Overdrawn(), modest.Overdrawn())
	}
}

func TestPinnedMemoryLeavesRoomForDataAndForOtherHosts(t *testing.T) {
	const limit, each = 256 << 20, 1 << 20
	budget := buffer.NewBudget(limit)
	greedy, pinned := budget.NewAccount(), 0
	for pinned < limit && greedy.Pin(each) == nil {
		pinned += each
	}
	if pinned < limit/4 || pinned > limit*2/5 || budget.Used() != int64(pinned) {
		t.Fatalf("one host pinned %d bytes, and the budget counts %d", pinned, budget.Used())
	}
	other := budget.NewAccount()
	if err := other.Pin(16 * each); err != nil {
		t.Errorf("another host: %v", err)
	}
	pool, taken, _ := hoard(t, greedy, buffer.MaxSize)
	if len(taken) == 0 {
		t.Error("the greedy host has no room for the largest command")
	}
	pool.Close()
	greedy.Unpin(pinned)
	if other.Unpin(16 * each); budget.Used() != 0 {
		t.Errorf("%d bytes are left", budget.Used())
	}
}
