"""The hyperparameter `patience`, with a coordinator that has no rows and only replays the run."""

import re

import pytest
from platform_run import participant, runner_for

from us130_app.tool import archive
from us130_app.tool.app import ReadmissionTool


@pytest.mark.timeout(200)
@pytest.mark.parametrize("secure", ["false", "true"])
def test_all_keep_the_same_earlier_round(secure, files, in_tool, tmp_path, monkeypatch):
    monkeypatch.setattr("us130_app.tool.outputs.render", lambda *arguments, **more: "<html>")
    replayed, rebuilt = [], archive.rebuilt
    monkeypatch.setattr(archive, "rebuilt", lambda *given: replayed.append(rebuilt(*given)) or replayed[-1])
    # Without a penalty, so few rows are soon learnt by heart.
    settings = {"federated_rounds": 30, "patience": 1, "aggregator_options": "client.l2=0", "secure": secure}
    files = files | {"a": None, "d": files["a"]}
    apps = {name: ReadmissionTool() for name in files}
    results = runner_for([participant(name, tmp_path, file, settings) for name, file in files.items()]).run(apps)
    assert not any(result.error for result in results.values())
    assert {apps[name].model.to_json() for name in "bcd"} == {model.to_json() for model in replayed}
    kept, trained = map(int, re.search(r"kept round (\d+) of (\d+)", str(results["b"].result)).groups())
    assert kept + 2 == trained < 20
