"""Whisper in int8, from a file to its text: the server through OpenAI's client, beside faster-whisper in process.

    python -m benchmarks.speech [PATTERN] [--rounds N] [--alone]

The speech is espeak-ng's. Both are greedy and are told the language. faster-whisper is timed in each of its ways once,
and then in the fastest of those that get no more than a few words wrong beyond its best.
"""

import argparse
import re
import statistics
import subprocess
import time
import wave
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from opserve_engine import usable_cpus

from .harness import in_own_process
from .prepared import prepared
from .report import figure, print_listing
from .servers import KEY, opserve_server

MODELS = ["openai/whisper-base", "openai/whisper-small"]
COLUMNS = ["Workload", "opserve", "faster-whisper", "Ratio", "Target", "Wrong words", "faster-whisper's", "Its way"]
PARAGRAPHS = Path(__file__).with_suffix(".txt").read_text().strip().split("\n\n")

Way = Callable[[Sequence[Path]], list[str]]

_USUAL_WORDS_A_MINUTE = 175
_SPARE_ERRORS = 0.02


@dataclass(frozen=True)
class Workload:
    seconds: int
    texts: Sequence[str]
    target: float | None = None

    @property
    def name(self) -> str:
        return f"{len(self.texts)} files of {self.seconds} s" if self.texts[1:] else f"one file of {self.seconds} s"

    @property
    def files(self) -> list[Path]:
        names = (f"speech/{'-'.join(_words(text)[:5])}-{self.seconds}.wav" for text in self.texts)
        return [
            prepared(name, partial(_speak, text, self.seconds)) for name, text in zip(names, self.texts, strict=True)
        ]

    def error_rate(self, heard: Sequence[str]) -> float:
        wrong: int = sum(map(wrong_words, self.texts, heard))
        return wrong / len(_words(" ".join(self.texts)))


WORKLOADS = [
    Workload(5, [PARAGRAPHS[0].partition(". ")[0] + "."]),
    Workload(40, PARAGRAPHS[:1], 2),
    Workload(40, PARAGRAPHS[:8], 3),
    Workload(400, [" ".join(PARAGRAPHS)]),
]


def _speak(text: str, seconds: int, path: Path) -> None:
    """At the pace that just fills the time."""

    def at(pace: int) -> float:
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", str(pace), "-w", path, text], check=True)
        with wave.open(str(path)) as spoken:
            return float(spoken.getnframes() / spoken.getframerate())

    pace = round(_USUAL_WORDS_A_MINUTE * at(_USUAL_WORDS_A_MINUTE) / seconds)
    while at(pace) > seconds:
        pace += 1


def _words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def wrong_words(said: str, heard: str) -> int:
    """The fewest words to change, add or remove."""
    wanted = _words(said)
    costs = list(range(len(wanted) + 1))
    for word in _words(heard):
        before, costs = costs, [costs[0] + 1]
        for at, right in enumerate(wanted):
            costs.append(min(before[at] + (word != right), before[at + 1] + 1, costs[at] + 1))
    return costs[-1]


def _each(transcribe: Callable[[Path], str], at_once: int, files: Sequence[Path]) -> list[str]:
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(transcribe, files))


@contextmanager
def _ours(model: str, threads: int) -> Iterator[Way]:
    from openai import DefaultHttpxClient, OpenAI

    with opserve_server(threads, "--model", f"hf://{model}", "--precision", "int8") as server:
        direct = DefaultHttpxClient(trust_env=False)
        create = OpenAI(base_url=f"{server.url}/v1", api_key=KEY, http_client=direct).audio.transcriptions.create
        yield partial(_each, lambda file: create(model=model, file=file, language="en").text, 8)


def _convert(model: str, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    source = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    converter = TransformersConverter(source, copy_files=["tokenizer.json", "preprocessor_config.json"])
    converter.convert(str(folder), quantization="int8")


def converted(model: str) -> Path:
    return prepared(f"{Path(model).name}-ctranslate2", partial(in_own_process, _convert, model))


def _peers(model: str, threads: int, are_several: bool) -> dict[str, Way]:
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    def text(transcriber: Any, file: Path, **options: Any) -> str:
        segments, _ = transcriber.transcribe(str(file), language="en", beam_size=1, temperature=0, **options)
        return "".join(segment.text for segment in segments)

    ways: dict[str, Way] = {}
    for workers in {1, threads if are_several else 1}:
        loaded = WhisperModel(str(converted(model)), "cpu", 0, "int8", threads // workers, workers)
        by_name = {
            "window by window": partial(text, loaded, condition_on_previous_text=False),
            "batched": partial(text, BatchedInferencePipeline(loaded), batch_size=8),
        }
        by_name["batched"](WORKLOADS[0].files[0])
        suffix = f", {workers} workers" if workers > 1 else ""
        ways |= {name + suffix: partial(_each, way, workers) for name, way in by_name.items()}
    return ways


def _timed(way: Way, workload: Workload) -> tuple[float, float]:
    """The seconds, and the share of words that are wrong."""
    files = workload.files
    time.sleep(0.2)  # until the last one's threads stop spinning
    start = time.perf_counter()
    heard = way(files)
    return time.perf_counter() - start, workload.error_rate(heard)


def _compare(ours: Way, peers: dict[str, Way], workload: Workload, rounds: int) -> list[str]:
    our_runs, tried = [_timed(ours, workload)], {name: _timed(way, workload) for name, way in peers.items()}
    fair = [name for name in tried if tried[name][1] <= min(errors for _, errors in tried.values()) + _SPARE_ERRORS]
    best = min(fair, key=tried.__getitem__, default=None)
    their_runs = [tried[best]] if best else []
    for _ in range(rounds - 1):
        our_runs.append(_timed(ours, workload))
        their_runs += [_timed(peers[best], workload)] if best else []
    seconds, errors = statistics.median_low(our_runs)
    if not best:
        return [figure(seconds), "", "", "", f"{errors:.1%}", "", ""]
    their_seconds, their_errors = statistics.median_low(their_runs)
    ratio = their_seconds / seconds
    target = f"{workload.target}×{', short' * (ratio < workload.target)}" if workload.target else ""
    return [
        figure(seconds),
        figure(their_seconds),
        f"{ratio:.2f}×",
        target,
        f"{errors:.1%}",
        f"{their_errors:.1%}",
        best,
    ]


def of_each_model(
    is_chosen: Callable[[str], object], threads: int, rounds: int, alone: bool = False
) -> Iterator[list[str]]:
    for model in MODELS:
        named = {f"{Path(model).name}, {workload.name}": workload for workload in WORKLOADS}
        if not (chosen := {name: workload for name, workload in named.items() if is_chosen(name)}):
            continue
        with _ours(model, threads) as ours:
            for name, workload in chosen.items():
                ours(WORKLOADS[0].files * len(workload.texts))
                peers = {} if alone else _peers(model, threads, len(workload.texts) > 1)
                yield [name, *_compare(ours, peers, workload, rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speech", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="one that a workload's name must hold")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave faster-whisper out")
    args = parser.parse_args()
    lines = of_each_model(re.compile(args.pattern).search, usable_cpus(), args.rounds, args.alone)
    print_listing("Speech in int8, in seconds", COLUMNS, lines)


if __name__ == "__main__":
    main()
