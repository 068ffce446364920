package rds

import (
	"net"
	"syscall"
	"time"
)

// SetDeadline sets both the read and the write deadline.
func (c *Conn) SetDeadline(t time.Time) error {
	return c.setDeadlines(t, &c.readDeadline, &c.writeDeadline)
}

// SetReadDeadline limits [Conn.ReadFrom] and [Conn.Receive], also those that wait already. The zero
// time is no limit.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadlines(t, &c.readDeadline) }

// SetWriteDeadline does the same for [Conn.WriteTo] and [Conn.Flush].
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.writeDeadline) }

func (c *Conn) setDeadlines(t time.Time, deadlines ...*deadline) error {
	return c.do("set", nil, func() error {
		for _, d := range deadlines {
			d.set(t, &c.link.changed)
		}
		return nil
	})
}

// Cancel discards the unacknowledged messages for one address and port. Some may have left
// already, and still arrive.
func (c *Conn) Cancel(addr net.Addr) error {
	to, err := addrOf(addr)
	if err != nil {
		return c.do("cancel", addr, func() error { return err })
	}
	return c.call("cancel", request{"op": "cancel", "to": to})
}

// CancelAll does the same for every destination.
func (c *Conn) CancelAll() error { return c.call("cancel", request{"op": "cancel"}) }

// SetTOS chooses the lane, before the first write. Each lane has connections of its own.
func (c *Conn) SetTOS(tos uint8) error { return c.setOption("tos", tos) }

// SetExpiry has later messages discarded unless they leave this host in time. Zero is for ever.
func (c *Conn) SetExpiry(expiry time.Duration) error {
	if expiry < 0 {
		negative := explain(syscall.EINVAL, "the expiry is negative: %v", expiry)
		return c.do("set", nil, func() error { return negative })
	}
	millis := expiry.Milliseconds()
	if expiry%time.Millisecond != 0 {
		millis++
	}
	return c.setOption("expiry_ms", millis)
}

// SetReportUndelivered asks for an [Undelivered] for each later message that expires, or finds no
// socket at an rdsd.
func (c *Conn) SetReportUndelivered(on bool) error { return c.setOption("report_undelivered", on) }

// SetPeerNotices asks for a [PeerChange] when a host that the socket uses goes down or comes back.
func (c *Conn) SetPeerNotices(on bool) error { return c.setOption("peer_notices", on) }

// SetWriteBuffer sets how many bytes may be unacknowledged for each host.
func (c *Conn) SetWriteBuffer(bytes int) error {
	return c.call("set", request{"op": "set_buffers", "send": bytes})
}

// SetReadBuffer sets how many unread bytes make the port congested.
func (c *Conn) SetReadBuffer(bytes int) error {
	return c.call("set", request{"op": "set_buffers", "receive": bytes})
}

func (c *Conn) setOption(name string, value any) error {
	return c.call("set", request{"op": "set_options", name: value})
}

func (c *Conn) call(op string, r request) error {
	return c.do(op, nil, func() error { return c.ask(r, restartTimeout, new(deadline)) })
}
