package rds

import (
	"net"
	"os"
	"syscall"
	"time"
)

const (
	// How long a request waits for a daemon that is restarting.
	restartTimeout = 30 * time.Second
	// How long to wait for an answer that the call can do without.
	courtesyTimeout = time.Second
)

// A Conn is an RDS socket. Goroutines may share it.
type Conn struct {
	local Addr
	// Its lock guards what follows too.
	link                        *link
	readDeadline, writeDeadline deadline
	// The latest request to hear of a flush.
	flushFrame uint64
	closed     bool
}

var _ net.PacketConn = (*Conn)(nil)

// Listen makes a socket that is bound to "host:port", which must be an address that the daemon
// serves. Port 0 picks a free one. It uses the daemon at $RDSD_SOCKET, or else the usual one.
func Listen(address string) (*Conn, error) {
	return ListenAt("", address)
}

// ListenAt is like [Listen], with the daemon whose Unix socket is at path.
func ListenAt(path, address string) (*Conn, error) {
	addr, err := ResolveAddr(address)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: "rds", Err: err}
	}
	conn, err := listen(path, addr)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: "rds", Addr: addr, Err: err}
	}
	return conn, nil
}

func listen(path string, addr Addr) (*Conn, error) {
	daemon, stream, err := findDaemon(path)
	if err != nil {
		return nil, err
	}
	bound, descriptor, err := openSocket(stream, addr)
	if err != nil {
		stream.Close()
		return nil, err
	}
	local, _ := ResolveAddr(bound.Address)
	return &Conn{local: local, link: startLink(daemon, stream, bound, descriptor)}, nil
}

// LocalAddr returns the [Addr] that the socket is bound to.
func (c *Conn) LocalAddr() net.Addr { return c.local }

// do runs a call under the lock, unless the socket is unusable, and dresses its error.
func (c *Conn) do(op string, to net.Addr, call func() error) error {
	c.link.Lock()
	defer c.link.Unlock()
	err := c.usable()
	if err == nil {
		err = call()
	}
	if err != nil {
		return &net.OpError{Op: op, Net: "rds", Source: c.local, Addr: to, Err: err}
	}
	return nil
}

func (c *Conn) usable() error {
	if c.closed {
		return net.ErrClosed
	}
	return c.link.failure
}

func (c *Conn) timedOut(cause string) error {
	if c.link.outage != "" {
		cause = c.link.outage
	}
	return explain(os.ErrDeadlineExceeded, "%v: %s", os.ErrDeadlineExceeded, cause)
}

// wait sleeps until something has changed, or fails with the cause if the deadline has passed.
func (c *Conn) wait(limit *deadline, cause string) error {
	if limit.passed() {
		return c.timedOut(cause)
	}
	c.link.changed.Wait()
	return c.usable()
}

// ask makes a request. It gives up at a timeout, or earlier if the caller's limit passes.
func (c *Conn) ask(r request, timeout time.Duration, limit *deadline) error {
	l := c.link
	l.write(l.keepRequest(r))
	frame, own := l.written, after(timeout, &l.changed)
	defer own.stop()
	l.replies[frame] = nil
	defer delete(l.replies, frame)
	for l.replies[frame] == nil {
		if limit.passed() {
			own = limit
		}
		if err := c.wait(own, "rdsd has not answered"); err != nil {
			return err
		}
	}
	return l.replies[frame].err()
}

// WriteTo sends one message of up to 1 MiB. It waits while the send buffer for that host is full,
// or that port is congested. After an error nothing was sent.
//
// The address is an [Addr], a [net.UDPAddr], or any other whose String is "host:port".
func (c *Conn) WriteTo(payload []byte, addr net.Addr) (int, error) {
	to, malformed := addrOf(addr)
	if err := c.do("write", addr, func() error {
		if malformed != nil {
			return malformed
		}
		return c.send(payload, to)
	}); err != nil {
		return 0, err
	}
	return len(payload), nil
}

func (c *Conn) send(payload []byte, to Addr) error {
	l, limit := c.link, &c.writeDeadline
	if limit.passed() {
		return c.timedOut(l.obstacleOr(to, "the deadline had passed"))
	}
	if !l.known[to.Addr()] && l.outage == "" {
		// Without an answer the message goes anyway, and a refusal comes as a notice.
		err := c.ask(request{"op": "route", "to": to.Addr()}, courtesyTimeout, limit)
		if err != nil && (!os.IsTimeout(err) || limit.passed()) {
			return err
		}
		l.remember(to.Addr())
	}
	for {
		if len(payload) > l.maxMessage {
			const format = "a message of %d bytes is over the limit of %d"
			return explain(syscall.EMSGSIZE, format, len(payload), l.maxMessage)
		}
		cause := l.obstacleOr(to, "")
		if cause == "" {
			break
		}
		if err := c.wait(limit, cause); err != nil {
			return err
		}
	}
	l.write(l.keepMessage(to, payload))
	// The message is accepted. Once the stream has all of it, it also outlives this process.
	for len(l.unwritten) > 0 && c.wait(limit, "") == nil {
	}
	return nil
}

// obstacleOr says why a message may not be written now, or else gives the fallback.
func (l *link) obstacleOr(to Addr, fallback string) string {
	if cause := l.obstacle(to); cause != "" {
		return cause
	}
	if len(l.unwritten) > 0 {
		return "rdsd has yet to read earlier messages"
	}
	return fallback
}

// ReadFrom takes the next message, and returns the bytes that it copied and the sender's [Addr].
// As with UDP, what does not fit is discarded. [Conn.Receive] takes a message of any size.
//
// It passes over notices about peers. It fails once for each [Undelivered] or [Refused], which
// [errors.As] finds in the error. The socket goes on working.
func (c *Conn) ReadFrom(buffer []byte) (count int, from net.Addr, err error) {
	err = c.do("read", nil, func() error {
		for {
			item, err := c.next()
			if err != nil {
				return err
			}
			if item.notice == nil {
				count, from = copy(buffer, item.message.Data), item.message.From
				return nil
			}
			if failure, isFailure := item.notice.(error); isFailure {
				return failure
			}
		}
	})
	return count, from, err
}

// Receive takes the next message or notice. The read deadline applies.
func (c *Conn) Receive() (item Item, err error) {
	err = c.do("read", nil, func() error {
		next, err := c.next()
		if item = next.notice; item == nil && err == nil {
			// A copy, so that a message that is kept does not keep its neighbours' memory.
			item = Message{append([]byte{}, next.message.Data...), next.message.From}
		}
		return err
	})
	return item, err
}

func (c *Conn) next() (queued, error) {
	l := c.link
	for c.readDeadline.passed() || len(l.refusals)+len(l.inbox) == 0 {
		if err := c.wait(&c.readDeadline, "no message came"); err != nil {
			return queued{}, err
		}
	}
	if len(l.refusals) > 0 {
		return queued{notice: l.takeRefusal()}, nil
	}
	item, report := l.take()
	if report {
		l.write(readReport(l.itemsRead))
	}
	return item, nil
}

// Flush waits until all that was sent is acknowledged by its host, cancelled or expired. The write
// deadline applies.
func (c *Conn) Flush() error {
	return c.do("flush", nil, func() error {
		l := c.link
		// A caller that polls must get the answer to its earlier request.
		if c.flushFrame != l.written {
			l.write(l.keepRequest(request{"op": "watch_flush"}))
			c.flushFrame = l.written
		}
		for frame := l.written; l.flushed < frame; {
			if err := c.wait(&c.writeDeadline, "messages are unacknowledged"); err != nil {
				return err
			}
		}
		if len(l.refusals) > 0 {
			return l.takeRefusal()
		}
		return nil
	})
}

// Close frees the port, once the daemon has all that was sent. That is still delivered. If the
// daemon is away with messages outstanding, Close waits for it for up to 30 seconds.
func (c *Conn) Close() error {
	return c.do("close", nil, func() error {
		l := c.link
		c.closed = true
		c.readDeadline.stop()
		c.writeDeadline.stop()
		defer l.release()
		l.changed.Broadcast()
		l.write(readReport(l.itemsRead))
		l.write(l.keepRequest(request{"op": "close"}))

		limit := after(restartTimeout, &l.changed)
		defer limit.stop()
		for count := l.unconfirmedMessages(); count > 0; count = l.unconfirmedMessages() {
			if l.failure != nil {
				return l.failure
			}
			if limit.passed() {
				cause := c.timedOut("rdsd has not answered")
				return explain(cause, "%d messages may be lost: %v", count, cause)
			}
			l.changed.Wait()
		}
		limit.set(time.Now().Add(courtesyTimeout), &l.changed)
		for l.confirmed < l.written && l.outage == "" && !limit.passed() {
			l.changed.Wait()
		}
		if len(l.refusals) > 0 {
			return l.takeRefusal()
		}
		return nil
	})
}
