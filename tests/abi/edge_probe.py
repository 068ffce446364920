#!/usr/bin/env python3
"""Like abi_probe.py, for malformed arguments, rare options and the order of errors.

edge_linux.txt is the recording of Linux 6.12 with rds_tcp loaded, and rdsd must give the same,
but for the lines of edge_rdsd.txt: it has RDMA operations over TCP too.
Run it as root in a network namespace or a guest that has nothing but loopback.
"""

from __future__ import annotations

import ctypes
import os
import resource
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_long, c_size_t, c_uint, c_ulong, c_void_p
from fcntl import F_DUPFD, F_DUPFD_CLOEXEC
from select import POLLIN
from socket import AF_INET6, MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, SOL_SOCKET

import abi_probe as probe
from abi_probe import (
    AF_RDS, HOME, HOME6, NEIGHBOUR, SO_RDS_TRANSPORT, SOL_RDS,
    Address, Background, Cmsg, Message, Mmsghdr, Result, Sock,
    bound, buffer, call, holding, must, pair, timeval,
)  # fmt: skip

suite = probe.Suite()
case = suite.case

MSG_ZEROCOPY, MSG_WAITFORONE, MSG_CMSG_COMPAT = 0x4000000, 0x10000, -(1 << 31)
SO_TIMESTAMPNS, SO_TIMESTAMP_NEW, SO_RCVTIMEO_NEW = 35, 63, 66
SO_RDS_MSG_RXPATH_LATENCY, RDS_GET_MR_FOR_DEST = 10, 7
PAGE = buffer(bytes(4096))


def v6(host: str, port: int = 0, scope: int = 0) -> bytes:
    return Address(host, port).pack()[:24] + struct.pack("I", scope)


def odd_names() -> dict[str, bytes]:
    """None of them has a port, so that any number of sockets can bind to the valid ones."""
    home = Address(HOME, 0).pack()
    return dict(
        one_byte=home[:1], family_only=home[:2], short=home[:15], padded=home.ljust(128, b"\0"),
        too_long=home.ljust(129, b"\0"), unspec=bytes(16), unix=b"\1\0" + home[2:],
        any=Address("0.0.0.0", 0).pack(), broadcast=Address("255.255.255.255", 0).pack(),
        multicast=Address("224.0.0.1", 0).pack(), short6=v6(HOME6)[:24], any6=v6("::"),
        multicast6=v6("ff02::1", scope=1), mapped=v6("::ffff:127.0.0.1"),
        mapped_any=v6("::ffff:0.0.0.0"), mapped_multicast=v6("::ffff:224.0.0.1"),
        unscoped=v6("fe80::1"), needless_scope=v6(HOME6, scope=7),
    )  # fmt: skip


def raw_option(sock: Sock, level: int, option: int, room: int) -> object:
    raw, length = buffer(bytes(64)), c_int(room)
    result = sock.call("getsockopt", level, option, raw, byref(length))
    return result if isinstance(result, str) else raw.raw[: length.value].hex() or "empty"


def batch_of(messages: list[Message]) -> ctypes.Array[Mmsghdr]:
    return (Mmsghdr * len(messages))(*(Mmsghdr(message.header) for message in messages))


def settled(sock: Sock) -> Sock:
    """Waits for a message, without the false POLLIN of a congestion update."""
    sock.recv(1, MSG_PEEK)
    return sock


# ---- Addresses ----


@case
def socket_arguments() -> object:
    kinds = dict(zero=0, raw=3, packet=10, eleven=11, negative=-1, stray_flag=5 | 1 << 8)
    pair_of = (c_int * 2)()
    return dict(
        {name: call("socket", AF_RDS, kind, 0) for name, kind in kinds.items()},
        dgram_pair=call("socketpair", AF_RDS, socket.SOCK_DGRAM, 0, pair_of),
    )


@case
def socket_takes_lowest_number() -> object:
    first, second, third = (os.dup(0) for _ in range(3))
    os.close(second)
    in_gap = Sock().fd == second
    return dict(in_gap=in_gap, then=[Sock().fd - third, os.dup(0) - third], first=first < second)


@case
def socket_without_descriptors() -> object:
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
    return call("socket", AF_RDS, socket.SOCK_SEQPACKET, 0)


@case
def bind_odd_names() -> object:
    return {name: Sock().call("bind", raw, len(raw)) for name, raw in odd_names().items()}


@case
def connect_odd_names() -> object:
    return {name: Sock().call("connect", raw, len(raw)) for name, raw in odd_names().items()}


@case
def send_odd_names() -> object:
    def both(raw: bytes) -> list[Result]:
        message = Message([b""], raw)
        return [
            tx.call("sendto", b"", c_size_t(0), 0, raw, len(raw)),
            Sock().call("sendmsg", byref(message.header), 0),
        ]

    tx = bound()
    return {name: both(raw) for name, raw in odd_names().items()}


@case
def names_empty_or_null() -> object:
    (tx, rx), home = pair(), Address(HOME, 0).pack()
    must(tx.connect(rx.address))
    calls = {
        name: [Sock().call(name, *args) for args in ((home, 0), (None, 0), (None, 16), (home, -1))]
        for name in ("bind", "connect")
    }
    sends = [tx.call("sendto", b"x", c_size_t(1), 0, *args) for args in ((home, 0), (None, 16))]
    return dict(calls, sendto=sends, delivered=[rx.recv(), rx.recv()])


@case
def mapped_addresses_are_ipv4() -> object:
    tx, rx = Sock(), bound()
    must(tx.call("bind", v6("::ffff:127.0.0.2"), 28))
    to = v6("::ffff:127.0.0.1", rx.address.port)
    sent = tx.call("sendto", b"hi", c_size_t(2), 0, to, 28)
    must(tx.call("connect", to, 28))
    sizes = [len(tx.raw_name()), len(tx.raw_name("getpeername")), len(rx.recvmsg(8).name)]
    return dict(sent=sent, host=tx.address.host, sizes=sizes)


@case
def names_of_connected_unbound() -> object:
    def names(raw: bytes) -> list[str]:
        must((sock := Sock()).call("connect", raw, len(raw)))
        return [sock.raw_name().hex(), sock.raw_name("getpeername").hex()]

    flow = struct.pack("=HHI", AF_INET6, 9, 77) + v6(HOME6, scope=3)[8:]
    return dict(
        v4=names(Address(HOME, 9).pack()), link=names(v6("fe80::1", 9, 4)), flow=names(flow)
    )


@case
def names_truncated() -> object:
    def ask(room: int) -> object:
        raw, length = buffer(b"." * 20), c_int(room)
        return [sock.call("getsockname", raw, byref(length)), length.value, raw.raw.count(b".", 4)]

    sock = bound()
    null = [sock.call("getsockname", PAGE, None), sock.call("getsockname", None, byref(c_int(16)))]
    return dict(none=ask(0), some=ask(6), roomy=ask(20), negative=ask(-1), null=null)


@case
def bind_conflicts_in_order() -> object:
    taken, chosen = bound().address, Sock()
    must(chosen.set(SOL_RDS, SO_RDS_TRANSPORT, probe.RDS_TRANS_TCP))
    return dict(
        again_elsewhere=bound().bind(probe.NOT_LOCAL),
        chosen_not_local=chosen.bind(probe.NOT_LOCAL),
        still_chosen=chosen.get(SOL_RDS, SO_RDS_TRANSPORT),
        chosen_taken=chosen.bind(*taken),
        forgotten=chosen.get(SOL_RDS, SO_RDS_TRANSPORT),
        retry=chosen.bind(HOME),
        port_one_not_local=Sock().bind(probe.NOT_LOCAL, 1),
    )


@case
def reuse_options_do_not_share_a_port() -> object:
    first, second = Sock(), Sock()
    for sock in (first, second):
        must(sock.set(SOL_SOCKET, socket.SO_REUSEADDR, 1))
    must(first.bind(HOME))
    return dict(reads=first.get(SOL_SOCKET, socket.SO_REUSEADDR), bind=second.bind(*first.address))


# ---- Sending and receiving ----


@case
def send_each_flag() -> object:
    """All but MSG_EOR and MSG_NOSIGNAL, which abi_probe.py has."""
    tx, rx = pair()
    results: dict[Result, list[int]] = {}
    for bit in sorted(set(range(31)) - {7, 14}):
        results.setdefault(tx.sendto(b"x", rx.address, 1 << bit), []).append(bit)
    message = Message([b"x"], rx.address.pack())
    return [results, tx.call("sendmsg", byref(message.header), MSG_CMSG_COMPAT)]


@case
def send_errors_in_order() -> object:
    (tx, rx), huge, bad = pair(), bytes(2 << 20), Cmsg(SOL_RDS, 99, b"")
    other = bound(HOME6).address
    return dict(
        flag_before_unbound=Sock().sendto(b"x", rx.address, socket.MSG_OOB),
        unbound_before_size=Sock().sendto(huge, rx.address),
        family_before_size=tx.sendto(huge, other),
        unbound_before_cmsg=Sock().sendmsg([b"x"], rx.address, bad),
        family_before_cmsg=tx.sendmsg([b"x"], other, bad),
        size_before_cmsg=tx.sendmsg([huge], rx.address, bad),
        no_destination_before_size=tx.send(huge),
    )


@case
def vectors_at_their_limits() -> object:
    tx, rx = pair()
    most, over = Message([b"x"] * 1024, rx.address.pack()), Message([b"x"] * 1025)
    holes = Message([b"a", b"", b"b"], rx.address.pack())
    holes.iov[1].base = None
    negative = Message([b"a"], rx.address.pack())
    negative.iov[0].len = 1 << 63
    return dict(
        most=[tx.call("sendmsg", byref(most.header), 0), len(rx.recv())],
        over=[rx.call(name, byref(over.header), 0) for name in ("sendmsg", "recvmsg")],
        over_readv=[rx.call(name, over.iov, n) for name in ("readv", "writev") for n in (1025, -1)],
        none=[tx.sendmsg([], rx.address), rx.recv()],
        holes=[tx.call("sendmsg", byref(holes.header), 0), rx.recv()],
        negative=tx.call("sendmsg", byref(negative.header), 0),
    )


@case
def null_buffers() -> object:
    (tx, rx), size = pair(), c_size_t(2)
    must(tx.connect(rx.address))
    sends = [tx.call("send", None, size, 0), tx.call("send", None, c_size_t(0), 0), tx.send(b"hi")]
    receives = [rx.call("recv", None, size, 0), rx.call("recv", None, size, 0), rx.recv()]
    return dict(
        send=sends, recv=receives, empty=rx.call("recv", None, size, MSG_DONTWAIT),
        headers=[rx.call(name, None, 0) for name in ("sendmsg", "recvmsg")],
    )  # fmt: skip


@case
def empty_reads() -> object:
    rx, nothing = settled(holding(b"first", b"second", b"third")), Message([b""])
    return dict(
        read=rx.call("read", PAGE, c_size_t(0)),
        readv=rx.call("readv", nothing.iov, 1),
        writev=rx.call("writev", nothing.iov, 1),
        size=rx.call("recv", None, c_size_t(0), MSG_PEEK | MSG_TRUNC),
        recv=rx.call("recv", PAGE, c_size_t(0), 0),
        left=rx.recv(),
    )


@case
def positioned_reads() -> object:
    rx, into = settled(holding(b"hi")), Message([b"...."])
    return dict(
        pread=rx.call("pread", PAGE, c_size_t(4), c_long(0)),
        at_zero=rx.call("preadv2", into.iov, 1, c_long(0), 0),
        current=[rx.call("preadv2", into.iov, 1, c_long(-1), 0), into.parts[0].raw],
        nowait=rx.call("preadv2", into.iov, 1, c_long(-1), os.RWF_NOWAIT),
        lseek=rx.call("lseek", c_long(0), 0),
    )


@case
def recv_source_truncated() -> object:
    def ask(room: int) -> object:
        raw, length = buffer(b"." * 20), c_int(room)
        result = rx.call("recvfrom", PAGE, c_size_t(8), 0, raw, byref(length))
        return [result, length.value, raw.raw.count(b".", 4)]

    rx = holding(b"a", b"b", b"c", b"d", b"e")
    return dict(
        none=ask(0), some=ask(6), negative=ask(-1),
        null=rx.call("recvfrom", PAGE, c_size_t(8), 0, PAGE, None), left=rx.recv(),
    )  # fmt: skip


@case
def recv_each_flag() -> object:
    tx, rx = pair()
    results: dict[str, list[int]] = {}
    for bit in range(32):
        must(tx.sendto(b"abc", rx.address))
        got = settled(rx).recvmsg(2, flags=c_int(1 << bit).value)
        left = rx.recv(flags=MSG_DONTWAIT) == b"abc"
        results.setdefault(f"{got.result}/{got.flags:x}/{len(got.name)}/{left}", []).append(bit)
    return results


@case
def recvmmsg_variants() -> object:
    def ask(queued: int, flags: int, timeout: tuple[int, int] | None) -> Result:
        for _ in range(queued):
            must(tx.sendto(b"x", rx.address))
        limit = buffer(struct.pack("ll", *timeout)) if timeout else None
        return rx.call("recvmmsg", batch_of(messages), 2, flags, limit)

    (tx, rx), messages = pair(), [Message([b"...."]) for _ in range(2)]
    results = dict(
        empty=ask(0, MSG_DONTWAIT, None), full=ask(2, 0, None), one=ask(1, MSG_WAITFORONE, None),
        expired=ask(1, 0, (0, 0)), bad_time=ask(0, 0, (0, 10**9)),
        none=[rx.call("recvmmsg", None, 0, 0, None), tx.call("sendmmsg", None, 0, 0)],
    )  # fmt: skip
    must(rx.set(SOL_SOCKET, socket.SO_RCVTIMEO, timeval(0.5)))
    errors = [
        ask(1, 0, None),
        rx.get(SOL_SOCKET, socket.SO_ERROR),
        rx.get(SOL_SOCKET, socket.SO_ERROR),
    ]
    return dict(results, timed_out=errors)


@case
def restart_with_and_without_timeout() -> object:
    def wait(seconds: float) -> object:
        must(rx.set(SOL_SOCKET, socket.SO_RCVTIMEO, timeval(seconds)))
        probe.fork(lambda: (probe.call("usleep", 200_000), tx.sendto(b"hi", rx.address)))
        return rx.recv()

    tx, rx = pair()
    probe.keep_interrupting(restart=True)
    return [wait(0), wait(60)]


@case
def blocked_call_outlives_close() -> object:
    tx, rx = pair()
    address, waiting = rx.address, Background(rx.recv)
    while open(f"/proc/self/task/{waiting.thread.native_id}/stat").read().split()[2] != "S":
        time.sleep(0.01)
    waiting.state()
    must(rx.call("close"))
    held = Sock().bind(*address)
    must(tx.sendto(b"hi", address))
    return dict(held=held, got=waiting.result(), freed=Sock().bind(*address))


@case
def pings_with_payload_and_to_self() -> object:
    sock = bound()
    sent, reply = sock.sendto(b"payload", Address(HOME, 0)), sock.recvfrom()
    return dict(sent=sent, reply=reply, own=[sock.sendto(b"me", sock.address), sock.recv()])


# ---- Control messages ----


@case
def control_framing() -> object:
    def send(control: bytes) -> Result:
        message = Message([b"x"], rx.address.pack(), control)
        return tx.call("sendmsg", byref(message.header), 0)

    (tx, rx), other = pair(), Cmsg(SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", 0)).pack()
    return dict(
        stub=send(b"abc"), rights=send(other), zero_length=send(bytes(16)),
        overrun=send(struct.pack("Nii", 99, 0, 0)), second=send(other + bytes(16)),
        each_type=[send(Cmsg(SOL_RDS, kind, b"").pack()) for kind in range(15)],
    )  # fmt: skip


@case
def rdma_control_messages() -> object:
    def send(*cmsgs: tuple[int, bytes], flags: int = 0) -> Result:
        control = b"".join(Cmsg(SOL_RDS, *cmsg).pack() for cmsg in cmsgs)
        message = Message([b"x"], rx.address.pack(), control)
        return tx.call("sendmsg", byref(message.header), flags)

    def transfer(remote: int, count: int = 1, vector: int | None = None) -> tuple[int, bytes]:
        at = ctypes.addressof(local) if vector is None else vector
        return 1, struct.pack("7Q", 0, 0, remote, at, count, 0, 0)

    def atomic(kind: int, at: int) -> tuple[int, bytes]:
        return kind, struct.pack("9Q", 0, at, *[0] * 7)

    (tx, rx), page = pair(tcp=True), ctypes.addressof(PAGE)
    local, region = buffer(struct.pack("2Q", page, 64)), (3, struct.pack("4Q", page, 64, page, 0))
    return dict(
        transfer=send(transfer(64)), too_small=send(transfer(8)), too_large=send(transfer(2 << 20)),
        no_parts=send(transfer(64, 0)), many_parts=send(transfer(64, 1025)),
        null_parts=send(transfer(64, 1, 0)), map=send(region), dest=send((2, bytes(8))),
        mixed=send(transfer(64), region), atomics=[send(atomic(k, page)) for k in range(6, 10)],
        unaligned=send(atomic(6, page + 1)), cookie=send((12, bytes(4))),
        zerocopy=[send(flags=MSG_ZEROCOPY), send((12, bytes(4)), flags=MSG_ZEROCOPY)],
    )  # fmt: skip


@case
def rdma_options() -> object:
    sizes = {probe.RDS_GET_MR: 32, RDS_GET_MR_FOR_DEST: 160, probe.RDS_FREE_MR: 16}
    return {
        option: [
            sock.set(SOL_RDS, option, b"\1" * length)
            for sock in (Sock(), bound(tcp=True))
            for length in (size, size + 8)
        ]
        for option, size in sizes.items()
    }


@case
def timestamp_variants() -> object:
    def stamps(*settings: tuple[int, int, int]) -> object:
        tx, rx = pair()
        for setting in settings:
            must(rx.set(*setting))
        must(tx.sendto(b"x", rx.address))
        return [(cmsg.type, len(cmsg.data)) for cmsg in rx.recvmsg(8).cmsgs]

    on, late = (SOL_SOCKET, probe.SO_TIMESTAMP, 1), settled(holding(b"x"))
    must(late.set(*on))
    return dict(
        nanos=stamps((SOL_SOCKET, SO_TIMESTAMPNS, 1)), new=stamps((SOL_SOCKET, SO_TIMESTAMP_NEW, 1)),
        rds_level=stamps((SOL_RDS, probe.SO_TIMESTAMP, 1)), off=stamps(on, (*on[:2], 0)),
        rds_level_short=Sock().set(SOL_RDS, probe.SO_TIMESTAMP, b"\1"),
        arrived_before=late.recvmsg(8).cmsgs, reads=late.get(*on[:2]),
    )  # fmt: skip


@case
def control_truncated() -> object:
    def receive(room: int) -> object:
        must(tx.sendto(b"x", rx.address))
        message = Message([b"."], control=bytes(room))
        must(rx.call("recvmsg", byref(message.header), 0))
        return [
            message.header.flags,
            message.header.controllen,
            [len(c.data) for c in message.cmsgs()],
        ]

    tx, rx = pair()
    must(rx.set(SOL_SOCKET, probe.SO_TIMESTAMP, 1))
    must(rx.set(SOL_RDS, SO_RDS_MSG_RXPATH_LATENCY, bytes([1, 2, 0, 0])))
    return {room: receive(room) for room in (0, 15, 16, 21, 32, 50, 80, 200)}


@case
def latency_traces() -> object:
    def ask(*value: int) -> object:
        result = rx.set(SOL_RDS, SO_RDS_MSG_RXPATH_LATENCY, bytes(value))
        must(tx.sendto(b"x", rx.address))
        return [result, [(cmsg.type, cmsg.data[:8].hex()) for cmsg in rx.recvmsg(8).cmsgs]]

    tx, rx = pair()
    return dict(
        two=ask(2, 2, 1, 9), short=ask(1, 0), many=ask(4, 0, 0, 0), position=ask(1, 3, 0, 0),
        all=ask(3, 0, 1, 2), off=ask(0, 1, 1, 1),
    )  # fmt: skip


@case
def congestion_notice_is_used_up() -> object:
    def notice(flags: int, control: int) -> object:
        tx, rx = probe.congested()
        must(tx.set(SOL_RDS, probe.RDS_CONG_MONITOR, 1))
        while tx.sendto(b"", rx.address, MSG_DONTWAIT) != "ENOBUFS":
            time.sleep(0.01)
        probe.take(rx, 5)
        got = tx.recvmsg(8, flags=flags, control=control)
        return [got.result, got.flags, len(got.cmsgs), tx.recv(flags=MSG_DONTWAIT)]

    return dict(peeked=notice(MSG_PEEK, 64), no_room=notice(0, 0))


# ---- Options ----


@case
def option_lengths() -> object:
    sock = bound()
    options = [
        (SOL_SOCKET, socket.SO_TYPE),
        (SOL_SOCKET, socket.SO_DOMAIN),
        (SOL_RDS, 5),
        (SOL_RDS, 8),
    ]
    return {
        f"{level}/{option}": [raw_option(sock, level, option, room) for room in (-1, 0, 2, 8)]
        for level, option in options
    }


@case
def option_null_pointers() -> object:
    def ask(level: int, option: int) -> list[Result]:
        return [
            sock.call("setsockopt", level, option, None, 4),
            sock.call("setsockopt", level, option, PAGE, -1),
            sock.call("getsockopt", level, option, None, byref(c_uint(4))),
            sock.call("getsockopt", level, option, PAGE, None),
        ]

    sock = Sock()
    options = [(SOL_SOCKET, socket.SO_SNDBUF), (SOL_RDS, 5), (SOL_RDS, 8), (SOL_RDS, 99), (0, 1)]
    return {f"{level}/{option}": ask(level, option) for level, option in options}


@case
def each_rds_option() -> object:
    """All but 9, 11 and 12, which Oracle's kernel has."""
    options = [*range(9), 10, 13]
    return dict(
        set=[bound().set(SOL_RDS, option, 1) for option in options],
        get=[bound().get(SOL_RDS, option) for option in options],
        transports=[Sock().set(SOL_RDS, SO_RDS_TRANSPORT, number) for number in (-1, 1, 2, 3)],
        long_transport=Sock().set(SOL_RDS, SO_RDS_TRANSPORT, bytes(8)),
    )


@case
def generic_options_read_back() -> object:
    def ask(option: int) -> object:
        sock = Sock()
        return [sock.set(SOL_SOCKET, option, 1), sock.get(SOL_SOCKET, option)]

    names = "TYPE ERROR DOMAIN PROTOCOL ACCEPTCONN KEEPALIVE BROADCAST PRIORITY RCVLOWAT SNDLOWAT"
    numbers = {name: getattr(socket, f"SO_{name}") for name in names.split()}
    return {name: ask(n) for name, n in dict(numbers, PEEK_OFF=42, unknown=999).items()}


@case
def smallest_buffers() -> object:
    def ask(option: int) -> object:
        must(sock.set(SOL_SOCKET, option, 0))
        return [sock.get(SOL_SOCKET, option), sock.set(SOL_SOCKET, option, b"\1")]

    sock = bound()
    sizes = dict(send=ask(socket.SO_SNDBUF), receive=ask(socket.SO_RCVBUF))
    return dict(sizes, sends=[sock.sendto(bytes(size), sock.address) for size in (2305, 2304)])


@case
def forcing_buffers_needs_privilege() -> object:
    sock = Sock()
    os.setuid(65534)
    return [sock.set(SOL_SOCKET, option, 8192) for option in (probe.SO_SNDBUFFORCE, 33)]


@case
def timeouts_are_checked() -> object:
    sock, option = bound(), socket.SO_RCVTIMEO
    return dict(
        unset=raw_option(sock, SOL_SOCKET, option, 16),
        short=sock.set(SOL_SOCKET, option, bytes(8)),
        micros=sock.set(SOL_SOCKET, option, struct.pack("ll", 0, 10**6)),
        set=[sock.set(SOL_SOCKET, option, timeval(2.5)), raw_option(sock, SOL_SOCKET, option, 16)],
        negative=[sock.set(SOL_SOCKET, option, struct.pack("ll", -1, 0)), sock.recv()],
        new=[sock.set(SOL_SOCKET, SO_RCVTIMEO_NEW, timeval(0.01)), sock.recv()],
        nonblocking=sock.recv(flags=MSG_DONTWAIT),
    )


@case
def peer_name_option() -> object:
    sock, so_peername = Sock(), 28
    before = raw_option(sock, SOL_SOCKET, so_peername, 16)
    must(sock.connect(Address(HOME, 9)))
    return [before, *(raw_option(sock, SOL_SOCKET, so_peername, room) for room in (4, 16, 17))]


@case
def filters_are_not_run() -> object:
    (tx, rx), drop_all = pair(), buffer(struct.pack("HBBI", 6, 0, 0, 0))
    none = rx.set(SOL_SOCKET, 27, 0)
    attach = rx.set(SOL_SOCKET, 26, struct.pack("HP", 1, ctypes.addressof(drop_all)))
    must(tx.sendto(b"hi", rx.address))
    ready = rx.poll(POLLIN, 30_000)
    return [none, attach, ready, rx.recv(), rx.set(SOL_SOCKET, 27, 0)]


@case
def cancel_lengths() -> object:
    tx, to = bound(), v6(HOME6, 9).ljust(128, b"\0")
    lengths = [tx.set(SOL_RDS, probe.RDS_CANCEL_SENT_TO, to[:n]) for n in (0, 15, 16, 27, 28, 128)]
    return dict(lengths=lengths, unbound_short=Sock().set(SOL_RDS, probe.RDS_CANCEL_SENT_TO, b""))


@case
def other_ioctls() -> object:
    sock, chosen, name = bound(), Sock(), buffer(b"lo".ljust(40, b"\0"))
    must(chosen.set(SOL_RDS, SO_RDS_TRANSPORT, probe.RDS_TRANS_TCP))
    requests = dict(outq=0x5411, atmark=0x8905, private=0x89E2, tcgets=0x5401, cloexec=0x5451)
    return dict(
        {label: sock.call("ioctl", c_ulong(request), PAGE) for label, request in requests.items()},
        ifindex=sock.call("ioctl", c_ulong(0x8933), name),
        tos_loopback=sock.ioctl(probe.SIOCRDSSETTOS, 1),
        tos_unbound_tcp=[chosen.ioctl(probe.SIOCRDSSETTOS, tos) for tos in (1, 2)],
        tos_null=[Sock().call("ioctl", c_ulong(0x89E0 + n), None) for n in (0, 1)],
    )


# ---- Queries ----


@case
def info_row_sizes() -> object:
    """All but those for InfiniBand, which depend on whether rds_rdma is loaded."""
    sock = Sock()
    options = [n for n in range(9999, 10019) if n not in (10008, 10017)]
    negative = sock.call("getsockopt", SOL_RDS, 10000, PAGE, byref(c_int(-1)))
    return [[sock.info(option, 1 << 20)[0] for option in options], negative]


@case
def info_sockets_by_family() -> object:
    def listed(sock: Sock) -> object:
        inode = os.fstat(sock.fd).st_ino
        narrow = [row[0].hex() for row in sock.rows(10006, "=4x4s12xQ") if row[1] == inode]
        return [narrow, [row[0].hex() for row in sock.rows(10015, "=4x16s24xQ") if row[1] == inode]]

    return dict(unbound=listed(Sock()), v4=listed(bound()), v6=listed(bound(HOME6)))


@case
def info_unread_messages() -> object:
    def listed(host: str) -> object:
        tx, rx = bound(NEIGHBOUR if host == HOME else host), bound(host)
        must(tx.sendto(b"hello", rx.address))
        ports = struct.pack("!HH", settled(rx).address.port, tx.address.port)
        layouts = {10005: "=8xI4s4s4sBB", 10014: "=8xI16s16s4sBB"}
        return [
            [(n, at.hex(), by.hex(), tos) for n, at, by, p, _, tos in rx.rows(*query) if p == ports]
            for query in layouts.items()
        ]

    return dict(v4=listed(HOME), v6=listed(HOME6))


@case
def info_connection() -> object:
    tx, rx = bound("127.0.9.9"), bound("127.0.9.9")
    must(tx.sendto(b"hi", rx.address))
    rx.recv()
    ends = socket.inet_aton("127.0.9.9") * 2
    rows = [row for row in tx.rows(10001, "=QQ8s16sBB") if row[2] == ends]
    wide = [row for row in tx.rows(10011, "=QQ12x4s12x4s16sB") if row[2] + row[3] == ends]
    return [[(name.rstrip(b"\0"), flags & 6, tos) for *_, name, flags, tos in rows], len(wide)]


# ---- Descriptors ----


@case
def every_way_to_duplicate() -> object:
    def works(fd: Result) -> object:
        must(tx.sendto(b"hi", address))
        return [(copy := Sock(fd)).recv(), copy.call("close")]

    tx, rx = pair()
    address, replaced = rx.address, bound()
    replaced_address = replaced.address
    return dict(
        dup2=works(rx.call("dup2", 70)), dup3=works(rx.call("dup3", 71, os.O_CLOEXEC)),
        dupfd=[works(rx.call("fcntl", command, 80)) for command in (F_DUPFD, F_DUPFD_CLOEXEC)],
        failed=[call("dup2", 99, rx.fd), rx.call("dup3", rx.fd, 0), rx.call("dup2", rx.fd) == rx.fd],
        over_socket=works(rx.call("dup2", replaced.fd)), freed=Sock().bind(*replaced_address),
        original=works(rx.fd), last=Sock().bind(*address),
    )  # fmt: skip


@case
def every_way_to_close() -> object:
    def reusable(close: Callable[[int], object]) -> object:
        address = (sock := bound()).address
        close(sock.fd)
        reader, writer = os.pipe()
        os.write(writer, b"pipe")
        return [reader == sock.fd, os.read(reader, 8), Sock().bind(*address)]

    def replace(fd: int) -> None:
        os.dup2(0, fd)
        os.close(fd)

    probe.libc.fdopen.restype = c_void_p
    return dict(
        range=reusable(lambda fd: call("close_range", fd, fd, 0)),
        closefrom=reusable(probe.libc.closefrom),
        stream=reusable(lambda fd: call("fclose", c_void_p(probe.libc.fdopen(fd, b"r")))),
        syscall=reusable(
            lambda fd: call("syscall", c_long(436), c_long(fd), c_long(fd), c_long(0))
        ),
        dup2=reusable(replace),
    )


@case
def options_survive_exec() -> object:
    tx, rx = pair()
    must(rx.connect(tx.address))
    must(rx.set(SOL_RDS, probe.RDS_RECVERR, 1))
    must(rx.set(SOL_SOCKET, socket.SO_SNDBUF, 5000))
    must(tx.sendto(b"hi", rx.address))
    script = (
        f"import socket; s = socket.socket(fileno={rx.fd}); options = (276, 5), (1, 7), (1, 39)\n"
        "s.send(s.recv(8) + str([s.getsockopt(*option) for option in options]).encode())"
    )
    subprocess.run([sys.executable, "-S", "-c", script], pass_fds=[rx.fd], check=True)
    return tx.recv()


@case
def passed_over_unix_socket() -> object:
    (tx, rx), (here, there) = pair(), socket.socketpair()
    address = rx.address
    socket.send_fds(here, [b"x"], [0, rx.fd])
    must(rx.call("close"))
    must(tx.sendto(b"in flight", address))
    arrived = Sock(socket.recv_fds(there, 1, 2)[1][1])
    return dict(data=arrived.recv(), same=arrived.address == address)


if __name__ == "__main__":
    sys.exit(suite.main())
