"""Runs rdsd and its peers interleaved, and prints medians, spread, ratios and CPU per message."""

from __future__ import annotations

import argparse
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import measure
import report
from measure import Sample
from report import Results, Row

COLUMNS = {
    report.ROUND_TRIP: ("lat", 64),
    "64 B": ("rate", 64),
    "8 KiB": ("rate", 8192),
    "1 MiB": ("rate", 1 << 20),
}
Cases = dict[Row, Callable[[], Sample]]


def interleave(cases: Mapping[Row, Callable[[], Sample]], rounds: int) -> Results:
    results: Results = defaultdict(list)
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for row, case in cases.items():
            results[row].append(case())
    return results


def api(seconds: float, test: str, *arguments: object, figure: str = "p50_us") -> Sample:
    result = measure.rds_bench(seconds, test, *arguments)
    value = (
        result["stream"]["messages_per_second"] if test == "stream" else result["latency"][figure]
    )
    cpu = result["cpu_ns_per_message"]
    return Sample(value, cpu and cpu / 1000)


def compare(seconds: float, rounds: int) -> Results:
    """rdsd beside its peers, in every column."""
    with (
        measure.daemons(["127.0.0.1"], ["127.0.0.2"]) as pair,
        measure.daemons([]) as single,
    ):
        cases: Cases = {}
        for column, (test, size) in COLUMNS.items():
            run = partial(measure.baseline, test=test, size=size, seconds=seconds)
            own = partial(api, seconds, "latency" if test == "lat" else "stream", "--size", size)
            cases[report.RDSD, column] = partial(run, "rds", pair=pair)
            cases[report.ZEROMQ, column] = partial(run, "zmq")
            cases[report.TCP, column] = partial(run, "tcp")
            if test == "rate":
                cases["TCP, 64 KiB writes", column] = partial(run, "tcp-batched")
            if shutil.which("ucx_perftest"):
                cases["UCX over TCP", column] = partial(measure.ucx, test, size)
            cases["rdsd, Rust API", column] = partial(own, "--spawn")
            cases["rdsd, same host", column] = partial(run, "rds", pair=single)
        return interleave(cases, rounds)


def shapes(seconds: float, rounds: int) -> Results:
    """Many peers, many sockets, and latency under load."""
    # A thousand connections take a second or two to grow their queues.
    stream = partial(api, 10 * seconds, "stream", "--spawn")
    p99 = partial(api, 2 * seconds, figure="p99_us")
    rates = {
        "one connection": stream,
        "one to 8": partial(stream, "--receivers", 8),
        "8 to one": partial(stream, "--senders", 8),
        "1,000 connections, 40 to 25": partial(stream, "--senders", 40, "--receivers", 25),
        "1,000 connections, one to 1,000": partial(stream, "--receivers", 1000),
        "1,000 connections, 1,000 to one": partial(stream, "--senders", 1000),
        "one connection beside 5,000 idle sockets": partial(stream, "--idle", 5000),
    }
    cases: Cases = {(name, "64 B messages/s"): case for name, case in rates.items()}
    cases["alone", "p99 round trip, µs"] = partial(p99, "latency", "--spawn")
    cases["beside a stream of 64 KiB messages", "p99 round trip, µs"] = partial(
        p99, "loaded", "--spawn"
    )
    cases["100 idle connections", "% of a core"] = partial(measure.idle_share, 100, 3)
    return interleave(cases, rounds)


def delays(seconds: float, rounds: int) -> Results:
    """The same benchmark with a delay put into the send path on purpose."""
    addresses = ["127.0.0.1"], ["127.0.0.2"]
    slow = {"LD_PRELOAD": str(measure.HELPERS / "delay.so"), "DELAY_NS": "200000"}
    run = partial(measure.baseline, "rds", "rate", 64, seconds)
    with measure.daemons(*addresses) as pair, measure.daemons(*addresses, env=slow) as slowed:
        cases = {
            "no delay": partial(run, pair),
            "200 ns before each send": partial(run, pair, 200),
            "200 µs before each write of the daemons": partial(run, slowed),
        }
        return interleave({(name, "64 B messages/s"): case for name, case in cases.items()}, rounds)


def main() -> None:
    parts = ["peers", "shapes", "delays", "lab"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (all)")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each case (5)")
    parser.add_argument("--seconds", type=float, default=0.5, help="length of a run (0.5)")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")

    measure.build_helpers()
    print(report.machine(), end="\n\n")
    for part in args.parts or parts:
        if part == "peers":
            results = compare(args.seconds, args.rounds)
            text = report.comparison(results, args.rounds, args.seconds)
            if args.write:
                report.CHART.write_text(report.chart(results))
        elif part == "lab":
            text = report.lab(measure.lab(min(args.rounds, 3), 2))
        else:
            cases = shapes if part == "shapes" else delays
            text = report.relative(cases(args.seconds, args.rounds))
        print(text, end="\n\n", flush=True)
        if args.write:
            report.update_page(part, text)


if __name__ == "__main__":
    main()
