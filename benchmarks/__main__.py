"""Runs the benchmark and prints its tables in Markdown. Run nothing else meanwhile."""

import argparse
import os
import platform
import re
import shutil
from pathlib import Path

from opserve_engine import Engine, _native, usable_cpus

from . import growth, libraries, memory, model
from .harness import compare
from .kernels import KERNELS
from .report import draw_chart, print_cells, print_header, print_table
from .serving import SERVING, compare_servers

TABLES = ["kernels", "model", "serving", "memory", "growth"]
# What holds each library to AVX2. ONNX Runtime has no such switch, so it is left out where that would matter.
AVX2_ONLY = {
    "OPSERVE_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return found[1] if found else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--only", default="", help="a pattern that a workload's name must hold")
    parser.add_argument("--rounds", type=int, default=15, help="the last three tables take a third as many")
    parser.add_argument("--threads", type=int, default=usable_cpus())
    parser.add_argument("--avx2", action="store_true", help="hold every library to AVX2")
    parser.add_argument("--chart", type=Path, help="draw the ratios in this picture file")
    args = parser.parse_args()
    if "serving" in args.tables and not shutil.which("wrk"):
        parser.error("the serving table needs the program wrk: install it, or choose other --tables")
    left_out = "ONNX Runtime" if args.avx2 and "avx512" in _native.instruction_sets() else None
    os.environ.update(AVX2_ONLY if args.avx2 else {})
    isa = Engine(threads=1).isa
    print(caption := f"{processor()}, {isa}, {args.threads} threads")
    long_rounds = -(-args.rounds // 3)
    ceiling, tables = _native.Runtime(isa, args.threads).fma_ceiling, {}

    for table, workloads, peers in (
        ("kernels", KERNELS, libraries.LIBRARIES),
        ("model", [*model.MODELS, model.BFLOAT16] if model.runs_bfloat16() else model.MODELS, model.LIBRARIES),
    ):
        if table in args.tables:
            peers = {name: library for name, library in peers.items() if name != left_out}
            chosen = [workload for workload in workloads if re.search(args.only, workload.name)]
            rows = compare(chosen, peers, args.threads, args.rounds, ceiling)
            tables[table.title()] = print_table(f"{table.title()}, in ms", list(peers), rows)
    if "model" in args.tables:
        extra = growth.new_length_seconds(args.threads)
        print(f"\nMiniLM's first call at a new length takes {1000 * extra:.2f} ms more than a repeat.")
        how = "" if model.runs_bfloat16() else ", with the instructions imitated"
        print(f"In bfloat16 its embeddings keep a cosine of {model.bfloat16_cosine(args.threads):.5f} or more{how}.")
    if "serving" in args.tables:
        rows = compare_servers([each for each in SERVING if re.search(args.only, each.name)], args.threads, long_rounds)
        names = ["opserve", "mosec", "mosec, batching", "FastAPI"]
        tables["Serving"] = print_table("Serving, in requests a second", names, rows, per_second=True)
    if "memory" in args.tables:
        print_header("Memory", memory.COLUMNS)
        for cells in memory.large_calls(args.threads, long_rounds):
            print_cells(cells)
    if "growth" in args.tables:
        print_header("Growth", ["Workload", "Grown to", "Work", "Time"])
        for cells in growth.tenfold(args.threads, long_rounds):
            print_cells(cells)
    if args.chart:
        draw_chart({title: rows for title, rows in tables.items() if rows}, caption, args.chart)


if __name__ == "__main__":
    main()
