"""One module for each family of models. A class is found by the `model_types` that it declares."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from ..family import Family
from ..settings import Settings


@cache
def families() -> list[type[Family]]:
    """Subclasses come before their bases."""
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    found = (x for module in modules for x in vars(module).values() if isinstance(x, type))
    return sorted(dict.fromkeys(x for x in found if Family in x.__mro__[1:]), key=lambda x: -len(x.__mro__))


def family_of(config: Settings) -> type[Family]:
    declared = [(name, family) for family in families() for name in family.model_types]
    model_type = config.choice("model_type", sorted({name for name, _ in declared}))
    return next(family for name, family in declared if name == model_type and family.fits(config))
