"""Audio files, decoded in the sandbox."""

import asyncio
import os
import signal
import socket
import struct
import sys
import tempfile
import tracemalloc
from functools import cache

import numpy as np
import pytest

from opserve.errors import Deadline, Invalid, TooLarge
from opserve_service.tasks.audio import RATE, Recording, recording
from opserve_service.tasks.sandbox import Refused, Sandbox
from tests.support.recordings import encoded, tone, wav
from tests.tasks.harness import Harness

KINDS = {
    "wav": ("wav", "pcm_s24le", 44_100, {}),
    "mp3": ("mp3", "libmp3lame", 44_100, {}),
    "m4a": ("ipod", "aac", 44_100, {}),
    "flac": ("flac", "flac", 96_000, {}),
    "opus": ("ogg", "libopus", 48_000, {}),
    "vorbis": ("ogg", "vorbis", 22_050, {}),
    "webm": ("webm", "libopus", 48_000, {}),
    "video": ("mp4", "aac", 48_000, {"video": 5}),
    "mkv video": ("matroska", "flac", 8_000, {"video": 5}),
    "aiff": ("aiff", "pcm_s16be", 11_025, {}),
    "rf64": ("wav", "pcm_s16le", 16_000, {"options": {"rf64": "always"}}),
    "w64": ("w64", "pcm_s16le", 16_000, {}),
    "caf": ("caf", "pcm_s16le", 16_000, {}),
    "avi": ("avi", "pcm_s16le", 16_000, {}),
    # These state no length.
    "chrome": ("webm", "libopus", 48_000, {"live": True}),
    "safari": ("mp4", "aac", 48_000, {"live": True, "options": {"movflags": "empty_moov", "frag_duration": "500000"}}),
    "piped flac": ("flac", "flac", 16_000, {"live": True}),
    "piped mp3": ("mp3", "libmp3lame", 8_000, {"live": True}),
    "aac": ("adts", "aac", 32_000, {}),
    "broadcast": ("mpegts", "mp2", 48_000, {}),
}


@pytest.fixture(scope="module")
def harness():
    with Harness() as running:
        yield running


@pytest.fixture
def opened(harness):
    """Runs `use(recording)` on a file of these bytes."""

    async def task(context, data, use, hours=12, timeout_ms=None):
        with tempfile.TemporaryFile() as file:
            file.write(data)
            file.flush()
            async with Recording(file, context, hours) as sound:
                context.limit_time(timeout_ms)
                return await use(sound)

    return lambda *args, **options: harness.run(task, *args, **options)


@pytest.fixture
def decode(opened):
    return lambda data, **options: opened(data, lambda sound: sound.read(1 << 30), **options)


@cache
def burst(kind):
    """Three seconds, with a tone in the middle one, on only the second channel."""
    container, codec, rate, options = KINDS[kind]
    voice = np.concatenate([np.zeros(rate), tone(1, rate), np.zeros(rate)])
    return encoded([np.zeros_like(voice), voice], container, codec, rate, **options)


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


def loud_span(samples, level=0.1):
    return np.flatnonzero(np.abs(samples) > level)[[0, -1]] / RATE


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_file_gives_its_sound_at_its_time(decode, kind):
    samples = decode(burst(kind))
    slack = 0.15 if kind in ("piped mp3", "aac", "broadcast", "safari") else 0.01  # these do not say the codec's delay
    assert samples.dtype == np.float32 and len(samples) / RATE == pytest.approx(3, abs=slack + 0.1)
    assert loud_span(samples) == pytest.approx([1, 2], abs=slack)
    assert pitch(samples) == pytest.approx(440, abs=1)


@pytest.mark.parametrize(("dtype", "error"), [("u1", 2**-8), ("<i2", 2**-16), ("<i4", 1e-7), ("<f4", 0), ("<f8", 0)])
def test_samples_are_as_they_were_written(decode, dtype, error):
    np.testing.assert_allclose(decode(wav(tone(2.5), dtype=dtype)), tone(2.5), rtol=0, atol=error)


@pytest.mark.parametrize("rate", [2_000, 7_919, 44_100, 384_000])
def test_any_rate_is_resampled_with_no_shift_and_no_alias(decode, rate):
    too_high = tone(2.5, rate, 11_000) if rate > 22_000 else 0
    samples = decode(wav(tone(2.5, rate) + too_high, rate))
    assert len(samples) == pytest.approx(2.5 * RATE, abs=2)
    np.testing.assert_allclose(samples[400:39_600], tone(2.5)[400:39_600], atol=2e-3)


@pytest.mark.parametrize(("count", "used"), [(2, 1), (4, 3), (6, 3), (8, 7), (32, 20)])
def test_a_voice_on_any_one_channel_survives(decode, count, used):
    channels = np.zeros((count, RATE), np.float32)
    channels[used] = tone(1)
    np.testing.assert_allclose(decode(wav(channels)), tone(1) / count, atol=1e-4)
    if count in (6, 8):  # with a layout, whose fourth channel is the subwoofer's; and in planes
        np.testing.assert_allclose(decode(encoded(channels, "matroska", "flac")), tone(1) / count, atol=1e-4)
        assert np.abs(decode(encoded(channels[::-1], "ipod", "aac"))).max() > 0.3 / count


def test_floats_that_were_never_scaled_are_brought_to_full_scale(decode):
    np.testing.assert_allclose(decode(wav(tone(2, level=30_000), dtype="<f4")), tone(2, level=1), atol=1e-4)
    np.testing.assert_array_equal(decode(wav(tone(2, level=1.5), dtype="<f4")), tone(2, level=1.5))


@pytest.mark.parametrize("kind", ["wav", "mp3", "flac", "opus", "m4a"])
def test_a_tag_may_come_before_any_kind_of_file(decode, kind):
    tag = b"ID3\4\0\0\0\x40\0\1" + bytes((1 << 20) + 1)
    np.testing.assert_array_equal(decode(tag + burst(kind)), decode(burst(kind)))


def test_channels_in_opposite_phase_do_not_cancel(decode):
    np.testing.assert_allclose(decode(wav([tone(2), -tone(2)])), tone(2), atol=1e-4)


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("adts", "aac"), ("ogg", "libopus")])
def test_joined_files_may_change_their_rate_and_layout(decode, container, codec):
    first = encoded(tone(2, 16_000), container, codec, 16_000)
    samples = decode(first + encoded([tone(2, 48_000, 880)] * 2, container, codec, 48_000))
    assert len(samples) / RATE == pytest.approx(4, abs=0.25)
    assert (pitch(samples[:RATE]), pitch(samples[-RATE:])) == pytest.approx((440, 880), abs=1)


def test_gaps_and_a_late_start_are_silence_as_in_a_player(decode):
    paused = encoded(tone(2), "webm", "libopus", live=True, retime=lambda time: time + 5 * (time > 1))
    samples = decode(paused)
    assert loud_span(samples) == pytest.approx([0, 7], abs=0.05) and not samples[2 * RATE : 5 * RATE].any()
    late = encoded(tone(1), "mp4", "aac", video=4, retime=lambda time: time + 2)
    assert loud_span(decode(late)) == pytest.approx([2, 3], abs=0.05)
    later_chunk = encoded(tone(1), "webm", "libopus", live=True, retime=lambda time: time + 5000)
    assert loud_span(decode(later_chunk)) == pytest.approx([0, 1], abs=0.05)


@pytest.mark.parametrize("stated", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_that_was_written_to_a_pipe_is_whole(decode, stated):
    assert len(decode(wav(tone(1), stated=stated))) == RATE


def test_an_mp3_whose_length_ffmpeg_guesses_wrongly_is_whole(decode):
    thin = encoded(np.zeros(3 * 8_000), "mp3", "libmp3lame", 8_000, live=True)
    thick = encoded([tone(3, 48_000)] * 2, "mp3", "libmp3lame", 48_000, live=True)
    assert len(decode(thin + thick)) / RATE == pytest.approx(6, abs=0.3)


@pytest.mark.parametrize("kind", list(KINDS)[: list(KINDS).index("chrome")])
def test_a_cut_file_is_refused_before_any_of_it_is_read(opened, kind):
    container, codec, rate, options = KINDS[kind]
    data = encoded([tone(3, rate)] * 2, container, codec, rate, **options)
    for size in (30, len(data) // 2, len(data) * 3 // 4):
        with pytest.raises(Invalid, match="cut off") as caught:
            opened(data[:size], None)
        assert caught.value.where == "file"


def test_a_browsers_recording_so_far_is_read_as_far_as_it_goes(decode):
    data = encoded(tone(4), "webm", "libopus", live=True)
    assert len(decode(data[: len(data) // 2])) / RATE == pytest.approx(2, abs=0.3)


def with_late(value):
    samples = np.zeros(200_000, np.float32)
    samples[-5] = value
    return wav(samples, 1000, "<f4")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"Dear diary,\n" * 100, "is not WAV"),
        (lambda: b"%PDF-1.7\n" + np.random.default_rng(0).bytes(100_000), "is not WAV"),
        (lambda: b"GIF89a" + bytes(100), "is not WAV"),
        (lambda: encoded(None, "mp4", None, video=1), "no audio track"),
        (lambda: encoded(tone(1), "matroska", "tta"), "codec is not supported"),
        (lambda: wav(np.zeros(0)), "no samples"),
        (lambda: with_late(np.nan), "NaN"),
        (lambda: with_late(np.inf), "infinite"),
    ],
)
def test_a_file_that_is_no_recording_says_why(opened, data, message):
    with pytest.raises(Invalid, match=message):
        opened(data(), None)


def test_without_pyav_the_error_says_what_to_install(opened, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(Invalid, match="pip install av"):
        opened(wav(tone(1)), None)


def test_a_recording_past_the_limit_is_refused_before_any_of_it_is_decoded(opened, decode):
    flac = bytearray(burst("flac"))
    flac[21:26] = struct.pack(">BI", flac[21] | 0xF, 0)  # its header's count of samples
    days_at_one_hertz = wav(np.zeros(200_000), 1, stated=0xFFFFFFFF)
    days_of_gap = encoded(tone(1), "webm", "libopus", live=True, retime=lambda time: time + 200_000 * (time > 0.5))
    for data in (flac, days_at_one_hertz, days_of_gap):
        with pytest.raises(TooLarge, match="over 12 hours"):
            opened(data, None)
    with pytest.raises(TooLarge):
        opened(burst("piped flac"), None, hours=2 / 3600)
    assert len(decode(wav(tone(3)), hours=3 / 3600)) == 3 * RATE


def test_a_file_can_name_no_other_file_and_no_url(decode, tmp_path):
    other = tmp_path / "other.mp3"
    other.write_bytes(burst("mp3"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        for target in (other, f"file://{other}", f"http://127.0.0.1:{port}/a.mp3"):
            for text in (
                f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:3,\n{target}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile '{target}'\n",
                f'<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><BaseURL>{target}</BaseURL></MPD>',
                f"v=0\nc=IN IP4 127.0.0.1\nm=audio {port} RTP/AVP 0\n",
            ):
                with pytest.raises(Invalid, match="is not WAV"):
                    decode(text.encode())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_long_recording_is_read_in_order_and_in_flat_memory(opened):
    data = wav(np.repeat(np.arange(600) / 1000, 1000), 1000)

    async def middles(sound):
        tracemalloc.start()
        found = []
        while len(samples := await sound.read(7 * RATE)):
            found += samples[RATE // 2 :: RATE].tolist()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return sound.seconds, found, peak

    seconds, found, peak = opened(data, middles)
    assert seconds == pytest.approx(600) and peak < 5 << 20
    np.testing.assert_allclose(found, np.arange(600) / 1000, atol=1e-4)


def test_a_process_serves_file_after_file_and_ends_with_a_request_that_stops_early(opened, decode):
    def next_process():
        decode(burst("wav"))
        return recording._SANDBOX._idle[-1]._process

    process, long = next_process(), wav(np.zeros(600_000), 1000)
    with pytest.raises(Invalid):
        decode(b"no audio")
    assert next_process() is process
    opened(long, lambda sound: sound.read(RATE))
    assert process.poll() == -signal.SIGKILL

    async def frozen(sound):
        os.kill(process.pid, signal.SIGSTOP)
        await sound.read(RATE)

    process = next_process()
    with pytest.raises(Deadline):
        opened(long, frozen, timeout_ms=300)
    assert process.poll() == -signal.SIGKILL


def test_a_decoders_crash_is_that_files_error_alone(opened, decode):
    decode(burst("wav"))
    process = recording._SANDBOX._idle[-1]._process

    async def crash(sound):
        os.kill(process.pid, signal.SIGSEGV)
        await asyncio.sleep(0)
        await sound.read(RATE)

    with pytest.raises(Invalid, match="crashed"):
        opened(wav(np.zeros(600_000), 1000), crash)
    assert len(decode(burst("wav"))) == 3 * RATE


def test_a_piece_that_never_comes_is_stopped(tmp_path):
    program = tmp_path / "program.py"
    program.write_text("def pieces(file):\n    yield file.read(3)\n    while True: pass\n")
    with program.open("rb") as file:
        pieces = Sandbox(program, 0.05, 1 << 30).pieces(file)
        assert next(pieces) == b"def"
        with pytest.raises(Refused, match="ran for over"):
            next(pieces)
