from tests.soak import soak


def test_a_short_soak_loses_nothing(tmp_path):
    report = soak(1000, tmp_path)
    assert report.verdicts == {"right": 896, "refused rightly": 100, "stopped rightly": 4}
    assert (report.statuses[500], report.restarts, report.exit_code) == (0, 1, 0)
