"""Turns measurements into Markdown tables and a chart."""

from __future__ import annotations

import math
import os
import platform
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

from measure import ROOT, Sample

Row = tuple[str, str]  # What was measured, and the column.
Results = dict[Row, list[Sample]]

PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/performance.svg"
RDSD, ZEROMQ, TCP = "rdsd, preloaded", "ZeroMQ", "TCP, a send a message"
ROUND_TRIP = "64 B round trip"


def number(value: float) -> str:
    for size, suffix in ((1e6, " M"), (1e4, " k")):
        if value >= size:
            return number(value / (1e6 if suffix == " M" else 1e3)) + suffix
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def middle(samples: Sequence[Sample]) -> float:
    return median(sample.value for sample in samples)


def with_spread(samples: Sequence[Sample], scale: float = 1) -> str:
    values = [sample.value for sample in samples]
    spread = (max(values) - min(values)) / 2 / middle(samples)
    return f"{number(middle(samples) * scale)} ±{spread:.0%}"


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
        loses = value > 1 if row[1] == ROUND_TRIP else value < 1
        return f"**{value:.2f}**" if loses else f"{value:.2f}"

    units = [f"{column}, {'µs' if column == ROUND_TRIP else 'messages/s'}" for column in columns]
    peers = [name for name in names if not name.startswith("rdsd")]
    return "\n\n".join(
        [
            f"{machine()}. Medians of {rounds} runs of {seconds} s, ± half their range.",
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


def lab(results: Mapping[tuple[str, str, str, int], Sequence[Sample]]) -> str:
    rows = []
    for transport, stack, test, size in results:
        if stack != "kernel":
            continue
        kernel, rdsd, limit = (
            results.get((transport, s, test, size)) for s in ("kernel", "rdsd", "perftest")
        )
        unit, scale = ("MB/s", 1e-6) if test == "rds_bw" else ("µs one way", 1e-3)
        figures = [with_spread(samples, scale) if samples else "" for samples in (kernel, rdsd)]
        ratio = f"{middle(rdsd) / middle(kernel):.2f}" if kernel and rdsd else "rdsd failed"
        name = f"{'TCP' if transport == 'tcp' else 'soft-RoCE'}, `{test}`, {size:,} B"
        rows.append([name, unit, *figures, ratio, number(middle(limit) * scale) if limit else ""])
    return table(["", "Unit", "Kernel RDS", "rdsd", "rdsd over kernel", "`ib_send_bw`"], rows)


def chart(results: Results) -> str:
    """A panel of bars for each column."""
    names, columns = axes(results)
    label, bar, line, panel = 160, 190, 20, 20 * (len(names) + 2)
    width, height = 2 * (label + bar + 70), panel * math.ceil(len(columns) / 2) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for index, column in enumerate(columns):
        left, top = index % 2 * width // 2, index // 2 * panel + line
        title = "µs, less is better" if column == ROUND_TRIP else "messages a second"
        parts.append(f'<text x="{left + 10}" y="{top}" font-weight="bold">{column}: {title}</text>')
        values = {
            name: middle(results[name, column]) for name in names if (name, column) in results
        }
        for place, (name, value) in enumerate(values.items(), 1):
            x, y, length = left + label, top + place * line, bar * value / max(values.values())
            colour = "#1a6fb5" if name.startswith("rdsd") else "#a0a6ad"
            parts += [
                f'<text x="{x - 6}" y="{y}" text-anchor="end">{name}</text>',
                f'<rect x="{x}" y="{y - 11}" width="{length:.1f}" height="14" fill="{colour}"/>',
                f'<text x="{x + length + 5:.1f}" y="{y}">{number(value)}</text>',
            ]
    return "\n".join([*parts, "</svg>", ""])


def update_page(part: str, text: str) -> None:
    start, end = f"<!-- {part} -->\n", f"\n<!-- end of {part} -->"
    before, rest = PAGE.read_text().split(start)
    PAGE.write_text(before + start + text + rest[rest.index(end) :])
