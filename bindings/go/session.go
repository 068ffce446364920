package rds

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"syscall"
)

const (
	// Reading this many bytes is reported to the daemon even though more items wait.
	reportAfter = 64 << 10
	// How many hosts are remembered.
	maxKnown = 4096
)

// A scope is one port, a whole host, or, as the zero value, every destination.
type scope struct {
	host    netip.Addr
	port    uint16
	hasPort bool
}

// A queued item is a message, unless it has a notice. That way a message needs no allocation.
type queued struct {
	message Message
	notice  Item
}

// A session is the client's side of a resumable socket in plain mode. It does no I/O.
type session struct {
	window, maxMessage int
	// Whether the daemon at the other end of the connection has taken the socket up.
	attached bool
	// Once it is set, the socket is unusable.
	failure error

	// Frames are numbered from 1, and kept end to end until they are confirmed.
	written, confirmed, flushed uint64
	unconfirmed                 []byte
	// By frame, the replies that a call waits for.
	replies  map[uint64]*reply
	refusals []Refused
	blocked  map[scope]bool
	// The hosts that the daemon is known to take messages for.
	known map[netip.Addr]bool

	inbox           []queued
	itemsRead       uint64
	unreportedBytes int
}

func newSession(bound reply) *session {
	return &session{
		window:     bound.Window,
		maxMessage: bound.MaxMessage,
		attached:   true,
		replies:    map[uint64]*reply{},
		blocked:    map[scope]bool{},
		known:      map[netip.Addr]bool{},
	}
}

// keepMessage numbers a message, and returns its frame.
func (s *session) keepMessage(to Addr, payload []byte) []byte {
	return s.keep(appendMessage(s.unconfirmed, to, payload))
}

// keepRequest does the same for a request.
func (s *session) keepRequest(r request) []byte {
	return s.keep(appendRequest(s.unconfirmed, r))
}

func (s *session) keep(extended []byte) []byte {
	frame := extended[len(s.unconfirmed):]
	s.unconfirmed = extended
	s.written++
	return frame
}

func (s *session) unconfirmedMessages() (count int) {
	for frame, rest := splitFrame(s.unconfirmed); frame != nil; frame, rest = splitFrame(rest) {
		if isMessage(frame) {
			count++
		}
	}
	return count
}

func (s *session) remember(host netip.Addr) {
	if len(s.known) >= maxKnown {
		s.known = map[netip.Addr]bool{}
	}
	s.known[host] = true
}

// obstacle says why a message may not be written now, or is empty.
func (s *session) obstacle(to Addr) string {
	switch {
	case s.blocked[scope{to.Addr(), to.Port(), true}]:
		return fmt.Sprintf("the port %v is congested", to)
	case s.blocked[scope{host: to.Addr()}]:
		return fmt.Sprintf("the send buffer for %v is full", to.Addr())
	case s.blocked[scope{}]:
		return "the socket's send buffers are full"
	case len(s.unconfirmed) >= s.window:
		return "rdsd has yet to take earlier messages"
	}
	return ""
}

// take removes the next item. It also says whether the daemon should be told what has been read.
func (s *session) take() (item queued, report bool) {
	item, s.inbox[0] = s.inbox[0], queued{}
	s.inbox = s.inbox[1:]
	s.itemsRead++
	s.unreportedBytes += messageHead + len(item.message.Data)
	if len(s.inbox) > 0 && s.unreportedBytes < reportAfter {
		return item, false
	}
	s.unreportedBytes = 0
	return item, true
}

func (s *session) takeRefusal() Refused {
	first := s.refusals[0]
	s.refusals = s.refusals[1:]
	return first
}

// detach forgets all that the next connection will bring again.
func (s *session) detach() {
	s.attached, s.inbox, s.blocked = false, nil, map[scope]bool{}
}

func (s *session) resumeRequest() []byte {
	return appendRequest(nil, request{"op": "resume", "frames": s.confirmed, "items": s.itemsRead})
}

// feed takes in the whole frames at the start of data, whose memory it keeps, and returns the rest.
// An error ends the connection, and not the socket.
func (s *session) feed(data []byte) ([]byte, error) {
	for {
		frame, rest := splitFrame(data)
		if frame == nil {
			return data, nil
		}
		data = rest
		if isMessage(frame) {
			message := Message{frame[messageHead:], parseAddr(frame[headSize:])}
			s.inbox = append(s.inbox, queued{message: message})
			continue
		}
		r := &reply{Cause: NoSocket}
		if err := json.Unmarshal(frame[headSize:], r); err != nil {
			s.failure = explain(syscall.EPROTO, "rdsd has sent a malformed reply: %v", err)
			return nil, s.failure
		}
		if err := s.handle(r); err != nil {
			return nil, err
		}
	}
}

func (s *session) handle(r *reply) error {
	if r.Window > 0 {
		s.window, s.maxMessage = r.Window, r.MaxMessage
	}
	// It is the zero value in a reply that names no host.
	host, _ := netip.ParseAddr(r.Address)
	affected := scope{host: host}
	if r.Port != nil {
		affected = scope{host, *r.Port, true}
	}
	switch r.Reply {
	case "bound":
		s.attached = true
	case "blocked":
		s.blocked[affected] = true
	case "unblocked":
		delete(s.blocked, affected)
	case "undelivered":
		s.inbox = append(s.inbox, queued{notice: Undelivered{r.To, r.Cause}})
	case "peer":
		s.inbox = append(s.inbox, queued{notice: PeerChange{host, r.Change}})
	case "flushed":
		s.flushed = r.Frame
	case "done":
		s.confirm(r)
	case "refused":
		if r.Frame > 0 {
			s.confirm(r)
			return nil
		}
		// After these, another try to resume may succeed.
		if r.Code != "would_block" && r.Code != "limit" && r.Code != "resources" {
			s.failure = explain(syscall.ECONNABORTED, "rdsd has lost this socket: %s", r.Message)
		}
		return r.err()
	}
	return nil
}

func (s *session) confirm(r *reply) {
	var frame []byte
	rest := s.unconfirmed
	for ; s.confirmed < r.Frame && len(rest) > 0; s.confirmed++ {
		frame, rest = splitFrame(rest)
	}
	if frame == nil {
		return
	}
	if isMessage(frame) && r.err() != nil {
		payload := append([]byte(nil), frame[messageHead:]...)
		s.refusals = append(s.refusals, Refused{r.To, payload, r.err()})
		// The next write there then asks first, and fails by itself.
		delete(s.known, r.To.Addr())
	} else if _, awaited := s.replies[r.Frame]; awaited {
		s.replies[r.Frame] = r
	}
	s.unconfirmed = s.unconfirmed[:copy(s.unconfirmed, rest)]
}
