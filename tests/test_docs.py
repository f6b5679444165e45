"""The docs say what the product does."""

import re

import pytest
import typer

from docs import generate_ops
from opserve.cli import app
from opserve_service.cli import flag
from opserve_service.hosting.ray_settings import ClusterSettings
from opserve_service.settings import Settings
from tests.support import Server
from tests.support.hub import Hub
from tests.support.images import write_clip, write_vit
from tests.support.manual import PAGES, PAGES_WITH_CODE, ROOT, Reader, blocks, commands, name_of, words_of
from tests.support.models import write_bert, write_llama
from tests.support.whisper import write_whisper

SERVER_FLAGS = {"serve": set(map(flag, Settings.model_fields)), "cluster": set(map(flag, ClusterSettings.model_fields))}
DOCKERS_FLAGS = {"--build-context", "--profile", "--target"}


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def flags_of(command):
    own = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    return own.union(*map(flags_of, getattr(command, "commands", {}).values()))


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Has a tiny random model under the name of each real one that the docs load."""
    root = tmp_path_factory.mktemp("hub")
    write_bert(root / "all-MiniLM-L6-v2", width=384, layers=1)
    write_bert(root / "ms-marco-MiniLM-L6-v2", "rerank")
    write_llama(root / "SmolLM2-135M-Instruct", max_tokens=1024, generation={"max_new_tokens": 64})
    write_vit(root / "vit-base-patch16-224")
    write_clip(root / "siglip-base-patch16-224", "siglip")
    write_whisper(root / "whisper-base")
    with Hub(root) as running:
        yield running


@pytest.fixture(scope="module")
def plain_server(tmp_path_factory):
    with Server(data_dir=tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.fixture
def reader(request, hub, tmp_path, monkeypatch, start_server):
    def start(*flags):
        """Pages that need no flags share a server. Each finds it empty, but version numbers are not given twice."""
        if flags:
            return start_server(*flags, env=hub.env)
        server = request.getfixturevalue("plain_server")
        for graph in server.http.get("/v1/graphs").json()["graphs"]:
            server.http.delete(f"/v1/graphs/{graph['name']}").raise_for_status()
        return server

    hub.stand_in(monkeypatch)
    return Reader(tmp_path, monkeypatch, start, has_torch=False)


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=name_of)
def test_the_examples_run(page, reader):
    reader.follow(page)


@pytest.mark.parametrize(
    "block",
    [
        "python\nprint(1 + 1)  # 3",
        "console\n$ echo two\nthree",
        "sh\nopserve graphs --no-such-flag",
        "sh\ncurl 127.0.0.1:8000/v1/no-such-route",
        "ruby\nputs 1",
    ],
)
def test_a_wrong_example_fails(block, reader, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```{block}\n```\n")
    with pytest.raises(AssertionError, match=r"printed|No such option|no rule"):
        reader.follow(page)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_flags_and_targets_exist(page):
    """Also in the text, and in the commands that are not run."""
    makefiles = "".join(path.read_text() for path in (ROOT / "Makefile", *ROOT.glob("make/*.mk")))
    spans = re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", page.read_text()))
    lines = [command for block in blocks(page) for command, _ in commands(*block)]
    named = flags_in(" ".join(span for span in spans if "ARGS=" not in span))
    assert named <= flags_of(typer.main.get_command(app)).union(DOCKERS_FLAGS, *SERVER_FLAGS.values())
    for target in re.findall(r"(?m)^make ([\w-]+)", "\n".join(spans + lines)):
        assert f"\n{target}:" in makefiles
    for line in lines:
        match words_of(line):
            case ["opserve", "serve" | "cluster" as command, *_]:
                assert flags_in(line) <= SERVER_FLAGS[command]
            case ["serve", "run", _, *settings]:
                assert {setting.partition("=")[0] for setting in settings} <= ClusterSettings.model_fields.keys()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    def exists(file, anchor):
        target = page.parent / (file or page.name)
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    assert [link for link in links if not exists(*link)] == []


def test_the_op_reference_is_current():
    assert generate_ops.PAGE.read_text() == generate_ops.page(), "run `make docs`"
