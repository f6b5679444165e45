"""Whether everything that worked against an earlier surface still does."""

from typing import NamedTuple


class Parameter(NamedTuple):
    name: str
    position: int | None
    by_name: bool
    default: str | None


def _parameters(takes):
    found, is_positional = [], True
    for text in takes:
        name, has_default, default = text.partition("=")
        if name == "/":
            found = [parameter._replace(by_name=False) for parameter in found]
        elif name.startswith("*"):
            is_positional = False
        else:
            found.append(Parameter(name, len(found) if is_positional else None, True, default if has_default else None))
    return found


def _broken_parameters(before, after):
    yield from (f"no longer takes {rest}" for rest in ("*args", "**kwargs") if rest in before and rest not in after)
    added = _parameters(after)
    for old in _parameters(before):
        new = next((p for p in added if (p.name == old.name if old.by_name else p.position == old.position)), None)
        if new is None:
            yield f"no longer takes {old.name}"
            continue
        added.remove(new)
        if old.position not in (None, new.position) or old.by_name > new.by_name:
            yield f"takes {old.name} in another way"
        if old.default not in (None, new.default):
            yield f"has another default for {old.name}: {new.default}, not {old.default}"
    yield from (f"now requires {new.name}" for new in added if new.default is None)


def breaks(before, after):
    """A sentence for each incompatible change. Additions give none."""
    for name, old in before.items():
        if name not in after:
            yield f"{name} is gone"
            continue
        new = after[name]
        if "takes" in old:
            yield from (f"{name} {fault}" for fault in _broken_parameters(old["takes"], new.get("takes", [])))
        yield from (f"{name} no longer has {fact}" for fact in old.get("has", []) if fact not in new.get("has", []))
