"""TLS handshakes that stall or make no sense, sent to a listener of the benchmark's own."""

from __future__ import annotations

import random
import resource
import socket
import ssl
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

# Long enough for the measurement to have begun.
DELAY = 0.1


def client_hello() -> bytes:
    """A sound one, which costs the daemon a key exchange and a signature."""
    context, output = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), output, server_hostname="rdsd").do_handshake()
    return output.read()


@contextmanager
def flood(to: tuple[str, int], count: int, spread: float) -> Iterator[None]:
    """Opens `count` sockets over `spread` seconds, and keeps them open meanwhile."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    hello = client_hello()
    openings = [b"", hello[:50], hello, hello[:5] + random.randbytes(len(hello) - 5)]

    def run(sockets: ExitStack) -> None:
        start = time.monotonic() + DELAY
        for number in range(count):
            if (wait := start + spread * number / count - time.monotonic()) > 0:
                time.sleep(wait)
            stranger = socket.create_connection(to, source_address=("127.0.0.3", 0))
            sockets.enter_context(stranger).sendall(openings[number % len(openings)])

    with ExitStack() as sockets, ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, sockets)
        yield
        running.result()
    # The daemon has yet to close its ends, which the next measurement should not pay for.
    time.sleep(count / 1000)
