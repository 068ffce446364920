package rds

import (
	"sync"
	"time"
)

// A deadline wakes the waiters on a condition when it passes. The zero value never does. It is
// guarded by the condition's lock.
type deadline struct {
	at    time.Time
	timer *time.Timer
}

func (d *deadline) set(at time.Time, changed *sync.Cond) {
	d.stop()
	if d.at = at; !at.IsZero() {
		d.timer = time.AfterFunc(time.Until(at), func() {
			changed.L.Lock()
			defer changed.L.Unlock()
			changed.Broadcast()
		})
	}
}

func after(timeout time.Duration, changed *sync.Cond) *deadline {
	d := new(deadline)
	d.set(time.Now().Add(timeout), changed)
	return d
}

func (d *deadline) stop() {
	if d.timer != nil {
		d.timer.Stop()
	}
}

func (d *deadline) passed() bool {
	return !d.at.IsZero() && time.Until(d.at) <= 0
}
