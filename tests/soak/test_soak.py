from tests.soak import soak


def test_a_short_soak_loses_nothing(tmp_path):
    assert soak(1000, tmp_path, variants=2).faults() == []
