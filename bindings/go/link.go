package rds

import (
	"fmt"
	"net"
	"sync"
	"syscall"
	"time"
)

const (
	readSize = 64 << 10
	// The pause between tries to reach a daemon that is away doubles from the first to the last.
	firstRetry = 5 * time.Millisecond
	lastRetry  = 250 * time.Millisecond
)

// A link is the connection to the daemon, which a goroutine keeps up through the daemon's restarts.
type link struct {
	// It guards all that follows, and the session.
	sync.Mutex
	*session
	// It is signalled after any change.
	changed sync.Cond
	daemon  daemon
	// The socket lives for as long as this is held. It is -1 once it has been released.
	descriptor int
	stream     *net.UnixConn
	// The stream's own descriptor, for writes that must not wait.
	streamFD int
	// What the stream had no room for. While there is any, a goroutine is writing it.
	unwritten []byte
	// Why nothing can be written, or empty.
	outage string
}

func startLink(d daemon, stream *net.UnixConn, bound reply, descriptor int) *link {
	l := &link{session: newSession(bound), daemon: d, descriptor: descriptor}
	l.changed.L = l
	l.use(stream)
	go l.run(stream)
	return l
}

func (l *link) use(stream *net.UnixConn) {
	l.stream = stream
	// Neither call fails on an open connection. The descriptor is used only under the lock, and the
	// stream is closed only under it too.
	raw, _ := stream.SyscallConn()
	raw.Control(func(fd uintptr) { l.streamFD = int(fd) })
}

// write passes frames to the stream as soon as it can. In an outage they are dropped, as resuming
// makes up for them.
func (l *link) write(frames []byte) {
	if l.outage != "" || len(frames) == 0 {
		return
	}
	if len(l.unwritten) == 0 {
		sent, err := syscall.SendmsgN(l.streamFD, frames, nil, nil, syscall.MSG_NOSIGNAL)
		if err != nil && err != syscall.EAGAIN && err != syscall.EINTR {
			l.hangUp()
			return
		}
		if frames = frames[sent:]; len(frames) == 0 {
			return
		}
		go l.writeRest(l.stream)
	}
	l.unwritten = append(l.unwritten, frames...)
}

func (l *link) writeRest(stream *net.UnixConn) {
	l.Lock()
	defer l.Unlock()
	defer l.changed.Broadcast()
	for l.stream == stream && len(l.unwritten) > 0 {
		chunk := l.unwritten
		l.Unlock()
		_, err := stream.Write(chunk)
		l.Lock()
		if l.stream != stream || l.outage != "" {
			return
		}
		if l.unwritten = l.unwritten[len(chunk):]; err != nil {
			l.hangUp()
		}
	}
}

// hangUp stops writing. The stream is still read to its end, as it may hold refusals.
func (l *link) hangUp() {
	l.outage, l.unwritten = "the connection to rdsd is being restored", nil
	l.stream.CloseWrite()
}

// release lets go of the socket.
func (l *link) release() {
	if l.descriptor >= 0 {
		syscall.Close(l.descriptor)
		l.descriptor = -1
		l.disconnect(net.ErrClosed)
	}
}

func (l *link) disconnect(cause error) {
	if l.stream != nil {
		l.stream.Close()
	}
	l.stream, l.unwritten = nil, nil
	l.outage = fmt.Sprintf("rdsd is away from %s (%v)", l.daemon.path, cause)
	l.detach()
	l.changed.Broadcast()
}

// run reads from one stream after another, until the socket is released or lost.
func (l *link) run(stream *net.UnixConn) {
	pause, err := firstRetry, l.read(stream)
	for {
		l.Lock()
		if l.attached {
			pause = firstRetry
		} else if pause *= 2; pause > lastRetry {
			pause = lastRetry
		}
		l.disconnect(err)
		if l.failure != nil {
			l.release()
		}
		released := l.descriptor < 0
		l.Unlock()
		if released {
			return
		}
		time.Sleep(pause)
		if stream, err = l.reconnect(); err == nil {
			err = l.read(stream)
		}
	}
}

func (l *link) reconnect() (*net.UnixConn, error) {
	stream, err := l.daemon.connect()
	if err != nil {
		return nil, err
	}
	l.Lock()
	defer l.Unlock()
	l.use(stream)
	if l.descriptor < 0 {
		return nil, net.ErrClosed
	}
	_, _, err = stream.WriteMsgUnix(l.resumeRequest(), syscall.UnixRights(l.descriptor), nil)
	return stream, err
}

// read feeds the session until the stream ends.
func (l *link) read(stream *net.UnixConn) error {
	// Messages stay where they were read, so the buffer is used up and never reused.
	var buffer []byte
	for {
		if len(buffer) == cap(buffer) {
			size := readSize
			if len(buffer) >= headSize {
				size += frameSize(buffer)
			}
			buffer = append(make([]byte, 0, size), buffer...)
		}
		count, err := stream.Read(buffer[len(buffer):cap(buffer)])
		if err != nil {
			return err
		}
		if buffer, err = l.takeIn(stream, buffer[:len(buffer)+count]); err != nil {
			return err
		}
	}
}

func (l *link) takeIn(stream *net.UnixConn, data []byte) (rest []byte, err error) {
	l.Lock()
	defer l.Unlock()
	if l.stream != stream {
		return nil, net.ErrClosed
	}
	wasAttached := l.attached
	rest, err = l.feed(data)
	if l.attached && !wasAttached {
		l.outage = ""
		l.write(l.unconfirmed)
	}
	l.changed.Broadcast()
	return rest, err
}
