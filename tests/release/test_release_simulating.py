"""A program that uses all that the release documents of `us130_app` and `clients`."""

import copy
import inspect
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from release_support import STORED, read_json
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score

import aggregators
import clients
import us130_app
from clients import COLUMN_NAMES, InputError, Model, RunError

SIMULATIONS = read_json(STORED / "simulations.json")
NAMES = ["clinic_001", "clinic_002", "clinic_003"]


def quickly(clinics, model="logistic", aggregator=None, **arguments):
    defaults = {"rounds": 2, "baselines": False, "options": {"client.steps": 5}}
    return us130_app.simulate(clinics, model, aggregator, **defaults | arguments)


def scores(result, clinics):
    """The log-odds, standardized so that calibration makes no difference."""
    probabilities = result.model.probabilities(clinics.test)
    log_odds = np.log(probabilities / (1 - probabilities))
    return (log_odds - log_odds.mean()) / log_odds.std()


def last_training_report(result):
    return [line["report"] for line in result.rounds if line["aggregator"] == result.metrics["aggregator"]][-1]


@pytest.fixture(scope="module")
def five_clinics(stored_data):
    return us130_app.partition(stored_data)


@pytest.fixture(scope="module")
def exact(three_clinics):
    return us130_app.simulate(clinics=three_clinics, model="logistic-exact", aggregator="logistic_newton")


def test_the_public_names():
    assert set(us130_app.__all__) >= {"load", "partition", "serve", "simulate"}
    assert set(clients.__all__) >= {
        *("COLUMN_NAMES", "InputError", "Model", "RunError"),
        *("export_forest", "newton_statistics", "oui", "predict_forest"),
    }
    assert issubclass(InputError, ValueError)
    assert issubclass(RunError, RuntimeError)
    # The stored tool calls `serve` by position. It blocks, so its keywords are only looked at.
    inspect.signature(us130_app.serve).bind(extra={}, test_settings={})
    inspect.signature(us130_app.serve).bind()


def test_load_takes_a_path_a_frame_the_environment_or_synthetic_rows(stored_data, monkeypatch):
    assert us130_app.load(rows=200).synthetic
    monkeypatch.setenv("US130_DATA", "rows.csv")
    for data in ("rows.csv", Path("rows.csv"), pd.read_csv("rows.csv"), None):
        np.testing.assert_array_equal(us130_app.load(data=data).cohort.design(), stored_data.cohort.design())
    assert len(us130_app.load("rows.csv", rows=100).cohort) == 100
    assert 280 < len(us130_app.load("synthetic", rows=300).cohort) <= 300
    with pytest.raises(InputError):
        us130_app.load("nowhere.csv")


def test_the_design_matrix_has_the_stored_columns(three_clinics):
    sums, rows = SIMULATIONS["column_sums"], three_clinics.test
    assert list(COLUMN_NAMES) == list(sums)
    assert (rows.design().shape, rows.design().dtype) == ((303, 244), np.float32)
    np.testing.assert_allclose(rows.design().sum(axis=0, dtype=float), list(sums.values()), atol=1e-3)
    assert (len(rows), rows.labels.sum()) == (303, 27)


@pytest.mark.parametrize(("scheme", "sizes"), SIMULATIONS["clinic_sizes"].items())
def test_partitions_by_name(scheme, sizes, stored_data):
    clinics = us130_app.partition(dataset=stored_data, clinics=4, scheme=scheme, seed=2, test=None)
    assert [len(rows) for rows in clinics.readable.values()] == sizes
    table = clinics.table()
    assert set(table.columns) >= {"rows", "patients", "readmitted", "mean age"}
    assert table["rows"].to_dict() == dict(zip([*NAMES, "clinic_004"], sizes, strict=True))


def test_partition_has_five_clinics_by_default_and_takes_separate_test_rows(five_clinics):
    assert (len(five_clinics.readable), len(five_clinics.test)) == (5, 303)
    rows = pd.read_csv("rows.csv")
    train, test = (us130_app.load(rows[rows["patient_nbr"] % 2 == rest]) for rest in (0, 1))
    clinics = us130_app.partition(train, 2, test=test)
    assert (clinics.table()["rows"].sum(), len(clinics.test)) == (len(train.cohort), len(test.cohort))


def test_a_results_figures(exact, three_clinics):
    labels, probabilities = three_clinics.test.labels, exact.model.probabilities(three_clinics.test)
    auroc = roc_auc_score(labels, probabilities)
    assert exact.metrics["federated"]["auroc"] == pytest.approx(auroc)
    assert exact.metrics["federated"]["brier"] == pytest.approx(brier_score_loss(labels, probabilities))
    assert exact.metrics["pooled"]["auroc"] == pytest.approx(auroc)
    assert list(exact.metrics["local"]) == NAMES
    assert exact.metrics["cost"].keys() >= {"rounds", "exchanges", "bytes", "seconds"}
    table = exact.table()
    assert set(table.columns) >= {"AUROC", "AUPRC", "Brier", "recall", "precision"}
    assert table.loc[["federated", "pooled"], "AUROC"].tolist() == pytest.approx([auroc] * 2, abs=1e-4)
    assert exact.course[max(exact.course)] == pytest.approx(auroc)
    assert "logistic-exact" in repr(exact)


def test_a_results_weights_and_rounds(exact, three_clinics):
    rows = three_clinics.table()["rows"]
    assert exact.weights().loc[1].to_dict() == pytest.approx((rows / rows.sum()).to_dict())
    assert {line["aggregator"] for line in exact.rounds} >= {"handshake", "logistic_newton", "calibration"}
    assert [line["client_id"] for line in last_training_report(exact)["clients"]] == NAMES


def test_odds_ratios_and_importance(exact, three_clinics):
    parts = three_clinics.readable.values()
    design, labels = np.vstack([rows.design() for rows in parts]), np.concatenate([rows.labels for rows in parts])
    pooled = LogisticRegression(C=1 / 30, solver="newton-cholesky", tol=1e-10).fit(design.astype(float), labels)
    odds_ratios = exact.odds_ratios().set_index("feature")["odds_ratio"].reindex(COLUMN_NAMES)
    np.testing.assert_allclose(odds_ratios.fillna(1), np.exp(pooled.coef_[0]), atol=1e-5)
    stored = pd.read_csv(STORED / "run/importance.csv")
    for importance in (exact.importance(), exact.model.importance(three_clinics.test)):
        assert importance["feature"][0] == stored["feature"][0]
        np.testing.assert_allclose(importance["importance"], stored["importance"], atol=1e-6)


@pytest.mark.parametrize("kind", ["course", "weights", "gain", "recall", "calibration", "decision", "drivers"])
def test_plots(kind, exact):
    figure = exact.plot(kind=kind)
    assert isinstance(figure, Figure)
    assert any(axes.has_data() for axes in figure.axes)


def test_a_model_is_saved_and_loaded(exact, three_clinics):
    assert exact.model.save(folder="alone") == Path("alone/model.json")
    model = Model.load(path="alone")
    predictions = model.predict(cohort=three_clinics.test)
    np.testing.assert_array_equal(predictions["probability"], exact.model.probabilities(cohort=three_clinics.test))
    assert predictions["predicted"].tolist() == (predictions["probability"] >= model.calibration.threshold).tolist()
    assert (model.calibration.slope, model.calibration.intercept) == (1, 0)
    with pytest.raises(InputError):
        Model.load("rows.csv")


@pytest.mark.parametrize(
    "aggregator",
    [
        *("linear", "fedavg", "mean", "default", "fedavg_delta", "fedadam", "fedyogi", "fedadagrad", "scaffold"),
        *("gradient_step", "median", "trimmed_mean", "geometric_median", "krum", "multi_krum", "clipped_mean"),
        *("crowd", "fedcrf"),
    ],
)
def test_aggregators_by_name(aggregator, five_clinics):
    result = quickly(five_clinics, "logistic", aggregator)
    assert (result.metrics["aggregator"], result.metrics["cost"]["rounds"]) == (aggregator, 2)
    assert result.metrics["set_aside"] == result.metrics["failed_clinics"] == []
    assert result.course[2] > 0.52


def test_the_network_sends_fedoui_its_signal(three_clinics):
    result = quickly(three_clinics, "mlp", "fedoui", options={"client.steps": 5, "client.hidden": 8})
    assert all(0 < line["signals"]["oui"] <= 1 for line in last_training_report(result)["clients"])


@pytest.fixture(scope="module")
def clean(three_clinics):
    return quickly(three_clinics)


@pytest.mark.parametrize(
    "attack",
    [
        *("sign-flip", "noise", "little-is-enough", "label-flip", "noisy-labels", "missed-events", "miscalibrated"),
        *("nan", "wrong-shape", "inflate-samples"),
    ],
)
def test_attacks_by_name(attack, three_clinics, clean):
    result = quickly(three_clinics, attackers=1, attack=attack)
    assert result.metrics["attack"]["kind"] == attack
    assert result.metrics["attack"]["clinics"] == ["clinic_001"]
    assert np.abs(scores(result, three_clinics) - scores(clean, three_clinics)).max() > 0.01
    if attack in ("nan", "wrong-shape"):
        assert [line["clinic"] for line in result.metrics["set_aside"]] == ["clinic_001"]


def test_the_seed_decides_the_model(three_clinics, clean):
    np.testing.assert_array_equal(scores(quickly(three_clinics, seed=0), three_clinics), scores(clean, three_clinics))
    assert not np.allclose(scores(quickly(three_clinics, seed=1), three_clinics), scores(clean, three_clinics))


def test_mistakes_and_failed_runs_raise(three_clinics):
    with pytest.raises(InputError):
        us130_app.simulate(three_clinics, "nonesuch")
    with pytest.raises(RunError):
        quickly(three_clinics, attack="nan", options={"on_invalid": "fail"})


def test_an_own_forest(three_clinics):
    forest = RandomForestClassifier(20, min_samples_leaf=20)
    result = us130_app.simulate(three_clinics, forest, baselines=False)
    assert not hasattr(forest, "estimators_")
    assert result.metrics["aggregator"] == "forest_union"
    assert result.save(folder="runs/own") == Path("runs/own/report.html")
    saved = Model.load("runs/own").predict(three_clinics.test)["probability"]
    np.testing.assert_array_equal(saved, result.model.probabilities(three_clinics.test))
    assert saved.nunique() > 100


def test_an_own_linear_model_at_a_lone_clinic_is_its_own_fit(stored_data):
    clinic, template = us130_app.partition(stored_data, 1), LogisticRegression(C=0.03, tol=1e-8, max_iter=500)
    result = us130_app.simulate(clinic, template, rounds=1, baselines=False)
    assert not hasattr(template, "coef_")
    (rows,) = clinic.readable.values()
    own = template.fit(rows.design(), rows.labels).decision_function(clinic.test.design())
    assert np.corrcoef(scores(result, clinic), own)[0, 1] > 0.9999


def test_an_own_torch_module(three_clinics):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(len(COLUMN_NAMES), 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    before = copy.deepcopy(network.state_dict())
    result = quickly(three_clinics, network)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    network.load_state_dict(result.model.predictor.module.state_dict())
    assert not torch.equal(network.state_dict()["0.weight"], before["0.weight"])
    logits = network(torch.from_numpy(three_clinics.test.design())).detach().numpy().ravel()
    assert np.corrcoef(scores(result, three_clinics), logits)[0, 1] > 0.9999


def own_median(updates, weights):
    return np.median(updates, axis=0)


class OwnMedian(aggregators.DenseAggregator):
    def __init__(self):
        super().__init__(rule=own_median)


class DraftMean:
    def aggregate(self, data, n_clients, meta=None):
        mean = np.average([p["vector"] for p in data], axis=0, weights=[p["n_samples"] for p in data])
        return {"vector": mean.tolist()}


@pytest.mark.parametrize(
    ("own", "name"),
    [(own_median, "median"), (OwnMedian(), "median"), (aggregators.create("median"), "median"), (DraftMean(), "mean")],
    ids=["function", "subclass", "instance", "draft"],
)
def test_an_own_aggregator_trains_as_ours_does(own, name, three_clinics):
    found, expected = (scores(quickly(three_clinics, "logistic", given), three_clinics) for given in (own, name))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_export_forest_and_predict_forest():
    features = np.random.default_rng(0).normal(size=(200, 3))
    forest = RandomForestClassifier(10, min_samples_leaf=20, random_state=0).fit(features, features[:, 0] > 0)
    payload = clients.export_forest(forest=forest) | {"n_samples": 200}
    reply = aggregators.create("forest_union").aggregate([payload], 1)
    expected = forest.predict_proba(features)[:, 1]
    np.testing.assert_allclose(clients.predict_forest(reply, features), expected, atol=1e-6)
    np.testing.assert_allclose(clients.predict_forest(reply=reply, features=features), expected, atol=1e-6)


def test_newton_statistics_lead_to_the_pooled_fit():
    random = np.random.default_rng(0)
    features, labels = random.normal(size=(400, 2)), random.integers(2, size=400)
    server, reply = aggregators.create("logistic_newton"), {"coefficients": [0, 0, 0], "done": False}
    while not reply["done"]:
        coefficients = np.array(reply["coefficients"])
        small = clients.newton_statistics(features[:100], labels[:100], coefficients)
        large = clients.newton_statistics(features=features[100:], labels=labels[100:], coefficients=coefficients)
        reply = server.aggregate([small, large], 2)
    pooled = LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-12).fit(features, labels)
    np.testing.assert_allclose(reply["coefficients"], [*pooled.intercept_, *pooled.coef_[0]], atol=1e-7)


def test_oui_follows_its_formula():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
    probe = torch.randn(32, 4)
    positive = (network[0](probe) > 0).sum(dim=0).numpy()
    expected = np.minimum(positive, 32 - positive).mean() / 16
    assert clients.oui(network, probe) == pytest.approx(expected)
    assert clients.oui(model=network, probe=probe, layer=network[0]) == pytest.approx(expected)
