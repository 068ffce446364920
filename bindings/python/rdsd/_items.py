"""What a socket receives, and the errors that stand for the daemon's refusals."""

from __future__ import annotations

import errno
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Union

from ._addresses import Address, to_text

_ERRNOS = {
    "address_in_use": errno.EADDRINUSE,
    "address_not_served": errno.EADDRNOTAVAIL,
    "invalid": errno.EINVAL,
    "limit": errno.EDQUOT,
    "not_permitted": errno.EACCES,
    "resources": errno.ENOMEM,
    "too_large": errno.EMSGSIZE,
    "unknown_socket": errno.ECONNABORTED,
    "unreachable": errno.EHOSTUNREACH,
    "version": errno.EPROTONOSUPPORT,
}


def errno_of(code: str) -> int:
    """The errno that is nearest to a refusal's code."""
    return _ERRNOS.get(code, errno.EIO)


class Message(NamedTuple):
    """A message, and who sent it."""

    data: bytes
    sender: Address


@dataclass(frozen=True)
class Undelivered:
    """A message found no socket, or expired. One that is `expired_in_doubt` may have arrived."""

    to: Address
    cause: Literal["no_socket", "expired", "expired_in_doubt"]

    def __str__(self) -> str:
        if self.cause == "no_socket":
            return f"no socket is bound to {to_text(self.to)}"
        doubt = ", and may have arrived" if self.cause == "expired_in_doubt" else ""
        return f"a message to {to_text(self.to)} expired{doubt}"


@dataclass(frozen=True)
class PeerChange:
    """A peer is down, is up again, or has lost its sockets and their unread messages."""

    address: str
    change: Literal["down", "up", "lost_state"]


@dataclass(frozen=True)
class Refused:
    """The daemon refused a message after `sendto` had returned, as when its rules had changed."""

    to: Address
    data: bytes = field(repr=False)
    code: str
    reason: str

    def __str__(self) -> str:
        return f"a message to {to_text(self.to)} was refused: {self.reason}"


Item = Union[Message, Undelivered, PeerChange, Refused]
"""A message or a notice."""


class UndeliveredError(OSError):
    """An earlier message was not delivered. The socket goes on working."""

    def __init__(self, notice: Undelivered | Refused) -> None:
        number = errno_of(notice.code) if isinstance(notice, Refused) else errno.ECONNREFUSED
        super().__init__(number, str(notice))
        self.notice = notice
