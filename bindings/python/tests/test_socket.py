"""What is particular to Python. `make test` runs this, and the suite that all languages share.

$RDSD names the daemon's program, and $RDS_ADDRESS a loopback address for it.
"""

import array
import asyncio
import errno
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from pathlib import Path
from unittest import mock

import rdsd

HOST = os.environ["RDS_ADDRESS"]
TIMEOUT = 30


def wait_until(condition):
    end = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.005)


def can_bind(address):
    try:
        rdsd.Socket(address).close()
    except OSError as error:
        assert error.errno in (errno.EADDRINUSE, errno.ENETDOWN, errno.ECONNRESET), error
        return False
    return True


class WithDaemon(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name, "rdsd.sock")
        os.environ["RDSD_SOCKET"] = str(self.path)
        self.launch()
        self.addCleanup(self.kill)

    def launch(self, *arguments):
        command = [os.environ["RDSD"], "--listen", HOST, "--set", "log.level=error", *arguments]
        self.daemon = subprocess.Popen([*command, "--config", "/dev/null"])
        wait_until(lambda: can_bind((HOST, 0)))

    def kill(self):
        self.daemon.kill()
        self.daemon.wait()

    def bind(self):
        sock = rdsd.Socket((HOST, 0), timeout=TIMEOUT)
        self.addCleanup(sock.close)
        return sock


class Blocking(WithDaemon):
    def test_any_buffer_is_sent_and_bad_arguments_are_named(self):
        sock = self.bind()
        here = sock.getsockname()
        words = array.array("I", [1, 2])
        for data in (b"", bytearray(b"ab"), memoryview(b"abcd")[1:3], memoryview(words)):
            self.assertEqual(sock.sendto(data, here), len(bytes(data)))
            self.assertEqual(sock.recvfrom(), (bytes(data), here))
        self.assertRaises(TypeError, sock.sendto, "text", here)
        self.assertRaisesRegex(ValueError, "65535", sock.sendto, b"", (HOST, 65536))
        self.assertRaisesRegex(ValueError, "no wildcard", rdsd.Socket, ("", 0))
        self.assertRaisesRegex(ValueError, "timeout", sock.settimeout, -1)
        self.assertRaisesRegex(ValueError, "expiry", sock.set_expiry, 0)
        self.assertRaisesRegex(OSError, "256", sock.set_tos, 256)
        sock.settimeout(0)
        self.assertRaisesRegex(BlockingIOError, "no message", sock.recvfrom)

    def test_threads_share_a_socket_through_a_crash(self):
        server, client, count = self.bind(), self.bind(), 2000

        def send(name):
            for number in range(count):
                client.sendto(b"%d %d" % (name, number), server.getsockname())

        senders = [threading.Thread(target=send, args=(name,)) for name in range(4)]
        for sender in senders:
            sender.start()
        got = {name: [] for name in range(4)}
        for place in range(4 * count):
            name, number = map(int, server.recvfrom()[0].split())
            got[name].append(number)
            if place == count:
                self.kill()
                self.launch()
        for sender in senders:
            sender.join()
        self.assertEqual(got, {name: list(range(count)) for name in range(4)})

    def test_a_signal_that_raises_in_a_send_repeats_and_reorders_nothing(self):
        server, client, number = self.bind(), self.bind(), 0
        server.set_buffers(receive=4 << 20)
        self.addCleanup(signal.signal, signal.SIGALRM, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        accepted = set()
        for _ in range(30):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0005)
                while True:
                    number += 1
                    client.sendto(b"%d" % number, server.getsockname())
                    accepted.add(number)
            except KeyboardInterrupt:
                client.flush()
        client.sendto(b"0", server.getsockname())
        got = list(iter(lambda: int(server.recvfrom()[0]), 0))
        self.assertEqual(got, sorted(set(got)))
        self.assertLessEqual(accepted, set(got))
        self.assertTrue(accepted)

    def test_close_ends_a_receive_in_another_thread(self):
        sock = self.bind()
        closer = threading.Timer(0.02, sock.close)
        closer.start()
        self.assertRaisesRegex(OSError, "the socket is closed", sock.recvfrom)
        closer.join()

    def test_a_socket_that_is_collected_frees_its_port(self):
        address = rdsd.Socket((HOST, 0)).getsockname()
        gc.collect()
        wait_until(lambda: can_bind(address))

    def test_a_forked_child_leaves_its_parents_socket_alone_and_makes_its_own(self):
        script = f"""if True:
            import os, rdsd
            parent = rdsd.Socket(({HOST!r}, 0), timeout={TIMEOUT})
            if os.fork():
                os.wait()
                print(parent.recvfrom()[0].decode())
            else:
                try:
                    parent.recvfrom()
                except OSError as error:
                    own = rdsd.Socket(({HOST!r}, 0))
                    own.sendto(error.strerror.encode(), parent.getsockname())
            """
        shown = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=TIMEOUT)
        self.assertEqual(shown, "the socket belongs to the process that made it\n")

    def test_the_interpreter_does_not_exit_before_the_daemon_has_what_was_sent(self):
        server = self.bind()
        for ending in ("pass", "del sock; time.sleep(0.05)"):
            script = f"""if True:
                import rdsd, threading, time
                sock, idle = rdsd.Socket(({HOST!r}, 0)), rdsd.Socket(({HOST!r}, 0))
                threading.Thread(target=idle.recvfrom, daemon=True).start()
                print(flush=True)
                input()
                sock.sendto(b"last words", {server.getsockname()!r})
                {ending}
                print(flush=True)
                """
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            with subprocess.Popen([sys.executable, "-c", script], bufsize=0, **pipes) as child:
                child.stdout.readline()
                self.kill()
                child.stdin.write(b"\n")
                child.stdout.readline()
                self.assertRaises(subprocess.TimeoutExpired, child.wait, 0.2)
                self.launch()
                self.assertEqual(server.recvfrom()[0], b"last words")
                self.assertEqual(child.stderr.read(), b"")

    def test_a_socket_that_never_waits_can_flush_and_hears_of_a_barred_host(self):
        sock = self.bind()
        sock.sendto(b"", sock.getsockname())
        sock.settimeout(0)

        def outcome(call, *arguments):
            try:
                call(*arguments)
            except OSError as error:
                return error.errno
            return 0

        wait_until(lambda: outcome(sock.flush) == 0)
        wait_until(lambda: outcome(sock.sendto, b"", ("::1", 9)) == errno.EHOSTUNREACH)
        self.assertRaisesRegex(rdsd.UndeliveredError, r"\[::1\]:9 was refused", sock.close)

    def test_an_outage_is_named_and_so_is_what_a_close_leaves_behind(self):
        sock = self.bind()
        self.kill()
        sock.settimeout(0.3)
        self.assertRaisesRegex(TimeoutError, f"rdsd is away from {self.path}", sock.recvfrom)
        sock.sendto(b"", sock.getsockname())
        with mock.patch("rdsd._calls.RESTART_TIMEOUT", 0.1):
            self.assertRaisesRegex(TimeoutError, "1 messages may be lost", sock.close)

    def test_a_socket_whose_state_is_lost_says_so(self):
        sock = self.bind()
        self.kill()
        sock.sendto(b"", sock.getsockname())
        subprocess.run(["rm", "-r", f"{self.path}.state"], check=True)
        self.launch()
        self.assertRaisesRegex(ConnectionAbortedError, "rdsd has lost this socket", sock.recvfrom)
        self.assertRaisesRegex(ConnectionAbortedError, "1 messages may be lost", sock.close)

    def test_a_late_refusal_gives_the_message_back(self):
        sock, barred = self.bind(), ("127.0.0.254", 9)
        self.kill()
        sock.sendto(b"barred", barred)
        sock.sendto(b"allowed", sock.getsockname())
        self.launch("--set", f"peers.allow={HOST}")
        with self.assertRaisesRegex(rdsd.UndeliveredError, "peers.allow") as caught:
            sock.flush()
        self.assertEqual((caught.exception.notice.to, caught.exception.notice.data), (barred, b"barred"))
        self.assertEqual(sock.recvfrom()[0], b"allowed")
        self.assertRaisesRegex(OSError, "peers.allow", sock.sendto, b"", barred)


class Asyncio(WithDaemon):
    def test_receives_that_are_cancelled_lose_nothing(self):
        async def exchange():
            async with await rdsd.AsyncSocket.bind((HOST, 0), timeout=TIMEOUT) as sock:
                got = []

                async def receive():
                    while True:
                        got.append(int((await sock.recvfrom())[0]))

                for number in range(200):
                    receivers = [asyncio.create_task(receive()) for _ in range(2)]
                    await sock.sendto(b"%d" % number, sock.getsockname())
                    for _ in range(number % 7):
                        await asyncio.sleep(0)
                    for receiver in receivers:
                        receiver.cancel()
                while len(got) < 200:
                    got.append(int((await sock.recvfrom())[0]))
                return got

        self.assertEqual(asyncio.run(exchange()), list(range(200)))

    def test_a_socket_is_released_when_it_outlives_its_loop(self):
        sock = asyncio.run(rdsd.AsyncSocket.bind((HOST, 0)))
        address = sock.getsockname()
        del sock
        gc.collect()
        wait_until(lambda: can_bind(address))


if __name__ == "__main__":
    unittest.main()
