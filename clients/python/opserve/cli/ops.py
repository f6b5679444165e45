"""The command that shows the server's ops."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from .._transport import ApiRequest, path
from .terminal import ApiKey, AsJson, Url, connect, print_json, print_table, say


def _listed(specs: list[Mapping[str, Any]]) -> str:
    return " ".join(s["name"] + "[]" * s["list"] + "?" * bool(s.get("optional") or s.get("when")) for s in specs)


def _attrs(record: Mapping[str, Any]) -> str:
    return " ".join(a["name"] + ("" if a["required"] else f"={json.dumps(a['default'])}") for a in record["attrs"])


def ops(
    op: Annotated[str | None, typer.Argument(help="One op to describe in full.", show_default=False)] = None,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """List the server's ops, or describe one. `?` marks what is optional, and `[]` a list."""
    with connect(url, api_key) as client:
        reply = client._driver.call(ApiRequest("GET", path("ops", *([op] if op else []))))
    if as_json:
        print_json(reply)
    elif op:
        say(f"{op}: {reply['doc']}")
        say(f"  inputs:  {_listed(reply['inputs'])}")
        say(f"  attrs:   {_attrs(reply)}")
        say(f"  outputs: {_listed(reply['outputs'])}")
        say(f"  example: {json.dumps(reply['example'])}")
    else:
        rows = [(r["name"], _listed(r["inputs"]), _listed(r["outputs"]), _attrs(r)) for r in reply["ops"]]
        print_table(["op", "inputs", "outputs", "attrs"], rows)
