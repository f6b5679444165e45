"""The soak's recordings. Each must get the words and times that it got from an idle server."""

import numpy as np

import opserve
from tests.support.recordings import babble, encoded, wav
from tests.support.whisper import write_whisper

from .kinds import Kind, is_refused, repeating, whole_again

CODECS = [("mp3", "libmp3lame"), ("ipod", "aac"), ("webm", "libopus")]
OPTIONS = [{}, {"timestamps": "word"}, {"subtitles": "srt"}, {"translate": True, "timestamps": "segment"}]


def recording(seed):
    samples = babble(1 + seed, seed)
    return encoded(samples, *CODECS[seed // 2 % len(CODECS)]) if seed % 2 else wav(samples)


def speech_kinds(client, folder, variants):
    client.register("whisper", opserve.from_pretrained(write_whisper(folder / "whisper", layers=1, max_tokens=24)))
    files = [recording(seed) for seed in range(variants)]
    long = wav(babble(130)[::16], 1000)  # its decoder stays open while its windows are heard
    faults = [(opserve.Invalid, b""), (opserve.Invalid, files[0][:9000]), (opserve.TooLarge, wav(np.zeros(200_000), 1))]

    def transcript(seed, _):
        return client.transcribe("whisper", files[seed], **OPTIONS[seed % len(OPTIONS)])

    def stream(seed, _):
        return whole_again(lambda: "".join(map(str, client.transcribe("whisper", files[seed], stream=True))))

    def start():
        with client.transcribe("whisper", long, stream=True) as pieces:
            return next(pieces)

    first = start()

    def bad_recording(rng):
        error, file = faults[rng.integers(len(faults))]
        return is_refused(error, lambda: client.transcribe("whisper", file))

    return [
        repeating("transcript", 1.5, transcript, variants),
        repeating("transcript stream", 0.5, stream, variants),
        Kind("long recording, hung up", 0.1, lambda _: whole_again(start) == first),
        Kind("bad recording", 0.5, bad_recording),
    ]
