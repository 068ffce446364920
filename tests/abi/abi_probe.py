#!/usr/bin/env python3
"""Reports how AF_RDS sockets behave, one `name: observed` line per case.

    abi_probe.py                  print the observations
    abi_probe.py --check FILE     compare them with a recording
    abi_probe.py 'poll_*' ...     run only the matching cases

kernel.txt is the recording of Linux 6.12 with rds_tcp loaded. expected.txt is what rdsd must
give: the same, but for six cases where Linux is needlessly strict or unbounded. Run as root.
RDS is reached through libc alone, so LD_PRELOAD can stand in for the kernel.
Messages go to loopback addresses only. Each case has a process of its own.
"""

from __future__ import annotations

import argparse
import ctypes
import errno
import fnmatch
import os
import select
import signal
import socket
import stat
import struct
import sys
import threading
import time
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_int, c_size_t, c_ssize_t, c_uint, c_ulong, c_void_p
from dataclasses import dataclass
from fcntl import F_GETFD, F_GETFL, F_SETFL, FD_CLOEXEC
from pathlib import Path
from select import POLLIN, POLLOUT
from socket import (
    AF_INET, AF_INET6, MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC,
    SO_RCVBUF, SO_RCVTIMEO, SO_SNDBUF, SOCK_SEQPACKET, SOL_SOCKET,
)  # fmt: skip
from termios import FIONBIO, FIONREAD
from typing import Any, NamedTuple, Union

AF_RDS, SOL_RDS = 21, 276
RDS_CANCEL_SENT_TO, RDS_GET_MR, RDS_FREE_MR = 1, 2, 3
RDS_RECVERR, RDS_CONG_MONITOR, SO_RDS_TRANSPORT = 5, 6, 8
RDS_TRANS_TCP = 2
RDS_CMSG_CONG_UPDATE = 5
RDS_INFO_COUNTERS, RDS_INFO_SOCKETS = 10000, 10006
SIOCRDSSETTOS, SIOCRDSGETTOS = 0x89E0, 0x89E1
SO_TIMESTAMP, SO_SNDBUFFORCE = 29, 32

HOME, NEIGHBOUR, HOME6 = "127.0.0.1", "127.0.0.2", "::1"
NOT_LOCAL = "192.0.2.1"  # A documentation address, given to bind() only.

ERRNO_NAMES = {**errno.errorcode, errno.EOPNOTSUPP: "EOPNOTSUPP"}

Result = Union[int, str]  # A call's return value, or the name of its errno.
Case = Callable[[], object]


# ---- libc ----

# The global namespace, because naming libc.so.6 would step around a preloaded library.
libc = ctypes.CDLL(None, use_errno=True)
for _name in "send sendto sendmsg write writev recv recvfrom recvmsg read readv".split():
    getattr(libc, _name).restype = c_ssize_t


def call(function: str, *args: object) -> Result:
    value: int = getattr(libc, function)(*args)
    return value if value >= 0 else ERRNO_NAMES[ctypes.get_errno()]


def must(result: Result) -> int:
    """Ends the case if a step that only prepares the observation fails."""
    if isinstance(result, str):
        raise RuntimeError(f"setup failed with {result}")
    return result


class Iovec(ctypes.Structure):
    _fields_ = [("base", c_void_p), ("len", c_size_t)]


class Msghdr(ctypes.Structure):
    _fields_ = [
        ("name", c_void_p), ("namelen", c_uint),
        ("iov", POINTER(Iovec)), ("iovlen", c_size_t),
        ("control", c_void_p), ("controllen", c_size_t),
        ("flags", c_int),
    ]  # fmt: skip


class Mmsghdr(ctypes.Structure):
    _fields_ = [("hdr", Msghdr), ("len", c_uint)]


class Address(NamedTuple):
    host: str
    port: int

    def pack(self) -> bytes:
        port = struct.pack("!H", self.port)
        if ":" in self.host:
            host = socket.inet_pton(AF_INET6, self.host)
            return struct.pack("=H2s4x16s4x", AF_INET6, port, host)
        return struct.pack("=H2s4s8x", AF_INET, port, socket.inet_aton(self.host))

    @staticmethod
    def unpack(raw: bytes) -> Address:
        port = int.from_bytes(raw[2:4], "big")
        if family_of(raw) == AF_INET6:
            return Address(socket.inet_ntop(AF_INET6, raw[8:24]), port)
        return Address(socket.inet_ntoa(raw[4:8]), port)


def family_of(raw: bytes) -> int:
    return int.from_bytes(raw[:2], sys.byteorder)


class Cmsg(NamedTuple):
    level: int
    type: int
    data: bytes

    def pack(self) -> bytes:
        header = struct.pack("Nii", socket.CMSG_LEN(len(self.data)), self.level, self.type)
        return (header + self.data).ljust(socket.CMSG_SPACE(len(self.data)), b"\0")


def buffer(content: bytes) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(content, len(content))


class Message:
    """A struct msghdr together with the memory it points to."""

    def __init__(self, parts: Sequence[bytes], name: bytes = b"", control: bytes = b"") -> None:
        self.parts = [buffer(part) for part in parts]
        self.name, self.control = buffer(name), buffer(control)
        self.iov = (Iovec * len(parts))(*(Iovec(ctypes.addressof(p), len(p)) for p in self.parts))
        self.header = Msghdr(
            ctypes.addressof(self.name) if name else None, len(name),
            self.iov, len(parts),
            ctypes.addressof(self.control) if control else None, len(control),
        )  # fmt: skip

    def cmsgs(self) -> list[Cmsg]:
        raw, found = self.control.raw[: self.header.controllen], []
        while len(raw) >= (start := socket.CMSG_LEN(0)):
            length, level, kind = struct.unpack_from("Nii", raw)
            found.append(Cmsg(level, kind, raw[start:length]))
            raw = raw[socket.CMSG_SPACE(length - start) :]
        return found


@dataclass
class Received:
    result: Result
    parts: list[bytes]
    name: bytes
    flags: int
    cmsgs: list[Cmsg]


class Sock:
    """An RDS descriptor. Nothing closes it implicitly: the case's process soon exits."""

    def __init__(self, fd: Result | None = None) -> None:
        self.fd = must(call("socket", AF_RDS, SOCK_SEQPACKET, 0) if fd is None else fd)

    def call(self, function: str, *args: object) -> Result:
        return call(function, self.fd, *args)

    def bind(self, host: str, port: int = 0) -> Result:
        raw = Address(host, port).pack()
        return self.call("bind", raw, len(raw))

    def connect(self, to: Address) -> Result:
        return self.call("connect", to.pack(), len(to.pack()))

    def raw_name(self, function: str = "getsockname") -> bytes:
        raw, length = buffer(bytes(128)), c_uint(128)
        must(self.call(function, raw, byref(length)))
        return raw.raw[: length.value]

    @property
    def address(self) -> Address:
        return Address.unpack(self.raw_name())

    def set(self, level: int, option: int, value: int | bytes) -> Result:
        raw = struct.pack("i", value) if isinstance(value, int) else value
        return self.call("setsockopt", level, option, raw, len(raw))

    def get(self, level: int, option: int, room: int = 4) -> Result:
        value = c_int()
        result = self.call("getsockopt", level, option, byref(value), byref(c_uint(room)))
        return result if isinstance(result, str) else value.value

    def info(self, option: int, room: int) -> tuple[Result, int, bytes]:
        """Returns the result of an RDS_INFO_* query, the length it reports and the data."""
        raw, length = buffer(bytes(room)), c_uint(room)
        result = self.call("getsockopt", SOL_RDS, option, raw if room else None, byref(length))
        return result, length.value, raw.raw[: length.value]

    def rows(self, option: int, layout: str) -> list[tuple[Any, ...]]:
        result, _, data = self.info(option, self.info(option, 0)[1] + 4096)
        must(result)
        return list(struct.iter_unpack(layout, data))

    def ioctl(self, request: int, value: int = 0) -> Result:
        return self.call("ioctl", c_ulong(request), byref(c_int(value)))

    def send(self, data: bytes, flags: int = 0) -> Result:
        return self.call("send", data, c_size_t(len(data)), flags)

    def sendto(self, data: bytes, to: Address, flags: int = 0) -> Result:
        return self.call("sendto", data, c_size_t(len(data)), flags, to.pack(), len(to.pack()))

    def sendmsg(self, parts: Sequence[bytes], to: Address, cmsg: Cmsg | None = None) -> Result:
        message = Message(parts, to.pack(), cmsg.pack() if cmsg else b"")
        return self.call("sendmsg", byref(message.header), 0)

    def recv(self, room: int = 2048, flags: int = 0) -> bytes | str:
        data = buffer(bytes(room))
        result = self.call("recv", data, c_size_t(room), flags)
        return result if isinstance(result, str) else data.raw[:result]

    def recvfrom(self) -> tuple[bytes, Address]:
        data, name, length = buffer(bytes(2048)), buffer(bytes(128)), c_uint(128)
        count = must(self.call("recvfrom", data, c_size_t(2048), 0, name, byref(length)))
        return data.raw[:count], Address.unpack(name.raw[: length.value])

    def recvmsg(self, *sizes: int, flags: int = 0, control: int = 128) -> Received:
        message = Message([b"." * size for size in sizes], bytes(128), bytes(control))
        result = self.call("recvmsg", byref(message.header), flags)
        name = message.name.raw[: message.header.namelen]
        cmsgs = [] if isinstance(result, str) else message.cmsgs()
        return Received(result, [p.raw for p in message.parts], name, message.header.flags, cmsgs)

    def leftover(self) -> bytes | str:
        """Allows time for delivery, then receives without blocking."""
        settle()
        return self.recv(flags=MSG_DONTWAIT)

    def poll(self, events: int = POLLIN | POLLOUT, wait_ms: int = 0) -> str:
        entry = buffer(struct.pack("ihh", self.fd, events, 0))
        result = call("poll", entry, c_ulong(1), wait_ms)
        return result if isinstance(result, str) else event_names(struct.unpack("ihh", entry)[2])


# ---- Arrangements that cases share ----


def event_names(mask: int) -> str:
    names = "IN PRI OUT ERR HUP NVAL RDNORM WRNORM WRBAND".split()
    return "|".join(name for name in names if mask & getattr(select, f"POLL{name}")) or "none"


def settle() -> None:
    """Waits long enough for an asynchronous effect to show, or to be called absent."""
    time.sleep(0.06)


def bound(host: str = HOME, *, tcp: bool = False) -> Sock:
    sock = Sock()
    if tcp:
        must(sock.set(SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_TCP))
    must(sock.bind(host))
    return sock


def pair(host: str = HOME, *, tcp: bool = False) -> tuple[Sock, Sock]:
    """Returns a sender and a receiver whose path has already carried a message."""
    tx, rx = bound(host, tcp=tcp), bound(host, tcp=tcp)
    must(tx.sendto(b"", rx.address))
    rx.recv()
    return tx, rx


def holding(*messages: bytes) -> Sock:
    """Returns a socket with these messages waiting in it."""
    tx, rx = pair()
    for message in messages:
        must(tx.sendto(message, rx.address))
    settle()
    return rx


def calm(*socks: Sock) -> None:
    """Uses up the one POLLIN that a congestion map update anywhere on the host causes."""
    settle()
    for sock in socks:
        sock.poll()


def congested() -> tuple[Sock, Sock]:
    """Returns a sender, and a receiver that holds 5 x 1000 bytes against a limit of 4096.

    Both ask for the TCP transport, as the default for loopback has no congestion control.
    """
    tx, rx = pair(tcp=True)
    must(rx.set(SOL_SOCKET, SO_RCVBUF, 4096))
    for _ in range(5):
        must(tx.sendto(bytes(1000), rx.address))
    settle()
    return tx, rx


def take(sock: Sock, count: int) -> None:
    for _ in range(count):
        sock.recv()
    settle()


def pattern(size: int) -> bytes:
    return (bytes(range(251)) * (size // 251 + 1))[:size]


def timeval(seconds: float) -> bytes:
    return struct.pack("ll", *divmod(round(seconds * 1e6), 1_000_000))


def keep_interrupting(*, restart: bool = False) -> None:
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, not restart)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)


class Background:
    """Runs a call on another thread."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.value: object = None
        self.thread = threading.Thread(target=lambda: setattr(self, "value", work()), daemon=True)
        self.thread.start()

    def state(self) -> str:
        self.thread.join(0.2)
        return "blocked" if self.thread.is_alive() else "returned"

    def result(self) -> object:
        self.thread.join()
        return self.value


def fork(work: Callable[[], object]) -> int:
    pid = os.fork()
    if pid == 0:
        try:
            work()
        finally:
            os._exit(0)
    return pid


# ---- The runner ----


def render(value: object) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={render(item)}" for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(render, value)) + "]"
    return repr(value)[1:] if isinstance(value, bytes) else str(value)


def observe(function: Case, timeout: float) -> str:
    """Runs one case in a new process group, which is gone when this returns."""
    reader, writer = os.pipe()

    def child() -> None:
        os.setpgid(0, 0)
        try:
            text = render(function())
        except Exception as error:
            text = f"!error {error!r}"
        os.write(writer, text.encode()[: select.PIPE_BUF])

    pid = fork(child)
    os.setpgid(pid, pid)
    os.close(writer)
    try:
        if not select.select([reader], [], [], timeout)[0]:
            return "!timeout"
        text = os.read(reader, select.PIPE_BUF).decode(errors="replace")
    finally:
        os.close(reader)
        os.killpg(pid, signal.SIGKILL)
        _, status = os.waitpid(pid, 0)
    return text or f"!crash {os.waitstatus_to_exitcode(status)}"


class Suite:
    def __init__(self) -> None:
        self.cases: dict[str, Case] = {}

    def case(self, function: Case) -> Case:
        self.cases[function.__name__] = function
        return function

    def main(self) -> int:
        parser = argparse.ArgumentParser(description="Reports how AF_RDS sockets behave.")
        parser.add_argument("--check", type=Path, metavar="FILE", help="recording to compare with")
        parser.add_argument("--timeout", type=float, default=5, help="seconds per case (5)")
        parser.add_argument("patterns", nargs="*", default=["*"], help="cases to run (all)")
        args = parser.parse_args()

        recorded = args.check.read_text().splitlines() if args.check else []
        expected = dict(line.split(": ", 1) for line in recorded if line)
        names = [
            name
            for name in {**self.cases, **expected}
            if any(fnmatch.fnmatchcase(name, wanted) for wanted in args.patterns)
        ]
        if not names:
            parser.error("no case matches")

        failed = 0
        for name in names:
            function = self.cases.get(name)
            seen = observe(function, args.timeout) if function else "!no such case"
            if not args.check:
                failed += seen.startswith("!")
                print(f"{name}: {seen}", flush=True)
            elif seen != (wanted := expected.get(name, "!not recorded")):
                failed += 1
                print(f"{name}\n  expected: {wanted}\n  observed: {seen}", flush=True)
        if args.check:
            print(f"{len(names) - failed} passed, {failed} failed")
        return 1 if failed else 0


suite = Suite()
case = suite.case


# ---- Creating sockets ----


@case
def socket_other_types() -> object:
    return dict(
        dgram=call("socket", AF_RDS, socket.SOCK_DGRAM, 0),
        stream=call("socket", AF_RDS, socket.SOCK_STREAM, 0),
        protocol_1=call("socket", AF_RDS, SOCK_SEQPACKET, 1),
    )


@case
def socket_type_flags() -> object:
    def flags(extra: int) -> list[bool]:
        sock = Sock(call("socket", AF_RDS, SOCK_SEQPACKET | extra, 0))
        status, descriptor = must(sock.call("fcntl", F_GETFL)), must(sock.call("fcntl", F_GETFD))
        return [bool(status & os.O_NONBLOCK), bool(descriptor & FD_CLOEXEC)]

    return dict(
        plain=flags(0), nonblock=flags(socket.SOCK_NONBLOCK), cloexec=flags(socket.SOCK_CLOEXEC)
    )


@case
def socket_identity() -> object:
    sock = Sock()
    return dict(
        is_socket=stat.S_ISSOCK(os.fstat(sock.fd).st_mode),
        domain=sock.get(SOL_SOCKET, socket.SO_DOMAIN),
        type=sock.get(SOL_SOCKET, socket.SO_TYPE),
        protocol=sock.get(SOL_SOCKET, socket.SO_PROTOCOL),
        error=sock.get(SOL_SOCKET, socket.SO_ERROR),
    )


@case
def stream_calls_unsupported() -> object:
    sock = bound()
    return dict(
        listen=sock.call("listen", 1),
        accept=sock.call("accept", None, None),
        shutdown=sock.call("shutdown", socket.SHUT_RDWR),
        socketpair=call("socketpair", AF_RDS, SOCK_SEQPACKET, 0, (c_int * 2)()),
    )


# ---- Binding and names ----


@case
def bind_port_zero() -> object:
    first, second = bound().address, bound().address
    return dict(host=first.host, above_one=first.port > 1, distinct=first != second)


@case
def bind_port_in_use() -> object:
    return Sock().bind(*bound().address)


@case
def bind_twice() -> object:
    return bound().bind(HOME)


@case
def bind_wildcard() -> object:
    return dict(v4=Sock().bind("0.0.0.0"), v6=Sock().bind("::"))


@case
def bind_not_local() -> object:
    return Sock().bind(NOT_LOCAL)


@case
def bind_port_one() -> object:
    return Sock().bind(HOME, 1)


@case
def bind_v6() -> object:
    raw = bound(HOME6).raw_name()
    return dict(family=family_of(raw), size=len(raw), host=Address.unpack(raw).host)


@case
def bind_same_port_on_other_addresses() -> object:
    port = bound().address.port
    return dict(v4=Sock().bind(NEIGHBOUR, port), v6=Sock().bind(HOME6, port))


@case
def bind_malformed_address() -> object:
    raw = Address(HOME, 0).pack()
    return dict(
        short=Sock().call("bind", raw, 8),
        family_rds=Sock().call("bind", struct.pack("H", AF_RDS) + raw[2:], 16),
    )


@case
def getsockname_unbound() -> object:
    raw = Sock().raw_name()
    return dict(size=len(raw), all_zero=not any(raw))


@case
def getpeername_follows_connect() -> object:
    sock, peer = bound(), bound(NEIGHBOUR).address
    before = sock.call("getpeername", buffer(bytes(16)), byref(c_uint(16)))
    must(sock.connect(peer))
    return dict(before=before, after_matches=sock.raw_name("getpeername") == peer.pack())


@case
def close_frees_port() -> object:
    sock = bound()
    address = sock.address
    return dict(close=sock.call("close"), bind=Sock().bind(*address))


# ---- Default destinations ----


@case
def connect_then_send_and_read() -> object:
    tx, rx = pair()
    connect, sent = tx.connect(rx.address), [tx.send(b"one"), tx.send(b"three")]
    data = buffer(b"........")
    first, count = rx.recv(), rx.call("read", data, c_size_t(8))
    return dict(connect=connect, sent=sent, recv=first, read=[count, data.raw])


@case
def connect_then_write() -> object:
    """Linux adds MSG_EOR to a write on a SEQPACKET socket, and RDS refuses that flag."""
    tx, rx = pair()
    must(tx.connect(rx.address))
    message = Message([b"h", b"i"])
    write, writev = tx.call("write", b"hi", c_size_t(2)), tx.call("writev", message.iov, 2)
    return dict(write=write, writev=writev, delivered=rx.leftover())


@case
def connect_again_redirects() -> object:
    tx, first, second = bound(), bound(), bound()
    results = [tx.connect(first.address), tx.connect(second.address), tx.send(b"hi")]
    return dict(results=results, second=second.recv(), first=first.leftover())


@case
def connect_does_not_filter_senders() -> object:
    stranger, rx = pair()
    must(rx.connect(bound().address))
    must(stranger.sendto(b"hi", rx.address))
    return rx.recv()


# ---- Sending ----


@case
def send_unbound() -> object:
    return Sock().sendto(b"hi", bound().address)


@case
def send_without_destination() -> object:
    return bound().send(b"hi")


@case
def send_reports_source() -> object:
    tx, rx = bound(NEIGHBOUR), bound()
    sent = tx.sendto(b"hello", rx.address)
    data, source = rx.recvfrom()
    return dict(sent=sent, data=data, host=source.host, port_matches=source == tx.address)


@case
def send_v6() -> object:
    tx, rx = pair(HOME6)
    sent, got = tx.sendto(b"hello", rx.address), rx.recvmsg(5)
    return dict(sent=sent, data=got.parts, source_matches=got.name == tx.address.pack())


@case
def send_across_families() -> object:
    v4, v6 = bound(), bound(HOME6)
    return dict(v4_to_v6=v4.sendto(b"x", v6.address), v6_to_v4=v6.sendto(b"x", v4.address))


@case
def send_zero_length() -> object:
    tx, rx = pair()
    sent, got = tx.sendto(b"", rx.address), rx.recvmsg(8)
    source_matches = got.name == tx.address.pack()
    return dict(sent=sent, received=got.result, source_matches=source_matches, then=rx.leftover())


@case
def send_keeps_order_and_boundaries() -> object:
    tx, rx = pair()
    messages = [bytes([size]) * size for size in range(200)]
    for message in messages:
        must(tx.sendto(message, rx.address))
    return [rx.recv() for _ in messages] == messages


@case
def send_limited_by_sndbuf() -> object:
    tx, rx = pair()
    must(tx.set(SOL_SOCKET, SO_SNDBUF, 8192))
    return dict(over=tx.sendto(bytes(8193), rx.address), exact=tx.sendto(bytes(8192), rx.address))


@case
def send_limited_to_one_mebibyte() -> object:
    tx, rx = pair()
    must(tx.set(SOL_SOCKET, SO_SNDBUFFORCE, 4 << 20))
    data = pattern(1 << 20)
    over, exact = tx.sendto(data + b"!", rx.address), tx.sendto(data, rx.address)
    return dict(over=over, exact=exact, intact=rx.recv(2 << 20) == data)


@case
def send_rejected_flags() -> object:
    tx, rx = pair()
    names = ["MSG_OOB", "MSG_MORE", "MSG_NOSIGNAL", "MSG_EOR"]
    return {name: tx.sendto(b"x", rx.address, int(getattr(socket, name))) for name in names}


@case
def send_to_unbound_port() -> object:
    tx, rx = pair()
    address = rx.address
    must(rx.call("close"))
    sent, reply = tx.sendto(b"lost", address), tx.leftover()
    must((late := Sock()).bind(*address))
    error = tx.get(SOL_SOCKET, socket.SO_ERROR)
    return dict(sent=sent, reply=reply, error=error, late_binder=late.leftover())


@case
def send_control_messages() -> object:
    tx, rx = pair()
    return dict(
        unknown_rds_type=tx.sendmsg([b"x"], rx.address, Cmsg(SOL_RDS, 99, bytes(8))),
        other_level=tx.sendmsg([b"x"], rx.address, Cmsg(socket.IPPROTO_IP, 99, bytes(8))),
    )


@case
def ping_port_zero() -> object:
    sock = bound()
    sent = sock.sendto(b"", Address(HOME, 0))
    return dict(sent=sent, reply=sock.recvfrom(), then=sock.leftover())


# ---- Receiving ----


@case
def recv_dontwait_when_empty() -> object:
    return dict(bound=bound().recv(flags=MSG_DONTWAIT), unbound=Sock().recv(flags=MSG_DONTWAIT))


@case
def recv_o_nonblock_toggles() -> object:
    tx, rx = pair()
    must(rx.call("fcntl", F_SETFL, os.O_NONBLOCK))
    while_set = rx.recv()
    must(rx.call("fcntl", F_SETFL, 0))
    waiting = Background(rx.recv)
    cleared = waiting.state()
    must(tx.sendto(b"hi", rx.address))
    return dict(set=while_set, cleared=cleared, woken=waiting.result())


@case
def recv_timeout() -> object:
    sock = bound()
    must(sock.set(SOL_SOCKET, SO_RCVTIMEO, timeval(0.1)))
    start = time.monotonic()
    return dict(result=sock.recv(), waited=time.monotonic() - start > 0.08)


@case
def recv_peek() -> object:
    rx = holding(b"first", b"second")
    return [rx.recv(flags=MSG_PEEK), rx.recv(2, MSG_PEEK), rx.recv(), rx.recv()]


@case
def recv_short_buffer_drops_the_rest() -> object:
    rx = holding(b"0123456789", b"next")
    got = rx.recvmsg(4)
    return dict(result=got.result, data=got.parts, trunc=got.flags == MSG_TRUNC, then=rx.recv())


@case
def recv_trunc_gives_full_length() -> object:
    got = holding(b"0123456789").recvmsg(4, flags=MSG_TRUNC)
    return dict(result=got.result, data=got.parts, trunc=got.flags == MSG_TRUNC)


@case
def recv_unusual_flags() -> object:
    rx = holding(b"kept", b"more")
    return dict(
        oob=rx.recv(flags=socket.MSG_OOB),
        errqueue=rx.recv(flags=socket.MSG_ERRQUEUE),
        waitall=rx.recv(flags=socket.MSG_WAITALL),
    )


@case
def recv_interrupted() -> object:
    sock = bound()
    keep_interrupting()
    return sock.recv()


@case
def iovec_gather_scatter() -> object:
    tx, rx = pair()
    sent, got = tx.sendmsg([b"ab", b"", b"cdefg"], rx.address), rx.recvmsg(3, 0, 6)
    return dict(sent=sent, received=got.result, parts=got.parts, flags=got.flags, cmsgs=got.cmsgs)


@case
def sendmmsg_one_and_many() -> object:
    """Linux adds MSG_BATCH to all but the last message, and RDS refuses that flag."""
    tx, rx = pair()
    messages = [Message([data], rx.address.pack()) for data in (b"abc", b"de")]
    batch = (Mmsghdr * 2)(*(Mmsghdr(message.header) for message in messages))
    one = [tx.call("sendmmsg", batch, 1, 0), batch[0].len, rx.recv()]
    return dict(one=one, many=[tx.call("sendmmsg", batch, 2, 0), rx.leftover()])


@case
def recvmmsg_takes_what_is_queued() -> object:
    rx, messages = holding(b"a", b"", b"ccc"), [Message([b"...."]) for _ in range(5)]
    batch = (Mmsghdr * 5)(*(Mmsghdr(message.header) for message in messages))
    return dict(
        count=rx.call("recvmmsg", batch, 5, MSG_DONTWAIT, None),
        sizes=[entry.len for entry in batch[:3]],
        data=[message.parts[0].raw for message in messages[:3]],
    )


# ---- Readiness ----


@case
def poll_follows_the_queue() -> object:
    tx, rx = pair()
    calm(rx)
    idle = rx.poll()
    must(tx.sendto(b"", rx.address))
    rx.poll(POLLIN, 2000)
    queued = [rx.poll(), rx.poll()]
    rx.recv()
    return dict(idle=idle, queued=queued, drained=rx.poll())


@case
def poll_wakes_on_arrival() -> object:
    tx, rx = pair()
    calm(rx)
    waiting = Background(lambda: rx.poll(POLLIN, -1))
    before = waiting.state()
    must(tx.sendto(b"hi", rx.address))
    return dict(before=before, after=waiting.result())


@case
def select_beside_a_pipe() -> object:
    (tx, rx), (pipe, _) = pair(), os.pipe()
    calm(tx, rx)
    must(tx.sendto(b"hi", rx.address))
    names = {tx.fd: "tx", rx.fd: "rx", pipe: "pipe"}
    select.select([rx.fd], [], [], 2)
    ready = select.select(names, [tx.fd, rx.fd], names, 0)
    listed = ([names[fd] for fd in fds] for fds in ready)
    return dict(zip(("read", "write", "except"), listed, strict=True))


@case
def epoll_level_triggered() -> object:
    tx, rx = pair()
    calm(rx)
    (epoll := select.epoll()).register(rx.fd, select.EPOLLIN)
    idle = len(epoll.poll(0))
    must(tx.sendto(b"hi", rx.address))
    queued = [event_names(mask) for _, mask in epoll.poll(2) + epoll.poll(0)]
    rx.recv()
    return dict(idle=idle, queued=queued, drained=len(epoll.poll(0)))


@case
def epoll_edge_triggered() -> object:
    tx, rx = pair()
    calm(rx)
    (epoll := select.epoll()).register(rx.fd, select.EPOLLIN | select.EPOLLET)
    counts = []
    for _ in range(2):  # The first message stays unread while the second arrives.
        must(tx.sendto(b"hi", rx.address))
        settle()
        counts.append([len(epoll.poll(1)), len(epoll.poll(0))])
    return dict(first=counts[0], second=counts[1])


# ---- Congestion ----


@case
def congestion_starts_above_rcvbuf() -> object:
    tx, rx = pair(tcp=True)
    must(rx.set(SOL_SOCKET, SO_RCVBUF, 4096))
    results = []
    for size in (4096, 1, 1, 0):
        results.append(tx.sendto(bytes(size), rx.address, MSG_DONTWAIT))
        settle()
    return results


@case
def congestion_is_per_port() -> object:
    (tx, rx), other, newcomer = congested(), bound(tcp=True), bound(tcp=True)
    return dict(
        other_sender=newcomer.sendto(b"x", rx.address, MSG_DONTWAIT),
        other_port=tx.sendto(b"x", other.address, MSG_DONTWAIT),
        still_writable=tx.poll(POLLOUT),
    )


@case
def congestion_ends_below_half() -> object:
    tx, rx = congested()
    results = {}
    for left in (4000, 3000, 2000):
        take(rx, 1)
        results[f"holding_{left}"] = tx.sendto(b"", rx.address, MSG_DONTWAIT)
    return results


@case
def congestion_blocks_sender() -> object:
    tx, rx = congested()
    sending = Background(lambda: tx.sendto(b"late", rx.address))
    before = sending.state()
    take(rx, 5)
    return dict(before=before, sent=sending.result(), delivered=rx.recv())


@case
def congestion_end_wakes_poll() -> object:
    tx, rx = congested()
    calm(tx)
    refused = tx.sendto(b"x", rx.address, MSG_DONTWAIT)
    take(rx, 5)
    return dict(refused=refused, poll=tx.poll(POLLIN, 1000), recv=tx.leftover(), then=tx.poll(POLLIN))


@case
def congestion_monitor_notifies() -> object:
    tx, rx = congested()
    must(tx.set(SOL_RDS, RDS_CONG_MONITOR, 1))
    refused, before = tx.sendto(b"x", rx.address, MSG_DONTWAIT), tx.poll(POLLIN)
    take(rx, 5)
    after, got = tx.poll(POLLIN, 1000), tx.recvmsg(8, flags=MSG_DONTWAIT)
    mask = struct.pack("Q", 1 << rx.address.port % 64)
    names_port = got.cmsgs == [Cmsg(SOL_RDS, RDS_CMSG_CONG_UPDATE, mask)]
    return dict(
        refused=refused, poll=[before, after], result=got.result,
        name_size=len(got.name), cmsg_names_port=names_port, then=tx.leftover(),
    )  # fmt: skip


@case
def congestion_on_default_loopback() -> object:
    tx, rx = pair()
    must(rx.set(SOL_SOCKET, SO_RCVBUF, 4096))
    for _ in range(5):
        must(tx.sendto(bytes(1000), rx.address))
    settle()
    return tx.sendto(b"x", rx.address, MSG_DONTWAIT)


# ---- Options and ioctls ----


@case
def buffer_sizes_double() -> object:
    sock = Sock()
    must(sock.set(SOL_SOCKET, SO_SNDBUF, 10000))
    must(sock.set(SOL_SOCKET, SO_RCVBUF, 20000))
    return dict(sndbuf=sock.get(SOL_SOCKET, SO_SNDBUF), rcvbuf=sock.get(SOL_SOCKET, SO_RCVBUF))


@case
def cancel_sent_to() -> object:
    tx, rx = pair()
    to = rx.address.pack()
    must(tx.sendto(b"arrived", rx.address))
    settle()
    return dict(
        unbound=Sock().set(SOL_RDS, RDS_CANCEL_SENT_TO, to),
        short=tx.set(SOL_RDS, RDS_CANCEL_SENT_TO, to[:8]),
        valid=tx.set(SOL_RDS, RDS_CANCEL_SENT_TO, to),
        already_delivered=rx.leftover(),
    )


@case
def transport_reported() -> object:
    socks = dict(unbound=Sock(), loopback=bound(), chosen=bound(tcp=True))
    return {name: sock.get(SOL_RDS, SO_RDS_TRANSPORT) for name, sock in socks.items()}


@case
def transport_set_once() -> object:
    sock = Sock()
    return dict(
        out_of_range=sock.set(SOL_RDS, SO_RDS_TRANSPORT, 99),
        first=sock.set(SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_TCP),
        second=sock.set(SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_TCP),
        after_bind=bound().set(SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_TCP),
    )


@case
def tos_ioctls() -> object:
    sock, tos = bound(tcp=True), ctypes.c_uint8(99)
    unbound, tcp = Sock().ioctl(SIOCRDSSETTOS, 3), sock.ioctl(SIOCRDSSETTOS, 3)
    must(sock.call("ioctl", c_ulong(SIOCRDSGETTOS), byref(tos)))
    must(sock.sendto(b"", sock.address))
    after_send = sock.ioctl(SIOCRDSSETTOS, 3)
    return dict(unbound=unbound, tcp=tcp, reads_back=tos.value, after_send=after_send)


@case
def generic_ioctls() -> object:
    rx = holding(b"hi")
    return dict(
        fionread=rx.ioctl(FIONREAD), fionbio=rx.ioctl(FIONBIO, 1), recv=[rx.recv(), rx.recv()]
    )


@case
def timestamp_cmsg() -> object:
    tx, rx = pair()
    must(rx.set(SOL_SOCKET, SO_TIMESTAMP, 1))
    must(tx.sendto(b"hi", rx.address))
    ((level, kind, data),) = rx.recvmsg(8).cmsgs
    recent = abs(time.time() - struct.unpack("ll", data)[0]) < 5
    return dict(level=level, type=kind, size=len(data), recent=recent)


@case
def recverr_option() -> object:
    sock = Sock()
    return dict(
        default=sock.get(SOL_RDS, RDS_RECVERR),
        set=sock.set(SOL_RDS, RDS_RECVERR, 7),
        reads_back=sock.get(SOL_RDS, RDS_RECVERR),
        short=sock.set(SOL_RDS, RDS_RECVERR, b"\1"),
    )


@case
def unknown_options() -> object:
    sock = bound()
    return dict(
        set=sock.set(SOL_RDS, 99, 1),
        get=sock.get(SOL_RDS, 99),
        tcp_level=sock.set(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
        get_cong_monitor=sock.get(SOL_RDS, RDS_CONG_MONITOR),
    )


@case
def memory_regions_without_rdma() -> object:
    memory, cookie = buffer(bytes(4096)), ctypes.c_uint64()
    request = struct.pack("4Q", ctypes.addressof(memory), 4096, ctypes.addressof(cookie), 0)
    return dict(
        unbound=Sock().set(SOL_RDS, RDS_GET_MR, request),
        tcp=bound(tcp=True).set(SOL_RDS, RDS_GET_MR, request),
        flush_all=bound(tcp=True).set(SOL_RDS, RDS_FREE_MR, bytes(16)),
    )


@case
def info_sizing_protocol() -> object:
    sock = Sock()
    probe, needed, _ = sock.info(RDS_INFO_COUNTERS, 0)
    short = sock.info(RDS_INFO_COUNTERS, needed - 1)[0]
    roomy, used, _ = sock.info(RDS_INFO_COUNTERS, needed + 100)
    return dict(probe=probe, short=short, roomy=roomy, length_trimmed=used == needed > 0)


@case
def info_lists_socket() -> object:
    sock, peer = bound(), bound(NEIGHBOUR).address
    must(sock.set(SOL_SOCKET, SO_SNDBUF, 10000))
    must(sock.set(SOL_SOCKET, SO_RCVBUF, 20000))
    must(sock.connect(peer))
    me = sock.address.pack()
    return [
        dict(sndbuf=sndbuf, rcvbuf=rcvbuf, peer_matches=to_port + to == peer.pack()[2:8])
        for sndbuf, at, to, port, to_port, rcvbuf in sock.rows(RDS_INFO_SOCKETS, "=I4s4s2s2sI8x")
        if port + at == me[2:8]
    ]


# ---- Sharing a socket ----


@case
def dup_outlives_original() -> object:
    tx, rx = pair()
    address, copy = rx.address, Sock(rx.call("dup"))
    must(rx.call("close"))
    must(tx.sendto(b"hi", address))
    data, while_open = copy.recv(), Sock().bind(*address)
    must(copy.call("close"))
    return dict(data=data, bind_while_open=while_open, bind_after=Sock().bind(*address))


@case
def fork_shares_socket() -> object:
    tx, rx = pair()
    for message in (b"for child", b"for parent"):
        must(tx.sendto(message, rx.address))
    os.waitpid(fork(lambda: rx.sendto(*rx.recvfrom())), 0)
    echo, source = tx.recvfrom()
    return dict(child_got=echo, same_port=source == rx.address, parent_got=rx.recv())


@case
def killed_process_frees_port() -> object:
    parent = bound()
    address = parent.address
    pid = fork(lambda: (bound().sendto(b"up", address), call("pause")))
    _, child = parent.recvfrom()
    alive = Sock().bind(*child)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return dict(alive=alive, dead=Sock().bind(*child))


@case
def threads_receive_each_message_once() -> object:
    tx, rx = pair()
    readers = [Background(lambda: list(iter(rx.recv, b""))) for _ in range(2)]
    messages = [b"%03d" % number for number in range(200)]
    for message in [*messages, b"", b""]:
        must(tx.sendto(message, rx.address))
    shares: list[Any] = [reader.result() for reader in readers]
    in_order = all(share == sorted(share) for share in shares)
    return dict(exactly_once=sorted(shares[0] + shares[1]) == messages, in_order=in_order)


if __name__ == "__main__":
    sys.exit(suite.main())
