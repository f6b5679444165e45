"""The soak's embeddings, rankings and labels. Whatever its company, a text must get the bits that it got alone."""

from functools import partial

import numpy as np

import opserve
from opserve.errors import BY_STATUS
from tests.support.images import bad_files, good_files, write_clip, write_vit
from tests.support.models import write_bert
from tests.support.retrievers import write_colbert, write_splade

from .kinds import Kind, is_refused, words

WRITERS = {task: partial(write_bert, task=task) for task in ("embed", "rerank", "classify", "tag")}
WRITERS |= {"sparse": write_splade, "tokens": write_colbert}
WRITERS |= {"vit": write_vit, "clip": write_clip}


def plain(result):
    """With lists for its arrays, so that it can be compared."""
    if isinstance(result, dict):
        return {key: plain(value) for key, value in result.items()}
    return result.tolist() if isinstance(result, np.ndarray) else result


def in_any_company(name, share, ask, items):
    """`ask` gives a result for each of a list of items."""
    alone = [plain(ask([item])[0]) for item in items]

    def call(rng):
        chosen = rng.integers(len(items), size=rng.integers(1, 5))
        return list(map(plain, ask([items[index] for index in chosen]))) == [alone[index] for index in chosen]

    return Kind(name, share, call)


def encoder_kinds(client, folder, variants):
    for name, write in WRITERS.items():
        client.register(name, opserve.from_pretrained(write(folder / name)), precision="int8" * (name == "embed"))
    rng = np.random.default_rng(0)
    short = [words(rng, count) for count in rng.integers(40, size=2 * variants)]
    texts = [*short, words(rng, 400)]  # the last is read in windows

    images, bad_images = good_files(variants), bad_files()

    def scores(model, documents):
        ranks = client.rerank(model, "the cat", documents)
        return [rank["relevance_score"] for rank in sorted(ranks, key=lambda rank: rank["index"])]

    def bad_text(rng):
        faults = [
            (opserve.Invalid, lambda: client.classify("classify", words(rng, 100))),
            (opserve.Invalid, lambda: client.chat("chat", words(rng, 1100))),
            (opserve.Invalid, lambda: client.chat("chat", "a", schema={"type": f"kind {rng.integers(1 << 30)}"})),
            (opserve.NotFound, lambda: client.embed(f"model{rng.integers(1 << 30)}", "a")),
        ]
        return is_refused(*faults[rng.integers(len(faults))])

    def bad_image(rng):
        file, status = bad_images[rng.integers(len(bad_images))]
        return is_refused(BY_STATUS[status], lambda: client.classify("vit", file))

    return [
        in_any_company("embed", 30, partial(client.embed, "embed"), texts),
        in_any_company("embed sparse", 6, partial(client.embed, "sparse"), texts),
        in_any_company("embed tokens", 6, partial(client.embed, "tokens"), texts),
        in_any_company("rerank", 8, partial(scores, "rerank"), texts),
        in_any_company("rerank by tokens", 3, partial(scores, "tokens"), texts),
        in_any_company("classify", 8, partial(client.classify, "classify"), short),
        in_any_company("tag", 6, partial(client.classify, "tag"), texts),
        in_any_company("tokenize", 4, partial(client.tokenize, "embed"), texts),
        in_any_company("classify images", 4, partial(client.classify, "vit"), images),
        in_any_company("embed images and text", 4, partial(client.embed, "clip"), [*images, "the cat"]),
        in_any_company("zero-shot", 2, partial(client.classify, "clip", candidate_labels=["cat", "dog"]), images),
        Kind("bad text", 4, bad_text),
        Kind("bad image", 1, bad_image),
    ]
