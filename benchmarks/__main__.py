"""Runs the benchmark and prints its tables in Markdown. Run nothing else meanwhile."""

import argparse
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

from opserve_engine import Engine, _native, usable_cpus
from opserve_service.settings import Settings

from . import (
    accuracy,
    agents,
    architectures,
    generation,
    gguf_files,
    growth,
    images,
    integers,
    interfaces,
    large_model,
    libraries,
    memory,
    model,
    speech,
    text,
    vision_and_speech,
)
from .checkpoints import SMOLLM2_1_7B, Checkpoint
from .harness import Library, Row, Workload, compare, processor
from .kernels import KERNELS
from .report import draw_chart, print_listing, print_table
from .serving import SERVING, compare_servers

TABLES = [
    "kernels",
    "model",
    "integers",
    "text",
    "onnx",
    "images",
    "speech",
    "generation",
    "agents",
    "accuracy",
    "large-model",
    "serving",
    "interfaces",
    "memory",
    "growth",
]
PRECISIONS = get_args(get_args(Settings.model_fields["precision"].annotation)[0])
# What holds each library to AVX2. ONNX Runtime has no such switch, so it is left out where that would matter.
AVX2_ONLY = {
    "OPSERVE_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "CT2_FORCE_CPU_ISA": "AVX2",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--tables",
        nargs="+",
        choices=[*TABLES, "gguf", "architectures", "8b"],
        default=TABLES,
        help="three run only when named: gguf has opserve serve the very files that llama.cpp does, "
        "architectures times mixtures and hybrids on random weights, which takes 35 GB of disk, "
        "and 8b quantises and serves an 8B in 8 GB of memory, which takes 38 GB of disk",
    )
    parser.add_argument("--only", default="", help="a pattern that a workload's name must hold")
    parser.add_argument("--rounds", type=int, default=15, help="the tables from text on take a third as many")
    parser.add_argument("--threads", type=int, default=usable_cpus())
    parser.add_argument("--avx2", action="store_true", help="hold every library to AVX2")
    parser.add_argument(
        "--llama-server", default="llama-server", help="llama.cpp's server, as a peer, with llama-quantize beside it"
    )
    language = parser.add_argument_group("the generation, agents, accuracy and gguf tables")
    language.add_argument("--model", type=Checkpoint, default=SMOLLM2_1_7B, help="a folder, or a name on the Hub")
    integer_weights = [each for each in ("int8", "int4") if each in PRECISIONS]
    language.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=integer_weights, help="opserve's")
    language.add_argument("--formats", nargs="*", default=gguf_files.FORMATS, help="llama.cpp's, for a SmolLM2")
    language.add_argument("--chats", type=int, help="how many of the dozen a row takes: a fifth of --rounds by default")
    parser.add_argument("--chart", type=Path, help="draw the ratios in this picture file")
    args = parser.parse_args()
    if {"serving", "text"} & set(args.tables) and not shutil.which("wrk"):
        parser.error("the serving and text tables need the program wrk: install it, or choose other --tables")
    program = shutil.which(args.llama_server)
    if not program and (args.llama_server != parser.get_default("llama_server") or "gguf" in args.tables):
        parser.error(f"there is no program {args.llama_server}: give its path with --llama-server")
    args.llama_server = program
    return args


def gguf_files_of(args: argparse.Namespace) -> dict[str, Path]:
    if not (args.llama_server and gguf_files.can_write(args.model)):
        print("\nllama.cpp is left out: it needs --llama-server, and a SmolLM2 as the model.")
        return {}
    return {format: gguf_files.quantised(args.model, format, args.llama_server) for format in args.formats}


def main() -> None:
    args = parse_arguments()
    left_out = "ONNX Runtime" if args.avx2 and "avx512" in _native.instruction_sets() else None
    os.environ.update(AVX2_ONLY if args.avx2 else {})
    isa, threads, few_rounds = Engine(threads=1).isa, args.threads, -(-args.rounds // 3)
    print(caption := f"{processor()}, {isa}, {threads} threads")
    ceiling = _native.Runtime(isa, threads).fma_ceiling
    is_chosen = re.compile(args.only).search
    charted: dict[str, list[Row]] = {}

    def timed(title: str, workloads: Sequence[Workload], peers: Mapping[str, Library], rounds: int) -> None:
        peers = {name: library for name, library in peers.items() if name != left_out}
        rows = compare([each for each in workloads if is_chosen(each.name)], peers, threads, rounds, ceiling)
        has_ceiling = any(workload.flops() for workload in workloads)
        charted[title] = print_table(f"{title}, in ms", list(peers), rows, has_ceiling=has_ceiling)

    if "kernels" in args.tables:
        timed("Kernels", KERNELS, libraries.LIBRARIES, args.rounds)
    if "model" in args.tables:
        timed("Model", model.MODELS + [model.BFLOAT16] * model.runs_bfloat16(), model.LIBRARIES, args.rounds)
        extra = growth.new_length_seconds(threads)
        print(f"\nMiniLM's first call at a new length takes {1000 * extra:.2f} ms more than a repeat.")
        how = "" if model.runs_bfloat16() else ", with the instructions imitated"
        print(f"In bfloat16 its embeddings keep a cosine of {model.bfloat16_cosine(threads):.5f} or more{how}.")
    if "integers" in args.tables:
        timed("Integer precisions", integers.WORKLOADS, integers.LIBRARIES, args.rounds)
    if "text" in args.tables:
        timed("Text", text.WORKLOADS, text.LIBRARIES, few_rounds)
        precisions = [each.precision for each in text.WORKLOADS if is_chosen(each.name)]
        print_listing("Text under load", text.LOAD_COLUMNS, text.under_load(threads, precisions))
    if "onnx" in args.tables:
        timed("Vision and speech", vision_and_speech.WORKLOADS, vision_and_speech.LIBRARIES, few_rounds)
    if "images" in args.tables:
        timed("Images", images.WORKLOADS, images.LIBRARIES, few_rounds)
    if "speech" in args.tables:
        print_listing(
            "Speech in int8, in seconds", speech.COLUMNS, speech.of_each_model(is_chosen, threads, few_rounds)
        )
    files = gguf_files_of(args) if {"generation", "accuracy", "gguf"} & set(args.tables) else {}
    figures = [each for each in generation.FIGURES if is_chosen(each.name)]
    generating = generation.Generation(args.model, threads, args.chats or -(-args.rounds // 5), args.llama_server)
    if "generation" in args.tables:
        title, peers = f"Generation with {args.model.name}", generation.peers_of(files)
        ours = generating.our_ways(args.precisions)
        names, rows = [*ours, *peers], generating.in_each_way(figures, ours, peers)
        charted[title] = print_table(f"{title}, in tokens a second", names, rows, per_second=True)
    if "agents" in args.tables:
        print_listing(f"Tools with {args.model.name}", agents.COLUMNS, agents.costs(args.model, threads, few_rounds))
    if "accuracy" in args.tables:
        lines = accuracy.of_each_format(args.model, args.precisions, files, threads)
        print_listing(f"Accuracy of {args.model.name}, beside float32", accuracy.COLUMNS, lines)
    if "gguf" in args.tables:
        title, names = "The same GGUF file", ["opserve", "llama.cpp", "llama.cpp, ngram-simple"]
        rows = generating.from_same_file(figures, files)
        charted[title] = print_table(f"{title}, in tokens a second", names, rows, per_second=True)
    if "architectures" in args.tables:
        measured = architectures.of_each_model(is_chosen, threads, few_rounds, args.llama_server)
        print_listing("Architectures on random weights, in tokens a second", architectures.COLUMNS, measured)
    if "large-model" in args.tables:
        print_listing("A larger model", large_model.COLUMNS, large_model.small_and_large(threads))
    if "8b" in args.tables:
        print_listing(
            "An 8B in int4, on a small machine", large_model.COLUMNS_8B, large_model.on_a_small_machine(threads)
        )
    if "serving" in args.tables:
        rows = compare_servers([each for each in SERVING if is_chosen(each.name)], threads, few_rounds)
        names = ["opserve", "mosec", "mosec, batching", "FastAPI"]
        charted["Serving"] = print_table("Serving, in requests a second", names, rows, per_second=True)
    if "interfaces" in args.tables:
        features = [each for each in interfaces.FEATURES if is_chosen(each.name)]
        print_listing(
            "Every interface, in ms", interfaces.COLUMNS, interfaces.through_each(features, threads, few_rounds)
        )
    if "memory" in args.tables:
        print_listing("Memory", memory.COLUMNS, memory.large_calls(threads, few_rounds))
    if "growth" in args.tables:
        print_listing("Growth", ["Workload", "Grown to", "Work", "Time"], growth.tenfold(threads, few_rounds))
    if args.chart:
        draw_chart({title: rows for title, rows in charted.items() if rows}, caption, args.chart)


if __name__ == "__main__":
    main()
