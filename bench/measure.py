"""Starts daemons and peers, and takes one measurement at a time."""

from __future__ import annotations

import json
import os
import random
import resource
import shlex
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
BINARIES = TARGET / "release"
HELPERS = TARGET / "bench"
# Between the round trips of a quiet service.
PAUSE_US = 2000


@dataclass(frozen=True)
class Sample:
    """Messages a second or microseconds, and the CPU microseconds that each message took."""

    value: float
    cpu: float | None = None


@dataclass(frozen=True)
class Daemon:
    socket: Path
    pid: int
    preload: Path
    tcp_port: int

    def cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self.pid}/task").iterdir()
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


@dataclass(frozen=True)
class Build:
    """The programs under test, and the heuristic, if any, that their daemons go without."""

    binaries: Path = BINARIES
    without: str = ""

    @staticmethod
    def of_commit(commit: str) -> Build:
        command = [str(ROOT / "tests/compat/build-commit"), commit, "release"]
        built = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if built.returncode:
            raise SystemExit(f"cannot build {commit}")
        return Build(Path(built.stdout.rstrip("\n")) / "target/release")

    def example(self, name: str) -> Path:
        return self.binaries / "examples" / name

    def env(self) -> dict[str, str]:
        return {"RDSD_WITHOUT": self.without} if self.without else {}


def build_helpers() -> None:
    HELPERS.mkdir(parents=True, exist_ok=True)
    library = str(BINARIES / "librds_c.a")
    for output, arguments in (
        ("baseline", ["baseline.c", "-lzmq"]),
        ("baseline-c", ["-DLIBRDSD", "-I../bindings/c", "baseline.c", library, "-lzmq", "-lm"]),
        ("operations", ["operations.c"]),
        ("delay.so", ["-shared", "-fPIC", "delay.c", "-ldl"]),
    ):
        command = ["cc", "-O2", "-o", str(HELPERS / output), *arguments]
        subprocess.run(command, cwd=ROOT / "bench", check=True)
    go = ["go", "build", "-buildvcs=false", "-o", str(HELPERS / "baseline-go")]
    subprocess.run(go, cwd=ROOT / "bench/go", env={**os.environ, "CGO_ENABLED": "0"}, check=True)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def output_of(command: Sequence[object], env: Mapping[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    full = {**os.environ, **(env or {})}
    return subprocess.check_output(words, env=full, text=True, timeout=300)


@contextmanager
def daemons(
    build: Build, *addresses: Sequence[str], env: Mapping[str, str] | None = None, tls: bool = False
) -> Iterator[list[Daemon]]:
    """One daemon for each list of addresses. Only the TCP port and `tls` are not the defaults."""
    port = free_port()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(dir="/dev/shm")))
        started = []
        certs = [build.binaries / "rds-ctl", "certs", "--dir", folder]
        if tls:
            output_of([*certs, "ca"])
        for number, own in enumerate(addresses):
            path = folder / f"{number}.sock"
            command = [str(build.binaries / "rdsd"), "--socket", str(path)]
            command += ["--set", f"tcp.port={port}", "--set", "log.level=error"]
            command += [word for address in own for word in ("--listen", address)]
            if tls:
                output_of([*certs, "host", *own, "--name", number])
                files = {"certificate": f"{number}.pem", "key": f"{number}.key", "ca": "ca.pem"}
                command += [f"--set=tls.{key}={folder / name}" for key, name in files.items()]
            process = stack.enter_context(
                subprocess.Popen(command, env={**os.environ, **build.env(), **(env or {})})
            )
            stack.callback(process.terminate)
            while not path.exists():
                if process.poll() is not None:
                    raise RuntimeError("rdsd did not start")
                time.sleep(0.01)
            started.append(Daemon(path, process.pid, build.binaries / "librds_preload.so", port))
        yield started


class Rig(ExitStack):
    """A build, with the daemons that its cases share. Each starts when it is first needed."""

    def __init__(self, build: Build) -> None:
        super().__init__()
        self.build = build

    @cached_property
    def single(self) -> list[Daemon]:
        return self.enter_context(daemons(self.build, []))

    @cached_property
    def pair(self) -> list[Daemon]:
        return self.enter_context(daemons(self.build, ["127.0.0.1"], ["127.0.0.2"]))

    @cached_property
    def tls_pair(self) -> list[Daemon]:
        return self.enter_context(daemons(self.build, ["127.0.0.1"], ["127.0.0.2"], tls=True))

    @cached_property
    def slowed_pair(self) -> list[Daemon]:
        """Its daemons spin for 200 µs before each write."""
        slow = {"LD_PRELOAD": str(HELPERS / "delay.so"), "DELAY_NS": "200000"}
        return self.enter_context(daemons(self.build, ["127.0.0.1"], ["127.0.0.2"], env=slow))


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def baseline(
    mode: str, test: str, size: int, seconds: float, pair: Sequence[Daemon] = (), delay_ns: int = 0
) -> Sample:
    """One run of baseline.c. In `rds` mode it is preloaded, and its two sides use `pair`.

    The test `quiet` is `lat` with a pause before each round trip.
    """
    if test == "quiet":
        return run_helper(["baseline", mode, "lat", size], seconds, pair, pause_us=PAUSE_US)
    return run_helper(["baseline", mode, test, size], seconds, pair, delay_ns)


def rust_calls(build: Build, calls: str, size: int, seconds: float, pair: Sequence[Daemon]) -> Sample:
    """One run of the example `rate`, which does what baseline.c does through the Rust API."""
    return run_helper([build.example("rate"), calls, size], seconds, pair, preloaded=False)


def library(language: str, test: str, size: int, seconds: float, pair: Sequence[Daemon]) -> Sample:
    """One run of a language's baseline: with its library if given a `pair`, or else over TCP."""
    programs: dict[str, list[object]] = {
        "C": ["baseline-c" if pair else "baseline"],
        "Go": ["baseline-go"],
        "Python": [sys.executable, ROOT / "bench/baseline.py"],
    }
    words = [*programs[language], "rds" if pair else "tcp", test, size]
    return run_helper(words, seconds, pair, preloaded=False)


def run_helper(
    words: Sequence[object],
    seconds: float,
    pair: Sequence[Daemon],
    delay_ns: int = 0,
    pause_us: int = 0,
    preloaded: bool = True,
) -> Sample:
    """One run of a program that prints a rate, or microseconds if it is given `lat`."""
    env = {"PAUSE_US": str(pause_us), "PYTHONPATH": str(ROOT / "bindings/python")}
    if pair:
        libraries = [HELPERS / "delay.so"] * bool(delay_ns) + [pair[0].preload] * preloaded
        env |= {
            "LD_PRELOAD": " ".join(map(str, libraries)),
            "DELAY_NS": str(delay_ns),
            "RDSD_SOCKET": str(pair[0].socket),
            "PEER_RDSD_SOCKET": str(pair[-1].socket),
        }

    def cpu() -> float:
        return children_cpu() + sum(daemon.cpu_seconds() for daemon in pair)

    before = cpu()
    value = float(output_of([HELPERS / str(words[0]), *words[1:], seconds], env).split()[0])
    per_second = (cpu() - before) / seconds
    return Sample(value, per_second * (value + pause_us if "lat" in words else 1e6 / value))


def ucx(test: str, size: int) -> Sample:
    """ucx_perftest over TCP on loopback. It polls without a pause, on both sides."""
    env = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "UCX_LOG_LEVEL": "error"}
    common = ["ucx_perftest", "-p", str(free_port())]
    count = max(500, min(30_000, (1 << 29) // size))
    kind = "tag_lat" if test == "lat" else "tag_bw"
    client = [*common, "127.0.0.1", "-t", kind, "-s", size, "-n", count, "-w", count // 10]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(common, env={**os.environ, **env}, stdout=quiet, stderr=quiet) as server:
        try:
            time.sleep(0.3)
            fields = output_of([*client, "-f", "-v"], env).split("\n")[-2].split(",")
        finally:
            server.terminate()
    # Its latency is half a round trip.
    value = 2 * float(fields[1]) if test == "lat" else float(fields[-1])
    return Sample(value, 2 * (value if test == "lat" else 1e6 / value))


def rds_bench(build: Build, seconds: float, *arguments: object) -> dict[str, Any]:
    """The result of one test of rds-bench, which uses the Rust API and its own daemons."""
    command = [build.binaries / "rds-bench", "--json", "--quiet", "--time", seconds, *arguments]
    result: dict[str, Any] = json.loads(output_of(command, {"TMPDIR": "/dev/shm", **build.env()}))
    return result


def idle_share(build: Build, connections: int, seconds: float) -> Sample:
    """The percentage of a core that a daemon uses to keep idle connections alive."""
    network = f"127.{random.randrange(1, 250)}.{random.randrange(250)}"
    far = [f"{network}.{2 + number}" for number in range(connections)]
    with daemons(build, [f"{network}.1"], far) as (near, _):
        for address in far:
            ping = [build.binaries / "rds-ping", "-c", 1, address]
            output_of(ping, {"RDSD_SOCKET": str(near.socket)})
        time.sleep(2)
        before = near.cpu_seconds()
        time.sleep(seconds)
        return Sample(100 * (near.cpu_seconds() - before) / seconds)


@dataclass(frozen=True)
class LabCase:
    transport: str
    test: str
    size: int


def lab(
    cases: Sequence[LabCase], builds: Sequence[Build], peers: bool, rounds: int, seconds: int
) -> dict[str, dict[LabCase, list[Sample]]]:
    """Bytes a second, or nanoseconds one way, for `kernel`, `perftest` and each build's number."""
    names = " ".join(f"{case.transport}:{case.test}:{case.size}" for case in cases)
    words = [ROOT / "bench/guest", rounds, seconds, names, "peers" if peers else "alone"]
    guest = shlex.join(map(str, [*words, *(build.binaries for build in builds)]))
    env = {**os.environ, "LAB_TIMEOUT": str(600 + 100 * rounds * len(builds))}
    text = subprocess.check_output([str(ROOT / "tests/lab/pair"), guest, guest], env=env, text=True)
    results: dict[str, dict[LabCase, list[Sample]]] = defaultdict(dict)
    for line in text.splitlines():
        match line.split():
            case [_, "result", transport, stack, test, size, figure] if float(figure) > 0:
                case = LabCase(transport, test, int(size))
                results[stack].setdefault(case, []).append(Sample(float(figure)))
            case [_, "result", *_]:
                print(f"qperf gave no figure: {line}", file=sys.stderr)
    return results
