"""Follows a page of the docs as its reader would: each block of code in turn, against a real server."""

import io
import json
import re
import shlex
import subprocess
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from typer.testing import CliRunner

from opserve.cli import app
from tests.support.images import picture
from tests.support.recordings import babble, wav

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
ADDRESS = "127.0.0.1:8000"

# Every other command is run.
NOT_RUN = {
    "it installs or tests the project": r"^pip install |^make (?!serve)",
    "it needs Docker or Kubernetes": r"\bdocker |^kubectl |deploy/kubernetes/",
    "it needs Ray": r"^opserve cluster |^serve run ",
    "it needs a GPU": r"--devices cuda",
    "it listens beyond loopback": r"--host ",
}


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """The language and the code of each."""
    found = re.findall(r"^( *)```(.*)\n((?s:.*?))^\1```", page.read_text(), re.MULTILINE)
    return [(language, re.sub(f"(?m)^{indent}", "", code)) for indent, language, code in found]


def commands(language, code):
    """Each command of a shell block, with the output that is shown for it. A quoted argument may span lines."""
    command = r"(?:[^'\n]|'[^']*')+"
    if language == "console":
        return re.findall(rf"^\$ ({command})\n((?:(?!\$ ).*\n)*)", code, re.MULTILINE)
    lines = re.sub(r"(?m) +# .*", "", code)
    return [(line, "") for line in re.findall(command, lines)] if language == "sh" else []


def words_of(command):
    """`make serve` is `opserve serve`, after an installation."""
    return shlex.split(re.sub(r'^make serve ARGS="(.*)"', r"opserve serve \1", command))


PAGES_WITH_CODE = [page for page in PAGES if blocks(page)]


class Reader:
    """Works in `folder`. A page that shows no `opserve serve` gets a server with no flags."""

    def __init__(self, folder, monkeypatch, start_server, has_torch):
        self._monkeypatch, self._start_server = monkeypatch, start_server
        self._has_torch, self._server, self._names = has_torch, None, {}
        monkeypatch.chdir(folder)
        monkeypatch.delenv("OPSERVE_API_KEY", raising=False)
        for name in "NO_PROXY", "no_proxy":
            monkeypatch.setenv(name, "127.0.0.1")
        write_onnx_encoder(folder / "model.onnx")
        picture().save(folder / "photo.jpg")
        (folder / "note.wav").write_bytes(wav(babble(3)))

    def follow(self, page):
        for language, code in blocks(page):
            assert language in ("python", "sh", "console", "json", "text"), f"no rule runs a block of {language!r}"
            if language == "json":
                json.loads(code)
            if language == "python" and (self._has_torch or "import torch" not in code):
                self._run_python(code, page)
            for command, shown in commands(language, code):
                if not any(re.search(rule, command) for rule in NOT_RUN.values()):
                    printed = self._run_command(command)
                    is_right = printed.strip() == shown.strip() if shown else not printed.startswith('{"error"')
                    assert is_right, f"{command}\nprinted {printed}"

    def _use(self, server):
        self._server = server
        self._monkeypatch.setenv("OPSERVE_URL", server.url)

    def _aimed(self, code):
        if self._server is None:
            self._use(self._start_server())
        assert set(re.findall(r"[\w.]+:\d{4,5}\b|(?<=http://)[\w.:]+", code)) <= {ADDRESS}, "it calls another server"
        return code.replace(ADDRESS, f"127.0.0.1:{self._server.port}")

    def _run_python(self, code, page):
        """A comment after a `print` is a line that it prints."""
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(self._aimed(code), f"a block of {page.name}", "exec"), self._names)
        if shown := re.findall(r"print\(.*  # (.*)", code):
            assert printed.getvalue().splitlines() == shown, f"{code}printed {printed.getvalue()}"

    def _run_command(self, command):
        match words_of(command):
            case ["opserve", "serve", *flags]:
                self._use(self._start_server(*flags))
                return ""
            case ["opserve", *_]:  # in this process, since a new one takes longer than the command
                result = CliRunner().invoke(app, words_of(self._aimed(command))[1:], catch_exceptions=False)
                assert result.exit_code == 0, result.output
                return result.output
        done = subprocess.run(["sh", "-c", self._aimed(command)], capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout


def write_onnx_encoder(path):
    """Has the inputs and the output of a BERT's export."""
    from onnx import numpy_helper, parser, save

    sizes = "batch_size, sequence_length"
    model = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 17]>
        encoder (int64[{sizes}] input_ids, int64[{sizes}] attention_mask, int64[{sizes}] token_type_ids)
            => (float[{sizes}, 8] last_hidden_state) {{
            words = Gather(table, input_ids)
            types = Gather(table, token_type_ids)
            last_hidden_state = Add(words, types)
        }}""")
    model.graph.initializer.append(numpy_helper.from_array(np.ones((30522, 8), np.float32), "table"))
    save(model, path)
