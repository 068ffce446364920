"""The client's side of a resumable socket in plain mode. It does no I/O."""

from __future__ import annotations

import errno
import itertools
import json
from collections import deque
from typing import Optional, Union

from . import _addresses, _frames
from ._addresses import Address
from ._frames import DATAGRAM, HEAD, LENGTH_SIZE, MESSAGE_HEAD, Reply
from ._items import PeerChange, Refused, Undelivered, errno_of

# How many destinations are remembered.
MAX_KNOWN = 4096
# Refusals of a `resume` after which another try may succeed.
PASSING = ("would_block", "limit", "resources")

# A message is kept as a bare tuple, which is quicker to make than a `Message`.
Queued = Union[tuple[bytes, Address], Undelivered, PeerChange]
# A host and a port. None stands for all.
Scope = tuple[Optional[str], Optional[int]]


class Session:
    def __init__(self, bound: Reply) -> None:
        self.address = _addresses.from_text(bound["address"])
        self.window: int = bound["window"]
        self.max_message: int = bound["max_message"]
        # Whether the daemon at the other end of the connection has taken the socket up.
        self.is_attached = True
        # Once the socket is unusable: the errno and text that every call then raises.
        self.failure: tuple[int, str] | None = None

        # Frames are numbered from 1, and kept until they are confirmed.
        self.confirmed = 0
        self.unconfirmed: deque[bytes] = deque()
        self.unconfirmed_bytes = 0
        self.flushed = 0
        # By frame, the replies that a call waits for.
        self.replies: dict[int, Reply | None] = {}
        self.refusals: deque[Refused] = deque()
        self.blocked: set[Scope] = set()
        # The destinations that the daemon is known to take, in their packed form.
        self.known: dict[Address, bytes] = {}
        # The hosts that it was last heard to refuse, each with an errno and text.
        self.barred: dict[str, tuple[int, str]] = {}

        self.inbox: deque[Queued] = deque()
        self._received = 0
        # Reading is reported once the inbox is down to this length.
        self.report_at = 0
        self._partial = b""

    def keep(self, frame: bytes) -> int:
        """Numbers a frame that is about to be written."""
        self.unconfirmed.append(frame)
        self.unconfirmed_bytes += len(frame)
        return self.last_frame()

    def last_frame(self) -> int:
        return self.confirmed + len(self.unconfirmed)

    def unconfirmed_messages(self, last_frame: int) -> int:
        frames = itertools.islice(self.unconfirmed, max(last_frame - self.confirmed, 0))
        return sum(map(_frames.is_message, frames))

    def remember(self, to: Address) -> bytes:
        if len(self.known) >= MAX_KNOWN:
            self.known.clear()
        return self.known.setdefault(to, _addresses.pack(to))

    def obstacle(self, to: Address) -> str | None:
        """Why a message may not be written now."""
        if self.blocked:
            if to in self.blocked:
                return f"the port {_addresses.to_text(to)} is congested"
            if (to[0], None) in self.blocked:
                return f"the send buffer for {to[0]} is full"
            if (None, None) in self.blocked:
                return "the socket's send buffers are full"
        if self.unconfirmed_bytes >= self.window:
            return "rdsd has yet to take earlier messages"
        return None

    def report(self) -> bytes:
        """The frame that lets the daemon forget what has been read."""
        self.report_at = 0
        body = b'{"op":"read","items":%d}' % (self._received - len(self.inbox))
        return _frames.frame(_frames.JSON, body)

    def detach(self) -> None:
        """Forgets all that the next connection will bring again."""
        self.is_attached = False
        self._received -= len(self.inbox)
        self.inbox.clear()
        self.blocked.clear()
        self._partial = b""
        self.unconfirmed_bytes = sum(map(len, self.unconfirmed))

    def resume_request(self) -> bytes:
        return _frames.request("resume", frames=self.confirmed, items=self._received)

    def feed(self, more: bytes) -> None:
        """Takes in bytes from the daemon."""
        data = self._partial + more
        start, size, before = 0, len(data), len(self.inbox)
        read_head, unpack, add = HEAD.unpack_from, _addresses.unpack, self.inbox.append
        while start + HEAD.size <= size:
            length, _, kind = read_head(data, start)
            body, end = start + HEAD.size, start + LENGTH_SIZE + length
            if end > size:
                break
            if kind == DATAGRAM:
                payload = start + MESSAGE_HEAD
                add((data[payload:end], unpack(data[body:payload])))
            else:
                self._handle(json.loads(data[body:end]))
            start = end
        self._partial = data[start:]
        self._received += len(self.inbox) - before
        if len(self.inbox) > before:
            self.report_at = len(self.inbox) // 2

    def _handle(self, reply: Reply) -> None:
        kind = reply["reply"]
        if "window" in reply:
            self.window, self.max_message = reply["window"], reply["max_message"]
        if kind == "bound":
            self.is_attached = True
        elif kind in ("blocked", "unblocked"):
            host = reply.get("address")
            scope = host and _addresses.canonical(host), reply.get("port")
            (self.blocked.add if kind == "blocked" else self.blocked.discard)(scope)
        elif kind == "undelivered":
            to = _addresses.from_text(reply["to"])
            self.inbox.append(Undelivered(to, reply.get("cause", "no_socket")))
        elif kind == "peer":
            self.inbox.append(PeerChange(_addresses.canonical(reply["address"]), reply["change"]))
        elif kind == "flushed":
            self.flushed = reply["frame"]
        elif "frame" in reply:
            self._confirm(reply)
        elif kind == "refused":
            if reply["code"] in PASSING:
                raise OSError(errno_of(reply["code"]), reply["message"])
            self.failure = errno.ECONNABORTED, f"rdsd has lost this socket: {reply['message']}"

    def _confirm(self, reply: Reply) -> None:
        frame = b""
        while self.confirmed < reply["frame"]:
            frame = self.unconfirmed.popleft()
            self.confirmed += 1
            self.unconfirmed_bytes -= len(frame)
        if "to" in reply:
            to = _addresses.from_text(reply["to"])
            self.refusals.append(Refused(to, frame[MESSAGE_HEAD:], reply["code"], reply["message"]))
            # The next send there then asks first, and fails by itself.
            self.known.pop(to, None)
        elif frame and not _frames.is_message(frame):
            if self.confirmed in self.replies:
                self.replies[self.confirmed] = reply
            if (request := json.loads(frame[HEAD.size :]))["op"] == "route":
                self._note_route(request["to"], reply)

    def _note_route(self, host: str, reply: Reply) -> None:
        self.barred.pop(host, None)
        if reply["reply"] == "refused":
            if len(self.barred) >= MAX_KNOWN:
                self.barred.clear()
            self.barred[host] = errno_of(reply["code"]), reply["message"]
