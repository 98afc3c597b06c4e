from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logit

from clients import Category, Model, Number, Predictor, Task
from clients.model.model import Calibration
from us130_app import load, partition, simulate

FORMAT_1 = Path(__file__).parents[1] / "clinics/format_1"
TASK = Task(
    [Number("a", centre=5, unit=2), Number("b", log=True), Category("c", ["x", "y", "z"]), Number("d", "=cmd")], "ill"
)
ROWS = pd.DataFrame(
    {"a": [9, 5, None, 1], "b": [3, 0, 1, 7], "c": ["y", "x", "z", "y"], "d": [1, 0, -2, 0]}, index=[7, 7, 3, 1]
)


def effects_of(table):
    return table.filter(like="effect: ").to_numpy()


def pairwise(a, b, y, z, d):
    return a * b - 2 * y * d + np.tanh(a) + z - 1


class Pairwise(Predictor):
    def log_odds(self, cohort):
        return pairwise(*cohort.design().astype(float)[:, [0, 1, 2, 3, 6]].T)


def model_of(predictor):
    return Model("own", predictor, Calibration.model_construct(slope=0.5, intercept=-1.0, threshold=0.5), task=TASK)


def test_they_are_the_shapley_values_over_all_orders_where_features_act_in_pairs(monkeypatch):
    monkeypatch.setattr("clients.model.explanation._VALUES_AT_ONCE", 20)
    monkeypatch.setattr("clients.model.explanation._PAIRS_OF_ORDERS", 1)
    model, reference = model_of(Pairwise()), pd.DataFrame({"a": 5, "b": 0, "c": "x", "d": 0}, index=ROWS.index)
    expected = pd.DataFrame(0.0, range(4), ROWS.columns)
    for order in permutations(ROWS.columns):
        scores = [logit(model.probabilities(reference.assign(**ROWS[list(order[:n])]))) for n in range(5)]
        expected[list(order)] += np.diff(scores, axis=0).T / 24
    found = model.explain(ROWS)
    np.testing.assert_allclose(effects_of(found), expected, atol=1e-12)
    assert list(found.index) == [7, 7, 3, 1]
    assert found["reference_log_odds"].tolist() == [-1.5] * 4
    assert found["raises_risk"].tolist()[:3] == ["a = 9 (+1.48); b = 3 (+1.00)", "", "c = z (+0.50)"]
    assert found["lowers_risk"].tolist()[:2] == ["c = y (-0.50); =cmd = 1 (-0.50)", ""]
    assert not effects_of(model.explain(ROWS.iloc[[1]])).any()


@pytest.mark.filterwarnings("ignore:DataFrame")
@pytest.mark.parametrize("name", ["logistic", "svm", "mlp", "logistic-exact", "forest", "boosting"])
def test_a_file_of_format_1_is_enough_and_the_effects_add_up_to_the_score(name):
    model, rows = Model.load(FORMAT_1 / f"{name}.json"), pd.read_csv(FORMAT_1 / "encounters.csv")
    table = model.explain(rows)
    pd.testing.assert_frame_equal(table[model.predict(rows).columns], model.predict(rows))
    total = table["reference_log_odds"] + effects_of(table).sum(axis=1)
    np.testing.assert_allclose(total, logit(table["probability"]), atol=1e-9)
    np.testing.assert_allclose(total, table["log_odds"], atol=1e-9)
    assert np.ptp(total) > 0
    np.testing.assert_allclose(effects_of(model.explain(rows[4:5])), effects_of(table)[4:5], atol=1e-12)


def test_an_exact_models_effect_is_the_log_of_its_odds_ratio(model, frame):
    rows = frame[(frame["gender"] == "Male") & (frame["time_in_hospital"] == 10)].head(1)
    ratios, table = model.predictor.odds_ratios(model.task).set_index("feature")["odds_ratio"], model.explain(rows)
    assert np.exp(table["effect: sex"].item()) == pytest.approx(ratios["sex: male (vs female)"])
    assert np.exp(table["effect: days in hospital"].item()) == pytest.approx(ratios["days in hospital (per 3)"] ** 2)


def test_a_teams_network_is_explained():
    def net(n_inputs):
        return torch.nn.Sequential(torch.nn.Linear(n_inputs, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))

    model = simulate(partition(load("synthetic", rows=400, task=TASK), 2), net, rounds=1, baselines=False).model
    table = model.explain(ROWS)
    total = table["reference_log_odds"] + effects_of(table).sum(axis=1)
    np.testing.assert_allclose(total, logit(model.probabilities(ROWS)), atol=1e-5)
    assert (effects_of(table)[0] != 0).all()


def test_a_certain_model_has_finite_effects():
    class Certain(Predictor):
        def log_odds(self, cohort):
            return np.where(cohort.feature("a") > 6, np.inf, -np.inf)

    assert effects_of(model_of(Certain()).explain(ROWS))[0].tolist() == [1000, 0, 0, 0]


def test_the_command_writes_them_and_says_what_the_reference_is(us130):
    flags = ["--model", FORMAT_1 / "boosting.json", "--data", FORMAT_1 / "encounters.csv"]
    code, output, _ = us130("predict", *flags, "--out", "why.csv", "--explain")
    table = pd.read_csv("why.csv").fillna("")
    assert (code, effects_of(table).shape) == (0, (30, 31))
    assert "days in hospital = 4; " in output
    assert "age = 70-79; sex = female" in output
    assert f"raised by: {table['raises_risk'][0] or 'nothing'}" in output
    assert us130("predict", *flags, "--out", "plain.csv")[0] == 0
    pd.testing.assert_frame_equal(table.iloc[:, :4], pd.read_csv("plain.csv"))
