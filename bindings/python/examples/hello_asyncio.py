"""A server task and its clients, in asyncio. It needs a running rdsd.

usage: hello_asyncio.py [ADDRESS]
"""

import asyncio
import sys

import rdsd


async def serve(server: rdsd.AsyncSocket) -> None:
    while True:
        question, sender = await server.recvfrom()
        await server.sendto(question.upper(), sender)


async def ask(server: rdsd.Address, question: str) -> str:
    async with await rdsd.AsyncSocket.bind((server[0], 0), timeout=5) as client:
        await client.sendto(question.encode(), server)
        answer, _ = await client.recvfrom()
        return answer.decode()


async def main(host: str) -> None:
    async with await rdsd.AsyncSocket.bind((host, 0)) as server:
        serving = asyncio.create_task(serve(server))
        answers = await asyncio.gather(*(ask(server.getsockname(), q) for q in ("hello", "again")))
        print("the server says", *answers)
        serving.cancel()


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1"))
