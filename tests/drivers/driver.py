"""The Python library behind the commands of tests/e2e/languages/driver.rs.

usage: driver.py blocking|asyncio
"""

from __future__ import annotations

import asyncio
import inspect
import os
import sys
from typing import Any

import rdsd


async def result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def describe(item: rdsd.Item) -> str:
    match item:
        case rdsd.Message(data, (host, port)):
            return f"message {host} {port} {data.decode()}"
        case rdsd.Undelivered((host, port), cause):
            return f"{cause} {host} {port}"
        case rdsd.PeerChange(host, change):
            return f"{change} {host}"
    raise rdsd.UndeliveredError(item)


async def perform(socket: Any, words: list[str]) -> str:
    match words:
        case ["timeout", millis]:
            socket.settimeout(int(millis) / 1000)
        case ["tos", tos]:
            await result(socket.set_tos(int(tos)))
        case ["expiry", millis]:
            await result(socket.set_expiry(int(millis) / 1000 or None))
        case ["buffers", size]:
            await result(socket.set_buffers(send=int(size), receive=int(size)))
        case ["notices"]:
            await result(socket.set_notices(undelivered=True, peers=True))
        case ["send", host, port, size, number]:
            await result(socket.sendto(number.zfill(int(size)).encode(), (host, int(port))))
        case ["receive"]:
            return describe(await result(socket.receive()))
        case ["echo", count]:
            for _ in range(int(count)):
                await result(socket.sendto(*await result(socket.recvfrom())))
        case ["cancel", host, port]:
            await result(socket.cancel((host, int(port))))
        case ["flush"]:
            await result(socket.flush())
        case ["close"]:
            await result(socket.close())
        case _:
            sys.exit(f"no such command: {words}")
    return ""


async def main() -> None:
    bind = rdsd.Socket if sys.argv[1] == "blocking" else rdsd.AsyncSocket.bind
    socket = None
    while words := (await asyncio.to_thread(sys.stdin.readline)).split():
        try:
            if words[0] == "bind":
                socket = await result(bind((words[1], int(words[2]))))
                print("ok", socket.getsockname()[1], flush=True)
            else:
                print("ok", await perform(socket, words), flush=True)
        except OSError as error:
            print("error", error.errno, error.strerror, flush=True)
    # With no chance for the library to tidy up.
    os._exit(0)


asyncio.run(main())
