#!/usr/bin/env python3
"""What Oracle's kernel adds to the socket interface, under the preload library.

    oracle.py CASE FAR_SOCKET

RDSD_SOCKET names a daemon that serves 127.0.0.1 and fd00::1. The far one serves 127.0.0.2 and fd00::2.
"""

from __future__ import annotations

import os
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from select import POLLIN
from socket import MSG_CTRUNC, MSG_DONTWAIT, MSG_PEEK, SO_RCVBUF, SOL_SOCKET

import abi_probe as probe
from abi_probe import RDS_CANCEL_SENT_TO, SOL_RDS, Address, Cmsg, Sock, must

RDS6_CONN_RESET, SO_RDS_INQ, RDSD_EXPIRY = 11, 12, 0x52440002
RDS_CMSG_RDMA_STATUS, RDS_CMSG_ASYNC_SEND, RDS_CMSG_INQ = 4, 10, 12
RDS_SEND_NOTIFY_ME, SUCCESS, CANCELED, DROPPED = 0x100, 0, 2, 3
SOCKETS, TCP_SOCKETS, IB, CONNECTIONS6, SOCKETS6, IB6 = 10006, 10007, 10008, 10011, 10015, 10017
PATHS, PATHS6, SIOCRDSSETTOS = 10020, 10021, 0x89E0
DEAD = Address("127.0.0.3", 9)

name, far_socket = sys.argv[1:]
near_socket = os.environ["RDSD_SOCKET"]
cases = probe.Suite()
case = cases.case


def near(host: str = "127.0.0.1") -> Sock:
    os.environ["RDSD_SOCKET"] = near_socket
    return probe.bound(host)


def far(host: str = "127.0.0.2") -> Sock:
    os.environ["RDSD_SOCKET"] = far_socket
    return probe.bound(host)


def expect(seen: object, wanted: object) -> None:
    assert seen == wanted, f"{seen!r} is not {wanted!r}"


def eventually(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.005)


def token(value: int, flags: int = RDS_SEND_NOTIFY_ME) -> Cmsg:
    return Cmsg(SOL_RDS, RDS_CMSG_ASYNC_SEND, struct.pack("QQ", value, flags))


def expect_completion(sock: Sock, value: int, status: int) -> None:
    expect(sock.poll(POLLIN, 60_000), "IN")
    got = sock.recvmsg(8)
    wanted = Cmsg(SOL_RDS, RDS_CMSG_RDMA_STATUS, struct.pack("Qi4x", value, status))
    expect([got.result, got.name, got.flags, got.cmsgs], [0, b"", 0, [wanted]])


@case
def each_receive_reports_the_bytes_still_queued() -> None:
    def left(room: int = 2048, flags: int = 0) -> list[int]:
        cmsgs = rx.recvmsg(room, flags=flags).cmsgs
        assert all(cmsg[:2] == (SOL_RDS, RDS_CMSG_INQ) for cmsg in cmsgs), cmsgs
        return [struct.unpack("i", cmsg.data)[0] for cmsg in cmsgs]

    tx, rx = near(), far()
    for size in 1, 1000, 0, 300, 20, 5:
        must(tx.sendmsg([bytes(size)], rx.address, token(size)))
        expect_completion(tx, size, SUCCESS)
    expect([rx.get(SOL_RDS, SO_RDS_INQ), left()], [0, []])
    expect([rx.set(SOL_RDS, SO_RDS_INQ, value) for value in (b"\1", 7)], ["EINVAL", 0])
    expect(rx.get(SOL_RDS, SO_RDS_INQ), 1)
    expect([left(flags=MSG_PEEK), left(room=10), left(), left()], [[1325], [325], [325], [25]])
    expect(rx.recvmsg(64, control=0).flags, MSG_CTRUNC)
    expect(left(), [0])
    must(rx.set(SOL_RDS, SO_RDS_INQ, 0))
    must(tx.sendto(b"off", rx.address))
    expect(left(), [])


@case
def an_asynchronous_send_completes_with_its_token() -> None:
    tx, rx = near(), far()
    must(tx.set(SOL_RDS, SO_RDS_INQ, 1))
    expect(tx.sendmsg([b"quiet"], rx.address, token(1, flags=0)), 5)
    expect(tx.sendmsg([b"he", b"llo"], rx.address, token(2**64 - 1)), 5)
    expect_completion(tx, 2**64 - 1, SUCCESS)
    expect([rx.recv(), rx.recv(), tx.recv(flags=MSG_DONTWAIT)], [b"quiet", b"hello", "EAGAIN"])


@case
def an_asynchronous_send_fails_with_its_token() -> None:
    tx = near()
    must(tx.sendmsg([b"x"], DEAD, token(1)))
    must(tx.sendmsg([b"x"], DEAD, token(2, flags=0)))
    expect(tx.leftover(), "EAGAIN")
    must(tx.set(SOL_RDS, RDS_CANCEL_SENT_TO, DEAD.pack()))
    expect_completion(tx, 1, CANCELED)
    expect_completion(tx, 2, CANCELED)
    must(tx.set(SOL_RDS, RDSD_EXPIRY, 20))
    must(tx.sendmsg([b"x"], DEAD, token(3)))
    expect_completion(tx, 3, DROPPED)


@case
def a_malformed_asynchronous_send_is_refused() -> None:
    tx, rx = near(), far()
    short = Cmsg(SOL_RDS, RDS_CMSG_ASYNC_SEND, bytes(15))
    expect(tx.sendmsg([b"short"], rx.address, short), "EINVAL")
    expect(Sock().sendmsg([b"unbound"], rx.address, token(1)), "ENOTCONN")
    must(tx.sendto(b"plain", rx.address))
    expect(rx.recv(), b"plain")


@case
def a_reset_over_ipv6_shows_in_the_paths() -> None:
    def ip(text: str) -> bytes:
        return socket.inet_pton(socket.AF_INET6, text)

    def exchange() -> None:
        for sender, receiver in pairs:
            must(sender.sendto(b"hi", receiver.address))
            expect(receiver.recv(), b"hi")

    def first_paths(option: int) -> dict[bytes, tuple[int, ...]]:
        """By peer: when it connected and was reset, the reason, and whether it is connected."""
        rows = tx.rows(option, "=16x16s16sBB8xQQI4xIB259x")
        assert all(row[1:4] + row[7:8] == (b"tcp".ljust(16, b"\0"), 0, 1, 0) for row in rows), rows
        return {row[0]: (*row[4:7], row[8] & 4) for row in rows}

    def reset(source: str, destination: str, tos: int = 0) -> None:
        value = struct.pack("B3x16s16s", tos, ip(source), ip(destination))
        must(tx.set(SOL_RDS, RDS6_CONN_RESET, value))
        exchange()

    def reasons() -> list[int]:
        paths = first_paths(PATHS6)
        return [paths[peer][2] for peer in (v4, v6)]

    start, v4, v6 = int(time.time()) - 1, ip("::ffff:127.0.0.2"), ip("fd00::2")
    pairs = [(near(), far()), (near("fd00::1"), far("fd00::2"))]
    tx = pairs[1][0]
    exchange()
    expect([list(first_paths(PATHS)), list(first_paths(PATHS6))], [[v4], [v4, v6]])
    wrong = [tx.set(SOL_RDS, RDS6_CONN_RESET, bytes(size)) for size in (12, 35, 37)]
    expect(wrong, ["EINVAL"] * 3)
    reset("fd00::1", "fd00::9")
    assert 1 not in reasons()
    reset("fd00::1", "fd00::2")
    expect([reason == 1 for reason in reasons()], [False, True])
    connected_at, reset_at, _, connected = first_paths(PATHS6)[v6]
    assert start <= reset_at <= connected_at <= time.time() + 1 and connected
    reset("::ffff:127.0.0.1", "::", tos=9)
    expect(reasons(), [1, 1])


@case
def only_a_program_that_wants_oracles_rows_gets_them() -> None:
    def sizes(program: str, **env: str) -> str:
        script = f"""if True:
            import sys
            sys.path.insert(0, {os.path.dirname(__file__)!r})
            import abi_probe
            options = {[SOCKETS, SOCKETS6, CONNECTIONS6, TCP_SOCKETS, IB, IB6]}
            print(*(abi_probe.Sock().info(option, 4096)[0] for option in options))"""
        env = {**os.environ, "PYTHONHOME": sys.base_prefix, **env}
        command = [program, "-B", "-c", script]
        end = subprocess.run(command, executable=sys.executable, env=env, capture_output=True)
        return (end.stdout + end.stderr).decode().strip()

    linux, oracle = "28 52 65 41 68 92", "36 60 66 40 176 200"
    expect([sizes("/rds-info/other"), sizes("/usr/bin/rds-info")], [linux, oracle])
    expect(sizes("other", RDSD_DIALECT="oracle"), oracle)
    expect(sizes("rds-info", RDSD_DIALECT="linux"), linux)
    refused = sizes("other", RDSD_DIALECT="uek")
    assert refused.startswith("EINVAL") and 'must be linux or oracle, not "uek"' in refused, refused
    expect([near().info(option, 0)[:2] for option in (IB, IB6)], [(68, 0), (92, 0)])


@case
def oracles_socket_rows_have_the_process_and_congestion() -> None:
    def rows(option: int, layout: str) -> dict[int, tuple[int, int]]:
        return {socket.ntohs(port): (pid, cong) for port, pid, cong in tx.rows(option, layout)}

    os.environ["RDSD_DIALECT"] = "oracle"
    tx, rx, _unbound, pid = near(), near(), Sock(), os.getpid()
    must(rx.set(SOL_SOCKET, SO_RCVBUF, 2048))
    eventually(lambda: tx.sendto(bytes(2048), rx.address, MSG_DONTWAIT) == "ENOBUFS")
    wanted = {tx.address.port: (pid, -1), rx.address.port: (pid, 1), 0: (pid, -1)}
    expect([rows(SOCKETS, "=12xH14xii"), rows(SOCKETS6, "=36xH14xii")], [wanted] * 2)


@case
def oracles_dialect_has_lanes_on_loopback() -> None:
    tx, rx = near(), far()
    expect(tx.ioctl(SIOCRDSSETTOS, 4), "ENOTTY")
    os.environ["RDSD_DIALECT"] = "oracle"
    expect([tx.ioctl(SIOCRDSSETTOS, tos) for tos in (4, 5)], [0, "EINVAL"])
    must(tx.sendto(b"hi", rx.address))
    expect(rx.recv(), b"hi")
    assert (4,) in tx.rows(CONNECTIONS6, "65xB")


if __name__ == "__main__":
    cases.cases[name]()
