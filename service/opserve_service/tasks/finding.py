"""Finds the text model that a caller means, by its name, `name:3` or its Hub id, or by its task alone."""

import re
from contextlib import suppress
from typing import Any

from opserve.errors import Invalid, NotFound, Unavailable
from opserve.text import Task
from opserve_engine import Cache

from ..scheduler import RequestContext
from ..settings import GRAPH_NAME
from ..store import Model, Store
from .model import TextModel

_MODEL = re.compile(r"(?:hf://)?(?P<name>.*?)(?::(?P<version>[0-9]{1,18}))?", re.DOTALL)
_LENGTHS_KEPT = 4096


class TextModels:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lengths: Cache[int] = Cache(_LENGTHS_KEPT)

    async def find(self, context: RequestContext, asked: str | None, tasks: tuple[Task, ...]) -> Model:
        """A name may be that of any graph. `tasks` only narrow a search."""
        parts = _MODEL.fullmatch(asked or "")
        assert parts
        name, version = parts["name"], int(parts["version"]) if parts["version"] else None
        if not GRAPH_NAME.fullmatch(name):
            name = await self._search(context, name, tasks)
        try:
            return await self._store.model(name, version, context.wait)
        except NotFound as error:
            if error.where == "version" or (by_hub_id := await self._search(context, name, tasks)) == name:
                raise
        return await self._store.model(by_hub_id, version, context.wait)

    async def max_tokens(self, context: RequestContext, entry: dict[str, Any]) -> int:
        """Only a loaded generator knows what fits the KV cache. That is kept, so that listing evicts no model again."""
        key = entry["name"], entry["version"], entry["created"]
        if entry["text"]["task"] == "generate" and self._lengths.get(key) is None:
            with suppress(NotFound, Unavailable):  # it is deleted or damaged, which its own calls are told
                model = await self._store.model(entry["name"], entry["version"], context.wait)
                assert isinstance(model, TextModel)
                self._lengths.put(key, model.max_tokens)
        return self._lengths.get(key) or int(entry["text"]["max_tokens"])

    async def _search(self, context: RequestContext, wanted: str, tasks: tuple[Task, ...]) -> str:
        """The name of the model that has this name or Hub id or, if none is wanted, of the only one for these tasks."""
        models = await self._store.text_models(context.wait)
        able = [model for model in models if not tasks or model["text"]["task"] in tasks]

        def named(among: list[dict[str, Any]]) -> list[str]:
            by_hub_id = [model["name"] for model in among if (model["text"]["hub_id"] or "").lower() == wanted.lower()]
            return [model["name"] for model in among if model["name"] == wanted] or by_hub_id

        names = named(able) or named(models) if wanted else [model["name"] for model in able]
        if len(names) == 1:
            return names[0]
        kind = f"for the task {' or '.join(tasks)}" if tasks else "for text"
        if names:
            which = f"come from {wanted}" if wanted else f"are {kind}"
            raise Invalid(f"several models {which}, so `model` must name one: {', '.join(names[:20])}", "model")
        served = ", ".join(model["name"] for model in able[:20])
        missing = f"there is no model {wanted[:140]!r}" if wanted else "no model was named"
        advice = "none; add one with `opserve push NAME hf://org/name`"
        raise NotFound(f"{missing}. The server's models {kind}: {served or advice}", "model")
