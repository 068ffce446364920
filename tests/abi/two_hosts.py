#!/usr/bin/env python3
"""What one host cannot show, with sockets on two daemons under the preload library.

    two_hosts.py CASE NEAR_SOCKET NEAR_ADDRESS FAR_SOCKET FAR_ADDRESS

A case has the far daemon killed, launched, frozen or wiped of its state by printing the verb and
reading a line.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal
import socket
import struct
import sys
import termios
import time
from collections.abc import Callable
from select import POLLIN, POLLOUT
from socket import MSG_DONTWAIT, SO_SNDBUF, SO_SNDTIMEO, SOL_SOCKET

import abi_probe as probe
from abi_probe import RDS_CANCEL_SENT_TO, SOL_RDS, Address, Background, Cmsg, Sock, must, timeval

RDS_CONN_RESET, ORACLE_SO_RDS_TRANSPORT, RDSD_UNDELIVERED = 8, 9, 0x52440001
RDSD_EXPIRY, RDSD_EXPIRED, RDSD_EXPIRED_IN_DOUBT = 0x52440002, 1, 2
RDSD_PEER_NOTICES, RDSD_PEER_DOWN, RDSD_PEER_UP, RDSD_PEER_LOST_STATE = 0x52440003, 1, 2, 3
RDS_INFO_RETRANS_MESSAGES = 10004
RDS_INFO_CONNECTIONS, RDS_INFO_SEND_MESSAGES, RDS_INFO_TCP_SOCKETS = 10001, 10003, 10007
TIMEOUT_MS = 60_000

name, near_socket, NEAR, far_socket, FAR = sys.argv[1:]
cases = probe.Suite()
case = cases.case


def near() -> Sock:
    os.environ["RDSD_SOCKET"] = near_socket
    return probe.bound(NEAR)


def far() -> Sock:
    os.environ["RDSD_SOCKET"] = far_socket
    return probe.bound(FAR)


def far_daemon(action: str) -> None:
    print(action, flush=True)
    input()


def expect(seen: object, wanted: object) -> None:
    assert seen == wanted, f"{seen!r} is not {wanted!r}"


def eventually(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.005)


def numbered(number: int) -> bytes:
    return b"%1000d" % number


def filled() -> tuple[Sock, Sock]:
    """Returns a sender with a full buffer of ten messages, and their receiver, whose host is dead."""
    tx, rx = near(), far()
    must(tx.set(SOL_SOCKET, SO_SNDBUF, 10_000))
    far_daemon("kill")
    for number in range(10):
        expect(tx.poll(POLLOUT), "OUT")
        expect(tx.sendto(numbered(number), rx.address, MSG_DONTWAIT), 1000)
    expect(tx.sendto(b"", rx.address, MSG_DONTWAIT), "EAGAIN")
    return tx, rx


@case
def full_send_buffer() -> None:
    tx, rx = filled()
    expect(tx.poll(POLLOUT, 100), "none")
    must(tx.set(SOL_SOCKET, SO_SNDTIMEO, timeval(0.1)))
    start = time.monotonic()
    expect(tx.sendto(b"", rx.address), "ETIMEDOUT")
    assert time.monotonic() - start >= 0.1

    must(tx.set(SOL_SOCKET, SO_SNDTIMEO, timeval(0)))
    probe.keep_interrupting()
    expect(tx.sendto(b"", rx.address), "EINTR")
    signal.setitimer(signal.ITIMER_REAL, 0)

    (epoll := select.epoll()).register(tx.fd, select.EPOLLOUT | select.EPOLLET)
    blocked = Background(lambda: tx.sendto(numbered(10), rx.address))
    expect([blocked.state(), epoll.poll(0)], ["blocked", []])
    far_daemon("launch")
    expect([blocked.result(), epoll.poll()], [1000, [(tx.fd, select.EPOLLOUT)]])
    expect([rx.recv() for _ in range(11)], [numbered(number) for number in range(11)])


@case
def cancel_queued_messages() -> None:
    other = far()
    tx, rx = filled()
    must(tx.set(SOL_SOCKET, SO_SNDBUF, 10_001))
    expect(tx.sendto(b"another port", other.address, MSG_DONTWAIT), 12)
    expect(len(tx.rows(RDS_INFO_SEND_MESSAGES, "26s")), 11)

    must(tx.set(SOL_RDS, RDS_CANCEL_SENT_TO, rx.address.pack()))
    expect(tx.rows(RDS_INFO_SEND_MESSAGES, "=8xI14x"), [(12,)])
    expect(tx.sendto(b"after", rx.address, MSG_DONTWAIT), 5)
    expect(tx.poll(POLLOUT, TIMEOUT_MS), "OUT")
    far_daemon("launch")
    expect([rx.recv(), other.recv()], [b"after", b"another port"])


@case
def dead_peer_holds_up_no_other() -> None:
    (tx, dead), live = filled(), near()
    for number in range(100):
        expect(tx.sendto(numbered(number), live.address), 1000)
        expect(live.recv(), numbered(number))
    expect(tx.sendto(b"", dead.address, MSG_DONTWAIT), "EAGAIN")


@case
def send_then_exit() -> None:
    def last_words(number: int) -> None:
        tx = near()
        must(tx.sendto(numbered(number), rx.address))
        if number % 3 == 1:
            tx.call("close")
        elif number % 3 == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    def round_of(numbers: range) -> list[bytes]:
        for number in numbers:
            os.waitpid(probe.fork(lambda number=number: last_words(number)), 0)  # type: ignore[misc]
        return [numbered(number) for number in numbers]

    rx = far()
    far_daemon("kill")
    sent = round_of(range(6))
    far_daemon("launch")
    sent += round_of(range(6, 30))
    expect(sorted(map(repr, (rx.recv() for _ in sent))), sorted(map(repr, sent)))


@case
def congestion_crosses_hosts() -> None:
    tx, rx = near(), far()
    must(rx.set(SOL_SOCKET, socket.SO_RCVBUF, 4096))
    must(tx.set(SOL_RDS, probe.RDS_CONG_MONITOR, 1))
    sent = 0
    while (result := tx.sendto(numbered(sent), rx.address, MSG_DONTWAIT)) != "ENOBUFS":
        sent += result == 1000
    expect([rx.recv() for _ in range(sent)], [numbered(number) for number in range(sent)])
    expect(tx.poll(POLLIN, TIMEOUT_MS), "IN")
    mask = struct.pack("Q", 1 << rx.address.port % 64)
    expect(tx.recvmsg(8).cmsgs, [Cmsg(SOL_RDS, probe.RDS_CMSG_CONG_UPDATE, mask)])


@case
def undelivered_is_reported() -> None:
    tx, rx = near(), far()
    nobody = Address(FAR, 2 if rx.address.port != 2 else 3)
    expect(tx.get(SOL_RDS, RDSD_UNDELIVERED), 0)
    must(tx.set(SOL_RDS, RDSD_UNDELIVERED, 1))
    expect(tx.get(SOL_RDS, RDSD_UNDELIVERED), 1)
    must(tx.sendto(b"lost", nobody))
    expect(tx.poll(POLLIN, TIMEOUT_MS), "IN")
    got = tx.recvmsg(8)
    expect(
        [got.result, got.name, got.cmsgs],
        [0, b"", [Cmsg(SOL_RDS, RDSD_UNDELIVERED, nobody.pack())]],
    )
    expect(tx.recv(flags=MSG_DONTWAIT), "EAGAIN")


def notice(sock: Sock, control: int = 128) -> list[Cmsg]:
    """Waits for a notice, which is an empty message from nobody, and gives its control messages."""
    expect(sock.poll(POLLIN, TIMEOUT_MS), "IN")
    got = sock.recvmsg(8, flags=MSG_DONTWAIT, control=control)
    expect([got.result, got.name, got.flags], [0, b"", 0])
    return got.cmsgs


def expired(to: Address, cause: int) -> list[Cmsg]:
    where = Cmsg(SOL_RDS, RDSD_UNDELIVERED, to.pack())
    return [where, Cmsg(SOL_RDS, RDSD_EXPIRY, struct.pack("i", cause))]


@case
def expiry_is_reported_with_its_cause() -> None:
    tx, rx = near(), far()
    far_daemon("kill")
    expect(tx.get(SOL_RDS, RDSD_EXPIRY), 0)
    must(tx.set(SOL_RDS, RDSD_EXPIRY, 50))
    expect([tx.set(SOL_RDS, RDSD_EXPIRY, bad) for bad in (-1, b"\1")], ["EINVAL"] * 2)
    expect(tx.get(SOL_RDS, RDSD_EXPIRY), 50)
    must(tx.set(SOL_RDS, RDSD_UNDELIVERED, 1))
    both = expired(rx.address, RDSD_EXPIRED)
    first = len(both[0].pack())
    exact = first + socket.CMSG_LEN(4)
    for room, wanted in [(128, both), (exact, both), (exact - 1, both[:1]), (first, both[:1])]:
        must(tx.sendto(b"stale", rx.address))
        expect(notice(tx, room), wanted)
    must(tx.set(SOL_RDS, RDSD_EXPIRY, 0))
    must(tx.sendto(b"fresh", rx.address))
    far_daemon("launch")
    expect([rx.recv(), tx.recv(flags=MSG_DONTWAIT)], [b"fresh", "EAGAIN"])


@case
def expiry_after_a_drop_is_in_doubt() -> None:
    def unacknowledged() -> list[tuple[int]]:
        return tx.rows(RDS_INFO_RETRANS_MESSAGES, "=8xI14x")

    tx, rx = near(), far()
    must(tx.sendto(b"hi", rx.address))
    expect(rx.recv(), b"hi")
    far_daemon("freeze")
    must(tx.set(SOL_RDS, RDSD_UNDELIVERED, 1))
    must(tx.set(SOL_RDS, RDSD_EXPIRY, 4000))
    must(tx.sendto(b"written", rx.address))
    eventually(lambda: (len(b"written"),) in unacknowledged())
    far_daemon("kill")
    expect(notice(tx), expired(rx.address, RDSD_EXPIRED_IN_DOUBT))


@case
def peer_changes_are_reported() -> None:
    def told(change: int) -> list[Cmsg]:
        return [Cmsg(SOL_RDS, RDSD_PEER_NOTICES, struct.pack("i", change) + Address(FAR, 0).pack())]

    tx, rx = near(), far()
    must(tx.sendto(b"hi", rx.address))
    expect(rx.recv(), b"hi")
    must(rx.sendto(b"hi", tx.address))
    expect(tx.recv(), b"hi")
    expect(tx.get(SOL_RDS, RDSD_PEER_NOTICES), 0)
    must(tx.set(SOL_RDS, RDSD_PEER_NOTICES, 1))
    expect(tx.get(SOL_RDS, RDSD_PEER_NOTICES), 1)
    far_daemon("kill")
    expect(tx.poll(POLLIN, TIMEOUT_MS), "IN")
    # Asking for its size must not use the notice up.
    expect(fcntl.ioctl(tx.fd, termios.FIONREAD, b"...."), bytes(4))
    expect(notice(tx), told(RDSD_PEER_DOWN))
    far_daemon("wipe")
    far_daemon("launch")
    expect(sorted([notice(tx), notice(tx)]), [told(RDSD_PEER_UP), told(RDSD_PEER_LOST_STATE)])


@case
def queries_and_oracles_reset() -> None:
    def exchange() -> None:
        must(tx.sendto(b"hi", rx.address))
        expect(rx.recv(), b"hi")

    def links() -> list[tuple[bytes, int, bytes, int]]:
        return tx.rows(RDS_INFO_TCP_SOCKETS, "!4sH4sH29x")

    def unprivileged() -> None:
        os.setuid(65534)
        must(tx.sendto(str(tx.set(SOL_RDS, RDS_CONN_RESET, reset)).encode(), tx.address))

    (tx, rx), here, there = (near(), far()), socket.inet_aton(NEAR), socket.inet_aton(FAR)
    reset = bytes(4) + here + there
    exchange()
    ((next_tx, *rest, flags),) = tx.rows(RDS_INFO_CONNECTIONS, "=Q8x4s4s16sBx")
    expect([next_tx > 1, rest, flags & 6], [True, [here, there, b"tcp".ljust(16, b"\0")], 4])
    (before,) = links()
    expect([before[0], before[2], 16385 in before], [here, there, True])

    must(tx.set(SOL_RDS, RDS_CONN_RESET, reset))
    exchange()
    eventually(lambda: links() not in ([], [before]))
    must((chosen := Sock()).set(SOL_RDS, ORACLE_SO_RDS_TRANSPORT, probe.RDS_TRANS_TCP))
    expect(chosen.get(SOL_RDS, ORACLE_SO_RDS_TRANSPORT), probe.RDS_TRANS_TCP)
    if os.geteuid() == 0:
        os.chmod(os.path.dirname(near_socket), 0o755)
        probe.fork(unprivileged)
        expect(tx.recv(), b"EACCES")


@case
def sockets_outlive_their_daemon() -> None:
    tx, rx = near(), far()
    blocked = Background(rx.recv)
    far_daemon("kill")
    must(rx.sendto(b"meanwhile", tx.address))
    late = Background(far)
    far_daemon("launch")
    must(tx.sendto(b"hi", rx.address))
    expect([blocked.result(), tx.recv(), type(late.result())], [b"hi", b"meanwhile", Sock])


if __name__ == "__main__":
    cases.cases[name]()
