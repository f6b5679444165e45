"""A segment as a cue of SRT or WebVTT. Nothing in its text is read as markup, a time or the cue's end."""

import html
import re

from ....tasks.transcribe import Segment

VTT_HEAD = "WEBVTT\n\n"

# SRT has no escapes, so an invisible character breaks up whatever a player would act on.
_SRT_MARKUP = re.compile(r"(?<=<)(?=[/a-zA-Z])|(?<=\{)(?=\\|[a-zA-Z]:)|(?<=--)(?=>)|(?<=\\)(?=[nNh])")
_WORD_JOINER = "\u2060"


def srt_cue(number: int, segment: Segment) -> str:
    return f"{number}\n{_span(segment, ',')}\n{_SRT_MARKUP.sub(_WORD_JOINER, _line(segment))}\n\n"


def vtt_cue(segment: Segment) -> str:
    return f"{_span(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n"


def _line(segment: Segment) -> str:
    return " ".join(segment.text.replace("\0", "\ufffd").split())


def _span(segment: Segment, point: str) -> str:
    def clock(time: float) -> str:
        seconds, milliseconds = divmod(round(time * 1000), 1000)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
