"""Reliable, ordered datagrams to any number of peers, through the RDS daemon rdsd.

    with rdsd.Socket(("127.0.0.1", 0)) as client:
        client.sendto(b"hello", ("127.0.0.1", 4000))
        answer, sender = client.recvfrom()

`AsyncSocket` is the same for asyncio. Both outlive a restart of the daemon, and lose nothing in it.
"""

from ._addresses import Address
from ._asynchronous import AsyncSocket
from ._blocking import Socket
from ._items import Item, Message, PeerChange, Refused, Undelivered, UndeliveredError

__all__ = [
    "Address",
    "AsyncSocket",
    "Item",
    "Message",
    "PeerChange",
    "Refused",
    "Socket",
    "Undelivered",
    "UndeliveredError",
]
