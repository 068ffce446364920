package rds

import (
	"fmt"
	"net/netip"
	"syscall"
)

// An Item is what [Conn.Receive] gives: a [Message], [Undelivered], [PeerChange] or [Refused].
type Item interface {
	isItem()
}

// A Message is a datagram, and who sent it.
type Message struct {
	Data []byte
	From Addr
}

// Undelivered says that an earlier message was discarded. See [Conn.SetReportUndelivered].
type Undelivered struct {
	To    Addr
	Cause Cause
}

// A Cause is why a message was not delivered.
type Cause string

const (
	// NoSocket means that no socket was bound to the destination.
	NoSocket Cause = "no_socket"
	// Expired means that the message expired, and never left this host.
	Expired Cause = "expired"
	// ExpiredInDoubt means that it expired after its link had dropped. It may have arrived.
	ExpiredInDoubt Cause = "expired_in_doubt"
)

// A PeerChange is news of a host that the socket uses. See [Conn.SetPeerNotices].
type PeerChange struct {
	Address netip.Addr
	Change  Change
}

// A Change is what has happened to a peer.
type Change string

const (
	// Down means that its connection is down, and did not come back at once.
	Down Change = "down"
	// Up means that it is back after Down.
	Up Change = "up"
	// LostState means that it has lost its sockets, and their unread messages.
	LostState Change = "lost_state"
)

// Refused says that the daemon refused a message after the write had returned, as when its rules
// had changed.
type Refused struct {
	To   Addr
	Data []byte
	Err  error
}

func (Message) isItem()     {}
func (Undelivered) isItem() {}
func (PeerChange) isItem()  {}
func (Refused) isItem()     {}

func (u Undelivered) Error() string {
	switch u.Cause {
	case NoSocket:
		return fmt.Sprintf("no socket is bound to %v", u.To)
	case ExpiredInDoubt:
		return fmt.Sprintf("a message to %v expired, and may have arrived", u.To)
	}
	return fmt.Sprintf("a message to %v expired", u.To)
}

// Unwrap returns ECONNREFUSED, as a UDP socket does for a closed port.
func (Undelivered) Unwrap() error { return syscall.ECONNREFUSED }

func (r Refused) Error() string {
	return fmt.Sprintf("a message to %v was refused: %v", r.To, r.Err)
}

// Unwrap returns r.Err.
func (r Refused) Unwrap() error { return r.Err }
