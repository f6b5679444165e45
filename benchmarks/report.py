"""Shows results as Markdown tables and as a chart."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from .harness import Row


def print_cells(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_header(title: str, columns: Sequence[str]) -> None:
    print(f"\n### {title}\n")
    print_cells(columns)
    print_cells(["---", *["--:"] * (len(columns) - 1)])


def print_listing(title: str, columns: Sequence[str], lines: Iterable[Iterable[str]]) -> None:
    print_header(title, columns)
    for cells in lines:
        print_cells(cells)


def print_table(
    title: str, names: Sequence[str], rows: Iterable[Row], per_second: bool = False, has_ceiling: bool = False
) -> list[Row]:
    """Prints each row as soon as it is measured."""
    print_header(title, ["Workload", *names, "Ratio", "Target", *["Of ceiling (GFLOP/s)"] * has_ceiling])
    printed = []
    for row in rows:
        figures = {name: 1 / seconds if per_second else 1000 * seconds for name, seconds in row.seconds.items()}
        cells = [figure(figures[name]) + _cosine(row.cosines.get(name)) if name in figures else "" for name in names]
        share = f"{row.ceiling_share:.0%} ({row.ceiling:.0f})" if row.ceiling_share else ""
        print_cells([row.name, *cells, *verdict(row), *[share] * has_ceiling])
        printed.append(row)
    return printed


def verdict(row: Row) -> list[str]:
    return [f"{row.ratio:.2f}×", f"{row.target:g}×{'' if row.met else ', short'}"]


def figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _cosine(cosine: float | None) -> str:
    """Rounded down, with two digits past its nines."""
    if cosine is None:
        return ""
    digits = min(7, 2 + int(-math.log10(max(1 - cosine, 1e-7))))
    return f" ({math.floor(cosine * 10**digits) / 10**digits:.{digits}f})"


def draw_chart(tables: Mapping[str, Sequence[Row]], caption: str, file: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(rows) + 1 for rows in tables.values()]
    figure = Figure(figsize=(9, 1 + 0.27 * sum(heights)), layout="constrained")
    plots = figure.subplots(len(tables), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for plot, (title, rows) in zip(plots, tables.items(), strict=True):
        names = [row.name for row in rows]
        bars = plot.barh(
            names, [row.ratio for row in rows], color=["#2a7ab0" if row.met else "#e0a030" for row in rows]
        )
        plot.bar_label(bars, [f"{row.ratio:.2f}× {row.best_peer}" for row in rows], label_type="center", fontsize=8)
        plot.scatter([row.target for row in rows], names, marker="|", s=150, color="black")
        plot.axvline(1, color="grey", linewidth=0.8, zorder=0)
        plot.set_title(title, loc="left", fontsize=10, fontweight="bold")
        plot.invert_yaxis()
    legend = "The fastest peer's time over ours. A tick is the target, and amber is short of it."
    figure.supxlabel(f"{legend}\n{caption}", fontsize=10)
    figure.savefig(file, dpi=100)
