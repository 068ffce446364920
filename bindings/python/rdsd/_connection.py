"""The connection to the daemon, which an event loop keeps up through the daemon's restarts."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
import threading
import weakref
from contextlib import suppress

from ._addresses import Address
from ._daemon import Opened
from ._frames import DATAGRAM, LENGTH_SIZE, MESSAGE_HEAD, VERSION, pack_message_head
from ._session import Session

READ_SIZE = 256 << 10
# As a plain number, which is quicker to pass than the enum.
NO_SIGNAL = int(socket.MSG_NOSIGNAL)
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
        self.is_closing = False
        self._daemon = opened.daemon
        self._descriptor: int | None = opened.descriptor
        self._stream: socket.socket | None = opened.stream
        self._retry = FIRST_RETRY
        _open.add(self)
        loop.call_soon_threadsafe(self._watch)

    # The next two are flat, as each call in them would cost a tenth of their time.

    def try_send(self, data: object, to: Address) -> int | None:
        """The usual send, to a known address with nothing in the way. None if it is not that."""
        session = self.session
        with self.lock:
            packed, stream = session.known.get(to), self._stream
            if (
                type(data) is not bytes
                or not (packed and stream)
                or (self.unwritten or self.outage or self.is_closing)
                or (size := len(data)) > session.max_message
                or session.unconfirmed_bytes >= session.window
                or (session.blocked and session.obstacle(to))
            ):
                return None
            whole = MESSAGE_HEAD + size
            frame = pack_message_head(whole - LENGTH_SIZE, VERSION, DATAGRAM, packed) + data
            try:
                session.unconfirmed.append(frame)
                session.unconfirmed_bytes += whole
                if (sent := self._send(stream, frame)) < whole:
                    self._write_later(frame[sent:])
            except BaseException:
                self._hang_up()
                raise
            return size

    def try_recvfrom(self) -> tuple[bytes, Address] | None:
        """The usual receive, of a message that is waiting."""
        session = self.session
        with self.lock:
            inbox = session.inbox
            if not inbox or session.refusals or self.is_closing:
                return None
            message = inbox[0]
            if type(message) is not tuple:
                return None
            inbox.popleft()
            if len(inbox) <= session.report_at:
                self.write(session.report(), numbered=False)
            return message

    def report_if_due(self) -> None:
        if len(self.session.inbox) <= self.session.report_at:
            self.write(self.session.report(), numbered=False)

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
                    self._write_later(frame[sent:])
        except BaseException:
            # After Ctrl-C, nobody knows how much was written. Resuming settles that.
            self._hang_up()
            raise
        return number

    def _write_later(self, rest: bytes) -> None:
        self.unwritten += rest
        self.loop.call_soon_threadsafe(self._watch)

    def _send(self, stream: socket.socket, data: bytes | bytearray) -> int:
        try:
            return stream.send(data, NO_SIGNAL)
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
        self.outage = "this process was forked"
        self.session.detach()
        self.session.unconfirmed.clear()
        self.session.refusals.clear()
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
