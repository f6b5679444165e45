"""The docs say what the product does."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from docs import generate_ops

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_op_reference_is_current():
    assert (ROOT / "docs/ops.md").read_text() == generate_ops.page(), "run `make docs`"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(file, anchor):
        target = page.parent / (file or page.name)
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    assert [link for link in links if not exists(*link)] == []


def test_the_readmes_curl_call(server):
    command, reply = re.search(r"^\$ (curl .*)\n(.*)", README, re.MULTILINE).groups()
    *_, address, _, body = shlex.split(command)
    assert server.http.post(address.removeprefix("127.0.0.1:8000"), content=body).text == reply


def test_the_readmes_python_call(server):
    code = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1].replace("http://127.0.0.1:8000", server.url)
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.splitlines() == re.findall(r"print.*  # (.*)", code)
