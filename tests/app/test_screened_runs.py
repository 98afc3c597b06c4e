"""Screening as a team meets it: in the simulator, the terminal, the report and the tool."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from platform_run import participant, runner_for
from scipy.special import expit
from sklearn.tree import DecisionTreeClassifier

from clients import Category, InputError, Number, Rate, Task
from us130_app import load, partition, simulate
from us130_app.evidence.screening import skipped
from us130_app.report.screening import findings
from us130_app.tool import archive
from us130_app.tool.app import ReadmissionTool
from us130_app.tool.serving import register_tool_aggregators

FEATURES = [Number("x"), Number("z"), Category("ward", ["day", "night", "rare"], ordered=True)]
TASK = Task(FEATURES, "sick", site="site")
SITES = {"a": 700, "b": 500, "c": 900, "d": 400, "<i>e": 600}
QUICK = {"logistic-exact": {}, "boosting": {"n_trees": 8, "parallel_trees": 2, "max_depth": 2}}
QUICK["forest"] = {"client.trees": 5}


@pytest.fixture(scope="module")
def table():
    random, site = np.random.default_rng(0), np.repeat(list(SITES), list(SITES.values()))
    x, z = random.normal(size=(2, len(site)))
    ward = np.where((site == "c") & (random.random(len(site)) < 0.2), "rare", random.choice(["day", "night"], len(x)))
    sick = (random.random(len(site)) < expit(1.2 * x - 0.8 * z - 1)).astype(int)
    return pd.DataFrame({"site": site, "x": x, "z": z, "ward": ward, "sick": sick})


@pytest.fixture(scope="module")
def sites(table):
    return partition(load(table, task=TASK))


def miscoded(table, site):
    return table.assign(sick=table["sick"].where(table["site"] != site, 1 - table["sick"]))


def run(sites, model, screen=None, **more):
    options = QUICK.get(model, {}) | ({"screen": screen} if screen else {})
    return simulate(sites, model, options=options, baselines=False, **more)


@pytest.mark.parametrize("model", QUICK)
def test_without_a_liar_drop_saves_the_same_file(model, sites):
    plain, screened = run(sites, model, "off"), run(sites, model, "drop")
    assert (screened.model.to_json(), screened.metrics["suspects"]) == (plain.model.to_json(), [])
    assert (plain.metrics["screening"], screened.metrics["screening"]["clinics"]) == (None, 5)
    assert screened.plan.exchanges - plain.plan.exchanges == (model == "forest")
    assert [name for name in screened.metrics["screening"]["unchecked"] if "ward" in name] in (
        ["ward: rare (vs day)"],
        ["ward: rare"],
    )


@pytest.mark.parametrize(
    ("model", "attack"),
    [
        *(("logistic-exact", name) for name in ("false-loss", "inflate-hessian", "inflate-shuffled", "late-start")),
        *(("boosting", name) for name in ("sign-flip", "inflate-hessian", "inflate-shuffled", "late-start")),
        *(("forest", name) for name in ("sign-flip", "inflate-shuffled")),
    ],
)
def test_each_lie_is_well_formed_and_is_found(model, attack, sites):
    result = run(sites, model, "drop", attack=attack)
    assert result.metrics["suspects"] == result.attackers
    assert {one["reason"][:9] for one in result.metrics["set_aside"]} == {"screening"}
    assert (result.metrics["screening"]["suspects"][0]["round"] >= 4) == (attack == "late-start")


def test_a_forest_checks_a_claimed_size_though_the_trees_are_honest(sites):
    found = run(sites, "forest", "drop", attack="inflate-samples").metrics["screening"]["suspects"]
    assert [(one["clinic"], one["cause"]) for one in found] == [(next(iter(sites.readable)), "size")]


def test_the_adaptive_liar_moves_the_model_and_is_not_named(sites):
    lied, plain = run(sites, "logistic-exact", "drop", attack="under-the-test"), run(sites, "logistic-exact")
    assert lied.metrics["suspects"] == []
    assert np.abs(lied.model.predictor.weights - plain.model.predictor.weights).max() > 0.05


@pytest.mark.parametrize("model", ["logistic-exact", "forest"])
def test_calibration_and_the_threshold_owe_a_dropped_clinic_nothing(model, sites):
    dropped = run(sites, model, "drop", attack="label-flip")
    others = replace(sites, clinics={n: rows for n, rows in sites.clinics.items() if n not in dropped.attackers})
    alone = run(others, model, "off").model
    assert dict(dropped.model.calibration) == pytest.approx(dict(alone.calibration))
    np.testing.assert_allclose(dropped.model.probabilities(sites.test), alone.probabilities(sites.test), atol=1e-9)


def test_early_stopping_does_not_hear_a_dropped_clinic(sites):
    dropped = run(sites, "logistic-exact", "drop", attack="label-flip", patience=2)
    others = replace(sites, clinics={n: rows for n, rows in sites.clinics.items() if n not in dropped.attackers})
    assert dropped.run.record.validation == pytest.approx(
        run(others, "logistic-exact", patience=2).run.record.validation
    )


def test_what_a_dropped_clinic_leaves_behind_is_said(table):
    rated = partition(load(miscoded(table, "b"), task=TASK.adding(Rate("ward"))))
    metrics = run(rated, "logistic-exact", "drop").metrics
    assert "still in the rates of codes" in findings(metrics)[0]
    metrics["screening"]["suspects"][0]["round"] = 5
    assert "kept the model of round 4, which it had a part in" in findings(metrics | {"best_round": 4})[0]
    assert "early stopping" not in findings(metrics | {"best_round": 5})[0]


def test_each_fold_screens_by_itself(table):
    folded = partition(load(miscoded(table, "b"), task=TASK), folds=2)
    result = run(folded, "logistic-exact", "drop")
    scored = result.out_of_fold().query("clinic != 'b'")["probability"]
    assert (result.metrics["suspects"], scored.std() > 0.22) == (["b"], True)
    assert not [note for note in result.metrics["notes"] if "without fold" in note]


def test_a_teams_single_tree_can_be_screened(sites):
    tree = DecisionTreeClassifier(max_depth=3, min_samples_leaf=20)
    result = simulate(sites, tree, options={"screen": "drop"}, attack="sign-flip", baselines=False)
    assert result.metrics["suspects"] == result.attackers


def test_a_miscoded_outcome_is_found_by_default_and_told_everywhere(table, tmp_path, no_plots):
    result = simulate(partition(load(miscoded(table, "<i>e"), task=TASK)), "logistic-exact")
    (line,) = [line for line in result.remarks() if line.startswith("Screening")]
    for words in ("In round 1, 4 of 4 judges", "without <i>e.", "coded the same way round", "screen=drop would"):
        assert words in line
    page = result.save(tmp_path / "run").read_text()
    assert ("without &lt;i&gt;e." in page, "<i>e" in page, "<li>ward: rare (vs day)</li>" in page) == (
        True,
        False,
        True,
    )
    assert json.loads((tmp_path / "run/metrics.json").read_text())["suspects"] == ["<i>e"]
    assert run(partition(load(table, task=TASK)), "forest").metrics["screening"] is None


def test_what_cannot_be_screened(table, sites):
    three = partition(load(table[table["site"].isin(["a", "b", "c"])], task=TASK))
    for clinics, more, cause in ((three, {}, "4 clinics"), (sites, {"secure": True}, "secure sums")):
        with pytest.raises(InputError, match=f"{cause}.*screen=drop"):
            run(clinics, "logistic-exact", "drop", **more)
        for screen, lines in (("warn", 1), (None, 0)):
            result = run(clinics, "logistic-exact", screen, rounds=2, **more)
            said = [line for line in result.remarks() if "screened" in line]
            assert ([cause in line for line in said], said) == (
                [True] * lines,
                skipped(result.run.last_training_report),
            )


@pytest.mark.timeout(200)
def test_a_suspects_tool_tells_it_and_the_restart_is_replayed(table, in_tool, tmp_path, no_plots, monkeypatch):
    replayed, rebuilt = [], archive.rebuilt
    monkeypatch.setattr(archive, "rebuilt", lambda *given: replayed.append(rebuilt(*given)) or replayed[-1])
    files = {"a": None}
    for site, rows in miscoded(table, "b").query("site != 'a'").replace("<i>e", "e").groupby("site"):
        rows.to_csv(files.setdefault(site, tmp_path / f"{site}.csv"), index=False)
    settings = {"model": "boosting", "federated_rounds": 20, "aggregator_options": "screen=drop,n_trees=2,colsample=1"}
    apps = {name: ReadmissionTool(task=TASK) for name in files}
    runner = runner_for([participant(name, tmp_path, file, settings) for name, file in files.items()])
    register_tool_aggregators(runner, {}, task=TASK)
    results = runner.run(apps)
    assert [result.error for result in results.values() if result.error] == []
    assert (
        " of 3 judges (other clinics) found that they would fit their own patients better without this clinic"
        in str(results["b"].result)
    )
    assert "better without b." in str(results["c"].result)
    assert {apps[name].model.to_json() for name in "bcde"} == {model.to_json() for model in replayed}
