"""Shows results as Markdown tables and as a chart."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from .harness import Row


def _print_cells(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def _print_header(title: str, columns: Sequence[str]) -> None:
    print(f"\n### {title}\n")
    _print_cells(columns)
    _print_cells(["---", *["--:"] * (len(columns) - 1)])


def print_listing(title: str, columns: Sequence[str], lines: Iterable[Iterable[str]]) -> None:
    _print_header(title, columns)
    for cells in lines:
        _print_cells(cells)


def print_table(
    title: str, names: Sequence[str], rows: Iterable[Row], per_second: bool = False, has_ceiling: bool = False
) -> list[Row]:
    """Prints each row as soon as it is measured, and returns those that have a ratio."""
    _print_header(title, ["Workload", *names, "Ratio", "Target", *["Of ceiling (GFLOP/s or GB/s)"] * has_ceiling])
    printed = []
    for row in rows:
        figures = {name: 1 / seconds if per_second else 1000 * seconds for name, seconds in row.seconds.items()}
        cells = [figure(figures[name]) + _cosine(row.cosines.get(name)) if name in figures else "" for name in names]
        share = f"{row.ceiling_share:.0%} ({row.ceiling:.0f})" if row.ceiling_share else ""
        _print_cells([row.name, *cells, *_verdict(row), *[share] * has_ceiling])
        printed.append(row)
    return [row for row in printed if row.best_peer]


def _verdict(row: Row) -> list[str]:
    if not row.best_peer:
        return ["", ""]
    return [f"{row.ratio:.2f}×", f"{row.target:g}×{'' if row.met else ', short'}" if row.target else ""]


def figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _cosine(cosine: float | None) -> str:
    """Rounded down, with two digits past its nines."""
    if cosine is None:
        return ""
    digits = min(7, 2 + int(-math.log10(max(1 - cosine, 1e-7))))
    return f" ({math.floor(cosine * 10**digits) / 10**digits:.{digits}f})"


def draw_chart(tables: Mapping[str, Sequence[Row]], caption: str, file: Path) -> None:
    """For users, so it shows no targets."""
    from matplotlib.figure import Figure

    heights = [len(rows) + 1 for rows in tables.values()]
    figure = Figure(figsize=(9, 1 + 0.27 * sum(heights)), layout="constrained")
    plots = figure.subplots(len(tables), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for plot, (title, rows) in zip(plots, tables.items(), strict=True):
        bars = plot.barh([row.name for row in rows], [row.ratio for row in rows], color="#2a7ab0")
        plot.bar_label(bars, [f"{row.ratio:.2f}× {row.best_peer}" for row in rows], padding=3, fontsize=8)
        plot.margins(x=0.35)  # room for the labels
        plot.axvline(1, color="grey", linewidth=0.8, zorder=0)
        plot.set_title(title, loc="left", fontsize=10, fontweight="bold")
        plot.invert_yaxis()
    legend = "The fastest peer's time over ours. Past the line at 1, opserve is faster."
    figure.supxlabel(f"{legend}\n{caption}", fontsize=10)
    figure.savefig(file, dpi=100)
