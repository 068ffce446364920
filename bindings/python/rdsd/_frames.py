"""The frames of plain mode."""

from __future__ import annotations

import json
import struct
from typing import Any

from . import _addresses

VERSION = 1
JSON, DATAGRAM = 1, 2
# The length of all that follows it, the version and the kind.
HEAD = struct.Struct("<IBB")
LENGTH_SIZE = 4
# The bytes of a message's frame before its payload.
MESSAGE_HEAD = HEAD.size + _addresses.PACKED.size
pack_message_head = struct.Struct(f"{HEAD.format}{_addresses.PACKED.size}s").pack

Reply = dict[str, Any]


def frame(kind: int, body: bytes) -> bytes:
    return HEAD.pack(len(body) + 2, VERSION, kind) + body


def request(op: str, **fields: object) -> bytes:
    return frame(JSON, json.dumps({"op": op, **fields}).encode())


def is_message(whole: bytes) -> bool:
    return whole[HEAD.size - 1] == DATAGRAM
