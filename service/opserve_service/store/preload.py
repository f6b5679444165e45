"""`--model`: brings a model's folder, or one from the Hugging Face Hub, into the store as the server starts."""

import logging
from typing import Any

import numpy as np

from opserve import Graph, wire
from opserve.errors import NotFound, Unreachable
from opserve.models import from_pretrained
from opserve.models.loader import open_folder

from .compiling import to_stored
from .graph_files import fingerprint
from .graphs import GraphFolder
from .model import Options
from .store import Store

log = logging.getLogger("opserve")


def preload(store: Store, name: str, source: str, precision: str | None) -> None:
    """Does nothing unless the model or precision differs from the last start's, so that a restart undoes no release."""
    folder, fields = store.graph(name), {"graph": name, "source": source}
    index, asked = folder.mended_index(), {"source": source, "precision": precision}
    last = index.preloaded if index.current and index.preloaded else {}
    is_as_before = asked.items() <= last.items()
    log.info("reading %s", source, extra={"fields": fields})
    try:
        revision = open_folder(source).revision
        if is_as_before and revision and revision == last["revision"]:  # then the weights need not be downloaded
            return
        sent = _as_sent(from_pretrained(source))
    except (Unreachable, NotFound) as error:
        if not (is_as_before or (isinstance(error, Unreachable) and _serves_hub_model(folder, source))):
            raise
        log.warning("serving the model that the store has", extra={"fields": fields | {"error": error.message}})
        return
    # Most commits on the Hub change only a README.
    identity = fingerprint(to_stored(sent | {"text": sent["text"] | {"revision": None}})[0], {"precision": precision})
    if identity != last.get("fingerprint"):
        store.put_graph(name, sent, Options(precision=precision), activate=True)
    if (now := asked | {"revision": revision, "fingerprint": identity}) != last:
        with store.folder.changing():
            folder.note_preloaded(now)


def _as_sent(graph: Graph) -> dict[str, Any]:
    """As the body of a push would give it. The weights stay mapped from their files."""
    sent = graph.to_dict()
    for name, x in sent["constants"].items():
        if isinstance(x, np.ndarray):
            sent["constants"][name] = {
                "dtype": wire.dtype_name(x.dtype),
                "shape": list(x.shape),
                "data": wire.raw_bytes(x),
            }
        elif isinstance(x, wire.Bare):
            sent["constants"][name] = x.array.tolist()
    return sent


def _serves_hub_model(folder: GraphFolder, source: str) -> bool:
    current = folder.index().current
    text = folder.summary(current).text if current else None
    return text is not None and f"hf://{text['hub_id']}" == source.partition("@")[0]
