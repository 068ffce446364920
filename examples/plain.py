#!/usr/bin/env python3
"""RDS through rdsd's plain mode, with no RDS library. docs/plain-mode.md has the protocol.

usage: plain.py echo ADDR PORT              answer every message with itself
       plain.py send ADDR PEER PORT TEXT    send TEXT from ADDR, and print the answer
"""

import collections
import ipaddress
import json
import os
import socket
import struct
import sys
from typing import Any

VERSION, JSON, DATAGRAM = 1, 1, 2
HEAD = struct.Struct("<IBB")  # the length of all that follows it, the version, the kind
PEER = struct.Struct(">16sH")  # an IPv6 or IPv4-mapped address, a port

Address = tuple[str, int]


def connect() -> socket.socket:
    """Finds the daemon as the other clients do."""
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    own = f"{runtime}/rdsd/rdsd.sock" if runtime else f"/tmp/rdsd-{os.geteuid()}/rdsd.sock"
    named = os.environ.get("RDSD_SOCKET")
    paths = [named] if named else ["/run/rdsd/rdsd.sock", own]
    for path in paths:
        stream = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        # Anyone can make a folder in /tmp, so a socket found there must be this user's.
        if stream.connect_ex(path) == 0 and (named or path != own or is_ours(stream)):
            return stream
        stream.close()
    raise ConnectionError(f"cannot reach rdsd at {' or '.join(paths)}; start it with `rdsd`")


def is_ours(stream: socket.socket) -> bool:
    _, uid, _ = struct.unpack("iII", stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return uid in (0, os.geteuid())


class RdsSocket:
    """A bound RDS socket. It closes when its connection to the daemon does."""

    def __init__(self, host: str, port: int = 0) -> None:
        self.stream = connect()
        self.reader = self.stream.makefile("rb")
        self.inbox: collections.deque[tuple[bytes, Address]] = collections.deque()
        bind = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.address: str = self.call(op="plain", bind=bind, report_undelivered=True)["address"]

    def sendto(self, message: bytes, to: Address) -> None:
        """Waits for room. A failure is raised by a later recvfrom or flush."""
        ip = ipaddress.IPv6Address(to[0] if ":" in to[0] else f"::ffff:{to[0]}")
        self.write(DATAGRAM, PEER.pack(ip.packed, to[1]) + message)

    def recvfrom(self) -> tuple[bytes, Address]:
        while not self.inbox:
            self.read()
        return self.inbox.popleft()

    def flush(self) -> None:
        """Waits until everything sent so far is acknowledged."""
        self.call(op="flush")

    def call(self, **request: object) -> dict[str, Any]:
        self.write(JSON, json.dumps(request).encode())
        while (reply := self.read()) is None:
            pass
        return reply

    def write(self, kind: int, body: bytes) -> None:
        self.stream.sendall(HEAD.pack(2 + len(body), VERSION, kind) + body)

    def read(self) -> dict[str, Any] | None:
        """Reads one frame. It returns a reply, and puts a message in the inbox."""
        length, _, kind = HEAD.unpack(self.read_exactly(HEAD.size))
        body = self.read_exactly(length - 2)
        if kind == DATAGRAM:
            packed, port = PEER.unpack_from(body)
            ip = ipaddress.IPv6Address(packed)
            self.inbox.append((body[PEER.size :], (str(ip.ipv4_mapped or ip), port)))
            return None
        reply: dict[str, Any] = json.loads(body)
        if reply["reply"] == "refused":
            raise OSError(f"{reply['code']}: {reply['message']}")
        if reply["reply"] == "undelivered":
            raise OSError(f"no socket is bound to {reply['to']}")
        return reply

    def read_exactly(self, size: int) -> bytes:
        data = self.reader.read(size)
        if len(data) < size:
            raise ConnectionError("rdsd closed the connection")
        return data


def main() -> None:
    match sys.argv[1:]:
        case ["echo", host, port]:
            rds = RdsSocket(host, int(port))
            print(f"listening on {rds.address}", flush=True)
            while True:
                try:
                    rds.sendto(*rds.recvfrom())
                except ConnectionError:
                    raise
                except OSError as error:  # a client that has gone must not stop the others
                    print(error, file=sys.stderr)
        case ["send", host, peer, port, text]:
            rds = RdsSocket(host)
            rds.sendto(text.encode(), (peer, int(port)))
            rds.flush()
            answer, (sender, sender_port) = rds.recvfrom()
            print(f"{sender} port {sender_port} says {answer!r}")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, struct.error) as failure:
        sys.exit(f"plain.py: {failure}")
    except KeyboardInterrupt:
        pass
