"""The task itself: decode a recording's windows a few at a time, listen again where one fails, and join their texts."""

from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from opserve.errors import Invalid, TooLarge
from opserve.text import ALIGNMENT, FEATURES
from opserve_engine import Call, Engine

from ...scheduler import RequestContext
from ...scheduler.generation import Generation
from ..audio import RATE, Recording, language_code
from ..model import TextModel
from .alignment import align
from .events import Finished, Segment, TranscriptionRequest, Word
from .sequence import Instructions, WindowSequence
from .splicing import splice_until
from .tokens import SpeechTokens
from .transcript import Transcript
from .windows import SECOND, Cutter, Window

# Windows that are decoded together share each step's weights. There are fewer at first, so that text comes early.
_FIRST_WINDOWS, _MOST_WINDOWS = 2, 8
_BYTES_A_WINDOW = 8 << 20  # its samples and spectrogram, and those of its parts
_RETRIES = 20  # of a phrase that is said again and again, Whisper may write one at a time
_SHORTEST_HALVED = 10 * SECOND


async def transcribe(
    model: TextModel, recording: Recording, request: TranscriptionRequest, context: RequestContext
) -> AsyncGenerator[Segment | Finished, None]:
    """A bad request raises before the first event. Closing it stops the work."""
    listener = _Listener(model, request, context, await _instructions(model, request, context))
    cutter, count = Cutter(model.text.mel_bins, request.timestamps), _FIRST_WINDOWS
    context.reserve(_BYTES_A_WINDOW * min(_MOST_WINDOWS, 1 + int(recording.seconds) // 20))
    waiting: list[Transcript] = []
    while not cutter.is_done:
        windows: list[Window] = []
        with context.timings.preparing():
            while len(windows) < count and not cutter.is_done:
                windows += filter(None, [await context.offload(cutter.add, await recording.read(cutter.wanted))])
        heard = await listener.hear(windows, is_clip=cutter.samples_read <= 30 * RATE)
        whole, waiting = splice_until(cutter.position, waiting + heard)
        for transcript in whole:
            for segment in _segments(transcript, request):
                yield segment
        count = min(2 * count, _MOST_WINDOWS)
    language, timings = listener.instructions.language or "en", context.timings
    yield Finished(language, cutter.samples_read / RATE, timings.input_tokens, timings.output_tokens)


async def _instructions(model: TextModel, request: TranscriptionRequest, context: RequestContext) -> Instructions:
    assert model.decoding
    config = model.text
    speech = SpeechTokens(config, model.tokenizer, model.decoding.least_busy()[1].decoder.vocabulary)
    if model.max_tokens < config.max_tokens:
        raise TooLarge("the KV cache cannot hold one window of this model's; see --kv-cache-bytes")
    language = request.language or (config.language and language_code(config.language))
    if language and language not in (known := list(speech.languages) or ["en"]):
        raise Invalid(f"the model does not know the language {language[:40]!r}; it has {', '.join(known)}", "language")
    if request.translate and not speech.languages:
        raise Invalid("the model knows only English, so it cannot translate", "model")
    if request.words and not config.aligns:
        message = "the model cannot time words, as its generation_config.json has no alignment_heads"
        raise Invalid(message, "timestamp_granularities")
    prompt = [speech.start]
    if text := request.prompt.strip():
        most = config.max_tokens // 2 - 1
        # Whisper's control tokens all look like <|this|>, and a zero-width space keeps such a name from being one.
        steps = model.tokenizer.encode([" " + text.replace("<|", "<\u200b|")], most, from_end=True)
        [ids] = await context.offload_steps(steps)
        prompt = [speech.previous, *ids[ids < speech.end][-most:].tolist(), *prompt]
    unbanned = replace(model.sampling, suppress_tokens=(), begin_suppress_tokens=())  # a WindowSequence bans those
    sampling = replace(unbanned, temperature=request.temperature, logprobs=0)
    return Instructions(
        speech, prompt, sampling, config.max_tokens, request.translate, language or None, bool(language)
    )


class _Listener:
    def __init__(
        self, model: TextModel, request: TranscriptionRequest, context: RequestContext, instructions: Instructions
    ) -> None:
        self._model, self._request, self._context, self.instructions = model, request, context, instructions
        self._votes = Counter[str]()

    async def hear(self, windows: list[Window], is_clip: bool = False, retries: int = _RETRIES) -> list[Transcript]:
        """With those of any parts that were heard again."""
        transcripts = await self._in_one_language(await self._decode(windows))
        kept, again = [], []
        for transcript in transcripts:
            window = transcript.window
            if retries and window.length >= _SHORTEST_HALVED and transcript.loops:
                end, following = window.cut(window.start + window.length // 3, window.end - window.length // 3)
                again += [window.part(window.start, end), window.part(following, window.end)]
            elif transcript.may_skip and not is_clip:
                again.append(window.part(window.start, window.end))
            elif not (transcript.is_cut_off and transcript.is_doubtful):
                kept.append(transcript)
                again += _unheard(transcript) if retries else ()
        for transcript in kept if self._request.words else ():
            await self._time_words(transcript)
        return kept + await self.hear(again, retries=retries - 1) if again else kept

    async def _decode(self, windows: list[Window]) -> list[Transcript]:
        """Of those that have speech."""
        context, speech, decoding = self._context, self.instructions.tokens, self._model.decoding
        assert decoding
        generator, paged = decoding.least_busy()

        def prepare() -> list[WindowSequence]:
            return [WindowSequence(window, self.instructions) for window in windows if len(window.sounds)]

        sequences = await context.offload(prepare)
        generation = Generation(paged, self._request.caller, None, list(sequences), is_watched=False)
        async with aclosing(generator.run(context, generation)) as output:
            async for tokens in output:
                context.timings.first_token = context.timings.first_token or tokens[0].time - context.arrived
                context.timings.output_tokens += len(tokens)
        context.timings.input_tokens += len(self.instructions.prompt) * len(sequences)
        transcripts = (Transcript(sequence, speech) for sequence in sequences)
        return [each for each in transcripts if not each.is_made_up]

    async def _in_one_language(self, transcripts: list[Transcript]) -> list[Transcript]:
        """Their words vote on the recording's language, and those that have taken a wrong one are decoded again."""
        for each in (each for each in transcripts if not each.is_cut_off):
            self._votes.update({code: chance * len(each.words) for code, chance in each.sequence.chances.items()})
        if self.instructions.is_language_given or not self._votes:
            return transcripts
        [(self.instructions.language, _)] = self._votes.most_common(1)
        chosen = self.instructions.language_for
        right = [each for each in transcripts if each.sequence.language == chosen(each.sequence.chances)]
        wrong = [each.window for each in transcripts if each not in right]
        return right + await self._decode(wrong) if wrong else right

    async def _time_words(self, transcript: Transcript) -> None:
        sequence, speech, model = transcript.sequence, self.instructions.tokens, self._model
        context, calls = self._context, list[Call]()
        opening = [speech.start, *(token for token in sequence.opening if token != speech.no_timestamps)]
        ids = np.array([[*opening, speech.no_timestamps, *(x for word in transcript.words for x in word.tokens)]])
        inputs = {FEATURES: transcript.window.features[None], "input_ids": ids, "attention_mask": np.ones_like(ids)}

        def bind(engine: Engine, quick: bool) -> Call:
            calls.append(engine.bind(model.compiled[engine.device], inputs, outputs=[ALIGNMENT], quick=quick))
            return calls[0]

        scores = (await model.scheduler.run(context, bind, None))[ALIGNMENT][0, :, len(opening) :]
        await context.offload(align, transcript.words, transcript.window, scores)
        context.release(calls[0].peak_bytes, calls[0].flops)


def _unheard(transcript: Transcript) -> Iterator[Window]:
    """Whisper may begin after the speech does, or stop before it does. It is then believed only in between."""
    if not (transcript.words and transcript.window.is_timed):
        return
    window, first, last = transcript.window, min(transcript.begins, transcript.words[0].start), transcript.words[-1].end
    if len(window.sounds_within(window.start, first)) > SECOND and first < window.end - SECOND:
        transcript.start = first
        yield window.part(window.start, first)
    if len(window.sounds_within(last, window.end)) > SECOND and last > window.start + SECOND:
        transcript.end, following = window.cut(last - SECOND // 2, last + SECOND // 2)
        yield window.part(window.onset(following), window.end)


def _segments(transcript: Transcript, request: TranscriptionRequest) -> Iterator[Segment]:
    for words in transcript.phrases():
        timed = (Word(word.text.strip(), word.start / SECOND, word.end / SECOND) for word in words)
        yield Segment(
            seek=transcript.window.start,
            start=words[0].start / SECOND,
            end=words[-1].end / SECOND,
            text="".join(word.text for word in words),
            tokens=[token for word in words for token in word.tokens],
            logprobs=[logprob for word in words for logprob in word.logprobs],
            temperature=request.temperature,
            avg_logprob=transcript.avg_logprob,
            compression_ratio=transcript.compression_ratio,
            no_speech_prob=transcript.sequence.no_speech,
            words=list(timed) if request.words else [],
        )
