import pytest

import opserve
from tests.support import Server
from tests.support.images import write_clip, write_vit
from tests.support.models import write_bert


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    vits = write_vit(root / "labels"), write_vit(root / "vectors", "embed")
    both = write_clip(root / "clip"), write_clip(root / "siglip", "siglip")
    return {folder.name: folder for folder in (*vits, *both, write_bert(root / "bert"))}


@pytest.fixture(scope="session")
def server(folders, tmp_path_factory):
    flags = [word for folder in folders.values() for word in ("--model", folder)]
    flags += ["--max-images", 40, "--max-image-pixels", 30_000_000, "--memory-budget-bytes", "160MiB"]
    with Server(*flags, data_dir=tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with opserve.Client(server.url) as connected:
        yield connected
