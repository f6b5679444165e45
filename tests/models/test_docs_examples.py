"""The docs' examples again, with the real models that they name, and with PyTorch."""

import pytest

from tests.support.manual import PAGES_WITH_CODE, Reader, blocks, name_of

pytestmark = pytest.mark.model
PAGES = [page for page in PAGES_WITH_CODE if any("hf://" in code or "torch" in code for _, code in blocks(page))]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_examples_run(page, tmp_path, monkeypatch, start_server):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    Reader(tmp_path, monkeypatch, start_server, has_torch=True).follow(page)
