"""Writes the surface of the installed version."""

import json
import tempfile
from pathlib import Path

import opserve
from tests.released import in_process, served
from tests.support import Server

with tempfile.TemporaryDirectory() as store, Server(data_dir=store) as server:
    surface = in_process.surface() | served.surface(server.http)
lines = (f"{json.dumps(name)}: {json.dumps(thing)}" for name, thing in sorted(surface.items()))
with (Path(__file__).parent / f"{opserve.__version__}.json").open("x") as file:
    file.write("{\n" + ",\n".join(lines) + "\n}\n")
