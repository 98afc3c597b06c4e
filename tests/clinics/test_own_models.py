"""A team's own estimators and modules: honest calibration, and no quirk that fails in silence."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.nn.utils import parametrizations, prune

from clients import COLUMN_NAMES, US130, InputError
from clients.learners.networks.own import OwnNetworkLearner
from clients.methods.fedoui import oui
from tests.helpers import plan_for
from us130_app import load, partition, simulate
from us130_app.runtime.federate import federate
from us130_app.simulation import baselines, training

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore:.*weight_norm. is deprecated"
)
COLUMNS = len(COLUMN_NAMES)


@pytest.fixture(scope="module")
def rows():
    return load("synthetic", rows=12_000).cohort


def calibration_slope(model, cohort):
    """Of outcomes on risks: 1 if the risks are right, under 1 if too extreme, and over 1 if too timid.

    It is not taken on log-odds, where a tree's few leaves without any event would decide it.
    """
    return np.polyfit(model.probabilities(cohort), cohort.labels, 1)[0]


def with_a_clear_signal(rows):
    """Outcomes that follow the first column, so that a thousand rows can estimate a slope."""
    column = rows.design()[:, 0]
    risks = 1 / (1 + np.exp(1 - (column - column.mean()) / column.std()))
    return replace(rows, labels=(np.random.default_rng(0).random(len(rows)) < risks).astype(rows.labels.dtype))


@pytest.mark.parametrize(
    ("own", "sizes", "rounds"),
    [
        (ExtraTreesClassifier(10, min_samples_leaf=5), [1500], 1),
        (ExtraTreesClassifier(10, min_samples_leaf=5), [1500, 60], 1),
        (DecisionTreeClassifier(min_samples_leaf=40), [1500], 1),
        (RandomForestClassifier(1, min_samples_leaf=10, max_features=0.5, max_samples=1500), [1500], 1),
        (LogisticRegression(C=0.1), [500], 1),
        (RidgeClassifier(alpha=30), [500, 40], 1),
        (LogisticRegression(C=0.1, warm_start=True, max_iter=3), [500], 4),
    ],
    ids=["no bootstrap", "dominant", "one tree", "in every bag", "linear", "linear, dominant", "warm start"],
)
def test_calibration_holds_on_unseen_rows(own, sizes, rounds, rows):
    rows = with_a_clear_signal(rows)
    ends = np.cumsum([0, *sizes])
    parts = {f"clinic {i}": rows.take(slice(ends[i], ends[i + 1])) for i in range(len(sizes))}
    model = federate(parts, plan_for(own, rounds=rounds)).model
    slope = calibration_slope(model, rows.take(slice(2000, None)))
    assert 0.85 < slope < 1.15


@pytest.mark.parametrize("own", [ExtraTreesClassifier(3, min_samples_leaf=20), LogisticRegression()])
def test_a_clinic_too_small_to_cross_validate_takes_part(own, rows):
    one_of_each = rows.take(np.array([rows.labels.argmax(), rows.labels.argmin()]))
    parts = {
        "large": rows.take(slice(300)),
        "two patients": one_of_each,
        "one patient": replace(one_of_each, patients=one_of_each.patients[[0, 0]]),
    }
    assert not federate(parts, plan_for(own)).failures


@pytest.mark.parametrize(
    ("own", "rounds", "cause"),
    [
        (LogisticRegression(solver="liblinear"), 3, "liblinear ignores warm_start"),
        (LogisticRegression(solver="liblinear", warm_start=True), 2, "liblinear ignores warm_start"),
        (LogisticRegression(C=0.1), 2, "warm_start is off"),
        (LinearSVC(C=0.01), 2, "it has no warm_start"),
        (LogisticRegression(C=0.1, warm_start=True), 2, "back at the clinic's own optimum"),
        (LogisticRegression(solver="liblinear"), 1, None),
        (LogisticRegression(warm_start=True, max_iter=5), 3, None),
        (SGDClassifier("log_loss", warm_start=True, max_iter=1, learning_rate="constant", eta0=0.01), 2, None),
    ],
)
def test_a_linear_model_that_cannot_use_further_rounds_is_remarked_on(own, rounds, cause, clinics):
    remarks = simulate(clinics, own, rounds=rounds, baselines=False).remarks()
    notes = [line for line in remarks if "cannot continue from the global model" in line]
    assert [cause in note for note in notes] == ([True] if cause else [])


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.output = nn.Linear(COLUMNS, 4), nn.Linear(4, 1)

    def forward(self, rows):
        return self.output(self.hidden(rows).relu())


class WithExtraState(Plain):
    def get_extra_state(self):
        return {"author": "team 3"}

    def set_extra_state(self, state):
        assert state == {"author": "team 3"}


class Masked(Plain):
    """The mask leaves the output as it is, as long as it arrives whole."""

    def __init__(self, blocked):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0.0, blocked]))

    def forward(self, rows):
        return super().forward(rows) * self.mask.softmax(0)[0]


def trained(module, aggregator, clinics):
    return simulate(clinics, module, aggregator, options={"client.steps": 5}, rounds=2, baselines=False)


@pytest.mark.parametrize("aggregator", ["fedavg", "scaffold"])
@pytest.mark.parametrize(
    ("own", "entry"),
    [(WithExtraState(), "_extra_state"), (Masked(-torch.inf), "mask"), (Masked(torch.finfo().min), "mask")],
)
def test_what_cannot_be_averaged_stays_at_the_clinic_and_changes_nothing(own, entry, aggregator, clinics):
    result, plain = trained(own, aggregator, clinics), trained(Plain(), aggregator, clinics)
    np.testing.assert_array_equal(result.model.probabilities(clinics.test), plain.model.probabilities(clinics.test))
    assert any(f"{entry} cannot be averaged" in line for line in result.remarks())
    assert not any("cannot be averaged" in line for line in plain.remarks())


def wrapped(wrap):
    module = Plain()
    module.hidden = wrap(module.hidden)
    return module


def test_the_old_weight_norm_trains_as_the_new_one_does(clinics):
    old, new = (
        trained(wrapped(wrap), "fedoui", clinics).model.probabilities(clinics.test)
        for wrap in (nn.utils.weight_norm, parametrizations.weight_norm)
    )
    np.testing.assert_allclose(old, new, atol=1e-5)
    assert old.std() > 1e-4


def test_oui_reads_a_parametrized_layer_as_the_plain_one(clinics):
    module, probe = wrapped(parametrizations.weight_norm), clinics.test.design()[:32]
    parametrizations.weight_norm(module.output)
    assert oui(module, probe) == oui(Plain(), probe) > 0


@pytest.mark.parametrize(
    "wrap", [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), lambda layer: nn.LazyLinear(4)]
)
def test_pruned_and_lazy_layers_train(wrap, clinics):
    own = wrapped(wrap)
    result = trained(own, "fedavg", clinics)
    assert not result.metrics["set_aside"]
    assert not torch.equal(result.model.predictor.module.output.weight, own.output.weight)


def having(**attributes):
    module = Plain()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (having(lock=threading.Lock()), "copy.deepcopy fails"),
        (having(mask=nn.Parameter(torch.tensor(-torch.inf))), "parameter mask must start as finite.*register_buffer"),
        (Plain().requires_grad_(False), "nothing to train"),
        (nn.LSTM(COLUMNS, 1), "returns a tuple"),
        (nn.Linear(COLUMNS, 3), "one logit a row"),
        (nn.BatchNorm2d(COLUMNS), "expected 4D input"),
    ],
)
def test_a_module_that_cannot_train_is_refused_with_the_true_cause(own, message):
    with pytest.raises(InputError, match=message):
        plan_for(own)


def test_buffer_names_are_the_float_buffers_that_are_sent():
    module = Masked(-torch.inf)
    module.norm, module.tied = nn.BatchNorm1d(4), module.hidden
    module.output.requires_grad_(False)
    module.register_buffer("spread", torch.ones(4))
    module.register_buffer("scratch", torch.ones(4), persistent=False)
    assert OwnNetworkLearner.buffer_names(module, US130) == ["spread", "norm.running_mean", "norm.running_var"]


@pytest.mark.parametrize(
    ("model", "options"), [(RandomForestClassifier(3, min_samples_leaf=20), {}), ("forest", {"client.trees": 3})]
)
def test_the_pooled_forest_has_as_many_trees_as_the_federation(model, options, dataset, monkeypatch):
    sizes, federate_itself = [], training.federate

    def counting(*arguments):
        run = federate_itself(*arguments)
        sizes.append(len(run.model.predictor.forest))
        return run

    for module in (training, baselines):
        monkeypatch.setattr(module, "federate", counting)
    simulate(partition(dataset, 2), model, options=options)
    assert sizes == [6, 6, 3, 3]
