"""`opserve` with a tiny model that says what a test tells it to, as far as the request's grammar lets it."""

import json
import os
import secrets
import sys
from pathlib import Path

COMMAND = (sys.executable, __file__, "serve")


def _main():
    from opserve_engine.generation import Sampler
    from opserve_service.cli import main

    script, prompts = Path(os.environ["SCRIPT"]), Path(os.environ["PROMPTS"])
    start, sample = Sampler.__init__, Sampler.sample

    def start_turn(sampler, vocabulary, prompt, sampling):
        start(sampler, vocabulary, prompt, sampling)
        turn, *later = json.loads(script.read_text()) or [[]]
        sampler.unsaid = iter(turn)
        if turn:
            script.write_text(json.dumps(later))
        with prompts.open("a") as file:
            print(prompt, file=file)

    def say(sampler, logits, allowed=None):
        token = next(sampler.unsaid, None)
        if token == -1:
            raise RuntimeError("the step has failed")
        if token is not None:
            logits = logits.copy()
            logits[token] += 50
        return sample(sampler, logits, allowed)

    Sampler.__init__, Sampler.sample = start_turn, say
    secrets.randbits = lambda _: 0  # the seed of a request that gives none, so that no test passes by chance
    main()


if __name__ == "__main__":
    _main()
