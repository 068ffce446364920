"""The socket whose calls block. One thread serves the connections of all such sockets."""

from __future__ import annotations

import asyncio
import atexit
import functools
import os
import threading
import weakref

from . import _addresses, _daemon
from ._addresses import Address
from ._asynchronous import close_abandoned
from ._calls import Call, Calls, Data, Deadline, T, check_timeout
from ._connection import Connection
from ._items import Item

_starting = threading.Lock()
_all_calls: weakref.WeakSet[Calls] = weakref.WeakSet()


@functools.cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """The loop that runs in the background. A forked child needs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rdsd", daemon=True).start()
    return loop


def _run(connection: Connection, call: Call[T]) -> T:
    with connection.lock:
        try:
            while True:
                connection.changed.wait(next(call))
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            call.close()


@atexit.register
def _settle_all() -> None:
    """The sockets stay open, as other threads may still wait in them."""
    failures = []
    for calls in list(_all_calls):
        try:
            _run(calls.connection, calls.settle())
        except OSError as error:
            failures.append(error)
    if failures:
        raise failures[0]


class Socket:
    """An RDS socket, bound to `address`. Port 0 picks a free one. Threads may share it.

    It uses the daemon at the path `daemon`, or else at $RDSD_SOCKET, or else the usual one.
    `timeout` is as for `settimeout`. Failures are `OSError`s, whose text names the cause.
    """

    def __init__(
        self,
        address: Address,
        *,
        timeout: float | None = None,
        daemon: str | os.PathLike[str] | None = None,
    ) -> None:
        self._timeout = check_timeout(timeout)
        with _starting:
            loop = _loop_of(os.getpid())
        self._connection = Connection(_daemon.open_socket(address, daemon), loop)
        self._calls = Calls(self._connection)
        _all_calls.add(self._calls)
        weakref.finalize(self, close_abandoned, self._calls).atexit = False

    def getsockname(self) -> Address:
        """The address that it is bound to."""
        return self._calls.session.address

    def settimeout(self, timeout: float | None) -> None:
        """Limits how long a send, receive or flush waits, in seconds.

        After that it raises `TimeoutError`, and nothing was sent or received. With 0 it raises
        `BlockingIOError` instead of waiting. With None it waits for ever.
        """
        self._timeout = check_timeout(timeout)

    def gettimeout(self) -> float | None:
        """What `settimeout` has set."""
        return self._timeout

    def sendto(self, data: Data, address: Address) -> int:
        """Sends one message of up to 1 MiB, and returns its size.

        It waits while the send buffer for that host is full, or that port is congested.
        """
        size = self._connection.try_send(data, address)
        if size is None:
            to = _addresses.resolve(address, self.getsockname())
            size = _run(self._connection, self._calls.send(data, to, Deadline(self._timeout)))
        if self._connection.unwritten:
            _run(self._connection, self._calls.drain(Deadline(self._timeout)))
        return size

    def recvfrom(self) -> tuple[bytes, Address]:
        """Takes the next message, whole, and gives it with its sender.

        It passes over notices about peers, and raises `UndeliveredError` for each other notice.
        """
        return self._connection.try_recvfrom() or _run(
            self._connection, self._calls.recvfrom(Deadline(self._timeout))
        )

    def receive(self) -> Item:
        """Takes the next message or notice."""
        return _run(self._connection, self._calls.receive(Deadline(self._timeout)))

    def flush(self) -> None:
        """Waits until all that was sent is acknowledged by its host, cancelled or expired."""
        _run(self._connection, self._calls.flush(Deadline(self._timeout)))

    def cancel(self, address: Address | None = None) -> None:
        """Discards the unacknowledged messages for one address and port, or for all."""
        to = address and _addresses.resolve(address, self.getsockname())
        _run(self._connection, self._calls.cancel(to))

    def set_tos(self, tos: int) -> None:
        """Chooses the lane, from 0 to 255, before the first send. Each has its own connections."""
        _run(self._connection, self._calls.request("set_options", tos=tos))

    def set_expiry(self, seconds: float | None) -> None:
        """Has later messages discarded unless they leave this host in time. None is for ever."""
        _run(self._connection, self._calls.set_expiry(seconds))

    def set_notices(self, *, undelivered: bool | None = None, peers: bool | None = None) -> None:
        """Turns `Undelivered` and `PeerChange` notices on or off. Both start off."""
        options = {"report_undelivered": undelivered, "peer_notices": peers}
        _run(self._connection, self._calls.request("set_options", **options))

    def set_buffers(self, *, send: int | None = None, receive: int | None = None) -> None:
        """Sets the unacknowledged bytes for each host, and the unread bytes that congest it."""
        _run(self._connection, self._calls.request("set_buffers", send=send, receive=receive))

    def close(self) -> None:
        """Frees the port, once the daemon has all that was sent. That is still delivered."""
        _run(self._connection, self._calls.close())

    def __enter__(self) -> Socket:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<rdsd.Socket {_addresses.to_text(self.getsockname())}>"
