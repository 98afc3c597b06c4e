"""Learners through the SDK's runner, on synthetic rows."""

import json
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.metrics import roc_auc_score
from sklearn.svm import LinearSVC

import aggregators
from clients import COLUMN_NAMES, InputError, RunError
from clients.learners.catalogue import LEARNERS
from clients.messages import Reply
from clients.methods.fedcrf import setup_payload
from clients.methods.local import Local
from clients.methods.scaffold import corrected
from clients.run.aggregating import fitting_aggregators
from clients.tasks.cohort import Cohort
from tests.helpers import plan_for
from us130_app import load, partition, simulate
from us130_app.runtime.federate import federate


@pytest.fixture(scope="module")
def larger():
    return partition(load("synthetic", rows=12_000), 5)


def auroc(result):
    return result.metrics["federated"]["auroc"]


@pytest.mark.parametrize(
    ("name", "aggregator"), [(m, a) for m, kind in LEARNERS.items() for a in fitting_aggregators(kind)]
)
def test_every_model_learns_with_every_aggregator_that_fits_it(name, aggregator, larger):
    rounds = {"gradient_step": 40, "boosting_histogram": 40}.get(aggregator, 4)
    options = {"mlp": {"client.steps": 30}, "forest": {"client.trees": 10}}.get(name)
    clinics = partition(larger.dataset, 7) if aggregator == "bulyan" else larger
    result = simulate(clinics, name, aggregator, options=options, rounds=rounds, baselines=False)
    assert auroc(result) > 0.6
    assert result.metrics["federated"]["brier"] < larger.test.labels.var()
    assert not result.metrics["set_aside"]
    assert len(result.rounds) == result.plan.exchanges


@pytest.mark.parametrize("name", LEARNERS)
def test_small_clinics_and_clinics_with_one_class_take_part(name, clinics):
    rows = Cohort.joined(list(clinics.readable.values()))
    parts = {
        "small": rows.take(slice(600)),
        "well": rows.take(rows.labels == 0),
        "ill": rows.take(rows.labels == 1),
        "one": rows.take(slice(1)),
    }
    plan = plan_for(name, rounds=3)
    run = federate(parts, plan)
    assert not run.failures
    assert all(line["accepted"] for exchange in run.exchanges for line in exchange["report"]["clients"])
    assert federate({"well": parts["well"]}, plan).model.probabilities(clinics.test).max() < 0.05


def test_exact_logistic_is_the_pooled_fit_on_any_partition(dataset, clinics):
    rows = Cohort.joined(list(clinics.readable.values()))
    pooled = LogisticRegression(C=1 / 30, solver="newton-cholesky", tol=1e-12).fit(
        rows.design().astype(float), rows.labels
    )
    thresholds = set()
    for count, scheme in ((1, "iid"), (5, "label-skew"), (20, "specialty")):
        model = simulate(partition(dataset, count, scheme), "logistic-exact", baselines=False).model
        expected = pooled.predict_proba(clinics.test.design().astype(float))[:, 1]
        np.testing.assert_allclose(model.probabilities(clinics.test), expected, atol=1e-9)
        thresholds.add(model.calibration.threshold)
    assert len(thresholds) == 1


def test_odds_ratios_match_statsmodels_and_say_what_cannot_be_estimated(dataset):
    clinics = partition(load("synthetic"), 3, "age")
    rows = Cohort.joined(list(clinics.readable.values()))
    design = rows.design().astype(float)
    used = design.any(axis=0)
    pooled = sm.Logit(rows.labels, sm.add_constant(design[:, used])).fit(disp=0)
    table = simulate(clinics, "logistic-exact", options={"l2": 0}, baselines=False).odds_ratios()
    expected = np.column_stack([np.exp(pooled.params), np.exp(pooled.conf_int()), pooled.bse])[1:]
    np.testing.assert_allclose(
        table.loc[used, ["odds_ratio", "ci_low", "ci_high", "standard_error"]], expected, atol=1e-6
    )
    assert set(table["note"][~used]) == {"no rows, or collinear"}
    penalized = simulate(clinics, "logistic-exact", baselines=False).odds_ratios()
    assert penalized["odds_ratio"][~used].isna().all()
    assert set(penalized["note"][used & (design.astype(bool).sum(axis=0) < 300)]) == {"shrunk by the penalty; see l2=0"}
    unmarked = penalized["note"] == ""
    assert unmarked.sum() > 10
    assert table["odds_ratio"].between(penalized["ci_low"], penalized["ci_high"])[unmarked].all()


@pytest.mark.parametrize("width", [1, 4])
def test_boosting_grows_the_same_model_on_any_partition(width, dataset, tmp_path):
    settings = ((1, "iid"), (5, "age"), (20, "round-robin"))
    run = {"rounds": 10, "options": {"parallel_trees": width}, "baselines": False}
    models = [simulate(partition(dataset, *setting), "boosting", **run).model for setting in settings]
    assert len({model.save(tmp_path).read_text() for model in models}) == 1


def learner(name, cohort, aggregator="mean", **options):
    plan = plan_for(name, aggregator, {f"client.{key}": value for key, value in options.items()})
    return plan.learner(cohort, plan.job(total_rows=len(cohort)))


def test_the_svms_gradient_vanishes_at_scikit_learns_solution(clinics):
    rows, svm = clinics.test, learner("svm", clinics.test)
    oracle = LinearSVC(C=1 / 800, class_weight={0: 0.5625, 1: 4.5}, intercept_scaling=1000, dual=False, tol=1e-12)
    oracle.fit(rows.design().astype(float), rows.labels)
    assert np.abs(svm.gradient()["weights"]).max() > 0.05
    svm.model = {"weights": oracle.coef_[0], "bias": oracle.intercept_[0]}
    assert max(np.abs(part).max() for part in svm.gradient().values()) < 1e-4


@pytest.mark.parametrize("name", ["logistic", "mlp"])
def test_fedprox_holds_the_local_model_near_the_global_one(name, clinics):
    def moved(mu):
        return sum(
            (part**2).sum()
            for part in aggregators.unpack(learner(name, clinics.test, prox_mu=mu).payload()["delta"]).values()
        )

    assert moved(0) > 2 * moved(0.1) > 100 * moved(100) > 0


def test_scaffold_reaches_the_pooled_optimum_on_unequal_and_unlike_clinics(dataset):
    rows = dataset.cohort.take(slice(1000))
    parts = {"well": rows.take(rows.labels == 0), "ill": rows.take(rows.labels == 1)}
    assert len(parts["well"]) > 6 * len(parts["ill"])
    pooled = LogisticRegression(C=1 / 100, solver="newton-cholesky", tol=1e-10)
    pooled.fit(rows.design().astype(float), rows.labels)

    def error(aggregator):
        options = {"client.steps": 10, "client.epochs": 10, "client.lr": 0.2, "client.l2": 100, "client.weak_factor": 1}
        fit = federate(parts, plan_for("logistic", aggregator, options, rounds=300)).model.predictor
        return np.abs(fit.scores(rows) - pooled.decision_function(rows.design())).max()

    assert error("scaffold") < 0.01 < 0.1 < error("fedavg_delta")


@pytest.mark.parametrize("accepted", [False, True])
def test_a_scaffold_client_keeps_its_control_only_if_it_was_accepted(accepted, clinics):
    client, server = learner("logistic", clinics.test, "scaffold"), aggregators.create("scaffold")
    state = {}

    def send(message):
        return Reply(server.aggregate([message | {"n_samples": 1}]), accepted)

    corrected(Local(client, state, send))
    servers, own = state["controls"]
    assert servers.any()
    np.testing.assert_allclose(own, servers if accepted else 0, atol=1e-6)  # alone in a run, c equals c_k


def test_nothing_under_20_patients_leaves_a_fedcrf_clinic(clinics):
    features = clinics.test.design()
    for patients, expected in ((19, 0), (20, 1)):
        few = replace(clinics.test, patients=np.arange(len(features)) % patients)
        assert len(setup_payload(features, few, None, 0)["prototypes"]) == expected
        assert len(setup_payload(features, few, features[:1], 0)["cells"]) == expected


def test_fedcrfs_centres_mark_an_unusual_patient(clinics):
    model = simulate(clinics, "logistic", "fedcrf", rounds=1, baselines=False).model
    values = clinics.test.values.copy()
    values[0, :5] = 60
    assert model.predict(clinics.test.with_values(values))["centre_distance"].argmax() == 0


def test_a_forest_is_calibrated_on_rows_its_trees_have_not_seen(clinics):
    forest = learner("forest", clinics.test, None, trees=60, min_leaf_rows=1)
    forest.receive(Reply(aggregators.create("forest_union").aggregate([forest.payload()], 1)))
    labels = clinics.test.labels
    assert roc_auc_score(labels, forest.predictor().scores(clinics.test)) > 0.95
    assert roc_auc_score(labels, forest.training_scores()) < 0.7


def own_network():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(
        nn.Linear(len(COLUMN_NAMES), 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 2)
    )


@pytest.mark.parametrize(
    ("make", "aggregator"),
    [
        (lambda: LogisticRegression(C=0.03), None),
        (lambda: SGDClassifier("log_loss", alpha=0.02, warm_start=True), "median"),
        (lambda: RandomForestClassifier(10, min_samples_leaf=20), None),
        (own_network, "fedadam"),
        (own_network, "scaffold"),
        (own_network, "fedoui"),
    ],
)
def test_a_teams_own_model_trains_twice_alike_and_is_left_untouched(make, aggregator, larger):
    own = make()
    first, second = (simulate(larger, own, aggregator, rounds=2, baselines=False) for _ in range(2))
    assert auroc(first) == auroc(second) > 0.57
    assert not hasattr(own, "classes_")
    if isinstance(own, torch.nn.Module):
        assert torch.equal(own[0].weight, make()[0].weight)


class Squashed(torch.nn.Linear):
    def forward(self, rows):
        return super().forward(rows).softmax(1)[:, 1]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (torch.nn.Sequential(torch.nn.Linear(len(COLUMN_NAMES), 1), torch.nn.Sigmoid()), "must return logits"),
        (Squashed(len(COLUMN_NAMES), 2), "must return logits"),
        (torch.nn.Linear(10, 1), f"cannot take rows of {len(COLUMN_NAMES)} columns"),
        (RandomForestRegressor(), "is no classifier"),
    ],
)
def test_an_own_model_that_would_mislead_is_refused_before_training(own, message):
    with pytest.raises(InputError, match=message):
        plan_for(own)


@pytest.mark.parametrize("rows", [1, 20])
def test_small_leaves_are_remarked_on(rows, clinics):
    result = simulate(clinics, RandomForestClassifier(2, min_samples_leaf=rows), baselines=False)
    assert any("show those patients' outcomes" in line for line in result.remarks()) == (rows == 1)


def test_a_constant_model_is_remarked_on(clinics):
    result = simulate(clinics, "forest", options={"client.min_leaf_rows": 5000}, baselines=False)
    assert any("every test row the same risk" in line for line in result.remarks())


def test_slips_in_a_notebook_name_their_fix(frame, dataset, clinics, model):
    class WrongKey:
        def aggregate(self, data, n_clients, meta=None):
            return {"mean": data[0]["vector"]}

    for slip, message in (
        (lambda: partition(dataset, "age"), "must be whole numbers"),
        (lambda: partition(frame, 3), "us130_app.load"),
        (lambda: partition(dataset, test="x.csv"), "us130_app.load"),
        (lambda: load(dataset), "give a path"),
        (lambda: model.predict("rows.csv"), "takes a DataFrame"),
        (lambda: simulate(clinics, options={"lr": 0.1}), "write client.lr"),
        (lambda: simulate(clinics, "logistic", WrongKey()), "under the key that it was sent"),
    ):
        with pytest.raises((InputError, RunError), match=message):
            slip()
    result = simulate(partition(dataset, np.int64(2)), rounds=np.int64(2), seed=np.int64(1), baselines=False)
    assert json.loads(json.dumps(result.settings()))["rounds"] == 2


def test_an_interrupt_leaves_no_clinic_training(clinics, ctrl_c_works):
    def interrupt(step):
        if step.round == 1 and step.learner.job.client_id == "clinic_002":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        federate(clinics.clinics, plan_for("mlp", rounds=1000), on_round=interrupt)
    assert [thread.name for thread in set(threading.enumerate()) - before if "clinic_00" in thread.name] == []


class Draft:
    """In the tutorial's style."""

    def aggregate(self, data, n_clients, meta=None):
        return {"vector": np.median([payload["vector"] for payload in data], axis=0).tolist()}


@pytest.mark.parametrize(
    "own", [Draft(), lambda updates, weights: np.median(updates, axis=0), aggregators.create("median")]
)
@pytest.mark.parametrize("attack", [None, "label-flip"])
def test_a_teams_own_aggregator_in_any_style(own, attack, clinics):
    expected, found = (
        simulate(clinics, "logistic", aggregator, rounds=3, attack=attack, baselines=False).model
        for aggregator in ("median", own)
    )
    np.testing.assert_allclose(found.predictor.weights, expected.predictor.weights, atol=1e-6)
    # Calibration counts the clinics by size after a team's rule, and equally after ours.
    np.testing.assert_allclose(found.probabilities(clinics.test), expected.probabilities(clinics.test), atol=0.005)


def test_a_tutorial_style_aggregator_never_sees_a_clinic_that_abstains(clinics):
    plan = plan_for("logistic", Draft(), rounds=2)
    run = federate(clinics.clinics | {"clinic_002": InputError("a bad file")}, plan)
    assert list(run.failures) == ["clinic_002"]


def test_too_few_exchanges_are_refused_with_the_number_needed():
    assert plan_for("logistic", "fedcrf", exchanges=6, evaluates=True).rounds == 1
    with pytest.raises(InputError, match="needs at least 6 exchanges, but federated_rounds is 5"):
        plan_for("logistic", "fedcrf", exchanges=5, evaluates=True)


def test_scores_without_a_design_matrix_are_those_with_one(clinics):
    weights = np.random.default_rng(0).normal(size=len(COLUMN_NAMES))
    np.testing.assert_allclose(clinics.test.design_times(weights), clinics.test.design() @ weights, atol=1e-9)


def test_a_logistic_baseline_is_what_the_clinic_would_train_under_linear(clinics):
    own, plan = {"one": clinics.readable["clinic_002"]}, plan_for("logistic", "linear", rounds=3)
    as_baseline, as_asked = (federate(own, one).model.probabilities(clinics.test) for one in (plan.alone(), plan))
    np.testing.assert_array_equal(as_baseline, as_asked)
