import pytest
from pydantic import ValidationError

from opserve_service.cli import flag
from opserve_service.hosting.ray_settings import ClusterSettings
from opserve_service.settings import Settings
from tests.deploy.support import ROOT


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "data_dir"),
        ({"data_dir": "store", "processes": 2}, "--min-replicas"),
        ({"data_dir": "store", "min_replicas": 3, "max_replicas": 2}, "--max-replicas is below"),
        ({"data_dir": "store", "host": "0.0.0.0"}, "needs --api-key"),
        ({"data_dir": "store", "replicas": 2}, "replicas"),
    ],
)
def test_settings_that_cannot_work_are_refused(monkeypatch, given, cause):
    for name in ("OPSERVE_DATA_DIR", "OPSERVE_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ValidationError, match=cause):
        ClusterSettings(**given)


def test_the_deployment_page_lists_the_settings_of_a_cluster():
    page = (ROOT / "docs/deployment.md").read_text()
    assert all(f"| `{flag(name)}` |" in page for name in ClusterSettings.model_fields.keys() - Settings.model_fields)
