package rds

import (
	"encoding/binary"
	"net"
	"net/netip"
)

// An Addr is an IP address and an RDS port. RDS ports are separate from those of TCP and UDP.
type Addr struct {
	netip.AddrPort
}

// Network returns "rds".
func (Addr) Network() string { return "rds" }

// ResolveAddr parses "host:port". The host may be a name, for which IPv4 is preferred.
func ResolveAddr(address string) (Addr, error) {
	found, err := net.ResolveUDPAddr("udp", address)
	if err != nil {
		return Addr{}, err
	}
	return addrOf(found)
}

// addrOf gives the one form in which this package keeps an address.
func addrOf(addr net.Addr) (Addr, error) {
	var plain netip.AddrPort
	switch addr := addr.(type) {
	case nil:
	case Addr:
		plain = addr.AddrPort
	case *net.UDPAddr:
		plain = addr.AddrPort()
	default:
		return ResolveAddr(addr.String())
	}
	if !plain.IsValid() {
		return Addr{}, &net.AddrError{Err: "RDS needs the address of one host, and has no wildcard"}
	}
	return Addr{netip.AddrPortFrom(plain.Addr().Unmap().WithZone(""), plain.Port())}, nil
}

// addrSize is that of an IPv6 or IPv4-mapped address and a port, in a frame.
const addrSize = 18

func appendAddr(frame []byte, addr Addr) []byte {
	ip := addr.Addr().As16()
	return binary.BigEndian.AppendUint16(append(frame, ip[:]...), addr.Port())
}

func parseAddr(body []byte) Addr {
	ip := netip.AddrFrom16(*(*[16]byte)(body)).Unmap()
	return Addr{netip.AddrPortFrom(ip, binary.BigEndian.Uint16(body[16:]))}
}
