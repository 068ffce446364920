"""The socket for asyncio."""

from __future__ import annotations

import asyncio
import os
import weakref

from . import _addresses, _daemon
from ._addresses import Address
from ._calls import Call, Calls, Data, Deadline, T, check_timeout
from ._connection import Connection
from ._items import Item

# A loop refers to its tasks only weakly.
_closing: set[asyncio.Task[None]] = set()


async def _run(connection: Connection, call: Call[T]) -> T:
    loop = connection.loop
    try:
        while True:
            with connection.lock:
                timeout = next(call)
                change = loop.create_future()
                connection.waiters.add(change)
            try:
                await asyncio.wait([change], timeout=timeout)
            finally:
                with connection.lock:
                    connection.waiters.remove(change)
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        with connection.lock:
            call.close()


def close_abandoned(calls: Calls) -> None:
    """Closes a socket that was collected as garbage, on its loop."""

    def start() -> None:
        task = asyncio.create_task(_run(calls.connection, calls.close()))
        _closing.add(task)
        task.add_done_callback(_closing.remove)

    if calls.connection.loop.is_closed():
        calls.connection.release()
    elif not calls.connection.is_closing:
        calls.connection.loop.call_soon_threadsafe(start)


def _discard(opening: asyncio.Future[_daemon.Opened]) -> None:
    if not opening.cancelled() and not opening.exception():
        opening.result().discard()


class AsyncSocket:
    """`Socket` for asyncio, made by `bind`. Tasks of one loop may share it.

    A send or receive that is cancelled has sent or taken nothing. Close the socket before the loop
    ends, as the rest of a large message may still be on its way to the daemon.
    """

    def __init__(self, connection: Connection, timeout: float | None) -> None:
        self._connection = connection
        self._calls = Calls(connection)
        self._timeout = timeout
        weakref.finalize(self, close_abandoned, self._calls).atexit = False

    @classmethod
    async def bind(
        cls,
        address: Address,
        *,
        timeout: float | None = None,
        daemon: str | os.PathLike[str] | None = None,
    ) -> AsyncSocket:
        """Makes a socket, with the arguments of `Socket`."""
        check_timeout(timeout)
        loop = asyncio.get_running_loop()
        opening = loop.run_in_executor(None, _daemon.open_socket, address, daemon)
        try:
            return cls(Connection(await asyncio.shield(opening), loop), timeout)
        except asyncio.CancelledError:
            opening.add_done_callback(_discard)
            raise

    async def _resolve(self, address: Address) -> Address:
        known = _addresses.numeric(address)
        return known or await asyncio.to_thread(_addresses.resolve, address, self.getsockname())

    def getsockname(self) -> Address:
        """The address that it is bound to."""
        return self._calls.session.address

    def settimeout(self, timeout: float | None) -> None:
        """As `Socket.settimeout`. Unlike that of `asyncio.wait_for`, the error names the cause."""
        self._timeout = check_timeout(timeout)

    def gettimeout(self) -> float | None:
        """What `settimeout` has set."""
        return self._timeout

    async def sendto(self, data: Data, address: Address) -> int:
        """As `Socket.sendto`."""
        size = self._connection.try_send(data, address)
        if size is not None:
            return size
        to = await self._resolve(address)
        return await _run(self._connection, self._calls.send(data, to, Deadline(self._timeout)))

    async def recvfrom(self) -> tuple[bytes, Address]:
        """As `Socket.recvfrom`."""
        return self._connection.try_recvfrom() or await _run(
            self._connection, self._calls.recvfrom(Deadline(self._timeout))
        )

    async def receive(self) -> Item:
        """As `Socket.receive`."""
        return await _run(self._connection, self._calls.receive(Deadline(self._timeout)))

    async def flush(self) -> None:
        """As `Socket.flush`."""
        await _run(self._connection, self._calls.flush(Deadline(self._timeout)))

    async def cancel(self, address: Address | None = None) -> None:
        """As `Socket.cancel`."""
        to = await self._resolve(address) if address else None
        await _run(self._connection, self._calls.cancel(to))

    async def set_tos(self, tos: int) -> None:
        """As `Socket.set_tos`."""
        await _run(self._connection, self._calls.request("set_options", tos=tos))

    async def set_expiry(self, seconds: float | None) -> None:
        """As `Socket.set_expiry`."""
        await _run(self._connection, self._calls.set_expiry(seconds))

    async def set_notices(
        self, *, undelivered: bool | None = None, peers: bool | None = None
    ) -> None:
        """As `Socket.set_notices`."""
        options = {"report_undelivered": undelivered, "peer_notices": peers}
        await _run(self._connection, self._calls.request("set_options", **options))

    async def set_buffers(self, *, send: int | None = None, receive: int | None = None) -> None:
        """As `Socket.set_buffers`."""
        await _run(self._connection, self._calls.request("set_buffers", send=send, receive=receive))

    async def close(self) -> None:
        """As `Socket.close`."""
        await _run(self._connection, self._calls.close())

    async def __aenter__(self) -> AsyncSocket:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<rdsd.AsyncSocket {_addresses.to_text(self.getsockname())}>"
