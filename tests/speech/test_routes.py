"""The audio routes of a real server, and their clients. The model's words are scripted."""

import asyncio
import io
import json
import os
import socket
import threading
import tracemalloc
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
from typer.testing import CliRunner

import opserve
from opserve.cli import app
from tests.speech.scripted import COMMAND
from tests.support import Server, wait_until
from tests.support.recordings import encoded, tone, wav
from tests.support.whisper import write_whisper

ROUTE = "/v1/audio/transcriptions"
NOTE = wav(tone(2.5))
SCRIPT = json.dumps([[0, 1.25, " Grüß Gott. "], [1.25, 1.5, " "], [3599.9996, 3725.5, " Wie geht's? "]])
SAID = "Grüß Gott.  Wie geht's?"
FORMATS = {
    "text": SAID + "\n",
    "srt": "1\n00:00:00,000 --> 00:00:01,250\nGrüß Gott.\n\n2\n01:00:00,000 --> 01:02:05,500\nWie geht's?\n\n",
    "vtt": "WEBVTT\n\n00:00:00.000 --> 00:00:01.250\nGrüß Gott.\n\n01:00:00.000 --> 01:02:05.500\nWie geht's?\n\n",
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("speech")
    (root / "uploads").mkdir()
    flags = "--model", write_whisper(root / "whisper"), "--max-audio-bytes", "80MB", "--max-body-bytes", "1MB"
    with Server(*flags, data_dir=root / "store", command=COMMAND, env={"TMPDIR": str(root / "uploads")}) as server:
        server.uploads = root / "uploads"
        yield server


@pytest.fixture(autouse=True)
def no_upload_stays(served, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield
    wait_until(lambda: not open_uploads(served), 10)
    assert not list(served.uploads.iterdir())


def open_uploads(server):
    """In the server and in its decoders."""
    found = []
    for descriptor in Path("/proc").glob("[0-9]*/fd/*"):
        with suppress(OSError):
            found += [descriptor] * os.readlink(descriptor).startswith(str(server.uploads))
    return found


@pytest.fixture(scope="module")
def audio(served):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0, http_client=direct) as client:
        yield client.audio


@pytest.fixture
def create(audio):
    return lambda **fields: audio.transcriptions.create(**{"model": "whisper", "file": ("a.wav", NOTE), **fields})


@pytest.fixture
def sdk(served):
    with opserve.Client(served.url) as client:
        yield client


def form(*parts, end=b"--b--\r\n"):
    disposition = b'--b\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n%b\r\n'
    return b"".join(disposition % (name, b'; filename="a"' * (name == b"file"), value) for name, value in parts) + end


def post(server, content, **headers):
    return server.http.post(
        ROUTE, content=content, headers={"content-type": "multipart/form-data; boundary=b"} | headers
    )


def test_json_has_the_text_the_language_and_the_seconds(create):
    assert create(prompt=SCRIPT).to_dict() == {
        "text": SAID,
        "languages": [{"code": "de"}],
        "usage": {"type": "duration", "seconds": 3},
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_verbose_json_is_openais(create, audio):
    reply = create(prompt=SCRIPT, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(reply.to_dict())
    assert (reply.text, reply.language, reply.duration, reply.task) == (SAID, "german", 2.5, "transcribe")
    assert [(each.id, each.end, each.no_speech_prob) for each in reply.segments] == [
        (0, 1.25, 0.125),
        (1, 3725.5, 0.125),
    ]
    assert [each.word for each in reply.words] == SAID.split()
    assert create(prompt=SCRIPT, response_format="verbose_json").words is None
    reply = audio.translations.create(model="whisper", file=NOTE, response_format="verbose_json")
    assert (reply.language, reply.task, json.loads(reply.text)["translate"]) == ("english", "translate", True)


@pytest.mark.parametrize("format", FORMATS)
def test_plain_formats(create, format):
    assert create(prompt=SCRIPT, response_format=format) == FORMATS[format]
    assert create(prompt="[]", response_format=format) == {"text": "\n", "srt": "", "vtt": "WEBVTT\n\n"}[format]


@pytest.mark.parametrize("format", ["json", "verbose_json", *FORMATS])
@pytest.mark.parametrize("script", [SCRIPT, "[]"])
def test_a_streams_deltas_join_to_the_whole_reply(served, create, format, script):
    whole = create(prompt=script, response_format=format)
    text = whole.text if "json" in format else whole.removesuffix("\n" * (format == "text"))
    *deltas, done = create(prompt=script, response_format=format, stream=True)
    assert {each.type for each in deltas} == {"transcript.text.delta"} and done.type == "transcript.text.done"
    assert "".join(each.delta for each in deltas) == done.text == text
    assert done.usage.to_dict() == {"type": "tokens", "input_tokens": 1500, "output_tokens": 7, "total_tokens": 1507}


def test_logprobs_are_given_whole_and_streamed(create):
    whole = create(prompt=SCRIPT, include=["logprobs"]).logprobs
    assert [each.logprob for each in whole] == [-0.5, -9999] * 2
    assert all(bytes(map(int, each.bytes)).decode() == each.token for each in whole)
    *deltas, done = create(prompt=SCRIPT, include=["logprobs"], stream=True)
    assert [len(each.logprobs) for each in (*deltas, done)] == [2, 2, 4]


def test_spoken_text_stays_text_in_subtitles(create):
    script = json.dumps([[0, 1, "a\n\n2\r\n00:00:05,000 --> 00:00:06,000 <i>b</i> & {\\an8} 1 < 2"]])
    srt = create(prompt=script, response_format="srt")
    assert (srt.count("\n"), srt.count("-->"), srt.count("<i>"), srt.count("{\\")) == (4, 1, 0, 0)
    assert srt.replace("\u2060", "").split("\n")[2] == "a 2 00:00:05,000 --> 00:00:06,000 <i>b</i> & {\\an8} 1 < 2"
    cue = create(prompt=script, response_format="vtt").split("\n")[3:]
    assert cue == ["a 2 00:00:05,000 --&gt; 00:00:06,000 &lt;i&gt;b&lt;/i&gt; &amp; {\\an8} 1 &lt; 2", "", ""]


@pytest.mark.parametrize(
    ("fields", "asked"),
    [
        ({}, {"language": None, "prompt": "", "temperature": 0, "timestamps": False, "words": False}),
        ({"language": "en-US", "temperature": 0.25}, {"language": "en", "temperature": 0.25}),
        ({"language": "Haitian Creole"}, {"language": "ht"}),
        ({"language": "nb_NO"}, {"language": "no"}),
        ({"language": "auto", "chunking_strategy": "auto"}, {"language": None}),
        ({"language": "", "extra_body": {"user": "me"}}, {"language": None}),
        ({"languages": ["fr"]}, {"language": "fr"}),
        ({"prompt": "Namen\r\n✓:", "keywords": ["Zoë", "Li"]}, {"prompt": "Namen\r\n✓: Zoë, Li"}),
        ({"timestamp_granularities": ["segment"]}, {"timestamps": False}),
        ({"response_format": "verbose_json", "timestamp_granularities": ["word"]}, {"timestamps": True, "words": True}),
    ],
)
def test_each_field_reaches_the_task(create, fields, asked):
    assert asked.items() <= json.loads(create(**fields).text).items()


@pytest.mark.parametrize(
    ("fields", "where"),
    [
        ({"temperature": 1.5}, "temperature"),
        ({"temperature": "NaN"}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"known_speaker_names": ["a"]}, "known_speaker_names"),
        ({"known_speaker_references": ["data:,"]}, "known_speaker_references"),
        ({"chunking_strategy": {"type": "server_vad", "threshold": 0.5}}, "chunking_strategy"),
        ({"languages": ["en", "de"]}, "languages"),
        ({"languages": ["en"], "language": "de"}, "languages"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"include": ["logprobs"], "response_format": "srt"}, "include"),
        ({"extra_body": {"langauge": "en"}}, "langauge"),
        ({"file": b""}, "file"),
        ({"file": NOTE[:-9000], "stream": True}, "file"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(create, fields, where):
    with pytest.raises(openai.UnprocessableEntityError) as caught:
        create(**fields)
    assert caught.value.param == where


def test_every_field_of_openais_client_is_known(served):
    described = served.http.get("/openapi.json").json()
    [(media, content)] = described["paths"][ROUTE]["post"]["requestBody"]["content"].items()
    fields = described["components"]["schemas"][content["schema"]["$ref"].rpartition("/")[2]]["properties"]
    assert media == "multipart/form-data" and fields["file"]["format"] == "binary"
    theirs = openai.types.audio.transcription_create_params.TranscriptionCreateParamsStreaming.__annotations__
    assert theirs.keys() - fields.keys() == {"chunking_strategy", "known_speaker_names", "known_speaker_references"}


def test_fields_may_come_before_or_after_the_file_in_any_pieces(served):
    body = form((b"language", b"fr"), (b"file", encoded(tone(1), "ipod", "aac")), (b"temperature", b"0.5"))
    reply = post(served, (body[at : at + 97] for at in range(0, len(body), 97)))
    assert {"language": "fr", "temperature": 0.5}.items() <= json.loads(reply.json()["text"]).items()


@pytest.mark.parametrize(
    ("content", "headers", "status", "message"),
    [
        (b'{"file": "a.mp3"}', {"content-type": "application/json"}, 400, "multipart/form-data"),
        (form((b"file", NOTE)), {"content-type": "multipart/form-data"}, 400, "boundary"),
        (form((b"file", NOTE)), {"content-encoding": "gzip"}, 400, "Content-Encoding"),
        (b"--b\r\nno header\r\n\r\n", {}, 400, "not valid"),
        (NOTE, {}, 400, "cut off"),
        (form((b"file", NOTE), end=b""), {}, 400, "cut off"),
        (form((b"", b"x")), {}, 400, "no name"),
        (form((b"model", b"whisper")), {}, 422, '"file" is missing'),
        (form((b"file", b"note.mp3")).replace(b'; filename="a"', b""), {}, 422, "put @"),
        (form((b"file", NOTE), (b"file", NOTE)), {}, 422, "several files"),
        (form((b"audio", NOTE * 4)), {}, 413, 'outside the field "file"'),
        (form(*[(b"keywords[]", b"a")] * 2000), {}, 413, "1,024 fields"),
        (form((b"file", NOTE), (b"model", b"whisper-1")), {}, 404, "transcribe: whisper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_says_why(served, content, headers, status, message):
    reply = post(served, content, **headers)
    assert (reply.status_code, message in reply.json()["error"]["message"]) == (status, True), reply.text


def test_an_upload_is_in_neither_sides_memory_and_has_its_own_limit(served, sdk, tmp_path):
    def peak():
        status = Path(f"/proc/{served.pids()[0]}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    path, size = tmp_path / "long.wav", 64_000_000
    path.write_bytes(wav(np.zeros((8, 0)), 100_000, "<f8", stated=size))
    os.truncate(path, size + 44)
    sdk.transcribe("whisper", wav(tone(10)))
    before = peak()
    tracemalloc.start()
    sdk.transcribe("whisper", path)
    traced = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert traced < 4 << 20 and peak() - before < 24 << 20
    os.truncate(path, 90_000_000)
    with pytest.raises(opserve.TooLarge, match="80,000,000 bytes"):
        sdk.transcribe("whisper", path)
    chunks = (form((b"file", b""), end=b"")[:-2], *[bytes(1 << 20)] * 78)
    assert post(served, iter(chunks)).status_code == 413


def test_a_recording_has_the_servers_time_for_each_of_its_minutes(create, sdk):
    def timeout(**fields):
        return json.loads(create(**fields).text)["timeout"]

    three_minutes = wav(np.zeros(180 * 1000), 1000)
    assert timeout() == pytest.approx(600, abs=30) and timeout(file=three_minutes) == pytest.approx(1800, abs=30)
    assert timeout(file=three_minutes, extra_body={"timeout_ms": 1_000_000}) == 1000
    with pytest.raises(opserve.Deadline):
        sdk.transcribe("whisper", NOTE, prompt="[60.0]", timeout_ms=100)


def test_a_stream_that_fails_ends_with_its_error(create):
    stream = create(prompt='[[0, 1, "a"], "fail"]', stream=True)
    assert next(stream).delta == "a"
    with pytest.raises(openai.APIError, match="script has failed"):
        next(stream)


def test_a_caller_who_leaves_frees_everything(served, sdk):
    with socket.create_connection(("127.0.0.1", served.port)) as connection:
        head = f"POST {ROUTE} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: 9000000\r\n"
        connection.sendall(f"{head}content-type: multipart/form-data; boundary=b\r\n\r\n".encode())
        connection.sendall(form((b"file", bytes(2 << 20)), end=b""))
        wait_until(lambda: open_uploads(served))
    wait_until(lambda: not open_uploads(served))
    with sdk.transcribe("whisper", NOTE, prompt='[[0, 1, "a"], 600.0]', stream=True) as pieces:
        assert next(pieces).text == "a" and open_uploads(served)
    wait_until(lambda: served.metric("opserve_requests_in_flight") == 0)


def test_the_log_has_nothing_of_the_callers(served, create):
    before = len(served.output())
    create(file=("SECRET.wav", NOTE), prompt="SECRET")
    for body in form((b"file", NOTE), (b"SECRET", b"SECRET")), b"SECRET", form((b"file", b"SECRET")):
        last = post(served, body).headers["x-request-id"]
    wait_until(lambda: last in served.output())
    assert "SECRET" not in served.output() and all(map(json.loads, served.output()[before:].splitlines()))


def test_the_sdk_takes_a_path_bytes_a_file_or_a_pipe(served, sdk, tmp_path):
    path = tmp_path / 'a "b"\n.wav'
    path.write_bytes(NOTE)
    written, (reading, writing) = io.BytesIO(), os.pipe()
    written.write(NOTE)
    threading.Thread(target=lambda: (os.write(writing, NOTE), os.close(writing))).start()
    with path.open("rb") as file, open(reading, "rb") as pipe:
        for audio in path, str(path), NOTE, file, written, pipe:
            assert sdk.transcribe(None, audio, prompt=SCRIPT) == opserve.Transcript(SAID, [], [], "de")
        assert not file.closed
    with path.open() as text, pytest.raises(opserve.Invalid, match='"rb"'):
        sdk.transcribe(None, text)
    with opserve.Client(served.url, transport=httpx.HTTPTransport()) as through_httpx:
        assert str(through_httpx.transcribe(None, path, prompt=SCRIPT)) == SAID


def test_the_sdk_gives_times_subtitles_and_streams(served, sdk):
    timed = sdk.transcribe("whisper", NOTE, prompt=SCRIPT, timestamps="word")
    assert timed.segments[0] == (0, 1.25, "Grüß Gott.") and [word.text for word in timed.words] == SAID.split()
    assert sdk.transcribe("whisper", NOTE, prompt=SCRIPT, subtitles="srt").text == FORMATS["srt"]
    assert json.loads(sdk.transcribe("whisper", NOTE, translate=True).text)["translate"]
    with pytest.raises(opserve.Invalid, match="langauge"):
        sdk.transcribe("whisper", NOTE, langauge="en")

    async def awaited():
        async with opserve.AsyncClient(served.url) as client:
            assert await client.transcribe("whisper", NOTE, prompt=SCRIPT, timestamps="word") == timed
            stream = await client.transcribe("whisper", NOTE, prompt=SCRIPT, timestamps="word", stream=True)
            return [piece async for piece in stream]

    pieces = asyncio.run(awaited())
    assert "".join(map(str, pieces)) == SAID and [piece.language for piece in pieces] == [None, None, "de"]
    assert [segment for piece in pieces for segment in piece.segments] == timed.segments


def test_the_command(served, tmp_path):
    def run(*words, **options):
        return CliRunner().invoke(app, ["transcribe", "whisper", *words, "--url", served.url], **options)

    (path := tmp_path / "note.wav").write_bytes(NOTE)
    assert run(str(path), "--prompt", '[[0, 1, " a\\u001b[2J"]]').output == "a[2J\n"
    assert run("-", "--prompt", SCRIPT, "--format", "vtt", input=NOTE).output == FORMATS["vtt"]
    asked = json.loads(run(str(path), "--translate", "--language", "French").output)
    assert (asked["translate"], asked["language"]) == (True, "fr")
    missing = run(str(tmp_path / "none.wav"))
    assert missing.exit_code == 1 and "none.wav: No such file" in missing.output
