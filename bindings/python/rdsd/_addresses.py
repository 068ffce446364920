"""Addresses as Python's sockets give them, as text, and as bytes in a frame."""

from __future__ import annotations

import functools
import ipaddress
import socket
import struct

Address = tuple[str, int]
"""An IPv4 or IPv6 address, or the name of a host, and an RDS port."""

# An IPv6 or IPv4-mapped address, and a port.
PACKED = struct.Struct(">16sH")


def _ipv6(host: str) -> ipaddress.IPv6Address:
    return ipaddress.IPv6Address(host if ":" in host else f"::ffff:{host}")


def _host(address: ipaddress.IPv6Address) -> str:
    return str(address.ipv4_mapped or address)


def canonical(host: str) -> str:
    """The one way in which this library writes an IP address."""
    return _host(_ipv6(host))


def numeric(address: Address) -> Address | None:
    """The address in its canonical form, or None if its host has to be looked up."""
    host, port = address[:2]
    if not isinstance(port, int) or not 0 <= port <= 0xFFFF:
        raise ValueError(f"a port is a number from 0 to 65535, not {port!r}")
    if not host:
        raise ValueError("RDS needs the address of one host, and has no wildcard")
    try:
        return canonical(host), port
    except ValueError:
        return None


def resolve(address: Address, like: Address | None = None) -> Address:
    """Looks a name up in the family of `like`. Without that, IPv4 comes first."""
    if known := numeric(address):
        return known
    family = socket.AF_UNSPEC
    if like:
        family = socket.AF_INET6 if ":" in like[0] else socket.AF_INET
    found = socket.getaddrinfo(address[0], None, family, socket.SOCK_DGRAM)
    first = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return canonical(str(first[4][0])), address[1]


def to_text(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def from_text(text: str) -> Address:
    host, _, port = text.rpartition(":")
    return canonical(host.strip("[]")), int(port)


def pack(address: Address) -> bytes:
    return PACKED.pack(_ipv6(address[0]).packed, address[1])


@functools.lru_cache(maxsize=4096)
def unpack(packed: bytes) -> Address:
    host, port = PACKED.unpack(packed)
    return _host(ipaddress.IPv6Address(host)), port
