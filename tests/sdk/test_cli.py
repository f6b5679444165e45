"""The client commands, against a real server."""

import json
import os
import pty
import re
import socket
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import opserve
from opserve.cli import app, files

W = np.arange(1024, dtype=np.float32).reshape(4, 256)
X = np.float32([[1, 0, 0, 2]])
ODD_NAME = '[red]y"]-->\x1b[2J'


def command(url, *words, code=0):
    result = CliRunner().invoke(app, [*map(str, words), "--url", url], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stderr if code else result.stdout


def write_graph(path, weight=W, output="y"):
    g = opserve.Graph()
    g.output(output, g.input("x", "float32", ["batch", 4]) @ weight)
    path.write_text(json.dumps(g.to_json()))
    return path


@pytest.fixture
def cli(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command(server.url, "push", "cli", write_graph(tmp_path / "graph.json"))
    np.savez("x.npz", x=X)
    return lambda *words, **options: command(server.url, *words, **options)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".json"])
def test_run_reads_and_writes_each_format(cli, tmp_path, suffix):
    safetensors.numpy.save_file({"x": X}, "x.safetensors")
    (tmp_path / "x.json").write_text(json.dumps({"x": X.tolist()}))
    assert "float32[1, 256]" in cli("run", "cli", f"x{suffix}", "-o", f"y{suffix}")
    read = {
        ".npz": lambda: dict(np.load("y.npz"))["y"],
        ".safetensors": lambda: safetensors.numpy.load_file("y.safetensors")["y"],
        ".json": lambda: [json.loads((tmp_path / "y.json").read_text())["y"]["data"]],
    }
    np.testing.assert_array_equal(read[suffix](), X @ W)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_run_takes_a_request_body_and_prints_json(cli, tmp_path, encoding):
    (tmp_path / "X.JSON").write_text(json.dumps({"inputs": {"x": X.tolist()}}, indent=2), encoding, newline="\r\n")
    assert json.loads(cli("run", "cli", "X.JSON"))["y"]["data"] == (X @ W)[0].tolist()


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".json"])
def test_files_hold_bfloat16_scalars_and_any_name(tmp_path, suffix):
    arrays = {
        "file": W[:, :3].astype(ml_dtypes.bfloat16),
        "/a/b:0": np.array(True),
        "inputs": np.zeros((0, 2), np.int8),
    }
    with files.tensor_writer(path := tmp_path / f"t{suffix}") as write:
        write(arrays)
    got = files.read_tensors(path)
    assert {name: (x.shape, x.tolist()) for name, x in got.items()} == {
        n: (x.shape, x.tolist()) for n, x in arrays.items()
    }


def listed(cli, name):
    return next(
        (block.splitlines() for block in re.split(r"\n(?! )", cli("graphs")) if block.startswith(f"{name}:")), []
    )


def test_push_list_and_activate(cli, tmp_path):
    assert "version 1 is current" in cli("push", "cli-versions", "graph.json", "--batch")
    assert "version 2 is stored" in cli("push", "cli-versions", write_graph(tmp_path / "2.json", -W), "--no-activate")
    cli("activate", "cli-versions", 2)
    assert listed(cli, "cli-versions") == [
        "cli-versions: version 2 is current",
        "  versions: 1-2",
        "  weights:  float32, 4.1 kB on disk, 4.1 kB in memory",
        "  options:  none",
        "  inputs:   x float32[batch, 4]",
        "  outputs:  y float32[batch, 256]",
    ]
    assert json.loads(cli("run", "cli-versions", "x.npz"))["y"]["data"][0] == -1536
    assert json.loads(cli("run", "cli-versions", "x.npz", "--version", 1))["y"]["data"][0] == 1536


def test_graphs_shows_options_and_fits_the_terminal(cli, client, monkeypatch):
    g = opserve.Graph()
    for layer in range(30):
        g.output(f"present.{layer}.key", -g.input(f"past.{layer}.key", "float32", ["batch", 12, 64]))
    client.register("cli-wide", g, batch=True, precision="bfloat16")
    monkeypatch.setenv("COLUMNS", "60")
    lines = listed(cli, "cli-wide")
    assert max(map(len, lines)) <= 60 and "".join(lines).count("and 24 more") == 2
    assert "  options:  --batch --precision bfloat16" in lines


def test_delete(cli, tmp_path):
    for n in range(1, 5):
        cli("push", "cli-deleted", write_graph(tmp_path / "n.json", n * W))
    assert cli("delete", "cli-deleted", "--version", 2) == "cli-deleted version 2 is deleted\n"
    assert "current" in cli("delete", "cli-deleted", "--version", 4, code=1)
    for slip in ["--version", 0], ["--version", ""], [1]:
        cli("delete", "cli-deleted", *slip, code=2)
    assert "  versions: 1, 3-4" in listed(cli, "cli-deleted")
    assert "all its versions" in cli("delete", "cli-deleted")
    assert listed(cli, "cli-deleted") == [] and "cli-deleted" in cli("delete", "cli-deleted", code=1)


@pytest.mark.parametrize(("answer", "code"), [("\n", 1), ("y\n", 0), ("--yes", 0)])
def test_deleting_every_version_asks_first_on_a_terminal(cli, server, answer, code):
    cli("push", "cli-asked", "graph.json")
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
        flags = [answer] if answer == "--yes" else []
        keys.write(b"n\n" if flags else answer.encode())
        words = [sys.executable, "-m", "opserve.cli", "delete", "cli-asked", "--url", server.url, *flags]
        done = subprocess.run(words, stdin=stdin, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "Delete cli-asked and all its versions?" in done.stderr) == (code, not flags)
    assert bool(listed(cli, "cli-asked")) == bool(code)


def test_push_keeps_the_current_precision(cli, client, tmp_path):
    def push(*words):
        [printed] = re.findall("options: (.*)", cli("push", "cli-kept", *words))
        return printed, client.graph("cli-kept").info()["options"].get("precision")

    other, g = write_graph(tmp_path / "other.json", -W), opserve.Graph()
    g.output("y", g.input("x", "float32", ["batch", 4]) @ g.dequantize_linear(W.astype(np.int8), np.float32(2)))
    (tmp_path / "quantised.json").write_text(json.dumps(g.to_json()))
    assert push("graph.json", "--precision", "int8") == push(other) == ("--precision int8", "int8")
    assert push(other, "--precision", "int16", "--no-activate") == ("--precision int16", "int8")
    assert push("graph.json") == ("--precision int8", "int8")
    assert push(other, "--reset") == ("none", None)
    assert push(other, "--precision", "int16") == ("--precision int16", "int16")
    assert push("quantised.json") == ("none", None)


def test_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"opserve {opserve.__version__}\n"


def test_the_server_decides_which_precisions_there_are(cli):
    assert "int3" in cli("push", "cli-precision", "graph.json", "--precision", "int3", code=1)
    assert {"bfloat16", "int16", "int8"} <= set(re.findall(r"\w+", cli("push", "--help")))


def test_ops(cli):
    assert any(line.split()[:4] == ["matmul", "a", "b", "out"] for line in cli("ops").splitlines())
    assert "axis=-1" in cli("ops", "softmax")
    assert json.loads(cli("ops", "softmax", "--json"))["name"] == "softmax"


def test_explain(cli, tmp_path):
    table = cli("explain", "cli", "--size", "batch=1000", "--mermaid", "plan.mmd")
    _, totals, outputs, *_, step = table.splitlines()
    assert "2.05M FLOPs" in totals and outputs == "outputs: y float32[1000, 256]" and "matmul" in step
    picture = (tmp_path / "plan.mmd").read_text().split()
    assert picture[:2] == ["flowchart", "TD"] and "i0 --> s1" in " ".join(picture) and picture[-1] == "o0"
    assert json.loads(cli("explain", "cli", "x.npz", "--json"))["flops"] == 2048


def test_explain_shows_notes_and_the_precision_of_steps(cli, monkeypatch):
    plan = json.loads(cli("explain", "cli", "--json"))
    plan["steps"][0]["precision"], plan["notes"] = "int8", ["padding is not skipped"]
    monkeypatch.setattr(opserve.RemoteGraph, "explain", lambda *_, **__: plan)
    *_, note, _, header, step = cli("explain", "cli").splitlines()
    assert note == "note: padding is not skipped" and header.index("precision") == step.index("int8")


def test_a_name_that_the_outputs_encoding_lacks_is_escaped(cli, server, tmp_path):
    words = ["push", "cli-cp1252", str(write_graph(tmp_path / "named.json", output="出")), "--url", server.url]
    assert "\\u51fa float32" in CliRunner(charset="cp1252").invoke(app, words, catch_exceptions=False).stdout


def test_names_stay_text(cli, tmp_path):
    shown = cli("push", "cli-odd", write_graph(tmp_path / "odd.json", output=ODD_NAME)) + cli("graphs")
    assert shown.count('[red]y"]-->') == 2 and "\x1b" not in shown
    assert cli("explain", "cli-odd", "--mermaid", "-").count("-->") == 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run cli absent.npz", "absent.npz: No such file"),
        ("push m absent.onnx", "absent.onnx: No such file"),
        ("store import absent.tar", "absent.tar: No such file"),
        ("store import graph.json", "tar"),
        ("run cli x.csv", ".safetensors"),
        ("run cli x.npz -o y.csv", ".safetensors"),
        ("run cli x.npz -o absent/y.npz", "no folder"),
        ("run cli cut.npz", "cut.npz"),
        ("run cli cut.safetensors", "cut.safetensors"),
        ("run cli cut.json", "cut.json"),
        ("push m cut.json", "cut.json"),
        ("run cli pickled.npz", "object"),
        ("run cli wrong.npz -o x.npz", "[3]"),
        ("run absent x.npz", "absent"),
        ("activate cli 99", "99"),
        ("explain cli --size time=3", "batch"),
        ("ops sofmax", '"softmax"'),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(cli, tmp_path, words, cause):
    for suffix in "npz", "safetensors", "json":
        (tmp_path / f"cut.{suffix}").write_bytes(b'{"x": [1, ')
    np.savez("wrong.npz", x=np.ones(3, np.float32))
    np.savez("pickled.npz", x=np.array([print]))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (line,) = cli(*words.split(), code=1).splitlines()
    assert line.startswith("opserve: ") and cause in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_replaced_file_keeps_its_permissions(cli, tmp_path):
    (private := tmp_path / "y.npz").touch(0o600)
    cli("run", "cli", "x.npz", "-o", private)
    assert (private.stat().st_mode & 0o777, list(np.load(private))) == (0o600, ["y"])


@pytest.mark.parametrize("action", ["export", "import"])
def test_a_backup_cannot_be_a_pipe(cli, action):
    os.mkfifo("pipe")
    assert "must be a regular file" in cli("store", action, "pipe", code=1)


def test_no_server_with_the_sdk_alone():
    alone = "import sys; sys.modules.update(opserve_engine=None, fastapi=None); import opserve.cli as c; c.main()"
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        done = subprocess.run([sys.executable, "-c", alone, "graphs", "--url", url], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith(f"opserve: cannot connect to {url}")


def test_store_commands(start_server, tmp_path):
    old, new, backup = start_server(), start_server(), tmp_path / "backup.tar"
    for weight in W, -W:
        command(old.url, "push", "m", write_graph(tmp_path / "graph.json", weight))
    command(old.url, "store", "export", backup)
    assert "Added 2 tensors and 2 graph versions" in command(new.url, "store", "import", backup)
    assert "Checked 2 tensors" in command(new.url, "store", "verify")
    with opserve.Client(new.url) as client:
        np.testing.assert_array_equal(client.graph("m", 2).run({"x": X})["y"], X @ -W)
        client.graph("m", 1).delete()
    posted = (datetime.now(UTC) - timedelta(hours=2)).replace(minute=0, second=0)
    for mark in (new.data_dir / "temporary").iterdir():
        os.utime(mark, (posted.timestamp(), posted.timestamp()))
    until = f"{posted + timedelta(days=1):%Y-%m-%dT%H}:"
    assert f"Kept 1 unused tensors, 4.2 kB, until {until}" in command(new.url, "store", "collect")
    assert command(new.url, "store", "collect", "--min-age", 0) == "Removed 1 tensors, 4.2 kB\n"

    damaged = next(old.data_dir.rglob("*.safetensors"))
    damaged.chmod(0o644)
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    assert damaged.name in command(old.url, "store", "verify", code=1)
