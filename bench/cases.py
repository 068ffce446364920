"""The rows of each part of the benchmark, and how each is measured."""

from __future__ import annotations

import shutil
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace

import measure
import strangers
from measure import LabCase, Rig, Sample
from report import IDLE, OVER_TCP, P99, PLAIN, QUIET, RDSD, ROUND_TRIP, TCP, TLS, ZEROMQ, Row


@dataclass(frozen=True)
class Case:
    run: Callable[[Rig], Sample]
    # It measures other software, whatever the rig.
    third_party: bool = False
    # The first release cannot run it.
    recent: bool = False


Cases = dict[Row, Case]

API, SAME_HOST = "rdsd, Rust API", "rdsd, same host"
IN_PLACE, BATCHES = "rdsd, Rust in place", "rdsd, Rust batches"
RATE = "64 B messages/s"
ONE_TO_8 = "one to 8", RATE
MESH = "1,000 connections, 40 to 25", RATE
FAN_OUT = "1,000 connections, one to 1,000", RATE
FAN_IN = "1,000 connections, 1,000 to one", RATE

COLUMNS = {
    ROUND_TRIP: ("lat", 64),
    QUIET: ("quiet", 64),
    "64 B": ("rate", 64),
    "8 KiB": ("rate", 8192),
    "1 MiB": ("rate", 1 << 20),
}

# Each name that RDSD_WITHOUT takes, and the rows where that heuristic can matter.
HEURISTICS: dict[str, list[Row]] = {
    "write-coalescing": [MESH, FAN_OUT, FAN_IN],
    "busy-poll": [(name, ROUND_TRIP) for name in (RDSD, API)],
    "congestion-grace": [FAN_IN, MESH],
    "sorter": [ONE_TO_8, FAN_OUT, MESH],
    "zero-copy": [(name, size) for size in ("8 KiB", "1 MiB") for name in (RDSD, API)],
    "direct-placement": [(RDSD, "1 MiB"), (API, "1 MiB")],
    "bundling": [(name, "64 B") for name in (RDSD, BATCHES)],
}

LAB = [
    LabCase(transport, test, size)
    for transport in ("tcp", "roce")
    for test, size in (("rds_bw", 1024), ("rds_bw", 65536), ("rds_lat", 64))
]


def api(seconds: float, test: str, *arguments: object, figure: str = "p50_us") -> Case:
    def run(rig: Rig) -> Sample:
        result = measure.rds_bench(rig.build, seconds, test, "--spawn", *arguments)
        is_rate = test == "stream"
        value = result["stream"]["messages_per_second"] if is_rate else result["latency"][figure]
        cpu = result["cpu_ns_per_message"]
        return Sample(value, cpu and cpu / 1000)

    return Case(run)


def one_column(test: str, size: int, seconds: float) -> dict[str, Case]:
    def peer(mode: str) -> Case:
        return Case(lambda _: measure.baseline(mode, test, size, seconds), third_party=True)

    def calls(name: str) -> Case:
        return Case(
            lambda rig: measure.rust_calls(rig.build, name, size, seconds, rig.pair), recent=True
        )

    cases = {
        RDSD: Case(lambda rig: measure.baseline("rds", test, size, seconds, rig.pair)),
        ZEROMQ: peer("zmq"),
        TCP: peer("tcp"),
    }
    if test == "rate":
        cases["TCP, 64 KiB writes"] = peer("tcp-batched")
    if test != "quiet":
        if shutil.which("ucx_perftest"):
            cases["UCX over TCP"] = Case(lambda _: measure.ucx(test, size), third_party=True)
        cases[API] = api(seconds, "latency" if test == "lat" else "stream", "--size", size)
    if test == "rate":
        cases[IN_PLACE] = calls("in-place")
        if size < 1 << 20:
            cases[BATCHES] = calls("batch")
    cases[SAME_HOST] = Case(lambda rig: measure.baseline("rds", test, size, seconds, rig.single))
    return cases


def peers(seconds: float) -> Cases:
    """rdsd beside its peers, in every column."""
    return {
        (name, column): case
        for column, (test, size) in COLUMNS.items()
        for name, case in one_column(test, size, seconds).items()
    }


def languages(seconds: float) -> Cases:
    """Each library beside its own language's TCP socket. Rust's rows are among the peers."""

    def case(language: str, column: str, over_rds: bool) -> Case:
        def run(rig: Rig) -> Sample:
            pair = rig.pair if over_rds else []
            return measure.library(language, *COLUMNS[column], seconds, pair)

        return Case(run, third_party=not over_rds, recent=True)

    return {
        (f"{language}{suffix}", column): case(language, column, not suffix)
        for language in ("C", "Go", "Python")
        for column in ("64 B", "8 KiB", ROUND_TRIP)
        for suffix in ("", OVER_TCP)
    }


def shapes(seconds: float) -> Cases:
    """Many peers, many sockets, and latency under load."""

    def stream(*arguments: object) -> Case:
        # A thousand connections take a second or two to grow their queues.
        return api(10 * seconds, "stream", *arguments)

    return {
        ("one connection", RATE): stream(),
        ONE_TO_8: stream("--receivers", 8),
        ("8 to one", RATE): stream("--senders", 8),
        MESH: stream("--senders", 40, "--receivers", 25),
        FAN_OUT: stream("--receivers", 1000),
        FAN_IN: stream("--senders", 1000),
        ("one connection beside 5,000 idle sockets", RATE): stream("--idle", 5000),
        ("alone", P99): api(2 * seconds, "latency", figure="p99_us"),
        ("beside a stream of 64 KiB messages", P99): api(2 * seconds, "loaded", figure="p99_us"),
        ("beside the same on another lane", P99): replace(
            api(2 * seconds, "loaded", "--bulk-tos", 8, figure="p99_us"), recent=True
        ),
        ("100 idle connections", IDLE): Case(lambda rig: measure.idle_share(rig.build, 100, 3)),
    }


def operations(seconds: float) -> Cases:
    """RDMA reads and writes, beside messages of the same size."""

    def case(*words: object) -> Case:
        return Case(lambda rig: measure.run_helper(words, seconds, rig.pair))

    return {
        (name, f"{column}, a second"): case(*words, COLUMNS[column][1])
        for column in ("8 KiB", "1 MiB")
        for name, words in (
            ("messages", ("baseline", "rds", "rate")),
            ("reads", ("operations", "read")),
            ("writes", ("operations", "write")),
        )
    }


def delays(seconds: float) -> Cases:
    """The same benchmark with a delay put into the send path on purpose."""

    def run(pair: list[measure.Daemon], delay_ns: int = 0) -> Sample:
        return measure.baseline("rds", "rate", 64, seconds, pair, delay_ns)

    return {
        ("no delay", RATE): Case(lambda rig: run(rig.pair)),
        ("200 ns before each send", RATE): Case(lambda rig: run(rig.pair, 200)),
        ("200 µs before each write of the daemons", RATE): Case(lambda rig: run(rig.slowed_pair)),
    }


def tls(seconds: float) -> Cases:
    """TLS beside plain, and what failing handshakes cost a connection that is up."""

    def column(name: str, test: str, size: int) -> Case:
        def run(rig: Rig) -> Sample:
            pair = rig.tls_pair if name == TLS else rig.pair
            return measure.baseline("rds", test, size, seconds, pair)

        return Case(run)

    def p99(handshakes: int, spread: float, at_daemon: bool = True) -> Case:
        def run(rig: Rig) -> Sample:
            near, far = rig.tls_pair
            ends = ["--from", f"127.0.0.1@{near.socket}", "--to", f"127.0.0.2@{far.socket}"]
            with socket.create_server(("127.0.0.4", 0), backlog=handshakes) as bystander:
                to = ("127.0.0.2", far.tcp_port) if at_daemon else bystander.getsockname()
                with strangers.flood(to, handshakes, spread):
                    result = measure.rds_bench(rig.build, 2 * seconds, "latency", *ends)
            return Sample(result["latency"]["p99_us"])

        return Case(run)

    return {
        **{(name, c): column(name, *how) for c, how in COLUMNS.items() for name in (PLAIN, TLS)},
        ("TLS alone", P99): p99(0, 0),
        ("TLS beside 1,000 bad handshakes at once", P99): p99(1000, 0),
        ("TLS beside 1,000 bad handshakes, spread over the run", P99): p99(1000, 1.6 * seconds),
        ("TLS beside the same, sent to an idle listener", P99): p99(1000, 1.6 * seconds, False),
    }
