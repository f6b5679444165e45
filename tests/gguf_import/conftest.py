import pytest

from tests.support.gguf_files import converted, write_gguf
from tests.support.models import write_llama


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def write(llama, tmp_path):
    """Writes a folder's model, by default `llama`, with these changes to its metadata and its tensors."""

    def written(metadata=None, tensors=None, *, folder=llama, name="model.gguf", **options):
        own_metadata, own_tensors = converted(folder)
        return write_gguf(tmp_path / name, own_metadata | (metadata or {}), own_tensors | (tensors or {}), **options)

    return written
