"""examples/agent.py, with a model that says what it is told to."""

import runpy

from tests.dialects.helpers import KEY, call
from tests.support.manual import ROOT


def test_the_example_runs_each_call_and_sends_its_result_back(served, monkeypatch, capsys):
    monkeypatch.setenv("OPSERVE_API_KEY", KEY)
    served.says(call("count_stock", product="Kettles"), "We have 14.", call("order_status", order_number=1042), "Soon.")
    runpy.run_path(ROOT / "examples" / "agent.py")["main"](served.url)
    assert capsys.readouterr().out.splitlines()[2::3] == ["We have 14.", "Soon."]
    assert "There are 14 in stock." in served.prompts()[1] and "waiting for payment" in served.prompts()[3]
