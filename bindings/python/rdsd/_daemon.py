"""Finding the daemon, and having it make a socket."""

from __future__ import annotations

import errno
import json
import os
import socket
import struct
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from . import _frames
from ._addresses import Address, resolve, to_text
from ._items import errno_of

# A daemon that takes longer than this over a new socket is stopped or stuck.
OPEN_TIMEOUT = 10.0
# Linux charges a short write as nearly 1 KiB, so its default has room for under 300 of them.
STREAM_BUFFER = 4 << 20


@dataclass(frozen=True)
class Daemon:
    """Where a daemon listens."""

    path: str
    # Anyone can make a folder in /tmp, so a daemon that is found by default must be this user's.
    must_be_ours: bool = False

    def connect(self, timeout: float) -> socket.socket:
        with ExitStack() as undo:
            stream = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
            stream.settimeout(timeout)
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, STREAM_BUFFER)
            stream.connect(self.path)
            credentials = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            _, user, _ = struct.unpack("iII", credentials)
            if self.must_be_ours and user not in (0, os.geteuid()):
                raise PermissionError(errno.EACCES, f"it belongs to user {user}")
            undo.pop_all()
        return stream


@dataclass(frozen=True)
class Opened:
    """A new socket."""

    daemon: Daemon
    stream: socket.socket
    # The socket lives for as long as some process holds this.
    descriptor: int
    reply: _frames.Reply

    def discard(self) -> None:
        os.close(self.descriptor)
        self.stream.close()


def _candidates(path: str | os.PathLike[str] | None) -> list[Daemon]:
    if named := path or os.environ.get("RDSD_SOCKET"):
        return [Daemon(os.path.abspath(named))]
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    own = f"{runtime}/rdsd" if runtime else f"/tmp/rdsd-{os.geteuid()}"
    return [Daemon("/run/rdsd/rdsd.sock"), Daemon(f"{own}/rdsd.sock", must_be_ours=True)]


def _find(path: str | os.PathLike[str] | None) -> tuple[Daemon, socket.socket]:
    failures = []
    for daemon in _candidates(path):
        try:
            return daemon, daemon.connect(OPEN_TIMEOUT)
        except OSError as error:
            failures.append(f"{daemon.path} ({error.strerror or error})")
    raise OSError(errno.ENETDOWN, f"cannot reach rdsd at {' or '.join(failures)}; is it running?")


def _read_exactly(stream: socket.socket, size: int, descriptors: list[int]) -> bytes:
    data = b""
    while len(data) < size:
        more, passed, _, _ = stream.recvmsg(
            size - len(data), socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC
        )
        descriptors += [struct.unpack("i", packed)[0] for _, _, packed in passed if packed]
        if not more:
            raise ConnectionResetError(errno.ECONNRESET, "rdsd closed the connection")
        data += more
    return data


def open_socket(address: Address, path: str | os.PathLike[str] | None) -> Opened:
    """Has the daemon at `path`, or the usual one, bind a resumable socket."""
    request = _frames.request("plain", bind=to_text(resolve(address)), resumable=True)
    daemon, stream = _find(path)
    descriptors: list[int] = []
    try:
        # A daemon that turns a client away says why, and does not wait for its request.
        with suppress(ConnectionError):
            stream.sendall(request, socket.MSG_NOSIGNAL)
        length, _, _ = _frames.HEAD.unpack(_read_exactly(stream, _frames.HEAD.size, descriptors))
        reply = json.loads(_read_exactly(stream, length - 2, descriptors))
        if reply["reply"] != "bound":
            raise OSError(errno_of(reply["code"]), reply["message"])
        if "window" not in reply:
            raise OSError(errno.EPROTONOSUPPORT, "the running rdsd is too old; upgrade it")
        if not descriptors:
            raise OSError(errno.EMFILE, "this process has no descriptor left for the socket")
    except BaseException as error:
        for descriptor in descriptors:
            os.close(descriptor)
        stream.close()
        if isinstance(error, socket.timeout):
            why = f"rdsd at {daemon.path} did not answer within {OPEN_TIMEOUT:g} s"
            raise TimeoutError(errno.ETIMEDOUT, why) from None
        raise
    stream.setblocking(False)
    return Opened(daemon, stream, descriptors[0], reply)
