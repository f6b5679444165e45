"""The command that writes down a recording."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from .._speech import SpeechOptions
from .terminal import NO_CONTROLS, ApiKey, Url, connect


class Format(StrEnum):
    TEXT = "text"
    SRT = "srt"
    VTT = "vtt"


def transcribe(
    name: Annotated[str, typer.Argument(help="The model.", show_default=False)],
    file: Annotated[str, typer.Argument(help="An audio or video file, or - for the input.", show_default=False)],
    language: Annotated[str | None, typer.Option(help="The one spoken, such as en.", show_default="detected")] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Write it in English.")] = False,
    prompt: Annotated[str | None, typer.Option(help="Text that sets style and spelling.", show_default=False)] = None,
    format: Annotated[Format, typer.Option(help="Plain text, or subtitles.")] = Format.TEXT,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Write down the speech in a file, as it is recognised."""
    options = SpeechOptions(language=language, translate=translate, prompt=prompt)
    if format is not Format.TEXT:
        options["subtitles"] = "srt" if format is Format.SRT else "vtt"
    audio = sys.stdin.buffer if file == "-" else file
    with connect(url, api_key) as client, client.transcribe(name, audio, stream=True, **options) as pieces:
        for piece in pieces:
            typer.echo(piece.text.translate(NO_CONTROLS), nl=False)
    if format is Format.TEXT:
        typer.echo()
