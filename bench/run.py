"""Runs rdsd and its peers interleaved, and prints medians, spread, ratios and CPU per message."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import cases
import measure
import report
from cases import Cases
from measure import Build, LabCase, Rig
from report import Results, Row

ON_THIS_HOST = {
    "peers": cases.peers,
    "languages": cases.languages,
    "shapes": cases.shapes,
    "tls": cases.tls,
    "operations": cases.operations,
    "delays": cases.delays,
}
PARTS = [*ON_THIS_HOST, "lab", "heuristics"]


@dataclass
class Options:
    parts: list[str] = field(default_factory=list)
    rounds: int = 5
    seconds: float = 0.5
    against: str | None = None
    only: list[str] = field(default_factory=list)
    no_peers: bool = False
    write: bool = False

    def is_partial(self) -> bool:
        return bool(self.only) or self.no_peers

    def wants(self, row: Row) -> bool:
        return not self.only or any(t.lower() in report.label(row).lower() for t in self.only)

    def cases_of(self, part: str) -> Cases:
        return {
            row: case
            for row, case in ON_THIS_HOST[part](self.seconds).items()
            if self.wants(row) and not (case.third_party and self.no_peers)
        }

    def lab_cases(self) -> list[LabCase]:
        return [case for case in cases.LAB if self.wants(report.lab_row(case))]

    def heuristic_cases(self) -> dict[str, Cases]:
        known = cases.peers(self.seconds) | cases.shapes(self.seconds)
        chosen = {
            name: {row: known[row] for row in rows if self.wants((name, report.label(row)))}
            for name, rows in cases.HEURISTICS.items()
        }
        return {name: rows for name, rows in chosen.items() if rows}

    def has_rows(self, part: str) -> bool:
        if part in ON_THIS_HOST:
            return bool(self.cases_of(part))
        return bool(self.lab_cases() if part == "lab" else self.heuristic_cases())


def interleave(chosen: Cases, builds: Sequence[Build], rounds: int) -> list[Results]:
    """The results of each build. The first's also have the cases that no other can run."""
    results: list[Results] = [{} for _ in builds]
    with ExitStack() as stack:
        rigs = [stack.enter_context(Rig(build)) for build in builds]
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
            for place, (row, case) in enumerate(chosen.items()):
                turns = list(zip(rigs, results, strict=True))
                if case.third_party or case.recent and builds[-1].binaries != builds[0].binaries:
                    turns = turns[:1]
                # A run inherits the caches and the clock speed of the last, so they alternate.
                for rig, own in reversed(turns) if (number + place) % 2 else turns:
                    own.setdefault(row, []).append(case.run(rig))
    return results


def run_on_this_host(
    part: str, options: Options, builds: Sequence[Build]
) -> tuple[str, list[Results]]:
    results = interleave(options.cases_of(part), builds, options.rounds)
    if options.is_partial():
        return report.listing(results[0]), results
    if part == "tls":
        return report.tls(results[0], options.rounds, options.seconds), results
    if part == "languages":
        return report.languages(results[0], options.rounds, options.seconds), results
    if part != "peers":
        return report.relative(results[0]), results
    if options.write:
        report.CHART.write_text(report.chart(results[0]))
    return report.comparison(results[0], options.rounds, options.seconds), results


def run_in_lab(options: Options, builds: Sequence[Build]) -> tuple[str, list[Results]]:
    chosen = options.lab_cases()
    # A whole round takes minutes.
    rounds = options.rounds if options.only else min(options.rounds, 3)
    measured = measure.lab(chosen, builds, not options.no_peers, rounds, 2)
    kernel, verbs, *results = (
        report.lab_results(chosen, measured[str(stack)])
        for stack in ["kernel", "perftest", *range(len(builds))]
    )
    text = report.listing(results[0]) if options.no_peers else report.lab(results[0], kernel, verbs)
    return text, results


def run_heuristics(options: Options) -> str:
    measured = {}
    for name, chosen in options.heuristic_cases().items():
        print(name, file=sys.stderr)
        # A shape runs ten times as long. The other rows get that time as more rounds, without
        # which a tenth is lost in the noise.
        shapes = any(unit == cases.RATE for _, unit in chosen)
        rounds = options.rounds * (1 if shapes else 10)
        measured[name] = interleave(chosen, [Build(), Build(without=name)], rounds)
    return report.heuristics(measured)


def parse_options() -> Options:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (all)")
    add("--rounds", type=int, help=f"runs of each case ({Options.rounds})")
    add("--seconds", type=float, help=f"length of a run ({Options.seconds})")
    add("--against", metavar="COMMIT", help="also run each rdsd row with this commit, and compare")
    add("--only", action="append", metavar="TEXT", help="only rows with this in their name")
    add("--no-peers", action="store_true", help="leave out ZeroMQ, TCP, UCX and the kernel")
    add("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args(namespace=Options())

    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if options.rounds < 1 or not options.seconds > 0:
        parser.error("--rounds and --seconds must be above 0")
    if options.write and options.is_partial():
        parser.error("--write needs whole tables, so it cannot go with --only or --no-peers")
    # Another commit may lack these.
    recent = ("heuristics", "languages", "tls", "operations")
    usual = [part for part in PARTS if part not in recent or not options.against]
    options.parts = [part for part in options.parts or usual if options.has_rows(part)]
    if not options.parts:
        parser.error(f"no row has {' or '.join(map(repr, options.only))} in its name")
    if os.environ.get("RDSD_WITHOUT") and (options.write or "heuristics" in options.parts):
        parser.error("unset RDSD_WITHOUT: --write and the part heuristics need the defaults")
    for part in options.parts:
        if options.write and not report.has_place_for(part):
            parser.error(f"{report.PAGE} has no markers for {part}")
    return options


def main() -> None:
    options = parse_options()
    builds = [Build(), Build.of_commit(options.against)] if options.against else [Build()]
    measure.build_helpers()
    print(report.machine(), end="\n\n")
    compared, flagged = 0, []
    for part in options.parts:
        results: list[Results] = []
        if part == "heuristics":
            text = run_heuristics(options)
        elif part == "lab":
            text, results = run_in_lab(options, builds)
        else:
            text, results = run_on_this_host(part, options, builds)
        print(text, end="\n\n", flush=True)
        if options.write:
            report.update_page(part, text)
        if options.against and results:
            new, old = results
            print(report.against(new, old, options.against), end="\n\n", flush=True)
            compared += len(old)
            flagged += report.below_floor(new, old)
    if options.against:
        print(f"{len(flagged)} of {compared} rows are below {report.FLOOR} of {options.against}.")
        for row in flagged:
            print(f"  {report.label(row)}")
        sys.exit(1 if flagged else 0)


if __name__ == "__main__":
    main()
