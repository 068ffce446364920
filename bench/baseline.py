"""What baseline.c measures, in Python: between two processes, with one call for each message.

usage: baseline.py rds|tcp lat|rate SIZE SECONDS

TCP has no delay, and its reads are buffered. With rds, the second process takes its daemon from
PEER_RDSD_SOCKET.
"""

from __future__ import annotations

import itertools
import os
import signal
import socket
import statistics
import sys
import time
from collections.abc import Callable

import rdsd

Link = tuple[Callable[[bytes], object], Callable[[], bytes]]
BUFFER = 4 << 20


def open_rds() -> tuple[int, Link]:
    """Forks. Gives the child's process id, or 0 in the child, and calls to send and receive."""
    sock = rdsd.Socket(("127.0.0.1", 0))
    peer = sock.getsockname()
    if child := os.fork():
        _, peer = sock.recvfrom()
    else:
        sock = rdsd.Socket(("127.0.0.2", 0), daemon=os.environ.get("PEER_RDSD_SOCKET"))
        sock.sendto(b"", peer)
    sock.set_buffers(send=BUFFER, receive=BUFFER)
    return child, (lambda data: sock.sendto(data, peer), lambda: sock.recvfrom()[0])


def open_tcp(size: int) -> tuple[int, Link]:
    listener = socket.create_server(("127.0.0.1", 0))
    child = os.fork()
    sock = listener.accept()[0] if child else socket.create_connection(listener.getsockname())
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    reader = sock.makefile("rb", buffering=256 << 10)
    return child, (lambda data: sock.sendall(data), lambda: reader.read(size))


def round_trip(link: Link, size: int, seconds: float) -> str:
    (send, receive), message = link, bytes(size)
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not samples:
        send(message)
        assert receive() == message
        samples.append(time.perf_counter() - start)
    return f"{statistics.median(samples[len(samples) // 10 :]) * 1e6:.2f} us"


def rate(link: Link, size: int, seconds: float) -> str:
    receive, number = link[1], 0
    # The first tenth is warm-up.
    for share in 0.1, 0.9:
        start, first = time.perf_counter(), number
        while (elapsed := time.perf_counter() - start) < share * seconds:
            for _ in range(1 + (16 << 10) // size):
                assert receive() == number.to_bytes(size, "little"), f"message {number} is wrong"
                number += 1
    return f"{(number - first) / elapsed:.0f} msg/s"


def main() -> None:
    mode, test, size, seconds = sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])
    child, link = open_rds() if mode == "rds" else open_tcp(size)
    signal.alarm(int(seconds) + 10)
    if not child:
        send, receive = link
        for number in itertools.count():
            send(receive() if test == "lat" else number.to_bytes(size, "little"))
    try:
        print((round_trip if test == "lat" else rate)(link, size, seconds))
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


main()
