"""RDMA operations where a program's memory or process changes under them.

    rdma_edges.py CASE ADDRESS

A case asserts what rdsd must do, with both ends on one address. `own` and `own_and_fork` are owners
for other programs: they print a cookie, and echo messages at port 4000.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

from rdma_probe import (
    ARGS,
    FADD,
    FREE_MR,
    GET_MR,
    MSG_ZEROCOPY,
    NOTIFY,
    PAGE,
    READ,
    SILENT,
    SO_ZEROCOPY,
    SOL_RDS,
    STATUS,
    STATUS_NAMES,
    WRITE,
    ZCOPY_COMPLETION,
    ZCOPY_COOKIE,
    Cmsg,
    attempt,
    cmsg,
    words,
)

HOST = sys.argv[2]
libc = ctypes.CDLL(None)


class Page:
    def __init__(self, fill: bytes = b"\0") -> None:
        self.bytes = mmap.mmap(-1, PAGE, flags=mmap.MAP_PRIVATE)
        self.bytes[:] = fill * PAGE
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))

    def protect(self, protection: int) -> None:
        assert libc.mprotect(ctypes.c_void_p(self.address), PAGE, protection) == 0


class End:
    def __init__(self, port: int = 0) -> None:
        self.sock = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
        self.sock.bind((HOST, port))
        self.name = self.sock.getsockname()

    def register(self, page: Page) -> int:
        cookie = ctypes.c_uint64()
        arguments = words(page.address, PAGE, ctypes.addressof(cookie), 0)
        self.sock.setsockopt(SOL_RDS, GET_MR, arguments)
        return cookie.value

    def transfer(self, flags: int, cookie: int, local: Page, token: int = 0) -> Cmsg:
        self.vector = (ctypes.c_uint64 * 2)(local.address, 64)
        vector = ctypes.addressof(self.vector)
        return cmsg(ARGS, cookie, 0, 64, vector, 1, flags | NOTIFY | SILENT, token)

    def send(self, to: End, *cmsgs: Cmsg, data: bytes = b"", flags: int = 0) -> str:
        return attempt(self.sock.sendmsg, [data], cmsgs, flags, to.name)

    def status(self) -> str:
        data, ((_, kind, body),), _, _ = self.sock.recvmsg(64, socket.CMSG_SPACE(16))
        assert (data, kind) == (b"", STATUS)
        return STATUS_NAMES[int(struct.unpack("=Qi4x", body)[1])]

    def do(self, to: End, operation: Cmsg) -> str:
        sent = self.send(to, operation)
        return self.status() if sent == "ok" else sent

    def is_readable(self, seconds: float) -> bool:
        return bool(select.select([self.sock], [], [], seconds)[0])


def add_one(cookie: int, result: Page, at: int = 0) -> Cmsg:
    return cmsg(FADD, cookie, result.address, at, 1, 0, 0, 0, NOTIFY | SILENT, 0)


def threads() -> int:
    return len(os.listdir("/proc/self/task"))


def own(forks: bool = False) -> None:
    owner, page = End(4000), Page()
    cookie = owner.register(page)
    if forks and os.fork():
        print(cookie, flush=True)
        signal.pause()
    elif not forks:
        print(cookie, flush=True)
    signal.alarm(120)
    while True:
        data, sender = owner.sock.recvfrom(100)
        owner.sock.sendto(data, sender)
        if not data:
            return


def own_and_fork() -> None:
    own(forks=True)


def only_operations_start_a_thread() -> None:
    end, page = End(), Page()
    end.sock.setsockopt(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
    assert end.send(end, cmsg(ZCOPY_COOKIE, 1), data=b"x", flags=MSG_ZEROCOPY) == "ok"
    assert (end.sock.recv(1), threads()) == (b"x", 1)
    end.register(page)
    end.register(page)
    assert threads() == 2
    end.sock.close()
    while threads() > 1:
        time.sleep(0.01)


def an_unmapped_or_read_only_region_is_a_remote_error() -> None:
    client, owner, local, page = End(), End(), Page(b"l"), Page(b"r")
    cookie = owner.register(page)

    def all_three() -> list[str]:
        both = [client.do(owner, client.transfer(flags, cookie, local)) for flags in (READ, WRITE)]
        return [*both, client.do(owner, add_one(cookie, local))]

    page.protect(mmap.PROT_READ)
    assert all_three() == ["SUCCESS", "REMOTE_ERROR", "REMOTE_ERROR"]
    assert page.bytes[:] == b"r" * PAGE
    page.protect(0)
    assert all_three() == ["REMOTE_ERROR"] * 3
    page.protect(mmap.PROT_READ | mmap.PROT_WRITE)
    assert all_three() == ["SUCCESS"] * 3
    assert libc.munmap(ctypes.c_void_p(page.address), PAGE) == 0
    assert all_three() == ["REMOTE_ERROR"] * 3


def local_memory_that_goes_away_is_an_error_status() -> None:
    client, owner, local, page = End(), End(), Page(), Page(b"r")
    # The owner is another process, which can be stopped while the read is on its way.
    if not (child := os.fork()):
        owner.sock.sendto(words(owner.register(page)), client.name)
        signal.alarm(120)
        signal.pause()
    (cookie,) = struct.unpack("=Q", client.sock.recv(8))
    os.kill(child, signal.SIGSTOP)
    os.waitpid(child, os.WUNTRACED)
    try:
        assert client.send(owner, client.transfer(READ, cookie, local)) == "ok"
        local.protect(mmap.PROT_READ)
        os.kill(child, signal.SIGCONT)
        assert (client.status(), local.bytes[:]) == ("OTHER_ERROR", bytes(PAGE))
    finally:
        os.kill(child, signal.SIGKILL)


def read_only_memory_can_only_be_written_from() -> None:
    client, owner, local, page = End(), End(), Page(b"l"), Page()
    cookie = owner.register(page)
    local.protect(mmap.PROT_READ)
    assert attempt(client.register, local) == "EFAULT"
    assert client.do(owner, client.transfer(READ, cookie, local)) == "EFAULT"
    assert client.do(owner, add_one(cookie, local)) == "EFAULT"
    assert client.do(owner, client.transfer(WRITE, cookie, local)) == "SUCCESS"
    assert page.bytes[:65] == b"l" * 64 + b"\0"


def a_forked_child_has_its_own_regions() -> None:
    client, owner, local, page = End(), End(), Page(b"l"), Page()
    parents = owner.register(page)
    assert client.do(owner, add_one(parents, page, 64)) == "SUCCESS"
    if not (child := os.fork()):
        assert attempt(owner.sock.setsockopt, SOL_RDS, FREE_MR, words(parents, 0)) == "EINVAL"
        assert client.do(owner, client.transfer(WRITE, parents, local)) == "SUCCESS"
        assert page.bytes[0] == 0, "the parent's key reached the child's memory"
        local.bytes[0] = 1
        assert client.do(owner, client.transfer(WRITE, owner.register(page), local)) == "SUCCESS"
        assert page.bytes[0] == 1
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert page.bytes[:64] == b"l" * 64
    # This child is made by `vfork`, and closes every descriptor in its parent's memory.
    subprocess.run(["true"], check=True)
    assert client.do(owner, add_one(parents, local, 64)) == "SUCCESS"


def a_read_whose_process_exits_holds_no_child_up() -> None:
    """The answer comes for a thread that is gone, while a child of its process has the socket."""
    client, owner, page = End(), End(), Page()
    cookie, owners = owner.register(page), os.getpid()
    if not (reader := os.fork()):
        assert client.do(owner, client.transfer(READ, cookie, page)) == "SUCCESS"
        if not os.fork():
            signal.alarm(120)
            while client.sock.recv(8) != b"after":
                pass
            client.sock.sendto(b"seen", owner.name)
            os._exit(0)
        # The owner is stopped, so that the second read is answered only after this exit.
        os.kill(owners, signal.SIGSTOP)
        tasks = list(Path(f"/proc/{owners}/task").glob("*/status"))
        while any("stopped" not in task.read_text() for task in tasks):
            time.sleep(0.001)
        assert client.send(owner, client.transfer(READ, cookie, page)) == "ok"
        exiting = os.getpid()
        if not os.fork():
            while os.getppid() == exiting:
                time.sleep(0.001)
            os.kill(owners, signal.SIGCONT)
        os._exit(0)
    assert os.waitpid(reader, 0)[1] == 0
    # This follows the other read through the thread, and so the message follows that one's answer.
    assert owner.do(owner, owner.transfer(READ, cookie, page)) == "SUCCESS"
    owner.sock.sendto(b"after", client.name)
    assert owner.sock.recv(8) == b"seen"


def statuses_come_before_earlier_messages() -> None:
    client, owner, page = End(), End(), Page()
    cookie = owner.register(page)
    owner.sock.sendto(b"first", client.name)
    assert client.is_readable(60)
    for _ in range(2):
        assert client.send(owner, client.transfer(WRITE, cookie, page)) == "ok"
    # Only a status makes a receive return nothing.
    for _ in range(2):
        while client.sock.recv(8, socket.MSG_PEEK):
            time.sleep(0.001)
        assert client.status() == "SUCCESS"
    assert client.sock.recv(8) == b"first"
    assert not client.is_readable(0)


def an_atomic_and_a_write_share_a_message() -> None:
    client, owner, local, result, page = End(), End(), Page(b"l"), Page(b"?"), Page()
    cookie = owner.register(page)
    both = add_one(cookie, result, 64), client.transfer(WRITE, cookie, local)
    assert client.send(owner, *both, data=b"both") == "ok"
    assert owner.sock.recv(8) == b"both"
    assert page.bytes[:72] == b"l" * 64 + words(1)
    assert [client.status(), client.status(), result.bytes[:8]] == ["SUCCESS", "SUCCESS", words(0)]


def zero_copy_cookies_are_limited_and_wake_poll() -> None:
    client, nobody = End(), End()
    nobody.sock.close()

    def send(number: int) -> str:
        return client.send(nobody, cmsg(ZCOPY_COOKIE, number), data=b"x", flags=MSG_ZEROCOPY)

    assert send(0) == "EINVAL"
    client.sock.setsockopt(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
    for _ in range(2):
        assert [send(number) for number in range(4097)] == ["ok"] * 4096 + ["ENOBUFS"]
        taken: list[int] = []
        while len(taken) < 4096:
            assert client.is_readable(60)
            data, ((_, kind, body),), _, _ = client.sock.recvmsg(8, 64, socket.MSG_DONTWAIT)
            count, *cookies = struct.unpack("=9I", body)
            assert (data, kind) == (b"", ZCOPY_COMPLETION)
            taken += cookies[:count]
        assert taken == list(range(4096))
        assert attempt(client.sock.recvmsg, 8, 64, socket.MSG_DONTWAIT) == "EAGAIN"


def closing_unknown_descriptors_harms_nothing() -> None:
    """A daemon closes all but its own, and then gets the same numbers for its files."""
    client, owner, local, page = End(), End(), Page(b"l"), Page()
    cookie = owner.register(page)
    kept = [number for number in map(int, os.listdir("/proc/self/fd")) if number >= 512]
    assert kept
    scratch = os.memfd_create("scratch")
    for number in kept:
        os.dup2(scratch, number)
    for flags in (READ, WRITE):
        assert client.do(owner, client.transfer(flags, cookie, local)) in ("REMOTE_ERROR", "DROPPED")
    assert os.fstat(scratch).st_size == 0
    assert client.do(owner, client.transfer(WRITE, owner.register(page), local)) == "SUCCESS"


if __name__ == "__main__":
    globals()[sys.argv[1]]()
