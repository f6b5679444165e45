"""`opserve` whose Whisper reads the whole recording, and then says the segments that the prompt lists in JSON.

With any other prompt, it says what it was asked for.
"""

import asyncio
import dataclasses
import json
import sys

COMMAND = (sys.executable, __file__, "serve")


def _main():
    from opserve.errors import Invalid
    from opserve_service.api.openai.audio import handlers
    from opserve_service.cli import main
    from opserve_service.tasks.audio import RATE
    from opserve_service.tasks.transcribe import Finished, Segment, Word

    async def transcribe(model, recording, request, context):
        seconds = 0
        while len(samples := await recording.read(30 * RATE)):
            seconds += len(samples) / RATE
        asked = json.dumps(vars(dataclasses.replace(request, caller=None)) | {"timeout": context.timeout})
        for step in json.loads(request.prompt) if request.prompt.startswith("[") else [[0, 1, asked]]:
            if step == "fail":
                raise Invalid("the script has failed")
            if isinstance(step, float):
                await context.wait(asyncio.ensure_future(asyncio.sleep(step)))
                continue
            start, end, text = step
            words = [Word(f" {word}", start, end) for word in text.split() if request.words]
            yield Segment(0, start, end, text, [40, 41], [-0.5, -float("inf")], 0.0, -0.25, 1.5, 0.125, words)
        yield Finished(request.language or "de", seconds, 1500, 7)

    handlers.transcribe = transcribe
    main()


if __name__ == "__main__":
    _main()
