import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import us130_app
from clients import US130, Cohort, Model, Rate
from clients.tasks.cohort import held_out
from tests.app.platform_run import participant, runner_for
from tests.app.test_tool import Metrics
from tests.helpers import plan_for
from us130_app.runtime.federate import federate
from us130_app.tool.app import ReadmissionTool
from us130_app.tool.serving import register_tool_aggregators

TASK = US130.without("diag_1").adding(Rate("diag_1"))


@pytest.mark.parametrize("secure", [False, True])
def test_the_tool_learns_rates_from_its_training_rows(secure, files, in_tool, tmp_path, no_plots):
    settings, metrics = {"model": "logistic", "federated_rounds": 7 + 3 * secure, "secure": secure}, Metrics(dict)
    clinics = [participant(name, tmp_path, file, settings) for name, file in files.items()]
    runner = runner_for(clinics, ws_client=metrics)
    register_tool_aggregators(runner, {}, task=TASK)
    results = runner.run({name: ReadmissionTool(task=TASK) for name in files})
    assert [result.error for result in results.values()] == [None] * 3
    assert "3 rounds in" in results["b"].result.report

    model, rows = (
        Model.load(tmp_path / "model"),
        {name: us130_app.load(file, task=TASK).cohort for name, file in files.items()},
    )
    train = Cohort.joined([own.take(~held_out(own.patients, 0.2)) for own in rows.values()])
    pooled = federate({"all": train}, plan_for("logistic", task=TASK, rounds=1)).model.rates
    assert len(pooled.cells) > 5
    np.testing.assert_array_equal([model.rates.cells, model.rates.log_odds], [pooled.cells, pooled.log_odds])

    if not secure:
        validation = rows["b"].take(held_out(rows["b"].patients, 0.2))
        auroc = roc_auc_score(validation.labels, model.probabilities(validation))
        assert metrics["b", "val_auc"][3] == pytest.approx(auroc)

    # A coordinator without rows makes the same model from the replies.
    shutil.rmtree(tmp_path / "model")
    last = results["a"].result
    assert runner._aggregators[last["aggregator"]].save_model(last) == "model.json"
    assert (tmp_path / "model/model.json").read_text() == model.to_json()
