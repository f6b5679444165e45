"""A schema as a document: where its references lead, and what a validator says of a value."""

import json
from functools import cache, cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

import jsonschema_rs

from .formats import FORMATS

Schema = dict[str, Any] | bool

_ROOT = "https://schema.invalid/root"  # urljoin resolves only against schemes that it knows
_OPTIONS: dict[str, Any] = {
    "offline": True,
    "validate_formats": True,
    # A format that no grammar holds the text to is only an annotation.
    "formats": dict.fromkeys(
        set(jsonschema_rs.known_formats(jsonschema_rs.Draft202012)) - set(FORMATS), lambda _: True
    ),
    # Its defaults refuse patterns such as `^.{1,10000}$`, and the sandbox has limits of its own.
    "pattern_options": jsonschema_rs.FancyRegexOptions(size_limit=1 << 27),
}


class Negation(dict[str, Any]):
    """`{"not": part}`, for a part of a document that has no such schema."""


class Document:
    def __init__(self, text: str) -> None:
        self.root: dict[str, Any] = json.loads(text)
        self._validator = self._compile()
        self._places: dict[int, tuple[str, str]] = {}
        self._named: dict[str, Any] = {_ROOT: self.root}
        self._index(self.root, "", _ROOT)
        self._validator_at = cache(self._compile_at)

    def _compile(self) -> jsonschema_rs.Validator:
        """A schema that names no draft is of the newest that it fits: OpenAPI 3.0's, for one, are of draft 4."""
        named = str(self.root.pop("$schema", ""))
        drafts = [f"http://json-schema.org/{draft}/schema#" for draft in ("draft-07", "draft-06", "draft-04")]
        drafts = [f"https://json-schema.org/draft/{draft}/schema" for draft in ("2020-12", "2019-09")] + drafts
        errors = []
        for draft in [draft for draft in drafts if draft.split("/")[-2] in named] or drafts:
            self.root["$schema"] = draft
            try:
                return jsonschema_rs.validator_for(self.root, base_uri=_ROOT, **_OPTIONS)
            except jsonschema_rs.ValidationError as error:
                errors.append(f"{_shorten(error.message)}, at {_pointer(error.instance_path)}")
        raise ValueError(errors[0])

    def _index(self, value: Any, pointer: str, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(name := value.get("$id", value.get("id")), str):
                self._named.setdefault(urljoin(base, name).removesuffix("#"), value)
                base = urldefrag(urljoin(base, name)).url
            for keyword in ("$anchor", "$dynamicAnchor"):
                if keyword in value:
                    self._named.setdefault(f"{base}#{value[keyword]}", value)
            self._places[id(value)] = pointer, base
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, dict | list):
                self._index(child, pointer + _pointer([key])[1:], base)

    def target(self, schema: dict[str, Any]) -> Schema:
        """Where `$ref` leads. The validator also knows the drafts' own schemas, which are left to it."""
        base, reference = self._places[id(schema)][1], schema["$ref"]
        address = base + reference if reference.startswith("#") else urljoin(base, reference)
        resource, fragment = urldefrag(address)
        if resource not in self._named or fragment[:1] not in ("", "/"):
            return self._named.get(address, True)  # type: ignore[no-any-return]
        target = self._named[resource]
        for step in unquote(fragment).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        return target  # type: ignore[no-any-return]

    def meant(self, schema: Schema) -> Schema:
        """The schema, or its target if it is only a reference."""
        is_reference = isinstance(schema, dict) and schema.keys() - {"title", "description", "default"} == {"$ref"}
        return self.target(schema) if is_reference else schema  # type: ignore[arg-type]

    def allows(self, schema: Schema, value: Any) -> bool:
        """`schema` is a part of the document, its negation, or a schema with no references."""
        if isinstance(schema, Negation):
            return not self.allows(schema["not"], value)
        if id(schema) in self._places:
            return self._validator_at(self._places[id(schema)][0]).is_valid(value)
        return jsonschema_rs.is_valid(schema, value, **_OPTIONS)

    def _compile_at(self, pointer: str) -> jsonschema_rs.Validator:
        return jsonschema_rs.validator_at(_ROOT, pointer, registry=self._registry, **_OPTIONS)

    @cached_property
    def _registry(self) -> jsonschema_rs.Registry:
        return jsonschema_rs.Registry([(_ROOT, self.root)], retriever=_refuse)

    def fault(self, text: str) -> str | None:
        """The first rule that a text breaks, as a client reads it: a number with a fraction is a float."""
        try:
            self._validator.validate(json.loads(text))
        except jsonschema_rs.ValidationError as error:
            places = f"{_pointer(error.instance_path)} breaks {_pointer(error.schema_path)}"
            return f"{_shorten(places)}: {_shorten(error.message)}"
        except ValueError as error:
            return f"it is not JSON: {error}"
        return None


def _refuse(address: str) -> Any:
    raise ValueError(f"{address} is outside the schema")


def _pointer(path: list[str | int]) -> str:
    return "#" + "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


def _shorten(text: str) -> str:
    return text if len(text) <= 240 else f"{text[:120]}...{text[-120:]}"
