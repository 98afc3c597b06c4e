"""A team's own `Learner`, by its class and by its registered name."""

from typing import Any

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from team import LDA, Discriminant, Net

from aggregators import SumAggregator
from clients import Cohort, InputError, Learner, Model, Predictor, RunError, register_learner
from clients.learners.catalogue import REGISTERED
from us130_app import load, partition, simulate


@pytest.fixture(scope="module")
def hospitals(ward, sepsis):
    return partition(load(ward, task=sepsis))


@pytest.fixture(autouse=True)
def _nothing_stays_registered():
    yield
    REGISTERED.clear()


def variant(base=LDA, **changes):
    return type(base.__name__, (base,), changes)


def test_a_learner_on_sums_gives_the_pooled_fit_and_has_baselines(hospitals):
    result = simulate(hospitals, LDA, options={"client.ridge": 1e-9})
    pooled = Cohort.joined(list(hospitals.readable.values()))
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(pooled.design().astype(float), pooled.labels)
    scores = result.model.predictor.scores(hospitals.test)
    np.testing.assert_allclose(scores, expected.decision_function(hospitals.test.design()), atol=1e-5)
    assert result.metrics["model"] == "LDA"
    assert result.metrics["pooled"]["auroc"] == result.metrics["federated"]["auroc"]
    assert len(result.metrics["local"]) == 3


def test_a_registered_learner_is_found_by_name_to_train_and_to_open(hospitals, ward, tmp_path):
    lda = register_learner(variant(name="lda"))
    model = simulate(hospitals, "lda", baselines=False).model
    file = model.save(tmp_path)
    assert Model.load(file).predict(ward).equals(model.predict(ward))
    REGISTERED.clear()
    for code in (lda, Discriminant):
        assert Model.load(file, module=code).predict(ward).equals(model.predict(ward))

    class Flipped(Discriminant):
        def log_odds(self, cohort):
            return -super().log_odds(cohort)

    class Longer(Discriminant):
        scale: float = 1

    for code, message in (
        (None, "needs the code of the learner lda"),
        (Flipped, "other scores"),
        (Longer, "field scale is in Longer but not in the saved model"),
        (Net, "neither a Learner class"),
    ):
        with pytest.raises(InputError, match=f"{message}.*--module"):
            Model.load(file, module=code)


class Averaged(LDA):
    """Each clinic's own discriminant, for any aggregator of vectors."""

    default_aggregator, families = "mean", ("vector",)

    def payload(self):
        self.sums = super().payload()["sums"]
        own = super().predictor()
        return {"vector": np.append(own.weights, own.bias)}

    def receive(self, reply):
        self.vector = reply["vector"]

    def predictor(self):
        return Discriminant(weights=self.vector[:-1], bias=self.vector[-1])


def test_a_learner_of_vectors_works_with_a_robust_rule(hospitals):
    result = simulate(hospitals, Averaged, "trimmed_mean", options={"trim": 1})
    fits = [Averaged(cohort, result.plan.job()).payload()["vector"] for cohort in hospitals.readable.values()]
    np.testing.assert_allclose(result.model.predictor.weights, np.median(fits, axis=0)[:-1])
    assert len(result.metrics["local"]) == 3


def test_a_learner_may_work_only_with_its_teams_aggregator(hospitals):
    class Mine(SumAggregator):
        name = "mine"

    own = variant(default_aggregator="")
    result = simulate(hospitals, own, Mine())
    assert result.metrics["pooled"]["auroc"] == result.metrics["federated"]["auroc"] > 0.7
    with pytest.raises(InputError, match="has no default_aggregator"):
        simulate(hospitals, own)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (Learner, "lacks payload and predictor and receive"),
        (variant(families="sums"), r'needs families.*\("sums",\)'),
        (variant(predictor_kind=Predictor), "needs predictor_kind"),
        (variant(default_aggregator="total"), "default_aggregator: give a name from `us130 list`"),
        (variant(name="forest"), "one of our models'"),
        (Net, "takes a subclass of clients.Learner"),
    ],
)
def test_an_unfinished_learner_is_told_what_it_lacks(own, message):
    with pytest.raises(InputError, match=message):
        register_learner(own)
    assert not REGISTERED


class Loose(Predictor):
    content: Any

    def log_odds(self, cohort):
        return cohort.design()[:, 0] if self.content is not None else cohort.design()


def loose(content):
    return variant(predictor_kind=Loose, predictor=lambda self: Loose(content=content))


def test_nested_numbers_and_text_are_saved_as_they_are(hospitals, tmp_path):
    own = loose({"cuts": [np.float32([1, np.inf]), np.arange(3)], "plain": [0.5, 2, True, "text", None]})
    file = simulate(hospitals, own, baselines=False).model.save(tmp_path)
    content = Model.load(file, module=own).predictor.content
    assert [(cuts.dtype.name, cuts.tolist()) for cuts in content["cuts"]] == [
        ("float32", [1, np.inf]),
        ("int64", [0, 1, 2]),
    ]
    assert content["plain"] == [0.5, 2, True, "text", None]


def test_a_predictor_that_cannot_score_or_be_saved_is_told_why(hospitals):
    with pytest.raises(RunError, match="Loose.log_odds gives shape .*one number a row"):
        simulate(hospitals, loose(None), baselines=False)
    with pytest.raises(InputError, match="field content holds a LinearDiscriminantAnalysis"):
        simulate(hospitals, loose([LinearDiscriminantAnalysis()]), baselines=False).model.to_json()
