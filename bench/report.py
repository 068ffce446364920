"""Turns measurements into Markdown tables and a chart."""

from __future__ import annotations

import math
import os
import platform
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

from measure import ROOT, LabCase, Sample

Row = tuple[str, str]  # What was measured, and the column.
Results = dict[Row, list[Sample]]

PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/performance.svg"
RDSD, ZEROMQ, TCP = "rdsd, preloaded", "ZeroMQ", "TCP, a send a message"
PLAIN, TLS = "plain", "TLS"
OVER_TCP = " over TCP"
ROUND_TRIP, QUIET, P99 = "64 B round trip", "quiet round trip", "p99 round trip, µs"
TRIPS = {ROUND_TRIP, QUIET}
IDLE, ONE_WAY = "% of a core", "µs one way"
LOWER_IS_BETTER = {*TRIPS, P99, IDLE, ONE_WAY}
# A row is flagged if it is below this, against another commit.
FLOOR = 0.9


def number(value: float) -> str:
    for size, suffix in ((1e6, " M"), (1e4, " k")):
        if value >= size:
            return number(value / (1e6 if suffix == " M" else 1e3)) + suffix
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def middle(samples: Sequence[Sample]) -> float:
    return median(sample.value for sample in samples)


def with_spread(samples: Sequence[Sample]) -> str:
    if not samples:
        return "failed"
    values = [sample.value for sample in samples]
    spread = (max(values) - min(values)) / 2 / middle(samples)
    return f"{number(middle(samples))} ±{spread:.0%}"


def cpu(samples: Sequence[Sample]) -> str:
    known = [sample.cpu for sample in samples if sample.cpu is not None]
    return number(median(known)) if known else ""


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    model = found[1] if found else platform.machine()
    linux = platform.release().split("-")[0]
    control = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    return f"{os.cpu_count()} cores of {model}, Linux {linux}, TCP with `{control}`"


def method(rounds: int, seconds: float) -> str:
    return f"{machine()}. Medians of {rounds} runs of {seconds} s, ± half their range."


def with_unit(column: str) -> str:
    return f"{column}, {'µs' if column in TRIPS else 'messages/s'}"


def axes(results: Results) -> tuple[list[str], list[str]]:
    names = sorted(
        {name: None for name, _ in results}, key=lambda name: not name.startswith("rdsd")
    )
    return names, list({column: None for _, column in results})


def comparison(results: Results, rounds: int, seconds: float) -> str:
    names, columns = axes(results)

    def grid(
        corner: str, head: Sequence[str], rows: Sequence[str], cell: Callable[[Row], str]
    ) -> str:
        cells = ([cell((n, c)) if (n, c) in results else "" for c in columns] for n in rows)
        return table(
            [corner, *head], ([name, *line] for name, line in zip(rows, cells, strict=True))
        )

    def ratio(row: Row) -> str:
        value = middle(results[RDSD, row[1]]) / middle(results[row])
        loses = value > 1 if row[1] in TRIPS else value < 1
        return f"**{value:.2f}**" if loses else f"{value:.2f}"

    units = [with_unit(column) for column in columns]
    peers = [name for name in names if not name.startswith("rdsd")]
    return "\n\n".join(
        [
            method(rounds, seconds),
            grid("", units, names, lambda row: with_spread(results[row])),
            "The preloaded figure over each peer's. The peer wins where it is bold.",
            grid("", columns, peers, ratio),
            "CPU microseconds for each message or round trip, over all processes.",
            grid("", columns, names, lambda row: cpu(results[row])),
        ]
    )


def relative(results: Results) -> str:
    """Each case against the first that has the same unit."""
    first: dict[str, float] = {}
    rows = []
    for (name, unit), samples in results.items():
        ratio = f"{middle(samples) / first[unit]:.2f}" if unit in first else ""
        first.setdefault(unit, middle(samples))
        rows.append([name, unit, with_spread(samples), ratio, cpu(samples)])
    return table(["Case", "Unit", "Median", "Ratio to the first", "CPU µs a message"], rows)


def tls(results: Results, rounds: int, seconds: float) -> str:
    """TLS against plain in each column, and then the rows that have no plain one."""
    rows = (
        [
            with_unit(column),
            with_spread(results[PLAIN, column]),
            with_spread(samples),
            f"{middle(samples) / middle(results[PLAIN, column]):.2f}",
        ]
        for (name, column), samples in results.items()
        if name == TLS
    )
    return "\n\n".join(
        [
            method(rounds, seconds),
            table(["", PLAIN, TLS, "TLS over plain"], rows),
            relative({row: samples for row, samples in results.items() if row[1] == P99}),
        ]
    )


def languages(results: Results, rounds: int, seconds: float) -> str:
    """Each library against its language's TCP socket."""
    rows = (
        [
            name,
            with_unit(column),
            with_spread(samples),
            with_spread(results[name + OVER_TCP, column]),
            f"{middle(samples) / middle(results[name + OVER_TCP, column]):.2f}",
        ]
        for (name, column), samples in results.items()
        if not name.endswith(OVER_TCP)
    )
    grid = table(["Language", "Measure", "rdsd", "TCP", "rdsd over TCP"], rows)
    return f"{method(rounds, seconds)}\n\n{grid}"


def label(row: Row) -> str:
    """A row's name in the tables that mix parts, and for `--only`."""
    return ": ".join(row)


def listing(results: Results) -> str:
    rows = ([label(row), with_spread(samples), cpu(samples)] for row, samples in results.items())
    return table(["Row", "Median", "CPU µs a message"], rows)


def advantage(row: Row, first: Results, second: Results) -> float:
    """The ratio of the medians, above 1 where `first` is better. 0 if either has no figure."""
    if not (first[row] and second[row]):
        return 0
    ratio = middle(first[row]) / middle(second[row])
    return 1 / ratio if row[1] in LOWER_IS_BETTER else ratio


def below_floor(new: Results, old: Results) -> list[Row]:
    return [row for row in old if advantage(row, new, old) < FLOOR]


def against(new: Results, old: Results, commit: str) -> str:
    flagged = below_floor(new, old)
    rows = (
        [
            label(row),
            with_spread(new[row]),
            with_spread(old[row]),
            f"{advantage(row, new, old):.2f}" + f" **below {FLOOR}**" * (row in flagged),
        ]
        for row in old
    )
    return table(["Row", "This checkout", commit, "Ratio, above 1 is better"], rows)


def heuristics(measured: Mapping[str, Sequence[Results]]) -> str:
    """From each heuristic's results with it on, and with it off."""
    rows = (
        [
            f"`{name}`",
            label(row),
            str(len(on[row])),
            with_spread(on[row]),
            with_spread(off[row]),
            f"{advantage(row, on, off) - 1:+.0%}",
        ]
        for name, (on, off) in measured.items()
        for row in on
    )
    head = ["Heuristic", "Row", "Runs", "On", "Off", "Gain"]
    return f"{machine()}. Medians, ± half their range.\n\n{table(head, rows)}"


def lab_row(case: LabCase) -> Row:
    name = f"{'TCP' if case.transport == 'tcp' else 'soft-RoCE'}, `{case.test}`, {case.size:,} B"
    return name, "MB/s" if case.test == "rds_bw" else ONE_WAY


def lab_results(cases: Sequence[LabCase], measured: Mapping[LabCase, Sequence[Sample]]) -> Results:
    """One stack's figures in the units of their rows. A case that failed has no samples."""
    scales = {"rds_bw": 1e-6, "rds_lat": 1e-3}
    return {
        lab_row(case): [Sample(s.value * scales[case.test]) for s in measured.get(case, [])]
        for case in cases
    }


def lab(rdsd: Results, kernel: Results, verbs: Results) -> str:
    rows = []
    for row, own in rdsd.items():
        ratio = f"{middle(own) / middle(kernel[row]):.2f}" if own and kernel[row] else ""
        limit = number(middle(verbs[row])) if verbs[row] else ""
        rows.append([*row, with_spread(kernel[row]), with_spread(own), ratio, limit])
    return table(["", "Unit", "Kernel RDS", "rdsd", "rdsd over kernel", "`ib_send_bw`"], rows)


def chart(results: Results) -> str:
    """A panel of bars for each column."""
    names, columns = axes(results)
    margin, bar, line, panel = 160, 190, 20, 20 * (len(names) + 2)
    width, height = 2 * (margin + bar + 70), panel * math.ceil(len(columns) / 2) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for index, column in enumerate(columns):
        left, top = index % 2 * width // 2, index // 2 * panel + line
        title = "µs, less is better" if column in TRIPS else "messages a second"
        parts.append(f'<text x="{left + 10}" y="{top}" font-weight="bold">{column}: {title}</text>')
        values = {
            name: middle(results[name, column]) for name in names if (name, column) in results
        }
        for place, (name, value) in enumerate(values.items(), 1):
            x, y, length = left + margin, top + place * line, bar * value / max(values.values())
            colour = "#1a6fb5" if name.startswith("rdsd") else "#a0a6ad"
            parts += [
                f'<text x="{x - 6}" y="{y}" text-anchor="end">{name}</text>',
                f'<rect x="{x}" y="{y - 11}" width="{length:.1f}" height="14" fill="{colour}"/>',
                f'<text x="{x + length + 5:.1f}" y="{y}">{number(value)}</text>',
            ]
    return "\n".join([*parts, "</svg>", ""])


def markers(part: str) -> tuple[str, str]:
    return f"<!-- {part} -->\n", f"<!-- end of {part} -->"


def has_place_for(part: str) -> bool:
    return all(marker in PAGE.read_text() for marker in markers(part))


def update_page(part: str, text: str) -> None:
    start, end = markers(part)
    before, rest = PAGE.read_text().split(start)
    PAGE.write_text(f"{before}{start}{text}\n{rest[rest.index(end) :]}")
