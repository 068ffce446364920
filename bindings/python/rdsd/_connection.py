"""The connection to the daemon, which an event loop keeps up through the daemon's restarts."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
import threading
import weakref
from contextlib import suppress

from ._daemon import Opened
from ._session import Session

READ_SIZE = 256 << 10
# Seconds between tries to reach a daemon that is away. They double from the first to the last.
FIRST_RETRY, LAST_RETRY = 0.005, 0.25

_open: weakref.WeakSet[Connection] = weakref.WeakSet()


class Connection:
    """Callers hold `lock`, on any thread. Reading and reconnecting happen on the loop's."""

    def __init__(self, opened: Opened, loop: asyncio.AbstractEventLoop) -> None:
        self.session = Session(opened.reply)
        self.loop = loop
        self.lock = threading.RLock()
        # After any change, this is notified and these are resolved.
        self.changed = threading.Condition(self.lock)
        self.waiters: set[asyncio.Future[None]] = set()
        # What the stream had no room for.
        self.unwritten = bytearray()
        # Why nothing can be written, if that is so.
        self.outage: str | None = None
        self._daemon = opened.daemon
        self._descriptor: int | None = opened.descriptor
        self._stream: socket.socket | None = opened.stream
        self._retry = FIRST_RETRY
        _open.add(self)
        loop.call_soon_threadsafe(self._watch)

    def write(self, frame: bytes, numbered: bool = True) -> int:
        """Writes a frame as soon as it can, and returns its number."""
        number = 0
        try:
            if numbered:
                number = self.session.keep(frame)
            if self.unwritten:
                self.unwritten += frame
            elif self._stream and not self.outage:
                sent = self._send(self._stream, frame)
                if sent < len(frame):
                    self.unwritten += memoryview(frame)[sent:]
                    self.loop.call_soon_threadsafe(self._watch)
        except BaseException:
            # After Ctrl-C, nobody knows how much was written. Resuming settles that.
            self._hang_up()
            raise
        return number

    def _send(self, stream: socket.socket, data: bytes | bytearray) -> int:
        try:
            return stream.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError:
            self._hang_up()
            return len(data)

    def _hang_up(self) -> None:
        """Stops writing. The stream is still read to its end, as it may hold refusals."""
        self.outage = "the connection to rdsd is being restored"
        self.unwritten.clear()
        if self._stream:
            with suppress(OSError):
                self._stream.shutdown(socket.SHUT_WR)

    def _watch(self) -> None:
        with self.lock:
            if self._stream:
                self.loop.add_reader(self._stream, self._read)
                if self.unwritten:
                    self.loop.add_writer(self._stream, self._write_more)

    def _write_more(self) -> None:
        with self.lock:
            assert self._stream
            del self.unwritten[: self._send(self._stream, self.unwritten)]
            if not self.unwritten:
                self.loop.remove_writer(self._stream)
                self.notify()

    def _read(self) -> None:
        assert self._stream
        try:
            data = self._stream.recv(READ_SIZE)
            if not data:
                raise ConnectionResetError(errno.ECONNRESET, "it closed the connection")
            with self.lock:
                was_attached = self.session.is_attached
                self.session.feed(data)
                if self.session.failure:
                    self.release()
                elif self.session.is_attached and not was_attached:
                    self.outage, self._retry = None, FIRST_RETRY
                    self.write(b"".join(self.session.unconfirmed), numbered=False)
                self.notify()
        except BlockingIOError:
            pass
        except OSError as error:
            self._lose(error)

    def _lose(self, error: OSError) -> None:
        with self.lock:
            self._close_stream()
            self.outage = f"rdsd is away from {self._daemon.path} ({error.strerror or error})"
            self.session.detach()
            self.loop.call_later(self._retry, self._reconnect)
            self._retry = min(2 * self._retry, LAST_RETRY)
            self.notify()

    def _reconnect(self) -> None:
        with self.lock:
            if self._descriptor is None:
                return
            try:
                self._stream = self._daemon.connect(timeout=0)
                socket.send_fds(self._stream, [self.session.resume_request()], [self._descriptor])
            except OSError as error:
                self._lose(error)
            else:
                self._watch()

    def notify(self) -> None:
        self.changed.notify_all()
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(None)

    def _close_stream(self) -> None:
        with self.lock:
            self.unwritten.clear()
            if self._stream:
                self.loop.remove_reader(self._stream)
                self.loop.remove_writer(self._stream)
                self._stream.close()
                self._stream = None

    def release(self) -> None:
        """Lets go of the socket."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
            self._hang_up()
            if not self.loop.is_closed():
                self.loop.call_soon_threadsafe(self._close_stream)
            elif self._stream:
                self._stream.close()

    def _disown(self) -> None:
        """In a forked child, which must neither keep the socket open nor disturb its parent."""
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.session.failure = errno.EBADF, "the socket belongs to the process that made it"
        if self._stream:
            self._stream.close()
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._stream = self._descriptor = None


def _disown_all() -> None:
    for connection in _open:
        connection._disown()


os.register_at_fork(after_in_child=_disown_all)
