"""A socket's calls, written once for blocking and asyncio sockets.

A call that may wait is a generator. It runs with the connection's lock held, and yields the most
seconds to wait for a change before it is run further, or None for no limit.
"""

from __future__ import annotations

import errno
import math
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Optional, TypeVar, Union

from . import _addresses, _frames
from ._addresses import Address
from ._connection import Connection
from ._frames import DATAGRAM
from ._items import Item, Message, PeerChange, UndeliveredError, errno_of

T = TypeVar("T")
Call = Generator[Optional[float], None, T]
Data = Union[bytes, bytearray, memoryview]

# How long a request waits for a daemon that is restarting.
RESTART_TIMEOUT = 30.0
# How long to wait for an answer that the call can do without.
COURTESY_TIMEOUT = 1.0


def check_timeout(seconds: float | None) -> float | None:
    if seconds is not None and not 0 <= seconds < 1e9:
        raise ValueError(f"a timeout is None or a number of seconds from 0, not {seconds!r}")
    return seconds


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._start = time.monotonic()

    def left(self) -> float | None:
        return self._timeout and max(self._start + self._timeout - time.monotonic(), 0)

    def has_passed(self) -> bool:
        return self.left() == 0

    def left_for(self, cause: str) -> float | None:
        """The seconds that are left. If there are none it raises, with what was waited for."""
        if self._timeout == 0:
            raise BlockingIOError(errno.EAGAIN, cause)
        if self.has_passed():
            raise TimeoutError(errno.ETIMEDOUT, f"timed out: {cause}")
        return self.left()


class Calls:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.session = connection.session
        self._flush_frame = -1
        self._is_closed = False

    def _check_open(self) -> None:
        if self.connection.is_closing:
            raise OSError(errno.EBADF, "the socket is closed")
        if self.session.failure:
            raise OSError(*self.session.failure)

    def _wait(self, deadline: Deadline, cause: str) -> Call[None]:
        yield deadline.left_for(self.connection.outage or cause)
        self._check_open()

    def send(self, data: Data, to: Address, deadline: Deadline) -> Call[int]:
        self._check_open()
        session, size = self.session, memoryview(data).nbytes
        if to not in session.known:
            yield from self._check_route(to[0], deadline)
        packed = session.remember(to)
        while size <= session.max_message:
            busy = "rdsd has yet to read earlier messages" if self.connection.unwritten else None
            if not (cause := session.obstacle(to) or busy):
                self.connection.write(_frames.frame(DATAGRAM, packed + data))
                return size
            yield from self._wait(deadline, cause)
        why = f"a message of {size} bytes is over the limit of {session.max_message}"
        raise OSError(errno.EMSGSIZE, why)

    def _check_route(self, host: str, deadline: Deadline) -> Call[None]:
        """Without an answer in time, the last one counts. If there is none, the host may do."""
        session, left = self.session, deadline.left()
        if not self.connection.outage and session.unconfirmed_bytes < session.window:
            timeout = COURTESY_TIMEOUT if left is None else min(left, COURTESY_TIMEOUT)
            with suppress(TimeoutError, BlockingIOError):
                yield from self._ask(Deadline(timeout), "route", to=host)
        if host in session.barred:
            raise OSError(*session.barred[host])

    def drain(self, deadline: Deadline) -> Call[None]:
        """Waits, without failing, until the stream has taken all that was sent."""
        while self.connection.unwritten and not deadline.has_passed():
            yield deadline.left()

    def receive(self, deadline: Deadline) -> Call[Item]:
        self._check_open()
        while not (self.session.refusals or self.session.inbox):
            yield from self._wait(deadline, "no message is waiting")
        if self.session.refusals:
            return self.session.refusals.popleft()
        item = self.session.inbox.popleft()
        self.connection.report_if_due()
        return Message(*item) if isinstance(item, tuple) else item

    def recvfrom(self, deadline: Deadline) -> Call[tuple[bytes, Address]]:
        while True:
            item = yield from self.receive(deadline)
            if isinstance(item, Message):
                return item.data, item.sender
            if not isinstance(item, PeerChange):
                raise UndeliveredError(item)

    def flush(self, deadline: Deadline) -> Call[None]:
        self._check_open()
        # A caller that polls must get the answer to its earlier request.
        if self._flush_frame != self.session.last_frame():
            self._flush_frame = self.connection.write(_frames.request("watch_flush"))
        number = self._flush_frame
        while self.session.flushed < number:
            yield from self._wait(deadline, "messages are unacknowledged")
        if self.session.refusals:
            raise UndeliveredError(self.session.refusals.popleft())

    def _ask(self, deadline: Deadline, op: str, **fields: object) -> Call[None]:
        self._check_open()
        number = self.connection.write(_frames.request(op, **fields))
        self.session.replies[number] = None
        try:
            while not (reply := self.session.replies[number]):
                yield from self._wait(deadline, "rdsd has not answered")
        finally:
            del self.session.replies[number]
        if reply["reply"] == "refused":
            raise OSError(errno_of(reply["code"]), reply["message"])

    def request(self, op: str, **fields: object) -> Call[None]:
        return self._ask(Deadline(RESTART_TIMEOUT), op, **fields)

    def cancel(self, to: Address | None) -> Call[None]:
        return self.request("cancel", to=to and _addresses.to_text(to))

    def set_expiry(self, seconds: float | None) -> Call[None]:
        if seconds is not None and not 0 < seconds < math.inf:
            raise ValueError(f"an expiry is None or a number of seconds above 0, not {seconds!r}")
        return self.request("set_options", expiry_ms=math.ceil((seconds or 0) * 1000))

    def settle(self) -> Call[None]:
        """Tells the daemon what was read, and waits until it has all that was sent so far."""
        self.connection.write(self.session.report(), numbered=False)
        yield from self._await_messages()

    def _await_messages(self) -> Call[None]:
        session, connection = self.session, self.connection
        last, deadline = session.last_frame(), Deadline(RESTART_TIMEOUT)
        while not self._is_closed and (count := session.unconfirmed_messages(last)):
            lost = f"{count} messages may be lost, as"
            if session.failure:
                raise OSError(session.failure[0], f"{lost} {session.failure[1]}")
            yield deadline.left_for(f"{lost} {connection.outage or 'rdsd has not answered'}")

    def close(self) -> Call[None]:
        """Waits until the daemon has every message, and then for it to free the port."""
        session, connection = self.session, self.connection
        if connection.is_closing:
            return
        connection.is_closing = True
        connection.notify()
        try:
            connection.write(session.report(), numbered=False)
            number = connection.write(_frames.request("close"))
            yield from self._await_messages()
            deadline = Deadline(COURTESY_TIMEOUT)
            while session.confirmed < number and not (connection.outage or deadline.has_passed()):
                yield deadline.left()
        finally:
            self._is_closed = True
            connection.release()
        if session.refusals:
            raise UndeliveredError(session.refusals[0])
