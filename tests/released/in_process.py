"""The surface that needs no server: Python names, commands and settings. Only public paths are imported."""

import ast
import inspect
import re
import typing
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import typer
from pydantic import BaseModel

import opserve
import opserve_engine
import opserve_service.cli
from opserve_service.app import create_app
from opserve_service.settings import Settings

# Callers get these from other calls, so what their constructors take is not public.
NEVER_CONSTRUCTED = opserve.RemoteGraph, opserve_engine.Call, opserve_engine.CompiledGraph, opserve_engine.Result
# The engine's own parts share these. They take or hold objects of classes that are not exported.
INTERNAL = {opserve_engine.CompiledGraph: {"bind", "feeds"}, opserve_engine.Call: {"binding"}}
# Special methods that a caller cannot tell from Python's defaults, or that `dataclass` writes.
INCIDENTAL = {
    f"__{name}__" for name in ("init", "post_init", "repr", "getstate", "setstate", "replace", "setattr", "delattr")
}
# These need a package that may be absent, so their source is read.
UNIMPORTED = "opserve.torch.function", "opserve_service.ray_serve.build"


def _option_names(function, parameter):
    """The keys of `**options: Unpack[Options]`."""
    hint = parameter.annotation
    hint = eval(hint, inspect.unwrap(function).__globals__) if isinstance(hint, str) else hint
    return list(typing.get_args(hint)[0].__annotations__) if typing.get_origin(hint) is typing.Unpack else []


def _takes(function):
    takes, previous = [], None
    for parameter in inspect.signature(function).parameters.values():
        kind, default = parameter.kind, parameter.default
        if previous is parameter.POSITIONAL_ONLY and kind is not previous:
            takes.append("/")
        if kind >= parameter.KEYWORD_ONLY and not {"*", "*args"} & set(takes):
            takes.append("*")
        if kind is parameter.VAR_KEYWORD:
            takes += [f"{name}=None" for name in _option_names(function, parameter)] + ["**kwargs"]
        elif kind is parameter.VAR_POSITIONAL:
            takes.append("*args")
        else:
            takes.append(parameter.name + ("" if default is parameter.empty else f"={default!r}"))
        previous = kind
    return takes + ["/"] * (previous is inspect.Parameter.POSITIONAL_ONLY)


def _fields(model):
    def default(field):
        return "" if field.is_required() else "=..." if field.default_factory else f"={field.default!r}"

    return ["*", *(name + default(field) for name, field in model.model_fields.items())]


def _is_ours(cls):
    return cls.__module__.startswith("opserve")


def _attributes(cls):
    yield from vars(cls).get("__annotations__", {})
    if not _is_native(cls):
        yield from re.findall(r"self\.(\w+)(?=(?:, self\.\w+)*(?::[^=\n]+)? = )", inspect.getsource(cls))


def _is_native(cls):
    return not inspect.getfile(cls).endswith(".py")


def _members(cls):
    """Its public methods and attributes, and its operators, wherever among our classes they are defined."""
    found = set()
    for owner in filter(_is_ours, cls.__mro__):
        found.update(key for key in (*vars(owner), *_attributes(owner)) if not key.startswith(("_", "model_")))
        found.update(key for key, member in vars(owner).items() if key[:2] == "__" and inspect.isfunction(member))
    return sorted(found - INCIDENTAL - INTERNAL.get(cls, set()))


def _methods(name, cls):
    public = ((key, getattr(cls, key, None)) for key in _members(cls) if key[0] != "_" and not _is_native(cls))
    return {f"{name}.{key}": {"takes": _takes(member)} for key, member in public if callable(member)}


def _class(name, cls):
    exported = {*map(vars(opserve).get, opserve.__all__), *map(vars(opserve_engine).get, opserve_engine.__all__)}
    bases = [
        base for base in cls.__mro__[1:-1] if base in exported or base.__module__ in ("builtins", "collections.abc")
    ]
    described = {"has": [f"the base {base.__name__}" for base in bases] + _members(cls)}
    if issubclass(cls, opserve.OpserveError):
        described["has"] += [f"the status {cls.status}", f"the code {cls.code}"]
    if issubclass(cls, BaseModel):
        described["takes"] = _fields(cls)
    elif cls not in NEVER_CONSTRUCTED and inspect.isfunction(cls.__init__):
        described["takes"] = _takes(cls)
    return {name: described} | _methods(name, cls)


def _thing(name, thing):
    if inspect.isclass(thing):
        return _class(name, thing)
    return {name: {"takes": _takes(thing)} if callable(thing) else {}}


def _unimported(path):
    module, _, name = path.rpartition(".")
    nodes = ast.walk(ast.parse(Path(find_spec(module).origin).read_text()))
    function = next((node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == name), None)
    if function is None:
        return {}
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return {path: {"takes": ast.unparse(function.args).split(", ")}}


def _python():
    found = {}
    for package in opserve, opserve_engine:
        for name in package.__all__:
            found |= _thing(f"{package.__name__}.{name}", getattr(package, name))
    with opserve.Client("127.0.0.1:1") as client:  # It never connects.
        found |= _methods("opserve.Client.ops", type(client.ops))
    for path in UNIMPORTED:
        found |= _unimported(path)
    return (
        found
        | _thing("opserve.__version__", opserve.__version__)
        | _thing("opserve.from_onnx", opserve.from_onnx)
        | _thing("opserve_service.app.create_app", create_app)
        | _thing("opserve_service.cli.main", opserve_service.cli.main)
        | {"opserve_service.settings.Settings": {"takes": _fields(Settings)}}
    )


def _command(name, command):
    arguments, options, variables = [], [], []
    for parameter in command.params:
        default = "" if parameter.required else f"={parameter.default!r}"
        if parameter.param_type_name == "argument":
            arguments.append(parameter.name + default)
        else:
            value = "" if parameter.is_flag else " VALUE"
            options += [flag + value + default for flag in (*parameter.opts, *parameter.secondary_opts)]
        if parameter.envvar:
            variables.append(f"the variable {parameter.envvar}")
    found = {f"command {name}": {"takes": [*arguments, "/", "*", *options], "has": variables}}
    for word, inner in getattr(command, "commands", {}).items():
        found |= _command(f"{name} {word}", inner)
    return found


def _commands():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as run:
        opserve_service.cli.main()
    return _command("opserve", typer.main.get_command(run.call_args.args[0]))


def surface():
    variables = (Settings.model_config["env_prefix"] + name.upper() for name in Settings.model_fields)
    return _python() | _commands() | {f"setting {variable}": {} for variable in variables}
