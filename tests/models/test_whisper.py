"""Whisper against transformers, and the published whisper-tiny and whisper-base on synthetic and human speech."""

import io
import re
import subprocess
import wave
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from functools import cache
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import opserve
from opserve_engine import Engine
from tests.support import Server
from tests.support.recordings import RATE, wav
from tests.support.whisper import write_whisper

pytestmark = pytest.mark.model

TINY, BASE = "openai/whisper-tiny", "openai/whisper-base"
LIBRIVOX = Path("/usr/share/pocketsphinx/test/data/librivox")  # from Debian's pocketsphinx-testdata
SENTENCES = [
    "The old bridge was closed for two weeks last winter.",
    "She bought three apples and a loaf of bread at the market.",
    "The children were playing football in the park behind the school.",
    "My brother works as an engineer in a small town near the coast.",
    "He wrote a long letter to his mother about the journey.",
    "Nobody knew where the cat had been hiding all day.",
    "The museum has a large collection of paintings from Italy.",
    "After dinner we walked along the river and talked about the future.",
    "I forgot my umbrella on the bus this morning.",
    "The mountain road is dangerous when there is ice on it.",
    "She learned to play the piano when she was a little girl.",
    "A small dog followed us all the way home from the station.",
]


@cache
def spoken(text, voice="en-us"):
    """With no silence around it."""
    file = subprocess.run(["espeak-ng", "-v", voice, "-s", "155", "--stdout", text], capture_output=True, check=True)
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(io.BytesIO(file.stdout)) as opened:
        frames = [new for frame in [*opened.decode(audio=0), None] for new in resampler.resample(frame)]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    loud = np.flatnonzero(abs(samples) > 1e-3)
    return samples[loud[0] : loud[-1]]


def speech(sentences, pause=0.5, lead=0.0):
    """With each sentence's start and end."""
    parts = [np.zeros(int(lead * RATE))]
    for sentence in sentences:
        parts += [spoken(sentence), np.zeros(int(pause * RATE))]
    return np.concatenate(parts).astype(np.float32), (np.cumsum(list(map(len, parts)))[:-1] / RATE).reshape(-1, 2)


def melody(seconds):
    time, pitches = (
        np.arange(RATE // 4) / RATE,
        220 * 2 ** (np.random.default_rng(0).integers(24, size=4 * seconds) / 12),
    )
    notes = (sum(np.sin(2 * np.pi * pitch * n * time) / n for n in (1, 2, 3)) * np.exp(-6 * time) for pitch in pitches)
    return np.concatenate(list(notes)) / 25


def words_of(text):
    return re.findall(r"\w+", text.lower())


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Server("--model", f"exact=hf://{TINY}", data_dir=tmp_path_factory.mktemp("store")) as server:
        with opserve.Client(server.url) as client:
            client.register("quick", opserve.from_pretrained(f"hf://{BASE}"), precision="int8")
        yield server


def post(server, samples, model="quick", **fields):
    file = {"file": wav(samples, dtype="<f4")}
    return server.http.post("/v1/audio/transcriptions", files=file, data={"model": model, **fields}).raise_for_status()


def assert_same_logits(graph, reference, features, ids):
    with torch.no_grad():
        right = reference.double()(torch.tensor(features), decoder_input_ids=torch.tensor(ids)).logits.numpy()
    inputs = {"input_features": np.float32(features), "input_ids": ids, "attention_mask": np.ones_like(ids)}
    found = Engine().run({key: value for key, value in graph.to_dict().items() if key != "text"}, inputs)
    np.testing.assert_allclose(found["logits"], right, atol=1e-4 * abs(right).max())


@pytest.mark.parametrize("options", [{}, {"bins": 128, "layers": 3, "activation_function": "relu"}], ids=str)
def test_the_graph_gives_transformers_logits(tmp_path, options):
    folder, random = write_whisper(tmp_path, **options), np.random.default_rng(0)
    features, ids = random.normal(size=(2, options.get("bins", 80), 3000)), random.integers(300, size=(2, 9))
    reference = WhisperForConditionalGeneration.from_pretrained(folder)
    assert_same_logits(opserve.from_pretrained(folder), reference, features, ids)


@pytest.mark.parametrize(
    ("count", "fields", "options"),
    [
        (1, {}, {}),
        (6, {}, {}),
        (4, {"response_format": "verbose_json"}, {"return_timestamps": True}),
        (2, {"language": "de"}, {"language": "de"}),
        (2, {"prompt": "Loaf, Brigitte."}, {}),
    ],
    ids=str,
)
def test_a_clip_gives_transformers_greedy_tokens(served, count, fields, options):
    samples, processor = speech(SENTENCES[:count])[0], WhisperProcessor.from_pretrained(TINY)
    if "prompt" in fields:
        options = {"prompt_ids": processor.get_prompt_ids(fields["prompt"], return_tensors="pt")}
    features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    [right] = WhisperForConditionalGeneration.from_pretrained(TINY).generate(features, **options).tolist()
    found = post(served, samples, "exact", **fields, **{"include[]": "logprobs"}).json()
    spelled = [processor.tokenizer.decode([x]) for x in right if x < processor.tokenizer.eos_token_id]
    assert [entry["token"] for entry in found["logprobs"]] == spelled


@pytest.mark.parametrize(("pause", "lead", "music"), [(0.5, 3, 0), (0, 0, 0), (0, 1, 1), (0.2, 0, 1)])
def test_no_word_is_lost_or_doubled_at_the_edge_of_a_window(served, pause, lead, music):
    sentences = SENTENCES + SENTENCES[::-1][1:9]
    samples = speech(sentences, pause, lead)[0]
    reply = post(served, samples + music * melody(90)[: len(samples)], response_format="verbose_json").json()
    said, heard = words_of(" ".join(sentences)), words_of(reply["text"])
    changes = [x for x in SequenceMatcher(None, said, heard, autojunk=False).get_opcodes() if x[0] != "equal"]
    # So small a model mishears a word here and there, and may run one into the next.
    assert sum(abs((end - start) - (last - first)) for _, start, end, first, last in changes) <= 1
    assert sum(end - start for _, start, end, *_ in changes) <= 4
    assert len({segment["seek"] for segment in reply["segments"]}) > 2
    assert all(x["start"] < x["end"] <= following["start"] for x, following in pairwise(reply["segments"]))


def test_a_person_is_understood_over_music(served):
    lines = re.findall(r"<s> (.*) </s> \((.*)\)", (LIBRIVOX / "transcription").read_text())
    lines, parts = lines + lines[::-1][1:], []
    for _, name in lines:
        with wave.open(str(LIBRIVOX / f"{name}.wav")) as file:
            parts.append(np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768)
    samples = np.concatenate(parts)
    said = words_of(" ".join(text for text, _ in lines))
    heard = words_of(post(served, samples + melody(60)[: len(samples)] / 2).json()["text"])
    assert abs(len(heard) - len(said)) <= 4
    assert SequenceMatcher(None, said, heard, autojunk=False).ratio() > 0.93


def test_sentences_and_words_have_their_true_times(served):
    samples, spans = speech(SENTENCES, pause=1.5, lead=41)
    segments = post(served, samples, response_format="verbose_json").json()["segments"]
    np.testing.assert_allclose([(x["start"], x["end"]) for x in segments], spans, atol=0.15)
    words = post(served, samples, response_format="verbose_json", **{"timestamp_granularities[]": "word"}).json()[
        "words"
    ]
    np.testing.assert_allclose([x["end"] for x in words if x["word"].endswith(".")], spans[:, 1], atol=0.25)
    assert all(any(start - 0.15 < x["start"] <= x["end"] < end + 0.15 for start, end in spans) for x in words)


def test_what_is_not_speech_gives_no_words(served):
    random, time = np.random.default_rng(0), np.arange(8 * RATE) / RATE
    hiss, clicks = random.normal(0, 0.05, len(time)), 0.5 * (random.random(len(time)) < 1e-4)
    for samples in np.zeros(70 * RATE), hiss, clicks, melody(8), hiss * (np.sin(2 * time) > 0):
        assert post(served, samples).json()["text"] == ""


def test_speech_between_two_pieces_of_music_keeps_its_time(served):
    samples, spans = speech(SENTENCES[:2])
    reply = post(served, np.concatenate([melody(14), samples, melody(35)]), response_format="verbose_json").json()
    assert len(words_of(reply["text"])) == pytest.approx(len(words_of(" ".join(SENTENCES[:2]))), abs=1)
    assert reply["segments"][0]["start"] == pytest.approx(14, abs=1)
    assert reply["segments"][-1]["end"] == pytest.approx(14 + spans[-1, 1], abs=1)


def test_faint_speech_is_heard(served):
    assert words_of(post(served, spoken(SENTENCES[5]) / 1000).json()["text"]) == words_of(SENTENCES[5])


def test_the_language_is_detected(served):
    text = "Buenos días a todos. Mañana vamos a visitar la ciudad, y después comeremos en la casa de mi hermana."
    assert post(served, spoken(text, "es"), response_format="verbose_json").json()["language"] == "spanish"
    assert post(served, spoken(SENTENCES[1]), response_format="verbose_json").json()["language"] == "english"


def test_a_file_gives_the_same_bits_under_load(served):
    files = [speech(SENTENCES[start:])[0] for start in (0, 7, 9, 11)]

    def reply(samples):
        return post(served, samples, response_format="verbose_json", **{"include[]": "logprobs"}).content

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reply, files * 2)) == list(map(reply, files)) * 2


def test_int4_hears_the_same_words(served):
    with opserve.Client(served.url) as client:
        client.register("small", opserve.from_pretrained(f"hf://{BASE}"), precision="int4")
    samples = speech(SENTENCES[4:6])[0]
    assert words_of(post(served, samples, "small").json()["text"]) == words_of(" ".join(SENTENCES[4:6]))


def test_a_fine_tune_may_be_an_adapter_and_have_no_tokenizer_json(tmp_path):
    base = tmp_path / "base"
    snapshot_download(TINY, local_dir=base, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    right = Tokenizer.from_file(str(base / "tokenizer.json"))
    (base / "tokenizer.json").unlink()
    torch.manual_seed(0)
    lora = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tuned = get_peft_model(WhisperForConditionalGeneration.from_pretrained(base), lora)
    tuned.save_pretrained(tmp_path / "adapter")
    graph = opserve.from_pretrained(tmp_path / "adapter")
    text = "<|startoftranscript|><|haw|> Grüß Gott, 東京.<|notimestamps|>"
    ids = Tokenizer.from_str(graph.text.tokenizer).encode(text, add_special_tokens=False).ids
    assert ids == right.encode(text, add_special_tokens=False).ids
    assert len(graph.text.languages) == 99
    assert_same_logits(graph, tuned, np.random.default_rng(0).normal(0, 0.5, (1, 80, 3000)), np.array([ids]))
