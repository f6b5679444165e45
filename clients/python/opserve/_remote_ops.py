"""`client.ops`: each op as a method that runs it on the server."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _calls
from ._arrays import TensorLike
from ._op_calls import OpCall, Options
from ._ops import Listed, One, Ops, Several
from ._transport import ApiRequest, Driver, Flow, path


class RemoteOps(Ops[TensorLike, One, Several, Listed]):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._records: dict[str, dict[str, Any]] = {}

    def _perform(self, call: OpCall, options: Mapping[str, Any]) -> Any:
        return self._driver.drive(self._flow(call, options))

    def _flow(self, call: OpCall, options: Mapping[str, Any]) -> Flow[Any]:
        known = {key: value for key, value in options.items() if key in Options.__annotations__}
        for key in options.keys() - known.keys():  # An attr that a newer server has, or a slip that it will name.
            call.add(key, options[key], "sizes")
        return call.returned((yield from _calls.run_op(self._driver, call, known)))

    def _described_by_server(self, op: str, positional: tuple[Any, ...], named: dict[str, Any]) -> Flow[Any]:
        if op not in self._records:
            self._records[op] = (yield from self._driver.send(ApiRequest("GET", path("ops", op)))).document
        record = self._records[op]
        roles = {spec["name"]: "list" if spec["list"] else "input" for spec in record["inputs"]}
        if len(positional) > len(roles):
            raise TypeError(f"{op} takes the inputs {list(roles)}, but {len(positional)} were given")
        roles |= {spec["name"]: "sizes" if spec["as_input"] else "attr" for spec in record["attrs"]}
        call = OpCall(op, outputs=())
        for name, value in dict(zip(roles, positional, strict=False), **named).items():
            if name in roles:
                call.add(name, value, roles[name])
        return (yield from self._flow(call, {key: value for key, value in named.items() if key not in roles}))

    if not TYPE_CHECKING:  # Type checkers should still catch a misspelt op.

        def __getattr__(self, op: str) -> Any:
            """An op that is newer than this SDK."""
            if op.startswith("_"):
                raise AttributeError(op)
            return lambda *positional, **named: self._driver.drive(self._described_by_server(op, positional, named))
